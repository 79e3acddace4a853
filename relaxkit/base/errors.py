"""The error that users catch."""


def printable(text: object) -> str:
    """Names from a model's file must not reach the terminal as control codes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


class RelaxkitError(Exception):
    """Base of every error caused by a user's model, input or file."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))
