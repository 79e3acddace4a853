"""Puts relaxkit's session in the place of ONNX Runtime's, for programs that cannot be edited."""

import abc
import copy
import functools
import sys
from typing import Any, ClassVar

from relaxkit.api.draws import check_seed
from relaxkit.base.errors import RelaxkitError
from relaxkit.base.plan import Plan
from relaxkit.integrations.onnxruntime import binding, session
from relaxkit.integrations.onnxruntime.engines import HOME, Engines, open_onnxruntime


class InferenceSession(session.InferenceSession, metaclass=abc.ABCMeta):
    """What programs get as `onnxruntime.InferenceSession`."""

    _settings: ClassVar[dict[str, Any]] = {}

    def __init__(self, path_or_bytes: Any, sess_options: Any = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(path_or_bytes, sess_options, *args, **self._settings | kwargs)
        if getattr(sess_options, "optimized_model_filepath", "") and self.engine == "relaxkit":
            # The program wants that file, and only ONNX Runtime's optimizer can write it.
            open_onnxruntime(path_or_bytes, sess_options, *args, **kwargs)


class SessionWithFallback(InferenceSession):
    """Leaves a model that relaxkit refuses, when it is opened or in a call, to ONNX Runtime."""

    _kind_of_engines = Engines

    def __setstate__(self, state: dict[str, Any]) -> None:
        if arguments := state.pop("_arguments", None):  # An earlier release held the model itself.
            vars(ours := object.__new__(session.InferenceSession)).update(state)
            theirs = functools.partial(open_onnxruntime, *arguments[0], **arguments[1])
            state["_engines"] = Engines("a model", functools.partial(copy.copy, ours), theirs)
        vars(self).update(state)


class IOBinding(binding.IOBinding, metaclass=abc.ABCMeta):
    """What programs get as `onnxruntime.IOBinding`. They may still hold sessions of ONNX Runtime's."""

    def __new__(cls, owner: Any) -> Any:
        if isinstance(owner, session.InferenceSession):
            return binding.IOBinding(owner)
        return sys.modules[HOME].IOBinding(owner)

    @classmethod
    def __subclasshook__(cls, other: type) -> Any:
        return other is binding.IOBinding or NotImplemented


def _rebind(changes: dict[Any, Any]) -> None:
    """In every module, since some have done `from onnxruntime import ...` already."""
    by_identity = {id(old): new for old, new in changes.items()}
    for name, module in sys.modules.copy().items():  # Atomic, while other threads import.
        if name != HOME and name.partition(".")[0] != "relaxkit" and isinstance(module, type(sys)):
            # Not `vars`, which would make a lazy module load.
            names = object.__getattribute__(module, "__dict__")
            names.update(
                {key: by_identity[id(old)] for key, old in names.copy().items() if id(old) in by_identity}
            )


class Replacement:
    """`undo()`, or the end of a `with` block, restores what was there before. Open sessions go on working."""

    def __init__(self, changes: dict[Any, Any], settings: dict[str, Any]) -> None:
        self._changes, self._earlier_settings = changes, InferenceSession._settings
        InferenceSession._settings = settings
        _rebind(changes)

    def undo(self) -> None:
        if self._changes:
            _rebind({new: old for old, new in self._changes.items()})
            self._changes, InferenceSession._settings = {}, self._earlier_settings

    def __enter__(self) -> "Replacement":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def replace_onnxruntime(
    *,
    background: bool = False,
    fallback: bool = False,
    seed: int | None = None,
    precision: str | Plan = "float32",
    skip_padding: bool = False,
) -> Replacement:
    """From now on, `onnxruntime.InferenceSession` runs models on relaxkit.

    Args:
        background: ONNX Runtime serves each session at once, while another process compiles its model.
        fallback: Leave a model that relaxkit refuses to ONNX Runtime, with a warning, and do not raise.
        seed, precision, skip_padding: For every session, as for `relaxkit.compile`.
    """
    try:
        import onnxruntime
    except ImportError as error:
        raise RelaxkitError(f"there is no ONNX Runtime to replace: {error}") from error
    ours, home = SessionWithFallback if fallback else InferenceSession, sys.modules[HOME]
    ours.register(home.InferenceSession)
    IOBinding.register(home.IOBinding)
    changes = {onnxruntime.InferenceSession: ours, onnxruntime.IOBinding: IOBinding}
    settings = {"seed": check_seed(seed), "precision": precision, "skip_padding": skip_padding}
    return Replacement(changes, settings | {"background": background})
