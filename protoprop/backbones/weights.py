"""Read weights without running any code that a file names, and check that they fit a network."""

import logging
import re
import warnings
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor

from protoprop.backbones.sources import weight_files
from protoprop.settings import Settings
from protoprop.support.errors import InputError

State = dict[str, Tensor]
Network = TypeVar("Network")

# Training scripts keep the model under one of these keys, beside its optimizer and its EMA.
_MODEL_KEYS = "state_dict", "model_state_dict", "model_state", "model", "net"
_MODULE_CONTAINERS = "_modules", "_parameters", "_buffers"
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
# No feature depends on these: heads, the token that pretraining masks with, and derived buffers.
_IRRELEVANT_KEYS = re.compile(
    r"^(head|fc|classifier|pre_logits|aux)"
    r"|(mask_token|num_batches_tracked|position_ids|relative_position_index|attn_mask)$",
    re.IGNORECASE,
)
_MAX_PREFIXES_TRIED = 8


class WeightMismatchError(InputError):
    """The weights do not fit the backbone's network."""


@contextmanager
def translate_load_errors(settings: Settings) -> Iterator[None]:
    """Turn a library's errors while it loads weights into one that tells the user what to do.

    Warnings are silenced meanwhile, as `check_keys` replaces the library's notes on unused tensors.

    Args:
        settings: The settings, whose `backbone` and `weights` the message names.

    Raises:
        WeightMismatchError: In place of any exception but an `InputError`.
    """
    disabled_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:  # The libraries' errors for a bad file share no base class.
        if settings.backbone_is_repository and settings.weights == "torchvision":
            weights_name = "the repository's weights"
            remedy = "Download or save it again."
        else:
            weights_name = settings.weights
            remedy = "Name weights of that architecture."
        raise WeightMismatchError(
            f"weights: {weights_name} do not fit backbone "
            f"{settings.backbone} ({' '.join(str(error).split())[:200]}). {remedy}"
        ) from None
    finally:
        logging.disable(disabled_level)


def check_keys(missing: Iterable[str], unused: Iterable[str]) -> None:
    """Check that loading weights left out no tensor on which the features depend.

    Args:
        missing: The names of the network's tensors that the file lacks.
        unused: The names of the file's tensors that belong inside the network, but match nothing.

    Raises:
        ValueError: If any of them affects the features. The message names the first.
    """
    for keys, message in (missing, "they have no {}"), (unused, "their {} is left over"):
        relevant = sorted(key for key in keys if not _IRRELEVANT_KEYS.search(key))
        if relevant:
            raise ValueError(message.format(relevant[0]))


def build_from_weights(build: Callable[[State], Network], path: Path) -> Network:
    """Build a network from saved weights, or from the one part of them that fits.

    If the whole does not fit, the tensors under each common prefix, such as `backbone.`, are tried.

    Args:
        build: A function that builds the network from tensors, or raises `WeightMismatchError`.
        path: The file or folder that holds the weights.

    Returns:
        The result of `build`.

    Raises:
        InputError: If the weights cannot be read, or if no part or several parts of them fit.
    """
    state = read_weights(path)
    rng_before = torch.get_rng_state()
    try:
        return build(state)
    except WeightMismatchError as error:
        failure = f"{error} Their names are such as {next(iter(state))[:80]!r}."

    # Try the prefixes under which much of the state lies, outer ones first.
    prefix_counts = Counter(name[: dot.end()] for name in state for dot in re.finditer(r"\.", name))
    fits: dict[str, tuple[Network, Tensor]] = {}
    for prefix, count in prefix_counts.most_common(_MAX_PREFIXES_TRIED):
        if count > len(state) / 5 and not prefix.startswith(tuple(fits)):
            torch.set_rng_state(rng_before)  # A seed gives the same model as from a plain file.
            part = {
                name.removeprefix(prefix): tensor
                for name, tensor in state.items()
                if name.startswith(prefix)
            }
            with suppress(WeightMismatchError):
                fits[prefix] = build(part), torch.get_rng_state()
    if not fits:
        raise InputError(failure)
    if len(fits) > 1:
        raise InputError(
            f"{path}: {' and '.join(fits)} each fit the backbone. Save one of them alone."
        )
    network, rng_after = next(iter(fits.values()))
    torch.set_rng_state(rng_after)
    return network


