"""Finding a backbone's files, here or on the hub. Weights that cannot be had are an error."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from protoprop.settings import Settings
from protoprop.support.errors import InputError

Config = dict[str, Any]

_TORCHVISION_URL = "https://download.pytorch.org/models/resnet18-f37072fd.pth"  # IMAGENET1K_V1
CONFIG, OPEN_CLIP, _ADAPTER = "config.json", "open_clip_config.json", "adapter_config.json"
_CONFIGS = CONFIG, OPEN_CLIP, _ADAPTER
PROCESSORS = "preprocessor_config.json", "processor_config.json"
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    *("open_clip_model.safetensors", "open_clip_pytorch_model.bin"),
    *("adapter_model.safetensors", "adapter_model.bin"),
)
# The last is fetched last, so that it stands for all.
_TOKENIZER = (
    *("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "tokenizer_config.json"),
)
_WITH_TEXT = "google/siglip-base-patch16-224"
_ALTERNATIVES = "Set weights to hf:<repo>, a file, or none to start from scratch."


class DownloadError(InputError):
    """A file that is not on this machine cannot be fetched."""


def fetch_repository(settings: Settings) -> Path:
    """The folder that describes a backbone which is a Hugging Face name or a path.

    For an adapter, that of the model which it adapts, with its weights.
    """
    place = f"backbone: {settings.backbone}"
    folder = _folder(settings.backbone, place, _CONFIGS)
    if is_adapter(folder):
        base = read_json(folder / _ADAPTER).get("base_model_name_or_path")
        try:
            return _folder(str(base), str(base), _WEIGHTS)
        except InputError as error:
            raise InputError(
                f"{place} is an adapter of a model that cannot be had. Name that model as "
                f"backbone, and the adapter as weights. {error}"
            ) from None
    return folder


def fetch_weights(settings: Settings) -> Path | None:
    """The local file or folder that holds them. The network is used only if it is not here yet."""
    backbone, weights = settings.backbone, settings.weights
    if weights == "none":
        return None
    if weights == "torchvision":  # the default, which for a repository means its own
        return own_weights(settings) if settings.from_repository else _from_torchvision()
    path = Path(weights).expanduser().absolute()
    if weights.startswith("hf:"):
        path = _from_hub(weights.removeprefix("hf:"), f"weights: {weights}", _WEIGHTS)
    elif path.is_dir():
        _folder(weights, f"weights: {weights}", _WEIGHTS)
    elif not path.is_file():
        raise InputError(f"weights for {backbone}: there is no file {path}. {_ALTERNATIVES}")
    elif path.name in _WEIGHTS and config_files(path.parent) and path in weight_files(path.parent):
        path = path.parent  # which says how its images are normalised
    if is_adapter(path):
        own_weights(settings)
    return path


def require_text_tower(settings: Settings) -> str:
    """The name or folder that has it. Only its description is fetched."""
    key = "backbone" if settings.text_encoder == "auto" else "text_encoder"
    name = getattr(settings, key)
    folder = _folder(name, f"{key}: {name}", _CONFIGS) if "/" in name else None
    config = read_json(folder / CONFIG) if folder and (folder / CONFIG).is_file() else {}
    if config.get("model_type") not in ("siglip", "clip") or "text_config" not in config:
        raise InputError(
            f"{key}: {name} has no text tower that we can read. Set "
            f"{key if settings.towers_only else 'text_encoder'} to a SigLIP or "
            f"a CLIP from transformers, such as {_WITH_TEXT}."
        )
    return name


def fetch_text_tower(settings: Settings) -> Path:
    """The folder with its weights and its tokenizer."""
    name = require_text_tower(settings)
    folder = _folder(name, place := f"text_encoder: {name}", _WEIGHTS)
    if not (folder / _TOKENIZER[-1]).is_file() and not Path(name).expanduser().exists():
        for file in _TOKENIZER[:-1]:
            with suppress(InputError):  # each tokenizer has only some
                _download(name, place, [file])
        _download(name, place, _TOKENIZER[-1:])
    if not (folder / _TOKENIZER[-1]).is_file():
        raise InputError(f"{place} has no {_TOKENIZER[-1]}. Save its tokenizer beside it.")
    return folder


def text_files(path: Path) -> list[Path]:
    """`files_of`, and any tokenizer."""
    return files_of(path) + [path / name for name in _TOKENIZER if (path / name).is_file()]


def own_weights(settings: Settings) -> Path:
    if not settings.from_repository:
        raise InputError(
            f"weights: {settings.weights} is an adapter. Name the folder or the Hugging Face name "
            "of the model that it adapts as backbone."
        )
    return _folder(settings.backbone, f"backbone: {settings.backbone}", _WEIGHTS)


def is_adapter(folder: Path) -> bool:
    return (folder / _ADAPTER).is_file()


def files_of(path: Path) -> list[Path]:
    """What a backbone reads of a fetched file or folder."""
    return config_files(path) + weight_files(path) if path.is_dir() else [path]


def config_files(folder: Path) -> list[Path]:
    """The files that give a network's shape and its preprocessing."""
    return [folder / name for name in (*_CONFIGS, *PROCESSORS) if (folder / name).is_file()]


