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
from protoprop.data.splits.folds import image_sample
from protoprop.settings import Settings
from protoprop.support.errors import InputError
from protoprop.training.probe import probe
from search.cluster import requirements, sizing
from search.cluster.hosts import await_hosts
from search.cluster.nodes import Node, Pool, awaited, capacity, live_nodes, worker_pools
from search.cluster.preflight import Inventory, Notify, check_nodes
from search.cluster.ray_internals import is_private
from search.cluster.remote_context import share_with_nodes
from search.cluster.sizing import GIB, GpuPart, ResourceRequest, counted
from search.cluster.worker_context import WorkerContext, local_context
from search.privacy import redact
from search.space import Space
from search.state.store import Store

_MOST_PROBED = 16
_PROBED_IMAGES = 2048  # of which half are validated on: the largest batch without gradients


@dataclass(frozen=True)
class Placement:
    """What each trial of a launch gets, and where.

    Args:
        request: Its cores and its share of a GPU.
        gpu: Its part of a GPU's memory.
        context: Its data and files.
        hardware: A line for the report.
        pools: The workers that an autoscaler may start.
        limit: The space's own concurrency, if it has one.
        preferred: What a node with a GPU needs, if trials are on CPUs only as there is none yet.
    """

    request: ResourceRequest
    gpu: GpuPart
    context: WorkerContext
    hardware: str
    pools: Sequence[Pool] = ()
    limit: int | None = None
    preferred: ResourceRequest | None = None

    @property
    def resources(self) -> dict[str, float]:
        return self.request.resources

    @property
    def threads(self) -> int:
        return self.request.cpus

    def concurrency(self) -> int:
        """How many trials to have under way. It follows the nodes as they come and go."""
        room = capacity(self.request, live_nodes(), self.pools)
        return max(1, min(room, self.limit or room))

    def has_host(self) -> bool:
        return any(self.request.slots(node.shape) for node in live_nodes())

    def is_outdated(self) -> bool:
        """Return whether a node with a GPU has joined, so that trials should be placed anew."""
        preferred = self.preferred
        return preferred is not None and any(preferred.slots(node.shape) for node in live_nodes())


def prepare(
    space: Space,
    dataset: Dataset,
    fingerprint: str,
    store: Store,
    notify: Notify,
    queued: Sequence[Settings] = (),
) -> Placement:
    """Checks the nodes, gets them the data, and sizes a trial. Call it inside `connect`.

    queued: configurations that wait to be trained; an ablation's lie outside its space.
    """
    pools = [] if is_private() else worker_pools()
    context = local_context(space, dataset, fingerprint, store, queued)
    modules: list[str] = []
    if not is_private():
        needs = requirements.code([*requirements.variants_naming_files(space), *queued])
        context, modules = share_with_nodes(context, space, needs.loose, notify), [*needs.installed]

    least, hosts = await_hosts(space.resources, pools, notify)
    storage = store if space.checkpoints.storage else None
    found = check_nodes(hosts, context, modules, bool(least.gpus), storage, notify)

    gpu = gpu_part(space, context, found, notify) if least.gpus else GpuPart(0)
    memory = requirements.main_memory(space, on_gpu=bool(gpu.share))
    request = sizing.request(space.resources, [node.shape for node in hosts], gpu.share, memory)
    limit = None if space.resources.concurrency == "auto" else space.resources.concurrency
    preferred = None
    if not is_private() and not least.gpus and space.resources.gpus_per_trial == "auto":
        preferred = ResourceRequest(least.cpus, gpus=1)
        notify("No node has a GPU, so trials train on CPUs. They move to a GPU when one joins.")
    placement = Placement(request, gpu, context, _describe(found), pools, limit, preferred)
    if limit and not pools and (room := placement.concurrency()) < limit:
        notify(f"resources.concurrency is {limit}, but with {request} a trial only {room} can run.")
    return placement


