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
from search.cluster.nodes import Node, await_result, pinned_to
from search.cluster.ray_internals import is_private
from search.cluster.staging import is_staged_copy
from search.cluster.target import HIDE_GPUS
from search.cluster.worker_context import WorkerContext
from search.privacy import redact
from search.state.records import StoredFile
from search.state.store import DamagedFileError, Store

Notify = Callable[[str], None]

_INSTALL = "Install the project there, and whatever your method imports, as on this machine."


@dataclass(frozen=True)
class NodeInventory:
    """What the preflight check found on one node.

    Args:
        processor: The model name of its CPU.
        torch: Its release of torch, without a suffix such as `+cpu`.
        gpus: The name and the free bytes of each GPU that torch can use there.
        data_copy: The folder of its staged copy of the images, or None if it reads the originals.
    """

    processor: str
    torch: str
    gpus: tuple[tuple[str, int], ...] = ()
    data_copy: Path | None = None


def check_nodes(
    nodes: Sequence[Node],
    context: WorkerContext,
    modules: Sequence[str],
    with_gpus: bool,
    shared_store: Store | None,
    notify: Notify,
) -> dict[Node, NodeInventory]:
    """Check on all nodes at once that trials can run there, and copy the data to any that lack it.

    Args:
        nodes: The nodes to check.
        context: The data and files that trials need.
        modules: The modules that trials import only once they train, and that must be installed.
        with_gpus: Whether to check and list the nodes' GPUs too.
        shared_store: The checkpoint store, if every node must read and write it directly.
        notify: Is told of copies of the data, other versions of torch, lost nodes and long waits.

    Returns:
        What was found on each node. A node that died during the check is left out.

    Raises:
        InputError: A node lacks a module, or cannot use the store, the data or its GPU. The message
            names the node.
    """
    with ExitStack() as stack:
        marker = stack.enter_context(_marker_file(shared_store)) if shared_store else None
        if is_private() and not with_gpus:
            return {nodes[0]: NodeInventory(_processor_name(), _torch_release())}
        # The task reserves no GPU, but must see them all.
        runtime_environment = {"env_vars": {HIDE_GPUS: "0"}} if with_gpus else {}
        # The worker exits after the call, and so gives back its CUDA context.
        task = ray.remote(max_calls=1, runtime_env=runtime_environment)(_inspect_this_node)
        calls = {
            node: task.options(**pinned_to(node.id)).remote(context, modules, with_gpus, marker)
            for node in nodes
        }
        inventories = {node: _await_inventory(node, call, notify) for node, call in calls.items()}
    return {node: inventory for node, inventory in inventories.items() if inventory}


@contextmanager
def _marker_file(store: Store) -> Iterator[StoredFile]:
    """Yield a temporary file in the store, which each node must be able to read and write."""
    name = f"preflight-{uuid.uuid4().hex}"
    with store.translate_os_errors():
        marker = store.put(name, name.encode())
    try:
        yield marker
    finally:
        with suppress(OSError):
            store.delete(name)


def _await_inventory(node: Node, call: ray.ObjectRef, notify: Notify) -> NodeInventory | None:
    """Return the result of a node's check, or None if the node was lost meanwhile."""
    try:
        inventory: NodeInventory = await_result(
            call, f"node {node.name} to find or copy the data", notify
        )
    except (NodeDiedError, TaskUnschedulableError):
        notify(f"Node {node.name} was lost while it was being checked.")
        return None
    except InputError as error:
        raise InputError(redact(f"node {node.name} {error}")) from None
    except Exception as error:  # The node could not even import this module.
        cause = str(error).strip().rpartition("\n")[2]
        raise InputError(redact(f"node {node.name} cannot train: {cause}. {_INSTALL}")) from None
    if inventory.data_copy:
        notify(f"Node {node.name} uses a copy of the data, in {inventory.data_copy}.")
    driver_torch = _torch_release()
    if inventory.torch != driver_torch:
        notify(
            f"Node {node.name} has torch {inventory.torch}, not {driver_torch}, so its results "
            "may differ."
        )
    return inventory


def _inspect_this_node(
    context: WorkerContext, modules: Sequence[str], with_gpus: bool, marker: StoredFile | None
) -> NodeInventory:
    """Check the node that this runs on. The driver puts its name before an error's message."""
    missing = [name for name in modules if not find_spec(name)]
    if missing:
        raise InputError(f"lacks {', '.join(missing)}. {_INSTALL}")
    try:
        if marker:  # Reading comes first, as a write would make a folder where a mount is missing.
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
    return NodeInventory(
        processor=_processor_name(),
        torch=_torch_release(),
        gpus=gpus,
        data_copy=root if is_staged_copy(root) else None,
    )


def _gpus() -> Iterator[tuple[str, int]]:
    """Yield the name and the free bytes of each GPU, and raise `InputError` at an unusable one."""
    if not torch.cuda.is_available():
        _refuse_unusable_gpu()
        return
    for index in range(torch.cuda.device_count()):
        free_bytes = 0
        with suppress(RuntimeError), torch.cuda.device(index):  # It may be too full to answer.
            _refuse_unusable_gpu()
            free_bytes, _ = torch.cuda.mem_get_info()
        yield torch.cuda.get_device_name(index), free_bytes


def _refuse_unusable_gpu() -> None:
    problem = gpu_problem()
    if problem:
        raise InputError(f"cannot train: {problem}")


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: *(.+)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return match[1].strip() if match else platform.machine()


def _torch_release() -> str:
    return str(torch.__version__).partition("+")[0]
