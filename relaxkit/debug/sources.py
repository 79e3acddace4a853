"""What the reports accept: anything that `compile` does, a saved model or a `Model`."""

import os
from typing import Any

from relaxkit.errors import RelaxkitError
from relaxkit.runtime import compiling
from relaxkit.runtime.archive import Archive, is_archive
from relaxkit.runtime.model import Model
from relaxkit.runtime.options import Options
from relaxkit.runtime.source import Origin

_DEFAULTS = Options(None, "float32", ())


def origin_of(source: Any, options: Options) -> tuple[Origin, Options]:
    """A compiled model is described by compiling its stored graph again, with its stored options."""
    if isinstance(source, Model):
        archive, own = source._compiled.archive, source._options
    elif isinstance(source, str | os.PathLike) and is_archive(source):
        archive = Archive.open(source)
        archive.verify()
        own = Options.from_json(archive.manifest["options"])
    else:
        return Origin.of(source), options
    if options != _DEFAULTS:
        raise RelaxkitError("the model is already compiled: it keeps its target, precision and passes")
    compiling.require_same_passes(archive, own, "for this report")
    return Origin.stored_in(archive), own
