"""The nodes that a cluster has, and those that it may yet get."""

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

_KUBERAY = "RAY_USAGE_STATS_KUBERAY_IN_USE"
_PATIENCE_SECONDS, _POLL_SECONDS = 20, 0.25


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    shape: NodeShape
    head: bool = False


@dataclass(frozen=True)
class Pool:
    """Workers that an autoscaler may start. shape: None where only a running one would tell."""

    name: str
    shape: NodeShape | None
    most: float


def live_nodes() -> list[Node]:
    return [
        Node(
            node["NodeID"],
            f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})",
            _usable(NodeShape.of(node["Resources"])),
            head="node:__internal_head__" in node["Resources"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def _usable(shape: NodeShape) -> NodeShape:
    """Leave out Apple silicon's GPU, which Ray counts and which we do not train on."""
    return replace(shape, gpus=0) if platform.system() == "Darwin" else shape


def pinned_to(node_id: str) -> dict[str, Any]:
    """Options for a task or actor on one node, which then waits for no trial to end."""
    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


def result(call: ray.ObjectRef) -> Any:
    """`ray.get`, raising the call's own error: Ray's wrapper loses errno and adds a traceback."""
    try:
        return ray.get(call)
    except RayTaskError as error:
        raise error.cause from None


def wait_for(call: Any, seconds: float = math.inf) -> bool:
    """Wait on the driver for a call's next result, and return whether it came in time.

    Ray swallows an exception from a signal handler, so signals are looked for between short waits.
    """
    deadline = time.monotonic() + seconds
    with interruptible(at_once=False) as check_signals:
        while not ray.wait([call], timeout=_POLL_SECONDS, fetch_local=False)[0]:
            check_signals()
            if time.monotonic() > deadline:
                return False
    return True


def awaited(call: ray.ObjectRef, what: str, notify: Callable[[str], None]) -> Any:
    """Return the call's result, and say what we wait for if that takes long."""
    if not wait_for(call, _PATIENCE_SECONDS):
        notify(f"Waiting for {what}.")
        wait_for(call)
    return result(call)


def worker_pools() -> list[Pool]:
    """Ray does not publish its autoscaler's node types, but `ray up` leaves them on the head."""
    if _KUBERAY in os.environ:
        return [Pool("KubeRay", None, math.inf)]
    path = Path.home() / "ray_bootstrap_config.yaml"
    config = (YAML(typ="safe").load(path) if path.is_file() else None) or {}
    pools = []
    for name, kind in config.get("available_node_types", {}).items():
        resources = kind.get("resources") or {}
        most = min(kind.get("max_workers", math.inf), config.get("max_workers", math.inf))
        if most > 0:
            pools.append(Pool(name, NodeShape.of(resources) if "CPU" in resources else None, most))
    return pools


def capacity(request: ResourceRequest, nodes: Sequence[Node], pools: Sequence[Pool]) -> int:
    """The trials that fit now, plus those that should wait so that an autoscaler adds nodes.

    No more wait than run, because a configuration that is drawn early learns from fewer results.
    """
    running = sum(request.slots(node.shape) for node in nodes)
    workers = [node.shape for node in nodes if not node.head]
    known = sum(p.most * slots for p in pools if p.shape and (slots := request.slots(p.shape)))
    room = max(known - sum(map(request.slots, workers)), int(may_surprise(nodes, pools)))
    return running + int(min(room, max(running, 1)))


def may_surprise(nodes: Sequence[Node], pools: Sequence[Pool]) -> bool:
    """Whether a worker of unknown shape may still join."""
    unknown = sum(pool.most for pool in pools if pool.shape is None)
    return sum(not node.head for node in nodes) < unknown
