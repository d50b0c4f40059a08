"""How many cores and how much memory this process may use."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def default_workers() -> int:
    """The number of workers when none is given.

    It is the least of the CPU affinity, the cgroup's CPU quota and SLURM's allocation.

    Examples
    --------
    >>> tm.default_workers() >= 1
    True
    """
    if hasattr(os, "sched_getaffinity"):
        limits = [len(os.sched_getaffinity(0))]
    else:
        limits = [os.cpu_count() or 1]
    limits += map(math.ceil, cpu_quotas())
    if allocated := _slurm_number("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        limits.append(allocated)
    return max(1, min(limits))


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """The CPU quota, in cores, of each cgroup that this process is in."""
    for folder in _cgroups("cpu", root):
        version_2 = _numbers(folder, "cpu.max")
        numbers = version_2 or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(numbers) == 2 and min(numbers) > 0:
            quota, period = numbers
            yield quota / period


def default_memory(root: Path = Path("/")) -> int:
    """The budget when no ``memory=`` is given. A fifth is left for the rest of the program."""
    return memory_limit(root) * 4 // 5


def memory_limit(root: Path = Path("/")) -> int:
    """The least of the machine's memory, the cgroups' limits and SLURM's allocation, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory", root):
        limits += _numbers(folder, "memory.max") + _numbers(folder, "memory.limit_in_bytes")
    # Not every site puts jobs into cgroups. Others watch them, and kill one that takes too much.
    if mebibytes := _slurm_memory():
        limits.append(mebibytes << 20)
    return min(limits)


def _slurm_memory() -> int:
    """The MiB of this job on this node, or 0 if there is no limit, as with ``--mem=0``."""
    if per_node := _slurm_number("SLURM_MEM_PER_NODE"):
        return per_node
    if per_cpu := _slurm_number("SLURM_MEM_PER_CPU"):
        cpus = _slurm_number("SLURM_CPUS_ON_NODE", "SLURM_JOB_CPUS_PER_NODE", "SLURM_CPUS_PER_TASK")
        return per_cpu * (cpus or default_workers())
    return _slurm_number("SLURM_MEM_PER_GPU") * _slurm_number("SLURM_GPUS_ON_NODE")


def _slurm_number(*names: str) -> int:
    """The first of these environment variables that holds a whole number, or else 0."""
    for name in names:
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return 0


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, whose limits all apply."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:  # Version 2 has one tree for all.
                mount = root / "sys/fs/cgroup"
            elif controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / controller
            else:
                continue
            own = Path(path.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in these files, or none if one is missing or has no limit."""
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
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        size = float(number) * base ** _POWERS[prefix]
    if not 0 < size < math.inf:
        raise ValueError(f"memory= must be positive and finite, not {size}.")
    return int(size)


def format_bytes(size: float) -> str:
    """A size with three digits and a decimal unit, such as ``"1.5 GB"``."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