def weight_files(folder: Path) -> list[Path]:
    """One file, or the index and the shards of one."""
    for name in _WEIGHTS:
        if (file := folder / name).is_file():
            shards = read_json(file).get("weight_map", {}) if file.suffix == ".json" else {}
            return [file, *sorted({folder / Path(shard).name for shard in shards.values()})]
    others = [f for f in folder.iterdir() if f.suffix in (".safetensors", ".pth", ".pt", ".ckpt")]
    return others if len(others) == 1 else []


def read_json(file: Path) -> Config:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{file}: cannot be read ({getattr(error, 'strerror', None) or error}). "
            "Give a folder that transformers, timm, open_clip or peft saved."
        ) from None


def _folder(name: str, place: str, needed: Sequence[str]) -> Path:
    """A folder here, or else a repository of the hub, with one of the files `needed`."""
    folder = Path(name).expanduser().absolute()
    if not folder.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return _from_hub(name, place, needed)
    if not folder.is_dir():
        raise InputError(
            f"{place}: there is no folder {folder}. Give one that holds {CONFIG} and the "
            "weights, or a Hugging Face name such as facebook/dinov2-small."
        )
    if needed is _WEIGHTS and not weight_files(folder):
        raise InputError(
            f"{place} holds no model.safetensors or pytorch_model.bin. {_ALTERNATIVES}"
        )
    if is_adapter(folder) and any("adapter" not in f.name for f in weight_files(folder)):
        raise InputError(f"{place} holds both a model and an adapter. Give each its own folder.")
    return folder


def _from_hub(repo: str, place: str, needed: Sequence[str]) -> Path:
    file = _download(repo, place, needed)
    for shard in weight_files(file.parent)[1:] if needed is _WEIGHTS else ():
        _download(repo, place, [shard.name])
    with suppress(InputError):  # Whoever reads them says what is missing.
        config = read_json(_download(repo, place, _CONFIGS))
        if "architecture" not in config and "model_cfg" not in config:  # timm's, and open_clip's
            _download(repo, place, PROCESSORS)
    return file.parent


def _download(repo: str, place: str, names: Sequence[str]) -> Path:
    """The first of `names` that the repository has."""
    from huggingface_hub import hf_hub_download

    errors = []
    for local_only in (True, False):
        for name in names:
            try:
                return Path(hf_hub_download(repo, name, local_files_only=local_only))
            except Exception as error:  # the client's errors share no base class
                errors.append(error)
    cause = str(errors[len(names)]).strip().splitlines()[0]
    raise DownloadError(
        f"{place}: cannot be downloaded ({cause}). "
        "Check the name and the network, or give the path of a copy on this machine."
    )


def _from_torchvision() -> Path:
    import torch

    path = Path(torch.hub.get_dir()) / "checkpoints" / _TORCHVISION_URL.rpartition("/")[2]
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            checksum = path.stem.rpartition("-")[2]
            torch.hub.download_url_to_file(_TORCHVISION_URL, str(path), checksum, progress=False)
        except (OSError, RuntimeError) as error:
            raise DownloadError(
                f"weights: torchvision: cannot download {_TORCHVISION_URL} ({error}). "
                f"Put that file at {path}. Or: {_ALTERNATIVES}"
            ) from None
    return path
