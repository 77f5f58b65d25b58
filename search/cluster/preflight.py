"""Finds what would make trials fail on a node, and says which node, before any trial starts."""

import platform
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import ray
import torch
from ray.exceptions import NodeDiedError, TaskUnschedulableError

from protoprop.support.devices import gpu_problem
from protoprop.support.errors import InputError
from search.cluster.nodes import Node, awaited, pinned_to
from search.cluster.ray_internals import is_private
from search.cluster.staging import is_copy
from search.cluster.target import HIDE_GPUS
from search.cluster.worker_context import WorkerContext
from search.privacy import redact
from search.state.records import StoredFile
from search.state.store import DamagedFileError, Store

Notify = Callable[[str], None]

_INSTALL = "Install the project there, and whatever your method imports, as on this machine."


@dataclass(frozen=True)
class Inventory:
    """gpus: the name and the free bytes of each that torch can use. copy: of the data, if any."""

    processor: str
    torch: str
    gpus: tuple[tuple[str, int], ...] = ()
    copy: Path | None = None


def check_nodes(
    nodes: Sequence[Node],
    context: WorkerContext,
    modules: Sequence[str],
    with_gpus: bool,
    storage: Store | None,
    notify: Notify,
) -> dict[Node, Inventory]:
    """modules: those that trials import late. storage: what all must read and write, if any."""
    with ExitStack() as stack:
        marker = stack.enter_context(_marker_in(storage)) if storage else None
        if is_private() and not with_gpus:
            return {nodes[0]: Inventory(_processor(), _torch_release())}
        variables = {"env_vars": {HIDE_GPUS: "0"}} if with_gpus else {}
        # The worker exits after the call, and so gives back its CUDA context.
        task = ray.remote(max_calls=1, runtime_env=variables)(_inspect)
        calls = {
            node: task.options(**pinned_to(node.id)).remote(context, modules, with_gpus, marker)
            for node in nodes
        }
        found = {node: _answer(node, call, notify) for node, call in calls.items()}
    return {node: inventory for node, inventory in found.items() if inventory}


@contextmanager
def _marker_in(store: Store) -> Iterator[StoredFile]:
    name = f"preflight-{uuid.uuid4().hex}"
    with store.checking():
        marker = store.put(name, name.encode())
    try:
        yield marker
    finally:
        with suppress(OSError):
            store.delete(name)


def _answer(node: Node, call: ray.ObjectRef, notify: Notify) -> Inventory | None:
    try:
        found: Inventory = awaited(call, f"node {node.name} to find or copy the data", notify)
    except (NodeDiedError, TaskUnschedulableError):
        notify(f"Node {node.name} was lost while it was being checked.")
        return None
    except InputError as error:
        raise InputError(redact(f"node {node.name} {error}")) from None
    except Exception as error:  # it could not even import this module
        cause = str(error).strip().rpartition("\n")[2]
        raise InputError(redact(f"node {node.name} cannot train: {cause}. {_INSTALL}")) from None
    if found.copy:
        notify(f"Node {node.name} uses a copy of the data, in {found.copy}.")
    if found.torch != (ours := _torch_release()):
        notify(f"Node {node.name} has torch {found.torch}, not {ours}, so its results may differ.")
    return found


def _inspect(
    context: WorkerContext, modules: Sequence[str], with_gpus: bool, marker: StoredFile | None
) -> Inventory:
    """Runs on the node. An error's message follows the node's name."""
    if missing := [name for name in modules if not find_spec(name)]:
        raise InputError(f"lacks {', '.join(missing)}. {_INSTALL}")
    try:
        if marker:  # reading comes first: a write would make a folder where a mount is missing
            context.store.put(marker.name, context.store.get(marker))
    except (OSError, DamagedFileError, InputError) as error:
        raise InputError(
            f"cannot use checkpoints.storage: {error}. Mount it or give credentials there, or "
            "remove the key to go through the head."
        ) from None
    try:
        root = context.dataset().train.root
    except (OSError, DamagedFileError, InputError) as error:
        raise InputError(
            f"cannot find or copy the data ({context.data.root}): {str(error).rstrip('.')}. "
            "Put the data at that path, or point PROTOPROP_CACHE there at a folder with room."
        ) from None
    gpus = tuple(_gpus()) if with_gpus else ()
    return Inventory(_processor(), _torch_release(), gpus, root if is_copy(root) else None)


def _gpus() -> Iterator[tuple[str, int]]:
    if not torch.cuda.is_available():
        _refuse_unusable_gpu()
        return
    for index in range(torch.cuda.device_count()):
        free = 0
        with suppress(RuntimeError), torch.cuda.device(index):  # it may be too full to answer
            _refuse_unusable_gpu()
            free, _ = torch.cuda.mem_get_info()
        yield torch.cuda.get_device_name(index), free


def _refuse_unusable_gpu() -> None:
    if problem := gpu_problem():
        raise InputError(f"cannot train: {problem}")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: *(.+)", info.read_text() if info.exists() else "")
    return named[1].strip() if named else platform.machine()


def _torch_release() -> str:
    return str(torch.__version__).partition("+")[0]
