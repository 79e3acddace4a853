"""Get a program from the cache, or build it."""

import gc
import logging
from collections.abc import Iterable
from typing import Any

from relaxkit.errors import RelaxkitError
from relaxkit.runtime import cache, native, recipes
from relaxkit.runtime.archive import Archive
from relaxkit.runtime.options import Options, Variant
from relaxkit.runtime.program import Program, obstacle
from relaxkit.runtime.source import Origin
from relaxkit.tvm_import import import_tvm

_log = logging.getLogger("relaxkit")
_WORTH_COLLECTING = 8 << 20  # Bytes of weights.

# Held while compiling; the passes are not written for concurrent use.
lock = native.ForkSafeLock()


class Compiled:
    """An archive with a program in it, which is loaded when first needed."""

    def __init__(
        self, archive: Archive, threads: int, jit: Any = None, siblings: Iterable[Program] = ()
    ) -> None:
        self.archive, self._threads, self._jit = archive, threads, jit
        self.loaded: Program | None = None
        # The inputs whose values or shapes must be known first, if there is no program.
        self.needs: dict[str, Any] | None = archive.manifest["needs"]
        description = archive.manifest["program"]
        # Code for a GPU or for another CPU can be compiled and saved without being able to run.
        if description and description["device"] == "cpu" and not obstacle(description):
            self.program(siblings)

    def program(self, siblings: Iterable[Program] = ()) -> Program:
        if self.loaded is None:
            with native.lock:
                self.loaded = self.loaded or Program(self.archive, self._threads, self._jit, siblings)
        return self.loaded


def _build(
    origin: Origin, options: Options, key: str | None, variant: Variant | None
) -> tuple[Archive, Any, int]:
    import_tvm()
    from relaxkit.runtime.building import build

    _log.info("reading the model")
    source = origin.read()
    built = build(source, options, variant or Variant(None))
    manifest = {"versions": cache.VERSIONS, "options": options.to_json(), **built.manifest}
    manifest |= {"files": source.files, "extra_passes": len(options.extra_passes)}
    sections = built.sections
    if not variant:  # A variant is never saved, and its model already holds the source.
        manifest["source"] = source.to_json()
        sections |= {"graph": source.graph} | {recipes.section(n): data for n, data in source.tensors.items()}
    if built.jit is not None:
        _log.warning(
            "%s; until then models run more slowly, and are not cached", manifest["program"]["link_error"]
        )
    keep = built.jit is None and options.cacheable() and origin.is_unchanged()
    return cache.store(key if keep else None, manifest, sections), built.jit, sum(map(len, sections.values()))


def obtain(
    origin: Origin,
    options: Options,
    threads: int,
    use_cache: bool,
    variant: Variant | None = None,
    siblings: Iterable[Program] = (),
) -> Compiled:
    """The compiled form of a source; `siblings` are programs whose weights it may share."""
    key = None
    if use_cache and cache.size_limit() and options.cacheable():
        key = cache.key_for(origin.identity, options.to_json(), variant and variant.name)
        if (entry := cache.find(key)) and origin.still_has(entry.manifest["files"]):
            try:
                return Compiled(entry, threads, siblings=siblings)
            except RelaxkitError as error:
                _log.info("compiling again: %s", error)
    with lock:
        archive, jit, size = _build(origin, options, key, variant)
    if size > _WORTH_COLLECTING:
        gc.collect()
        native.release_freed_memory()
        native.release_compiler_pages()
    return Compiled(archive, threads, jit, siblings)


def require_same_passes(archive: Archive, options: Options, reason: str) -> None:
    """Refuse to compile an archive's source without the passes that were part of its meaning."""
    if archive.manifest["extra_passes"] != len(options.extra_passes):
        raise RelaxkitError(
            f"{archive.name} must be compiled again ({reason}), and does not hold the extra passes "
            "it was built with: give them to relaxkit.load as extra_passes"
        )
