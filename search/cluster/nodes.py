"""The nodes that a cluster has and those that it may yet get, and calls to them."""

import math
import os
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from ruamel.yaml import YAML

from search.cluster.sizing import NodeShape, ResourceRequest
from search.errors import interruptible

_KUBERAY_VARIABLE = "RAY_USAGE_STATS_KUBERAY_IN_USE"
_SECONDS_BEFORE_NOTICE = 20
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Node:
    """A live machine of the cluster.

    Args:
        id: Ray's id for it.
        name: Its host name and address, for messages.
        shape: Its CPUs, GPUs and memory.
        head: Whether it is the cluster's head.
    """

    id: str
    name: str
    shape: NodeShape
    head: bool = False


@dataclass(frozen=True)
class WorkerPool:
    """A type of worker node that an autoscaler may start.

    Args:
        name: The node type's name in the cluster's configuration.
        shape: The resources of one such node, or None if only a running one would tell.
        max_workers: How many of them there may be. It is infinite if there is no known limit.
    """

    name: str
    shape: NodeShape | None
    max_workers: float


def live_nodes() -> list[Node]:
    """Return the nodes that are alive now, in the Ray that this process is connected to."""
    return [
        Node(
            id=node["NodeID"],
            name=f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})",
            shape=_without_apple_gpu(NodeShape.from_ray(node["Resources"])),
            head="node:__internal_head__" in node["Resources"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def _without_apple_gpu(shape: NodeShape) -> NodeShape:
    """Leave out Apple silicon's GPU, which Ray counts and which we do not train on."""
    return replace(shape, gpus=0) if platform.system() == "Darwin" else shape


def pinned_to(node_id: str) -> dict[str, Any]:
    """Return the options that make Ray run a task or an actor on one node.

    Args:
        node_id: Ray's id for the node.

    Returns:
        Keyword arguments for `.options`. They reserve no CPU, so the work waits for no trial.
    """
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


def get_result(call: ray.ObjectRef) -> Any:
    """Return a remote call's result as `ray.get` does, but raise the call's own error.

    Ray's wrapper of the error loses its errno, and adds a traceback to its message.

    Args:
        call: The reference that the remote call returned.

    Returns:
        The call's return value.
    """
    try:
        return ray.get(call)
    except RayTaskError as error:
        raise error.cause from None


def wait_for(call: Any, seconds: float = math.inf) -> bool:
    """Wait on the driver until a remote call has its next result, without fetching that.

    Ray swallows an exception from a signal handler, so signals are looked for between short waits.

    Args:
        call: The reference, or the generator of references, that the remote call returned.
        seconds: How long to wait at most.

    Returns:
        Whether the result came in time.

    Raises:
        Interrupted: A signal has asked the process to end.
    """
    deadline = time.monotonic() + seconds
    with interruptible(at_once=False) as check_signals:
        while not ray.wait([call], timeout=_POLL_SECONDS, fetch_local=False)[0]:
            check_signals()
            if time.monotonic() > deadline:
                return False
    return True


def await_result(call: ray.ObjectRef, description: str, notify: Callable[[str], None]) -> Any:
    """Wait for a remote call's result, and tell the user what the wait is for if it is long.

    Args:
        call: The reference that the remote call returned.
        description: The words that follow "Waiting for" in the message.
        notify: Shows the message.

    Returns:
        The call's return value. If the call failed, its own error is raised.
    """
    if not wait_for(call, _SECONDS_BEFORE_NOTICE):
        notify(f"Waiting for {description}.")
        wait_for(call)
    return get_result(call)


def worker_pools() -> list[WorkerPool]:
    """Find the types of worker that the cluster's autoscaler may start.

    Ray does not publish them, but `ray up` leaves its configuration in the head's home folder.

    Returns:
        The pools, or none if there is no such file. KubeRay counts as one pool of unknown shape and
        size.
    """
    if _KUBERAY_VARIABLE in os.environ:
        return [WorkerPool("KubeRay", None, math.inf)]
    path = Path.home() / "ray_bootstrap_config.yaml"
    if not path.is_file():
        return []
    config = YAML(typ="safe").load(path) or {}
    pools = []
    for name, node_type in config.get("available_node_types", {}).items():
        resources = node_type.get("resources") or {}
        limit = min(node_type.get("max_workers", math.inf), config.get("max_workers", math.inf))
        if limit > 0:
            shape = NodeShape.from_ray(resources) if "CPU" in resources else None
            pools.append(WorkerPool(name, shape, limit))
    return pools


def trials_to_submit(
    request: ResourceRequest, nodes: Sequence[Node], pools: Sequence[WorkerPool]
) -> int:
    """Return how many trials to submit to the cluster at once.

    Args:
        request: What each trial gets.
        nodes: The live nodes.
        pools: The workers that an autoscaler may start.

    Returns:
        The number that fit now, plus those that should wait so that an autoscaler adds nodes. No
        more wait than run, because a configuration that is sampled early learns from fewer results.
        If none can run yet, one may wait.
    """
    live_slots = sum(request.slots(node.shape) for node in nodes)
    live_worker_slots = sum(request.slots(node.shape) for node in nodes if not node.head)
    pool_slots: float = 0
    for pool in pools:
        slots_per_node = request.slots(pool.shape) if pool.shape else 0
        if slots_per_node:  # The pool's size may be infinite, which times 0 is NaN.
            pool_slots += pool.max_workers * slots_per_node
    unknown_slots = 1 if unknown_worker_may_join(nodes, pools) else 0
    future_slots = max(pool_slots - live_worker_slots, unknown_slots)
    return live_slots + int(min(future_slots, max(live_slots, 1)))


def unknown_worker_may_join(nodes: Sequence[Node], pools: Sequence[WorkerPool]) -> bool:
    """Return whether the autoscaler may still start a worker whose resources are not known.

    Args:
        nodes: The live nodes.
        pools: The workers that an autoscaler may start.

    Returns:
        True if there are fewer live workers than the pools of unknown shape allow.
    """
    allowed = sum(pool.max_workers for pool in pools if pool.shape is None)
    live_workers = sum(not node.head for node in nodes)
    return live_workers < allowed
