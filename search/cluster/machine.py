"""How much of this machine a search may use, and how much is in use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cpus(membership: Path = _MEMBERSHIP, cgroups: Path = _CGROUPS) -> int:
    """Return how many CPUs this process may use.

    Args:
        membership: The file that lists this process's cgroups.
        cgroups: The folder at which the cgroups are mounted.

    Returns:
        The lowest of the limits of the affinity mask, the cgroups and SLURM. It is rounded down,
        but is at least 1.
    """
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    limits: list[float] = [len(affinity) if affinity else (os.cpu_count() or 1)]
    limits += _slurm_limit("SLURM_CPUS_PER_TASK") or _slurm_limit("SLURM_CPUS_ON_NODE")
    for cgroup in _cgroup_folders("cpu", membership, cgroups):
        quota_and_period = _read_limits(cgroup, "cpu.max")
        if not quota_and_period:
            quota_and_period = _read_limits(cgroup, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if quota_and_period:
            limits.append(quota_and_period[0] / quota_and_period[1])
    return max(1, int(min(limits)))


def usable_memory(membership: Path = _MEMBERSHIP, cgroups: Path = _CGROUPS) -> int:
    """Return how much main memory this process may use, whether or not it is free now.

    Args:
        membership: The file that lists this process's cgroups.
        cgroups: The folder at which the cgroups are mounted.

    Returns:
        The lowest of the limits of the machine, the cgroups and SLURM, in bytes.
    """
    limits = [psutil.virtual_memory().total]
    limits += [megabytes * 2**20 for megabytes in _slurm_limit("SLURM_MEM_PER_NODE")]
    for cgroup in _cgroup_folders("memory", membership, cgroups):
        limits += _read_limits(cgroup, "memory.max") or _read_limits(
            cgroup, "memory.limit_in_bytes"
        )
    return min(limits)


def system_metrics() -> dict[str, float]:
    """Measure the machine's load and this process's memory.

    Returns:
        The figures under MLflow's names for system metrics. The CPU's load is the mean since this
        thread's previous call, so that of a first call means nothing.
    """
    memory = psutil.virtual_memory()
    return {
        "cpu_utilization_percentage": psutil.cpu_percent(),
        "system_memory_usage_megabytes": round(memory.used / 1e6, 1),
        "system_memory_usage_percentage": memory.percent,
        "process_memory_usage_megabytes": round(psutil.Process().memory_info().rss / 1e6, 1),
    }


def _slurm_limit(variable: str) -> list[int]:
    """Return the limit in one of SLURM's variables as a list, which is empty if there is none."""
    return _parse_limits([os.environ.get(variable, "")])


def _cgroup_folders(controller: str, membership: Path, cgroups: Path) -> Iterator[Path]:
    """Yield our cgroup and those above it, in versions 1 and 2. Ray reads only the topmost."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                innermost = Path(path.lstrip("/"))
                for cgroup in (innermost, *innermost.parents):
                    yield cgroups / controllers / cgroup


def _read_limits(cgroup: Path, *files: str) -> list[int]:
    """Return the numbers in a cgroup's files, or none if a file is missing or sets no limit."""
    try:
        fields = [field for file in files for field in (cgroup / file).read_text().split()]
        return _parse_limits(fields)
    except OSError:
        return []


def _parse_limits(fields: list[str]) -> list[int]:
    """Return the fields as numbers if all are positive, as `max`, -1 and 0 each mean no limit."""
    if all(field.isdigit() and int(field) for field in fields):
        return [int(field) for field in fields]
    return []
