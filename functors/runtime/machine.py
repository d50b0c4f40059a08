"""How many cores and how much memory this process may use."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def default_workers() -> int:
    """The number of workers when none is given.

    It is the least of the CPU affinity, the cgroup's CPU quota and SLURM's allocation.

    Examples
    --------
    >>> tm.default_workers() >= 1
    True
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1, *map(math.ceil, cpu_quotas())]
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        if os.environ.get(name, "").isdecimal():
            limits.append(int(os.environ[name]))
            break
    return max(1, min(limits))


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """The CPU quota, in cores, of each cgroup that this process is in."""
    for folder in _cgroups("cpu", root):
        numbers = _numbers(folder, "cpu.max") or _numbers(
            folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if len(numbers) == 2 and min(numbers) > 0:
            yield numbers[0] / numbers[1]


def default_memory(root: Path = Path("/")) -> int:
    """Four fifths of what the machine and the cgroups allow."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory", root):
        limits += _numbers(folder, "memory.max") + _numbers(folder, "memory.limit_in_bytes")
    return min(limits) * 4 // 5


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, whose limits all apply."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                own = Path(path.lstrip("/"))
                yield from (mount / part for part in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):  # No such file, or "max".
        return []


def parse_bytes(size: float | str) -> int:
    """A number of bytes, or a text such as ``"8 GB"`` or ``"512MiB"``."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\d+)?)\s*([kmgt]?)(i?)b?\s*", size.lower())
        if match is None:
            raise ValueError(f"memory= must be a number of bytes or like '8 GB', not {size!r}.")
        size = float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2]]
    if not 0 < size < math.inf:
        raise ValueError(f"memory= must be positive and finite, not {size}.")
    return int(size)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