def _describe(found: dict[Node, Inventory]) -> str:
    """Such as `2 nodes, 16 CPUs (AMD EPYC 7R32), 2 × NVIDIA A10G`."""
    processors = ", ".join(sorted({inventory.processor for inventory in found.values()}))
    cards = Counter(name for inventory in found.values() for name, _ in inventory.gpus)
    parts = [] if is_private() else [counted(len(found), "node")]
    parts.append(f"{counted(sum(node.shape.cpus for node in found), 'CPU')} ({processors})")
    return ", ".join(parts + [f"{count} × {name}" for name, count in cards.items()])


def gpu_part(
    space: Space, context: WorkerContext, found: dict[Node, Inventory], notify: Notify
) -> GpuPart:
    """Return a trial's part of a GPU, given the nodes that have GPUs by Ray's count."""
    hollow = [node for node, inventory in found.items() if not inventory.gpus]
    for node in hollow:
        notify(
            f"Node {node.name} declares {counted(node.shape.gpus, 'GPU')}, but torch finds no "
            "CUDA there, so its trials train on the CPU. Check its driver and its build of torch."
        )
    if space.resources.gpus_per_trial != "auto":
        return GpuPart(space.resources.gpus_per_trial)
    if hollow or not found:
        # On a cluster, the declaration still says which nodes are meant for trials.
        return GpuPart(0 if is_private() else 1)

    def share(fitting: int) -> float:
        return sizing.gpu_share(space.resources, [n.shape for n in found], fitting, space.run_cap)

    if share(fitting=2) == 1:
        return GpuPart(1)
    peak = _measure_peak(space, context, notify)
    if peak is None:
        return GpuPart(1)
    # Ray gives every trial the same share, on whichever GPU.
    least_free = min(free for inventory in found.values() for _, free in inventory.gpus)
    fitting = sizing.trials_in_gpu_memory(peak, least_free)
    notify(
        f"The largest configuration takes {peak / GIB:.1f} GiB of GPU memory, "
        f"so the {least_free / GIB:.0f} GiB free on the fullest GPU hold up to "
        f"{counted(fitting, 'trial')}."
    )
    return sizing.measured_part(share(fitting), peak, least_free)


def _peak_bytes(context: WorkerContext, configurations: list[Settings]) -> int:
    limit_resident_rows(gpu_share=0)  # images get only the memory that training leaves
    peak = 0
    for settings in configurations:
        # A few batches show the peak, and all the images would cost each backbone's features.
        sample = image_sample(context.dataset(), max(2 * settings.batch_size, _PROBED_IMAGES))
        peak = max(peak, probe(context.localise(settings), sample, context.data).peak_bytes)
        gc.collect()
        torch.cuda.empty_cache()
    return peak


def _largest(space: Space) -> list[Settings]:
    """Return the configurations to measure. Of many, those are each method's largest network."""
    configurations = [replace(each, head_epochs=0) for each in requirements.most_demanding(space)]
    if len(configurations) <= _MOST_PROBED:
        return configurations
    networks = {settings.backbone: settings for settings in configurations}
    sizes = {name: count_parameters(own, space.data.image_size) for name, own in networks.items()}

    def demand(settings: Settings) -> tuple[bool, int]:
        pixels = space.data.sized_for(settings).image_size ** 2
        return not settings.frozen_backbone, sizes[settings.backbone] * pixels

    return list({each.model: each for each in sorted(configurations, key=demand)}.values())


def _measure_peak(space: Space, context: WorkerContext, notify: Notify) -> int | None:
    """Return the GPU memory that the largest configuration takes, or None if it fails."""
    measure = ray.remote(num_gpus=1, max_calls=1)(_peak_bytes)
    call = measure.remote(context, _largest(space))
    try:
        return awaited(call, "a trial's GPU memory to be measured", notify)
    except InputError:
        raise
    except Exception as error:
        # Most often it ran out of memory. Smaller configurations may still train.
        cause = redact(f"{type(error).__name__}: {error}".splitlines()[0])
        notify(f"The largest configuration failed ({cause}), so each trial gets a whole GPU.")
        return None
