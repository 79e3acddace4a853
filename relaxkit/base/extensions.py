"""Whether code from outside relaxkit takes part in compiling; the cache cannot know what such code does."""

_outside: list[object] = []


def note(extension: object) -> None:
    """Record a function or object that was just registered as a kernel, fusion or schedule."""
    module = getattr(extension, "__module__", None) or ""
    if module.partition(".")[0] != "relaxkit":
        _outside.append(extension)


def in_use() -> bool:
    """True once anything from outside has been registered."""
    return bool(_outside)
