"""Asks Linux 6.7 or later whether pages of this process have been written, without reading them.

Pages are write-protected with userfaultfd in its asynchronous mode: the kernel lets any write through at once
and notes it in the page table, where PAGEMAP_SCAN finds it. There is no signal, handler or thread. A request
that fails only means that the pages cannot be watched.
"""

import contextlib
import ctypes
import functools
import os
import platform
import re
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

# From linux/userfaultfd.h and linux/fs.h.
_SYS_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_UNREGISTER = 0xC018AA3F, 0xC020AA00, 0x8010AA01
_UFFDIO_WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA06, 0xC0606610
_UFFD_API, _USER_MODE_ONLY, _WP_ASYNC, _REGISTER_WP, _PROTECT, _CHECK_WP_ASYNC = 0xAA, 1, 1 << 15, 2, 1, 2
_WRITTEN, _FILE, _PRESENT, _SWAPPED = 2, 4, 8, 16

_MAPPING = re.compile(r"(?m)^(\w+)-(\w+) ...(.) \w+ (\S+ (\d+)) *(.*)")


def _words(*values: int) -> Any:
    return (ctypes.c_uint64 * len(values))(*values)


def _about_process(name: str) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(Path("/proc/self", name).read_bytes())
    return ""


class _Kernel:
    """A descriptor is -1 where the system lacks or forbids it, and then each request to it fails."""

    def __init__(self) -> None:
        self.faults = self.pagemap = -1
        self.ioctl: Callable[..., int] = lambda *_: -1
        if sys.platform == "linux" and (number := _SYS_USERFAULTFD.get(platform.machine())):
            libc = ctypes.PyDLL(None)  # Giving up the GIL for each weight would cost more than the request.
            self.ioctl, self.pagemap = libc.ioctl, libc.open(b"/proc/self/pagemap", os.O_CLOEXEC)
            if "Seccomp:\t0" in _about_process("status"):  # A filter may kill the process for this call.
                faults = libc.syscall(number, os.O_CLOEXEC | _USER_MODE_ONLY)
                if not self.ioctl(faults, _UFFDIO_API, _words(_UFFD_API, _WP_ASYNC, 0)):
                    self.faults = faults


_kernel = functools.cache(_Kernel)
if hasattr(os, "register_at_fork"):  # Inherited descriptors speak of the parent's memory.
    os.register_at_fork(after_in_child=_kernel.cache_clear)


class _Mapping(NamedTuple):
    start: int
    end: int
    file: str | None


class Survey:
    """What one check of many ranges asks the system only once."""

    def __init__(self) -> None:
        self._stamps: dict[str, tuple[int, int] | None] = {}

    @functools.cached_property
    def private_mappings(self) -> list[_Mapping]:
        """Those that change only through this process's page table, or with their file's time stamp."""
        if not re.search(r"VmPin:\s+0 kB", _about_process("status")):  # A device may write pinned pages.
            return []
        found = _MAPPING.findall(_about_process("maps"))
        shared = {identity for _, _, kind, identity, _, _ in found if kind == "s"}
        return [
            _Mapping(int(start, 16), int(end, 16), path if int(inode) else None)
            for start, end, _, identity, inode, path in found
            if identity not in shared
        ]

    def time_stamp(self, file: str) -> tuple[int, int] | None:
        if file not in self._stamps:
            self._stamps[file] = None
            with contextlib.suppress(OSError):
                status = os.stat(file)
                self._stamps[file] = status.st_ino, status.st_ctime_ns
        return self._stamps[file]


class Pages:
    """A range of whole pages. Ranges may overlap, so use all of them under one lock."""

    _all: ClassVar[weakref.WeakSet["Pages"]] = weakref.WeakSet()

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self._files: list[tuple[str, Any]] = []
        self._found = _words(0, 0, 0)
        self._scan: Any = None
        self._all.add(self)
        weakref.finalize(self, _unregister, start, end).atexit = False  # type: ignore[misc]

    def watch(self, survey: Survey) -> bool:
        """Start afresh. False if a write could go unseen."""
        self._scan = None
        own = [mapping for mapping in survey.private_mappings if self._overlaps(mapping)]
        self._files = [(m.file, survey.time_stamp(m.file)) for m in own if m.file]
        covered = sum(min(m.end, self.end) - max(m.start, self.start) for m in own)
        if covered < self.end - self.start or not all(stamp for _, stamp in self._files):
            return False
        kernel, span = _kernel(), (self.start, self.end - self.start)
        if not kernel.ioctl(kernel.faults, _UFFDIO_REGISTER, _words(*span, _REGISTER_WP, 0)):
            written = self._request(_CHECK_WP_ASYNC, 0, _WRITTEN, 0, _WRITTEN)
            if not _finds_none(written):
                for other in filter(self._overlaps, self._all):
                    other._scan = None  # This erases the writes that they have yet to see.
                kernel.ioctl(kernel.faults, _UFFDIO_WRITEPROTECT, _words(*span, _PROTECT))
            self._scan = written
        elif len(self._files) == len(own):  # A written page of a file shows anyway: it has become a copy.
            self._scan = self._request(0, _FILE, _FILE, _PRESENT | _SWAPPED, _FILE)
        return self.is_untouched(survey)

    def is_untouched(self, survey: Survey) -> bool:
        """Whether it is certain that nothing has written them since `watch`."""
        for file, stamp in self._files:
            if survey.time_stamp(file) != stamp:
                return False
        return self._scan is not None and _finds_none(self._scan)

    def _overlaps(self, other: "Pages | _Mapping") -> bool:
        return other.start < self.end and self.start < other.end

    def _request(self, flags: int, inverted: int, all_of: int, any_of: int, returned: int) -> Any:
        """A `pm_scan_arg` that stops at the first page it finds."""
        where = self.start, self.end, 0, ctypes.addressof(self._found), 1, 1
        return _words(12 * 8, flags, *where, inverted, all_of, any_of, returned)


def _finds_none(scan: Any) -> bool:
    kernel = _kernel()
    return kernel.ioctl(kernel.pagemap, _PAGEMAP_SCAN, scan) == 0


def _unregister(start: int, end: int) -> None:
    """The next scan of an overlapping range fails, so that one is watched again."""
    kernel = _kernel()
    kernel.ioctl(kernel.faults, _UFFDIO_UNREGISTER, _words(start, end - start))
