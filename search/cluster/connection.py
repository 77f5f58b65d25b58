"""Starts a private Ray, or joins the cluster that the user named."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from search.cluster.driver import logging_to
from search.cluster.joining import joined
from search.cluster.local import private_ray
from search.cluster.target import cluster_address


@contextmanager
def connect(address: str | None, logs: Path) -> Iterator[None]:
    """Ray's messages go under `logs`. Enter it on the main thread: a private Ray ends with it."""
    target = cluster_address(address)
    with logging_to(logs / "ray.log"), joined(target) if target else private_ray(logs.absolute()):
        yield
