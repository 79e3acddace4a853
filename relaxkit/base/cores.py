"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def allowed_cpus() -> list[int]:
    """The CPUs in the affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quota of this process's cgroup and of each one above it, in cores."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        for group in (Path(name), *Path(name).parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / group.relative_to("/")
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = " ".join(_read(folder / file) for file in files).split()
            if len(numbers) == 2 and all(map(str.isdigit, numbers)):
                yield int(numbers[0]) / int(numbers[1])


def available_cores(root: Path = Path("/")) -> int:
    """How many threads can run at once. A quota is rounded down: spinning beyond it stalls the process."""
    return max(1, math.floor(min([len(allowed_cpus()), *_quotas(root)])))


def default_threads(root: Path = Path("/")) -> int:
    """One thread for each physical core: two hyper-threads share one set of vector units."""
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / topology.format(cpu)) or cpu for cpu in allowed_cpus()}
    return min(len(cores), available_cores(root))
