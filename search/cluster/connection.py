"""Starts a private Ray, or joins the cluster that the user named."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from search.cluster.driver import logging_to
from search.cluster.joining import joined
from search.cluster.local import private_ray
from search.cluster.target import cluster_address


@contextmanager
def connect(address: str | None, logs: Path) -> Iterator[None]:
    """Ray's messages go under `logs`. Enter it on the main thread: a private Ray ends with it.

    Add no environment variable inside it. glibc then moves the environment, and one of gRPC's
    threads that is reading it segfaults (ray-project/ray#61281). Changing a value is safe.
    """
    target = cluster_address(address)
    _add_libraries_variables()
    with logging_to(logs / "ray.log"), joined(target) if target else private_ray(logs.absolute()):
        yield


def _add_libraries_variables() -> None:
    os.environ.setdefault("PYTHONBREAKPOINT", "")  # `ray.init` sets it; empty means unset
    import_module("torch._dynamo")  # torchvision imports it, and it sets TORCHINDUCTOR_CACHE_DIR
