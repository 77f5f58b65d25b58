"""Reading weights, without running anything that a file names, and checking that they fit."""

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

# Where scripts keep the model, beside its optimizer and its moving average.
_MODEL_KEYS = "state_dict", "model_state_dict", "model_state", "model", "net"
_MODULE_PARTS = "_modules", "_parameters", "_buffers"
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
# What no feature depends on: heads, the token that pretraining masks with, and derived buffers.
_IDLE = re.compile(
    r"^(head|fc|classifier|pre_logits|aux)"
    r"|(mask_token|num_batches_tracked|position_ids|relative_position_index|attn_mask)$",
    re.IGNORECASE,
)
_MOST_PARTS = 8


class WeightMismatchError(InputError):
    pass


@contextmanager
def translate_load_errors(settings: Settings) -> Iterator[None]:
    """Around a library's loading, whose notes on unused tensors `check_keys` replaces."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:  # the libraries' errors for a bad file share no base class
        own = settings.from_repository and settings.weights == "torchvision"
        raise WeightMismatchError(
            f"weights: {'its own' if own else settings.weights} do not fit backbone "
            f"{settings.backbone} ({' '.join(str(error).split())[:200]}). "
            + ("Download or save it again." if own else "Name weights of that architecture.")
        ) from None
    finally:
        logging.disable(disabled)


def check_keys(missing: Iterable[str], unused: Iterable[str]) -> None:
    """unused: those of a file's tensors that belong inside the network, and found no place."""
    for keys, fault in (missing, "they have no {}"), (unused, "their {} is left over"):
        if found := sorted(key for key in keys if not _IDLE.search(key)):
            raise ValueError(fault.format(found[0]))


def build_from_weights(build: Callable[[State], Network], path: Path) -> Network:
    """Builds from the weights at `path`, or from the one part that fits, such as `backbone.*`."""
    state, start = read_weights(path), torch.get_rng_state()
    try:
        return build(state)
    except WeightMismatchError as error:
        failure = f"{error} Their names are such as {next(iter(state))[:80]!r}."
    # The prefixes under which much of the state lies, outer ones first.
    counts = Counter(name[: dot.end()] for name in state for dot in re.finditer(r"\.", name))
    fits: dict[str, tuple[Network, Tensor]] = {}
    for part, count in counts.most_common(_MOST_PARTS):
        if count > len(state) / 5 and not part.startswith(tuple(fits)):
            torch.set_rng_state(start)  # A seed gives the same model as from a plain file.
            inside = {k.removeprefix(part): v for k, v in state.items() if k.startswith(part)}
            with suppress(WeightMismatchError):
                fits[part] = build(inside), torch.get_rng_state()
    if len(fits) > 1:
        failure = f"{path}: {' and '.join(fits)} each fit the backbone. Save one of them alone."
    if len(fits) != 1:
        raise InputError(failure)
    network, end = fits.popitem()[1]
    torch.set_rng_state(end)
    return network


def read_weights(path: Path) -> State:
    """Of a file or a folder, less what DistributedDataParallel and torch.compile add to names."""
    files = [f for f in weight_files(path) if f.suffix != ".json"] if path.is_dir() else [path]
    return {_WRAPPERS.sub("", k): v for file in files for k, v in _read(file).items()}


def _read(path: Path) -> State:
    remedy = "Give a safetensors file, or a state dict saved by torch.save with its defaults."
    try:
        with path.open("rb") as file:
            start = file.read(32)
        if start.startswith(b"version https://git-lfs"):
            remedy = "Fetch the file itself with `git lfs pull`, or download it from the hub."
            raise ValueError("it is a Git LFS pointer")
        state = safetensors.torch.load_file(path) if start[8:9] == b"{" else _checkpoint(path)
        if not state:
            raise ValueError("it holds no tensors")
        return state
    except Exception as error:  # Damaged files raise errors of every kind.
        # torch's own message advises to run the file's code. The cause is in the one behind it.
        cause = " ".join(str(error.__context__ or error).split())[:200]
        raise InputError(f"{path}: not readable as weights ({cause}). {remedy}") from None


class _Attributes:
    """Stands in for a class that a checkpoint names, such as that of the script's arguments."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()  # to which torch may add both items and attributes


class _Values(list[Any]):
    """The same for arrays and queues."""

    def __init__(self, *_: object) -> None:
        pass

    __setstate__ = __init__


def _checkpoint(path: Path) -> State:
    names = ["argparse.Namespace"]
    if zipfile.is_zipfile(path):  # as torch.save writes since 1.6
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: Any = [(_Values if re.match("numpy|.*deque$", n) else _Attributes, n) for n in names]
    with torch.serialization.safe_globals(stand_ins), path.open("rb") as file:
        saved = torch.load(file, map_location="cpu", weights_only=True)
    usual = [saved.get(key) for key in _MODEL_KEYS] if isinstance(saved, dict) else []
    return next(filter(None, (dict(_tensors(part, "", set())) for part in (*usual, saved))), {})


def _tensors(saved: object, name: str, visited: set[int]) -> Iterator[tuple[str, Tensor]]:
    """By dotted names, in which a module's own containers do not show."""
    if isinstance(saved, Tensor):
        yield name.removesuffix("."), saved.detach()
    elif isinstance(saved, dict | list | tuple) and id(saved) not in visited:
        visited.add(id(saved))
        items = saved if isinstance(saved, dict) else dict(enumerate(saved))
        for key, item in (items or getattr(saved, "__dict__", {})).items():
            yield from _tensors(item, name if key in _MODULE_PARTS else f"{name}{key}.", visited)
