"""Decides what each trial gets, and makes sure that the nodes can give it."""

from collections.abc import Callable
from dataclasses import dataclass

import ray

from protoprop.data import Dataset
from search.checkpoints import Store
from search.cluster import demands, sizing
from search.cluster.sites import Site
from search.space import Space


@dataclass(frozen=True)
class Placement:
    resources: dict[str, float]
    threads: int
    hardware: str
    site: Site
    slots: int

    def concurrency(self) -> int:
        return self.slots


def prepare(
    space: Space, dataset: Dataset, fingerprint: str, store: Store, notify: Callable[[str], None]
) -> Placement:
    have = ray.cluster_resources()
    node = sizing.Shape(have["CPU"], 0, have["memory"])
    request = sizing.request(space.resources, [node], 0, demands.main_memory(space, False))
    files = demands.weight_files(space), demands.word_vector_files(space, dataset.vocabulary)
    site = Site(store, space.data, fingerprint, *files)
    slots, cap = request.slots(node), space.resources.concurrency
    slots = slots if cap == "auto" else min(slots, cap)
    resources = {"CPU": request.cpus, "GPU": request.gpus}
    return Placement(resources, int(request.cpus), sizing.amounts(node.cpus, 0), site, slots)
