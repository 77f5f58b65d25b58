"""Finds the hosts, which are the nodes that can run a trial, and waits until there is one."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import ray

from protoprop.support.devices import training_device
from protoprop.support.errors import InputError
from search.cluster.connection import connect
from search.cluster.nodes import Node, WorkerPool, live_nodes, unknown_worker_may_join, worker_pools
from search.cluster.ray_internals import cluster_age, is_private
from search.cluster.sizing import NodeShape, ResourceRequest, describe_resources
from search.errors import interruptible
from search.space.sections import Resources

# For so long after its start, a head with no worker is taken to be waiting for its workers.
_FORMING_MINUTES = 3
_POLL_SECONDS = 0.25


def minimum_request(
    resources: Resources, nodes: Sequence[Node], pools: Sequence[WorkerPool] = ()
) -> ResourceRequest:
    """Return the least that a node must have to run a trial.

    Args:
        resources: The space's `resources` section.
        nodes: The live nodes.
        pools: The workers that an autoscaler may start.

    Returns:
        What `resources` asks for. There, `auto` counts as one CPU, and as one GPU if any node or
        pool has both CPUs and GPUs.
    """
    cpus = 1 if resources.cpus_per_trial == "auto" else resources.cpus_per_trial
    if resources.gpus_per_trial != "auto":
        return ResourceRequest(cpus, resources.gpus_per_trial)
    shapes = _known_shapes(nodes, pools).values()
    has_gpus = any(shape.cpus and shape.gpus for shape in shapes)
    return ResourceRequest(cpus, 1 if has_gpus else 0)


def await_hosts(
    resources: Resources, pools: Sequence[WorkerPool], notify: Callable[[str], None]
) -> tuple[ResourceRequest, list[Node]]:
    """Wait until some node can run a trial, and ask the autoscaler for one if there is none.

    Ctrl-C and SIGTERM end the wait.

    Args:
        resources: The space's `resources` section.
        pools: The workers that an autoscaler may start.
        notify: Is told what the wait is for.

    Returns:
        The least that a trial needs, and the nodes that have it.

    Raises:
        InputError: No node has it, and none that has is expected.
    """
    _refuse_broken_local_gpu(resources)
    announced = None
    placeholder_task = None
    with interruptible(at_once=False) as check_signals:
        while True:
            nodes = live_nodes()
            minimum = minimum_request(resources, nodes, pools)
            hosts = [node for node in nodes if minimum.slots(node.shape)]
            if hosts and not _expects_gpus(resources, minimum, nodes):
                break
            if hosts:
                reason = (
                    f"The cluster is new and has no GPU yet. Waiting up to {_FORMING_MINUTES} "
                    "minutes for a worker to join; resources.gpus_per_trial: 0 would not wait."
                )
            else:
                _refuse_impossible(minimum, nodes, pools)
                reason = f"Waiting for the cluster to start a node with {minimum}."
                if not placeholder_task:
                    placeholder_task = _ask_autoscaler_for(minimum)
            if reason != announced:
                notify(reason)
                announced = reason
            check_signals()
            time.sleep(_POLL_SECONDS)
    if placeholder_task:
        ray.cancel(placeholder_task)
    return minimum, hosts


def is_node_of_gpu_cluster(logs: Path) -> bool:
    """Return whether `--address auto` would join a cluster that has GPUs, or may start some.

    It joins that cluster for a moment to find out.

    Args:
        logs: The folder for Ray's messages.

    Returns:
        False also if no cluster can be joined from this machine.
    """
    # What it finds may be another search's private Ray, which refuses it.
    with suppress(InputError), connect("auto", logs):
        return minimum_request(Resources(), live_nodes(), worker_pools()).gpus > 0
    return False


def _known_shapes(nodes: Sequence[Node], pools: Sequence[WorkerPool]) -> dict[str, NodeShape]:
    """Return the resources of each live node and each pool, by a name for messages."""
    running = {f"node {node.name}": node.shape for node in nodes}
    return running | {f"node type {pool.name}": pool.shape for pool in pools if pool.shape}


def _is_head_alone(nodes: Sequence[Node]) -> bool:
    return not is_private() and all(node.head for node in nodes)


def _is_forming(nodes: Sequence[Node]) -> bool:
    """Return whether the cluster is so new that its first workers may still be on their way."""
    # A head in another time zone may seem to start in the future.
    return _is_head_alone(nodes) and 0 <= cluster_age() < 60 * _FORMING_MINUTES


def _expects_gpus(resources: Resources, minimum: ResourceRequest, nodes: Sequence[Node]) -> bool:
    """Return whether the cluster has no GPU yet, but is so new that one is worth waiting for."""
    return resources.gpus_per_trial == "auto" and not minimum.gpus and _is_forming(nodes)


def _ask_autoscaler_for(request: ResourceRequest) -> ray.ObjectRef:
    """Submit an empty task, since an autoscaler starts nodes only for work that is waiting."""
    return ray.remote(num_cpus=request.cpus, num_gpus=request.gpus)(lambda: None).remote()


def _refuse_impossible(
    request: ResourceRequest, nodes: Sequence[Node], pools: Sequence[WorkerPool]
) -> None:
    """Raise `InputError` for a request that Ray would wait on for ever."""
    shapes = _known_shapes(nodes, pools)
    if any(map(request.slots, shapes.values())) or unknown_worker_may_join(nodes, pools):
        return
    # Without an autoscaler, workers are started by hand. A head with no CPUs is meant to get some.
    head_takes_no_work = _is_head_alone(nodes) and not nodes[0].shape.cpus
    if not pools and (head_takes_no_work or _is_forming(nodes)):
        return
    available = "; ".join(
        f"{name} has {describe_resources(shape.cpus, shape.gpus)}" for name, shape in shapes.items()
    )
    raise InputError(
        f"resources: no node can give a trial {request}: {available}. "
        "Lower resources.cpus_per_trial or resources.gpus_per_trial, or add a larger node."
    )


def _refuse_broken_local_gpu(resources: Resources) -> None:
    """Raise if this machine has a GPU with a broken driver, which Ray would count as none."""
    ray_sees_no_gpu = is_private() and not any(node.shape.gpus for node in live_nodes())
    if ray_sees_no_gpu and resources.gpus_per_trial != 0 and any(Path("/dev").glob("nvidia[0-9]*")):
        training_device()  # It raises an error that says what is wrong with the GPU.
