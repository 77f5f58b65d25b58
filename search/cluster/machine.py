"""How much of this machine a search may use, and how much is in use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cpus(membership: Path = _MEMBERSHIP, cgroups: Path = _CGROUPS) -> int:
    """The least that the affinity mask, the cgroups and SLURM allow."""
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    limits: list[float] = [len(affinity) if affinity else os.cpu_count() or 1]
    limits += _slurm("SLURM_CPUS_PER_TASK") or _slurm("SLURM_CPUS_ON_NODE")
    for group in _groups("cpu", membership, cgroups):
        quota = _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if quota:
            limits.append(quota[0] / quota[1])
    return max(1, int(min(limits)))


def usable_memory(membership: Path = _MEMBERSHIP, cgroups: Path = _CGROUPS) -> int:
    """Bytes: the least that the machine, the cgroups and SLURM allow."""
    limits = [psutil.virtual_memory().total]
    limits += [megabytes * 2**20 for megabytes in _slurm("SLURM_MEM_PER_NODE")]
    for group in _groups("memory", membership, cgroups):
        limits += _numbers(group, "memory.max") or _numbers(group, "memory.limit_in_bytes")
    return min(limits)


def system_metrics() -> dict[str, float]:
    """Return the machine's load under MLflow's names. The CPU's is since this thread last asked."""
    memory = psutil.virtual_memory()
    return {
        "cpu_utilization_percentage": psutil.cpu_percent(),
        "system_memory_usage_megabytes": round(memory.used / 1e6, 1),
        "system_memory_usage_percentage": memory.percent,
        "process_memory_usage_megabytes": round(psutil.Process().memory_info().rss / 1e6, 1),
    }


def _slurm(name: str) -> list[int]:
    return _positive([os.environ.get(name, "")])


def _groups(controller: str, membership: Path, cgroups: Path) -> Iterator[Path]:
    """Our cgroup and those above it, in versions 1 and 2. Ray reads only the topmost."""
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (cgroups / controllers / group for group in (own, *own.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    try:
        return _positive([word for file in files for word in (group / file).read_text().split()])
    except OSError:
        return []


def _positive(words: list[str]) -> list[int]:
    """Nothing unless all are positive numbers: `max`, -1 and 0 each mean no limit."""
    return [int(word) for word in words] if all(w.isdigit() and int(w) for w in words) else []
