"""The arithmetic of what a trial gets, and of how many run at once. Nothing here talks to Ray."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from search.space.sections import Resources

GIB = 2**30
# A process's CUDA context and libraries take this, which torch's own count of its peak leaves out.
_CUDA_CONTEXT_BYTES = GIB
# This allows for fragmentation, and for batches that need more than the few that were measured.
_HEADROOM = 1.25
_MAX_TRIALS_PER_GPU = 8
# A trial on a GPU uses its cores only to gather batches.
_MAX_THREADS_WITH_GPU = 4


@dataclass(frozen=True)
class NodeShape:
    """The resources that a node has in all, whether or not they are in use.

    Args:
        cpus: Its number of CPUs.
        gpus: Its number of GPUs.
        memory: Its main memory in bytes, or 0 if that is not known.
    """

    cpus: float
    gpus: float = 0
    memory: float = 0

    @classmethod
    def from_ray(cls, resources: Mapping[str, float]) -> Self:
        """Read a node's shape from Ray's description of its resources.

        Args:
            resources: The amounts under the keys `CPU`, `GPU` and `memory`.

        Returns:
            The shape, with 0 for each amount that is missing.
        """
        return cls(resources.get("CPU", 0), resources.get("GPU", 0), resources.get("memory", 0))


@dataclass(frozen=True)
class ResourceRequest:
    """The resources that Ray reserves for one trial.

    Args:
        cpus: Its number of CPUs, which is also its number of threads.
        gpus: Its fraction of one GPU, or 0 if it trains on the CPU.
    """

    cpus: int
    gpus: float = 0

    @property
    def resources(self) -> dict[str, float]:
        """The same amounts under Ray's names."""
        return {"CPU": self.cpus, "GPU": self.gpus}

    def slots(self, node: NodeShape) -> int:
        """Return how many such trials fit on a node at once.

        Args:
            node: The node's resources.

        Returns:
            The number that both its CPUs and its GPUs allow. A trial's share cannot span two GPUs.
        """
        by_cpus = _floor(node.cpus / self.cpus)
        if not self.gpus:
            return by_cpus
        by_gpus = int(node.gpus) * _floor(1 / self.gpus)
        return min(by_cpus, by_gpus)

    def __str__(self) -> str:
        return describe_resources(self.cpus, self.gpus)


def describe_resources(cpus: float, gpus: float) -> str:
    """Describe an amount of CPUs and GPUs for a message.

    Args:
        cpus: The number of CPUs.
        gpus: The number of GPUs, which is left out if it is 0.

    Returns:
        A phrase such as "2 CPUs and 0.5 GPU".
    """
    text = counted(cpus, "CPU")
    if gpus:
        text += f" and {counted(gpus, 'GPU')}"
    return text


def counted(number: float, noun: str) -> str:
    """Write a number with its noun, in the singular or the plural.

    Args:
        number: The amount, which may be a fraction.
        noun: The singular of a noun whose plural adds an s.

    Returns:
        A phrase such as "0 GPUs", "0.5 GPU", "1 GPU" or "2 GPUs".
    """
    ending = "" if 0 < number <= 1 else "s"
    return f"{number:g} {noun}{ending}"


@dataclass(frozen=True)
class GpuAllocation:
    """How much of a GPU one trial may use.

    Args:
        share: The fraction of the GPU, as Ray counts it. It is 0 for a trial on the CPU.
        spare_bytes: The memory of that share that training leaves free, in which the trial may keep
            its images. It is infinite if it was not measured.
    """

    share: float = 1
    spare_bytes: float = math.inf


def trials_in_gpu_memory(peak_bytes: int, gpu_bytes: int) -> int:
    """Return how many trials fit in one GPU's memory, with headroom and a CUDA context for each.

    Args:
        peak_bytes: The measured peak of one trial's training.
        gpu_bytes: The GPU's free memory.

    Returns:
        A number from 1 to 8.
    """
    trials = gpu_bytes // _needed_bytes(peak_bytes)
    return max(1, min(int(trials), _MAX_TRIALS_PER_GPU))


