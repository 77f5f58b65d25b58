"""Which nodes can run a search's work, and the wait until there is one."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import ray

from protoprop.support.devices import training_device
from protoprop.support.errors import InputError
from search.cluster.connection import connect
from search.cluster.nodes import Node, Pool, live_nodes, may_surprise, worker_pools
from search.cluster.ray_internals import cluster_age, is_private
from search.cluster.sizing import NodeShape, ResourceRequest, amounts
from search.errors import interruptible
from search.space.sections import Resources

# For so long after its start, a head with no worker is taken to be waiting for its workers.
_FORMING_MINUTES = 3
_POLL_SECONDS = 0.25


def least_request(
    wanted: Resources, nodes: Sequence[Node], pools: Sequence[Pool] = ()
) -> ResourceRequest:
    """Return what a node must have to be of use. With `auto`, that is a GPU if any has one."""
    cpus = 1 if wanted.cpus_per_trial == "auto" else wanted.cpus_per_trial
    if wanted.gpus_per_trial != "auto":
        return ResourceRequest(cpus, wanted.gpus_per_trial)
    offers = _offers(nodes, pools).values()
    return ResourceRequest(cpus, 1 if any(shape.cpus and shape.gpus for shape in offers) else 0)


def await_hosts(
    wanted: Resources, pools: Sequence[Pool], notify: Callable[[str], None]
) -> tuple[ResourceRequest, list[Node]]:
    """Wait until some node can run a trial. Ctrl-C and SIGTERM end the wait.

    Args:
        wanted: The space's `resources`.
        pools: The workers that an autoscaler may start.
        notify: Is told what the wait is for.

    Returns:
        The least that a trial needs, and the nodes that have it.

    Raises:
        InputError: No node has it, and none that has is expected.
    """
    _refuse_broken_local_gpu(wanted)
    announced, demand = None, None
    with interruptible(at_once=False) as check_signals:
        while True:
            nodes = live_nodes()
            least = least_request(wanted, nodes, pools)
            hosts = [node for node in nodes if least.slots(node.shape)]
            if hosts and not _expects_gpus(wanted, least, nodes):
                break
            if hosts:
                reason = (
                    f"The cluster is new and has no GPU yet. Waiting up to {_FORMING_MINUTES} "
                    "minutes for a worker to join; resources.gpus_per_trial: 0 would not wait."
                )
            else:
                _refuse_impossible(least, nodes, pools)
                reason = f"Waiting for the cluster to start a node with {least}."
                demand = demand or _ask_autoscaler_for(least)
            if reason != announced:
                notify(reason)
                announced = reason
            check_signals()
            time.sleep(_POLL_SECONDS)
    if demand:
        ray.cancel(demand)
    return least, hosts


def is_node_of_gpu_cluster(logs: Path) -> bool:
    """Return whether `--address auto` would join a cluster that has GPUs, or may start some."""
    with suppress(InputError), connect("auto", logs):  # what it finds may be another search's Ray
        return least_request(Resources(), live_nodes(), worker_pools()).gpus > 0
    return False


def _offers(nodes: Sequence[Node], pools: Sequence[Pool]) -> dict[str, NodeShape]:
    running = {f"node {node.name}": node.shape for node in nodes}
    return running | {f"node type {pool.name}": pool.shape for pool in pools if pool.shape}


def _is_head_alone(nodes: Sequence[Node]) -> bool:
    return not is_private() and all(node.head for node in nodes)


def _is_forming(nodes: Sequence[Node]) -> bool:
    # A head in another time zone may seem to start in the future.
    return _is_head_alone(nodes) and 0 <= cluster_age() < 60 * _FORMING_MINUTES


def _expects_gpus(wanted: Resources, least: ResourceRequest, nodes: Sequence[Node]) -> bool:
    return wanted.gpus_per_trial == "auto" and not least.gpus and _is_forming(nodes)


def _ask_autoscaler_for(least: ResourceRequest) -> ray.ObjectRef:
    """Submit an empty task, since an autoscaler starts nodes only for work that is waiting."""
    return ray.remote(num_cpus=least.cpus, num_gpus=least.gpus)(lambda: None).remote()


def _refuse_impossible(
    least: ResourceRequest, nodes: Sequence[Node], pools: Sequence[Pool]
) -> None:
    """Refuse a request for which Ray would wait for ever."""
    offers = _offers(nodes, pools)
    if any(map(least.slots, offers.values())) or may_surprise(nodes, pools):
        return
    # Without an autoscaler, workers are started by hand. A head with no CPUs is made to have some.
    head_takes_no_work = _is_head_alone(nodes) and not nodes[0].shape.cpus
    if not pools and (head_takes_no_work or _is_forming(nodes)):
        return
    have = "; ".join(f"{name} has {amounts(s.cpus, s.gpus)}" for name, s in offers.items())
    raise InputError(
        f"resources: no node can give a trial {least}: {have}. "
        "Lower resources.cpus_per_trial or resources.gpus_per_trial, or add a larger node."
    )


def _refuse_broken_local_gpu(wanted: Resources) -> None:
    """Raise if this machine has a GPU with a broken driver, which Ray would count as none."""
    uncounted = is_private() and not any(node.shape.gpus for node in live_nodes())
    if uncounted and wanted.gpus_per_trial != 0 and any(Path("/dev").glob("nvidia[0-9]*")):
        training_device()
