"""Decides what each trial gets, and makes sure that the nodes can give it."""

import gc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import ray
import torch

from protoprop.backbones.build import count_parameters
from protoprop.data import Dataset
from protoprop.data.images.batches import limit_resident_rows
from protoprop.data.splits.folds import subsample_images
from protoprop.settings import Settings
from protoprop.support.errors import InputError
from protoprop.training.probe import measure_cost
from search.cluster import requirements, sizing
from search.cluster.hosts import await_hosts
from search.cluster.nodes import (
    Node,
    WorkerPool,
    await_result,
    live_nodes,
    trials_to_submit,
    worker_pools,
)
from search.cluster.preflight import NodeInventory, Notify, check_nodes
from search.cluster.ray_internals import is_private
from search.cluster.remote_context import share_with_nodes
from search.cluster.sizing import GIB, GpuAllocation, ResourceRequest, counted
from search.cluster.worker_context import WorkerContext, local_context
from search.privacy import redact
from search.space import Space
from search.state.store import Store

_MAX_MEASURED_CONFIGURATIONS = 16
# Half as many are validated on, which fills the largest batch that is computed without gradients.
_MEASURED_IMAGES = 2048


@dataclass(frozen=True)
class Placement:
    """The resources, data and files that each trial of a launch gets.

    Args:
        request: A trial's cores and its share of a GPU.
        gpu: Its part of a GPU's memory.
        context: Its data and files.
        hardware: A line about the nodes, for the report.
        pools: The workers that an autoscaler may start.
        max_concurrency: The space's `resources.concurrency`, or None if that is `auto`.
        preferred_request: What a node with a GPU must have for the trials to move to it. It is None
            unless they are on CPUs only because the cluster has no GPU yet.
    """

    request: ResourceRequest
    gpu: GpuAllocation
    context: WorkerContext
    hardware: str
    pools: Sequence[WorkerPool] = ()
    max_concurrency: int | None = None
    preferred_request: ResourceRequest | None = None

    @property
    def resources(self) -> dict[str, float]:
        """A trial's CPUs and GPUs, under Ray's names."""
        return self.request.resources

    @property
    def threads(self) -> int:
        """The number of CPU threads that a trial uses."""
        return self.request.cpus

    def concurrency(self) -> int:
        """Return how many trials to have under way, which changes as nodes come and go."""
        available = trials_to_submit(self.request, live_nodes(), self.pools)
        return max(1, min(available, self.max_concurrency or available))

    def has_host(self) -> bool:
        """Return whether any live node is large enough for a trial."""
        return any(self.request.slots(node.shape) for node in live_nodes())

    def is_outdated(self) -> bool:
        """Return whether a node with a GPU has joined, so that trials should be placed anew."""
        preferred = self.preferred_request
        return preferred is not None and any(preferred.slots(node.shape) for node in live_nodes())


def prepare(
    space: Space,
    dataset: Dataset,
    fingerprint: str,
    store: Store,
    notify: Notify,
    queued: Sequence[Settings] = (),
) -> Placement:
    """Get the nodes ready for a search, and decide what resources each trial gets.

    It fetches the files that the settings name, waits for a node that can run a trial, checks each
    such node and gets it the data, and may measure a trial's GPU memory. Call it inside `connect`.

    Args:
        space: The search space.
        dataset: The run's data, with the driver's paths.
        fingerprint: The checksum of the data that the run began with.
        store: The run's checkpoint store.
        notify: Shows a message to the user.
        queued: The configurations that wait to be trained. Their files are fetched too, as an
            ablation's may lie outside its space.

    Returns:
        What each trial gets.

    Raises:
        InputError: No node can give a trial what it asks for, or a node fails its check.
    """
    resources = space.resources
    pools = [] if is_private() else worker_pools()
    context = local_context(space, dataset, fingerprint, store, queued)
    installed_modules: list[str] = []
    if not is_private():
        imports = requirements.required_imports(
            [*requirements.variants_naming_files(space), *queued]
        )
        context = share_with_nodes(context, space, imports.uninstalled, notify)
        installed_modules = list(imports.installed)

    minimum, hosts = await_hosts(resources, pools, notify)
    inventories = check_nodes(
        hosts,
        context,
        installed_modules,
        with_gpus=bool(minimum.gpus),
        shared_store=store if space.checkpoints.storage else None,
        notify=notify,
    )

    gpu = allocate_gpu(space, context, inventories, notify) if minimum.gpus else GpuAllocation(0)
    memory = requirements.estimate_main_memory(space, on_gpu=bool(gpu.share))
    request = sizing.trial_request(resources, [node.shape for node in hosts], gpu.share, memory)
    limit = None if resources.concurrency == "auto" else resources.concurrency
    preferred_request = None
    if not is_private() and not minimum.gpus and resources.gpus_per_trial == "auto":
        preferred_request = ResourceRequest(minimum.cpus, gpus=1)
        notify("No node has a GPU, so trials train on CPUs. They move to a GPU when one joins.")
    placement = Placement(
        request=request,
        gpu=gpu,
        context=context,
        hardware=_describe_hardware(inventories),
        pools=pools,
        max_concurrency=limit,
        preferred_request=preferred_request,
    )
    if limit and not pools:
        possible = placement.concurrency()
        if possible < limit:
            notify(
                f"resources.concurrency is {limit}, but with {request} a trial only {possible} "
                "can run."
            )
    return placement