def measured_allocation(share: float, peak_bytes: int, gpu_bytes: int) -> GpuAllocation:
    """Work out how much of its share of a GPU's memory a trial has left for its images.

    Args:
        share: The trial's fraction of the GPU.
        peak_bytes: The measured peak of its training, with no images kept on the GPU.
        gpu_bytes: The GPU's free memory.

    Returns:
        The share, with the bytes of it that training does not need.
    """
    return GpuAllocation(share, spare_bytes=max(0, share * gpu_bytes - _needed_bytes(peak_bytes)))


def _needed_bytes(peak_bytes: int) -> float:
    return peak_bytes * _HEADROOM + _CUDA_CONTEXT_BYTES


def gpu_share(
    resources: Resources, nodes: Sequence[NodeShape], trials_in_memory: int, total_trials: int
) -> float:
    """Return the fraction of a GPU that each trial gets.

    As many trials share a GPU as its memory holds, its node has cores for, and the search needs.

    Args:
        resources: The space's `resources` section.
        nodes: The nodes that run trials, all of which have GPUs.
        trials_in_memory: How many trials one GPU's memory holds.
        total_trials: How many trials the search has at most.

    Returns:
        One over the number of trials on a GPU, rounded down to four decimals.
    """
    cpus = 1 if resources.cpus_per_trial == "auto" else resources.cpus_per_trial
    concurrency = total_trials
    if resources.concurrency != "auto":
        concurrency = min(total_trials, resources.concurrency)
    # Ray fills one GPU before the next, so packing more than is needed would leave some idle.
    trials_needed = math.ceil(concurrency / sum(node.gpus for node in nodes))
    trials_with_cores = min(_floor(node.cpus / node.gpus / cpus) for node in nodes)
    trials_per_gpu = max(1, min(trials_in_memory, trials_needed, trials_with_cores))
    # The share is rounded down to Ray's precision, so that all the shares fit.
    return 10_000 // trials_per_gpu / 10_000


def trial_request(
    resources: Resources, nodes: Sequence[NodeShape], gpus: float, memory: int
) -> ResourceRequest:
    """Decide how many cores each trial gets, given its share of a GPU.

    That is `resources.cpus_per_trial`, unless it is `auto`. Then a trial on the CPU gets one core,
    and a trial on a GPU its part of the node's cores, up to four. If the concurrency is `auto` too,
    that is raised until the trials on a node fit in its memory. If the concurrency is a number,
    trials on the CPU get as many cores as still let that many run.

    Args:
        resources: The space's `resources` section.
        nodes: The nodes that run trials.
        gpus: A trial's fraction of a GPU, or 0 on the CPU.
        memory: The bytes of main memory that a trial needs.

    Returns:
        The cores, with the share of a GPU that was given.
    """
    if resources.cpus_per_trial != "auto":
        return ResourceRequest(resources.cpus_per_trial, gpus)
    cores = 1
    if gpus:
        cores_per_share = min(node.cpus / (node.gpus * _floor(1 / gpus)) for node in nodes)
        cores = max(1, min(_floor(cores_per_share), _MAX_THREADS_WITH_GPU))
    if resources.concurrency == "auto":
        cores = max(cores, *(_min_cores_for_memory(memory, node) for node in nodes))
    elif not gpus:
        cores = _max_cores_for_concurrency(resources.concurrency, nodes)
    return ResourceRequest(cores, gpus)


def _min_cores_for_memory(memory: int, node: NodeShape) -> int:
    """Return the fewest cores per trial with which the trials on a node fit in its memory."""
    trials = max(1, node.memory // memory) if node.memory else node.cpus
    return _floor(node.cpus / (trials + 1)) + 1


def _max_cores_for_concurrency(concurrency: int, nodes: Sequence[NodeShape]) -> int:
    """Return the most cores per trial with which that many trials run at once, or else 1."""
    largest_node = _floor(max(node.cpus for node in nodes))
    for cores in range(largest_node, 0, -1):
        if sum(map(ResourceRequest(cores).slots, nodes)) >= concurrency:
            return cores
    return 1


def _floor(number: float) -> int:
    """Round down, but not a number that is below a whole one only by a rounding error."""
    return math.floor(number + 1e-9)