def read_weights(path: Path) -> State:
    """Read tensors from safetensors files or from a checkpoint that `torch.save` wrote.

    Args:
        path: A file, or a model's folder.

    Returns:
        The tensors by name, on the CPU. The names are without the prefixes that
        `DistributedDataParallel` and `torch.compile` add.

    Raises:
        InputError: If a file cannot be read, or holds no tensors.
    """
    files = [path]
    if path.is_dir():
        files = [file for file in weight_files(path) if file.suffix != ".json"]
    return {
        _WRAPPER_PREFIXES.sub("", name): tensor
        for file in files
        for name, tensor in _read_file(file).items()
    }


def _read_file(path: Path) -> State:
    remedy = "Give a safetensors file, or a state dict saved by torch.save with its defaults."
    try:
        with path.open("rb") as file:
            header = file.read(32)
        if header.startswith(b"version https://git-lfs"):
            remedy = "Fetch the file itself with `git lfs pull`, or download it from the hub."
            raise ValueError("it is a Git LFS pointer")
        is_safetensors = header[8:9] == b"{"  # Its JSON header follows a length of eight bytes.
        state = safetensors.torch.load_file(path) if is_safetensors else _read_checkpoint(path)
        if not state:
            raise ValueError("it holds no tensors")
        return state
    except Exception as error:  # Damaged files raise errors of every kind.
        # torch's own message advises to run the file's code. The cause is in the error behind it.
        cause = " ".join(str(error.__context__ or error).split())[:200]
        raise InputError(f"{path}: not readable as weights ({cause}). {remedy}") from None


class _ObjectStandIn:
    """This stands in for a class that a checkpoint names, such as that of a script's arguments."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()  # torch can add both items and attributes to it.


class _SequenceStandIn(list[Any]):
    """This stands in for the NumPy objects and the deques that a checkpoint holds."""

    def __init__(self, *_: object) -> None:
        pass

    __setstate__ = __init__


def _read_checkpoint(path: Path) -> State:
    """Return the model's tensors from a pickled checkpoint, with stand-ins for its classes."""
    class_names = ["argparse.Namespace"]
    if zipfile.is_zipfile(path):  # torch.save has written zip files since version 1.6.
        class_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: Any = [
        (_SequenceStandIn if re.match("numpy|.*deque$", name) else _ObjectStandIn, name)
        for name in class_names
    ]
    with torch.serialization.safe_globals(stand_ins), path.open("rb") as file:
        saved = torch.load(file, map_location="cpu", weights_only=True)
    usual_entries = [saved.get(key) for key in _MODEL_KEYS] if isinstance(saved, dict) else []
    for candidate in *usual_entries, saved:
        state = dict(_named_tensors(candidate, prefix="", visited=set()))
        if state:
            return state
    return {}


def _named_tensors(saved: object, prefix: str, visited: set[int]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in nested containers, with dotted names as a state dict would have them."""
    if isinstance(saved, Tensor):
        yield prefix.removesuffix("."), saved.detach()
    elif isinstance(saved, dict | list | tuple) and id(saved) not in visited:
        visited.add(id(saved))
        items = saved if isinstance(saved, dict) else dict(enumerate(saved))
        # A stand-in for an object holds its content as attributes.
        for key, item in (items or getattr(saved, "__dict__", {})).items():
            item_prefix = prefix if key in _MODULE_CONTAINERS else f"{prefix}{key}."
            yield from _named_tensors(item, item_prefix, visited)
