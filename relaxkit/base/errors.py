"""The error that users catch, and the kinds of it that a session tells apart."""

import contextlib
from collections.abc import Iterator


def printable(text: object) -> str:
    """Names from a model's file must not reach the terminal as control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


class RelaxkitError(Exception):
    """Base of every error caused by a user's model, input or file."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class NotAModel(RelaxkitError):
    """A file, or its bytes, cannot be parsed."""


class MissingInput(RelaxkitError):
    """A call lacks an input that has no default."""


class BadArgument(RelaxkitError):
    """A call has an unknown name, or an input of the wrong dtype or shape."""


class NotAnArray(RelaxkitError):
    """An input is a Python object that cannot become an array of the input's dtype."""


class BrokenAssumption(RelaxkitError):
    """A program took something for granted that ONNX does not, such as that a symbolic size is not 1.

    Compiled code can raise only text, so the check's message carries what was `found` instead. Importing
    again with that among `stretched` allows it. Saved models hold these messages.
    """

    ENDING = " (relaxkit.compile allows this, by compiling more general code)"

    @classmethod
    def message(cls, need: str, found: str) -> str:
        return f"{need}, but {found}{cls.ENDING}"

    @property
    def found(self) -> str:
        return str(self).rpartition(self.ENDING)[0].rpartition(", but ")[2].removesuffix(" is 1")


@contextlib.contextmanager
def file_errors(action: str, path: object, *others: type[Exception]) -> Iterator[None]:
    """An `OSError` in the block, or one of the `others`, becomes "cannot `action` `path`"."""
    kinds: tuple[type[Exception], ...] = OSError, *others
    try:
        yield
    except kinds as error:
        raise RelaxkitError(f"cannot {action} {path}: {getattr(error, 'strerror', None) or error}") from error