def _describe_hardware(inventories: dict[Node, NodeInventory]) -> str:
    """Return a line such as `2 nodes, 16 CPUs (AMD EPYC 7R32), 2 × NVIDIA A10G`."""
    processors = ", ".join(sorted({inventory.processor for inventory in inventories.values()}))
    cpus = sum(node.shape.cpus for node in inventories)
    gpu_counts = Counter(name for inventory in inventories.values() for name, _ in inventory.gpus)
    parts = [] if is_private() else [counted(len(inventories), "node")]
    parts.append(f"{counted(cpus, 'CPU')} ({processors})")
    parts += [f"{count} × {name}" for name, count in gpu_counts.items()]
    return ", ".join(parts)


def allocate_gpu(
    space: Space, context: WorkerContext, inventories: dict[Node, NodeInventory], notify: Notify
) -> GpuAllocation:
    """Decide how much of a GPU each trial gets.

    That is `resources.gpus_per_trial`, unless it is `auto`. Then, if sharing a GPU could help, the
    largest configurations train for a few batches on one, to measure how many fit in its memory.

    Args:
        space: The search space.
        context: The data and files, for the measurement.
        inventories: What the preflight check found on each node that has GPUs by Ray's count.
        notify: Is told of the measurement, and of nodes on which torch finds no GPU.

    Returns:
        A trial's share of a GPU and, if it was measured, the memory that its training leaves free.
    """
    without_cuda = [node for node, inventory in inventories.items() if not inventory.gpus]
    for node in without_cuda:
        notify(
            f"Node {node.name} declares {counted(node.shape.gpus, 'GPU')}, but torch finds no "
            "CUDA there, so its trials train on the CPU. Check its driver and its build of torch."
        )
    if space.resources.gpus_per_trial != "auto":
        return GpuAllocation(space.resources.gpus_per_trial)
    if without_cuda or not inventories:
        # On a cluster, the declaration still says which nodes are meant for trials.
        return GpuAllocation(0 if is_private() else 1)

    def share_if_memory_holds(trials: int) -> float:
        shapes = [node.shape for node in inventories]
        return sizing.gpu_share(space.resources, shapes, trials, space.run_cap)

    if share_if_memory_holds(2) == 1:  # Trials would not share anyway, so nothing is measured.
        return GpuAllocation(1)
    peak_bytes = _measure_peak(space, context, notify)
    if peak_bytes is None:
        return GpuAllocation(1)
    # Ray gives every trial the same share, on whichever GPU.
    free_bytes = min(free for inventory in inventories.values() for _, free in inventory.gpus)
    trials_per_gpu = sizing.trials_in_gpu_memory(peak_bytes, free_bytes)
    notify(
        f"The largest configuration takes {peak_bytes / GIB:.1f} GiB of GPU memory, "
        f"so the {free_bytes / GIB:.0f} GiB free on the fullest GPU hold up to "
        f"{counted(trials_per_gpu, 'trial')}."
    )
    return sizing.measured_allocation(share_if_memory_holds(trials_per_gpu), peak_bytes, free_bytes)


def _peak_bytes(context: WorkerContext, configurations: list[Settings]) -> int:
    """Train each configuration briefly on this worker's GPU, and return the highest peak."""
    limit_resident_rows(gpu_share=0)  # Images get only the memory that training leaves.
    peak = 0
    for settings in configurations:
        # A few batches show the peak, and all the images would cost each backbone's features.
        sample = subsample_images(context.dataset(), max(2 * settings.batch_size, _MEASURED_IMAGES))
        peak = max(peak, measure_cost(context.localise(settings), sample, context.data).peak_bytes)
        gc.collect()
        torch.cuda.empty_cache()
    return peak


def _configurations_to_measure(space: Space) -> list[Settings]:
    """Return the most demanding configurations or, if they are many, each method's largest."""
    configurations = [
        replace(settings, head_epochs=0) for settings in requirements.largest_configurations(space)
    ]
    if len(configurations) <= _MAX_MEASURED_CONFIGURATIONS:
        return configurations
    by_backbone = {settings.backbone: settings for settings in configurations}
    parameter_counts = {
        backbone: count_parameters(settings, space.data.image_size)
        for backbone, settings in by_backbone.items()
    }

    def memory_demand(settings: Settings) -> tuple[bool, int]:
        pixels = space.data.with_image_size_of(settings).image_size ** 2
        return not settings.frozen_backbone, parameter_counts[settings.backbone] * pixels

    smallest_first = sorted(configurations, key=memory_demand)
    largest_by_method = {settings.model: settings for settings in smallest_first}
    return list(largest_by_method.values())


def _measure_peak(space: Space, context: WorkerContext, notify: Notify) -> int | None:
    """Return the bytes of GPU memory that the largest configuration takes, or None if it fails."""
    measure = ray.remote(num_gpus=1, max_calls=1)(_peak_bytes)
    call = measure.remote(context, _configurations_to_measure(space))
    try:
        return await_result(call, "a trial's GPU memory to be measured", notify)
    except InputError:
        raise
    except Exception as error:
        # Most often it ran out of memory. Smaller configurations may still train.
        cause = redact(f"{type(error).__name__}: {error}".splitlines()[0])
        notify(f"The largest configuration failed ({cause}), so each trial gets a whole GPU.")
        return None
