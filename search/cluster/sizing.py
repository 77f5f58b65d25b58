"""What a trial gets, and how many run at once. Arithmetic alone: nothing here talks to Ray."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from search.space.sections import Resources

GIB = 2**30
# A process's CUDA context and libraries, which torch's own count of its peak leaves out.
_CUDA_CONTEXT = GIB
# For fragmentation, and for batches that need more than the few that were measured.
_HEADROOM = 1.25
_MOST_TRIALS_A_GPU = 8
# A trial on a GPU uses its cores only to gather batches.
_MOST_THREADS_WITH_A_GPU = 4


@dataclass(frozen=True)
class NodeShape:
    """What a node offers. memory: bytes; 0 where it is not known."""

    cpus: float
    gpus: float = 0
    memory: float = 0

    @classmethod
    def of(cls, resources: Mapping[str, float]) -> Self:
        return cls(*(resources.get(name, 0) for name in ("CPU", "GPU", "memory")))


@dataclass(frozen=True)
class ResourceRequest:
    """What one trial is given."""

    cpus: int
    gpus: float = 0

    @property
    def resources(self) -> dict[str, float]:
        return {"CPU": self.cpus, "GPU": self.gpus}

    def slots(self, node: NodeShape) -> int:
        """How many such trials fit on a node. A share cannot span two GPUs."""
        by_cpus = _whole(node.cpus / self.cpus)
        return min(by_cpus, int(node.gpus) * _whole(1 / self.gpus)) if self.gpus else by_cpus

    def __str__(self) -> str:
        return amounts(self.cpus, self.gpus)


def amounts(cpus: float, gpus: float) -> str:
    return counted(cpus, "CPU") + (f" and {counted(gpus, 'GPU')}" if gpus else "")


def counted(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if 0 < number <= 1 else 's'}"


@dataclass(frozen=True)
class GpuPart:
    """A trial's part of a GPU.

    Args:
        share: The fraction of the GPU, as Ray counts it.
        spare_bytes: What its training leaves of that part, in which it may keep its images.
    """

    share: float = 1
    spare_bytes: float = math.inf


def trials_in_gpu_memory(peak_bytes: int, gpu_bytes: int) -> int:
    fitting = gpu_bytes // _needed_bytes(peak_bytes)
    return max(1, min(int(fitting), _MOST_TRIALS_A_GPU))


def measured_part(share: float, peak_bytes: int, gpu_bytes: int) -> GpuPart:
    """Return the part of a trial whose training peaks at `peak_bytes`, its images apart."""
    return GpuPart(share, max(0, share * gpu_bytes - _needed_bytes(peak_bytes)))


def _needed_bytes(peak_bytes: int) -> float:
    return peak_bytes * _HEADROOM + _CUDA_CONTEXT


def gpu_share(wanted: Resources, nodes: Sequence[NodeShape], fitting: int, trials: int) -> float:
    """A trial's share of a GPU that holds `fitting` of them, in a search of `trials`."""
    cpus = 1 if wanted.cpus_per_trial == "auto" else wanted.cpus_per_trial
    at_once = trials if wanted.concurrency == "auto" else min(trials, wanted.concurrency)
    # Ray fills one GPU before the next, so packing more than is needed would leave some idle.
    needed = math.ceil(at_once / sum(node.gpus for node in nodes))
    fed = min(_whole(node.cpus / node.gpus / cpus) for node in nodes)
    # Rounded down to Ray's precision, so that all the shares fit.
    return 10_000 // max(1, min(fitting, needed, fed)) / 10_000


def request(
    wanted: Resources, nodes: Sequence[NodeShape], gpus: float, memory: int
) -> ResourceRequest:
    """The cores for a trial that has `gpus` and needs `memory` bytes, on the nodes given."""
    if wanted.cpus_per_trial != "auto":
        return ResourceRequest(wanted.cpus_per_trial, gpus)
    cores = 1
    if gpus:
        spare = min(node.cpus / (node.gpus * _whole(1 / gpus)) for node in nodes)
        cores = max(1, min(_whole(spare), _MOST_THREADS_WITH_A_GPU))
    if wanted.concurrency == "auto":
        cores = max(cores, *(_cores_for(memory, node) for node in nodes))
    elif not gpus:
        cores = _most_cores_for(wanted.concurrency, nodes)
    return ResourceRequest(cores, gpus)


def _cores_for(memory: int, node: NodeShape) -> int:
    """The fewest cores a trial that keep the node's trials within its memory."""
    trials = max(1, node.memory // memory) if node.memory else node.cpus
    return _whole(node.cpus / (trials + 1)) + 1


def _most_cores_for(concurrency: int, nodes: Sequence[NodeShape]) -> int:
    options = range(_whole(max(node.cpus for node in nodes)), 0, -1)
    return next((n for n in options if sum(map(ResourceRequest(n).slots, nodes)) >= concurrency), 1)


def _whole(number: float) -> int:
    return math.floor(number + 1e-9)
