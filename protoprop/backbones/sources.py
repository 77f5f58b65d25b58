"""Find a backbone's files, on this machine or on the Hugging Face Hub.

Weights that cannot be obtained are an error.
"""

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
CONFIG = "config.json"
OPEN_CLIP_CONFIG = "open_clip_config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_CONFIG_FILES = CONFIG, OPEN_CLIP_CONFIG, _ADAPTER_CONFIG
PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
# The first of these that a folder has is the one that is read.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
# Each tokenizer has only some of these files.
_OPTIONAL_TOKENIZER_FILES = (
    "tokenizer.json",
    "spiece.model",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
)
# This file is downloaded last, so its presence shows that the tokenizer is complete.
_TOKENIZER_CONFIG = "tokenizer_config.json"
_EXAMPLE_WITH_TEXT_TOWER = "google/siglip-base-patch16-224"
_WEIGHTS_ADVICE = "Set weights to hf:<repo>, a file, or none to start from scratch."


class DownloadError(InputError):
    """A file that is not on this machine cannot be downloaded."""


def fetch_repository(settings: Settings) -> Path:
    """Return the local folder with a backbone's configuration, downloading that if need be.

    Args:
        settings: The settings, whose `backbone` is a Hugging Face name or a folder's path.

    Returns:
        The folder, which need not hold the weights yet. If the backbone is an adapter, it is the
        folder of the adapter's base model, with that model's weights.

    Raises:
        InputError: If the backbone, or an adapter's base model, cannot be found.
    """
    error_prefix = f"backbone: {settings.backbone}"
    folder = _fetch_folder(settings.backbone, error_prefix, _CONFIG_FILES)
    if is_adapter(folder):
        base_model = str(read_json(folder / _ADAPTER_CONFIG).get("base_model_name_or_path"))
        try:
            return _fetch_folder(base_model, error_prefix=base_model, needed=_WEIGHT_FILES)
        except InputError as error:
            raise InputError(
                f"{error_prefix} is an adapter of a model that cannot be had. Name that model as "
                f"backbone, and the adapter as weights. {error}"
            ) from None
    return folder


def fetch_weights(settings: Settings) -> Path | None:
    """Return the local path of a backbone's starting weights, downloading them if they are missing.

    Args:
        settings: The settings, of which `weights` and `backbone` are read.

    Returns:
        The file or folder that holds the weights, or None if `weights` is "none".

    Raises:
        InputError: If the weights cannot be found. A failed download is a `DownloadError`.
    """
    weights = settings.weights
    if weights == "none":
        return None
    if weights == "torchvision":
        # This is the default, which for a repository means the repository's own weights.
        if settings.backbone_is_repository:
            return fetch_repository_weights(settings)
        return _fetch_from_torchvision()

    path = Path(weights).expanduser().absolute()
    error_prefix = f"weights: {weights}"
    if weights.startswith("hf:"):
        path = _fetch_from_hub(weights.removeprefix("hf:"), error_prefix, _WEIGHT_FILES)
    elif path.is_dir():
        _fetch_folder(weights, error_prefix, _WEIGHT_FILES)  # This only checks its content.
    elif not path.is_file():
        raise InputError(
            f"weights for {settings.backbone}: there is no file {path}. {_WEIGHTS_ADVICE}"
        )
    elif (
        path.name in _WEIGHT_FILES
        and config_files(path.parent)
        and path in weight_files(path.parent)
    ):
        path = path.parent  # The folder also says how the images are normalised.
    if is_adapter(path):
        fetch_repository_weights(settings)  # An adapter needs its base model's weights too.
    return path


def require_text_tower(settings: Settings) -> str:
    """Check that the settings name a model with a text tower, fetching only its configuration.

    Args:
        settings: The settings. The model is their `text_encoder`, or `backbone` if that is "auto".

    Returns:
        The model's Hugging Face name or folder, as the settings give it.

    Raises:
        InputError: If it is not a SigLIP or a CLIP from transformers, or cannot be found.
    """
    key = "backbone" if settings.text_encoder == "auto" else "text_encoder"
    name = getattr(settings, key)
    config = {}
    if "/" in name:
        folder = _fetch_folder(name, f"{key}: {name}", _CONFIG_FILES)
        if (folder / CONFIG).is_file():
            config = read_json(folder / CONFIG)
    if config.get("model_type") not in ("siglip", "clip") or "text_config" not in config:
        raise InputError(
            f"{key}: {name} has no text tower that we can read. Set "
            f"{key if settings.towers_only else 'text_encoder'} to a SigLIP or "
            f"a CLIP from transformers, such as {_EXAMPLE_WITH_TEXT_TOWER}."
        )
    return name


def fetch_text_tower(settings: Settings) -> Path:
    """Return the local folder of the settings' text tower, downloading what is missing.

    Args:
        settings: The settings that name the model, as for `require_text_tower`.

    Returns:
        The folder, which holds the model's weights and its tokenizer.

    Raises:
        InputError: If the model has no text tower, or its weights or tokenizer cannot be found.
    """
    name = require_text_tower(settings)
    error_prefix = f"text_encoder: {name}"
    folder = _fetch_folder(name, error_prefix, _WEIGHT_FILES)
    if not (folder / _TOKENIZER_CONFIG).is_file() and not Path(name).expanduser().exists():
        for file in _OPTIONAL_TOKENIZER_FILES:
            with suppress(InputError):
                _download(name, error_prefix, [file])
        _download(name, error_prefix, [_TOKENIZER_CONFIG])
    if not (folder / _TOKENIZER_CONFIG).is_file():
        raise InputError(
            f"{error_prefix} has no {_TOKENIZER_CONFIG}. Save its tokenizer beside it."
        )
    return folder


def model_and_tokenizer_files(path: Path) -> list[Path]:
    """List the files of a fetched model, its tokenizer included.

    Args:
        path: A model's folder, or a single file.

    Returns:
        The result of `model_files`, followed by the tokenizer's files if there are any.
    """
    tokenizer_files = [path / name for name in (*_OPTIONAL_TOKENIZER_FILES, _TOKENIZER_CONFIG)]
    return model_files(path) + [file for file in tokenizer_files if file.is_file()]


def fetch_repository_weights(settings: Settings) -> Path:
    """Fetch the weights that the backbone's own repository holds, whatever `weights` says.

    Args:
        settings: The settings, whose `backbone` is a Hugging Face name or a folder's path.

    Returns:
        The local folder that holds the weights.

    Raises:
        InputError: If they cannot be found, or if the backbone is not a repository. The latter
            happens only when `weights` is an adapter, whose base model is wanted.
    """
    if not settings.backbone_is_repository:
        raise InputError(
            f"weights: {settings.weights} is an adapter. Name the folder or the Hugging Face name "
            "of the model that it adapts as backbone."
        )
    return _fetch_folder(settings.backbone, f"backbone: {settings.backbone}", _WEIGHT_FILES)


def is_adapter(folder: Path) -> bool:
    """Tell whether a folder holds an adapter that peft saved.

    Args:
        folder: A local path, which may also be a file.

    Returns:
        True if it has an adapter_config.json.
    """
    return (folder / _ADAPTER_CONFIG).is_file()


def model_files(path: Path) -> list[Path]:
    """List the files that building a backbone reads at a fetched path.

    Args:
        path: A model's folder, or a single file.

    Returns:
        The folder's configuration files and then its weight files, or else the single file.
    """
    if path.is_dir():
        return config_files(path) + weight_files(path)
    return [path]


def config_files(folder: Path) -> list[Path]:
    """List the files that give a network's architecture and its preprocessing.

    Args:
        folder: A model's folder.

    Returns:
        Those of the known configuration files that exist there.
    """
    candidates = [folder / name for name in (*_CONFIG_FILES, *PROCESSOR_FILES)]
    return [file for file in candidates if file.is_file()]


def weight_files(folder: Path) -> list[Path]:
    """List the files that hold a model's weights.

    Args:
        folder: A model's folder.

    Returns:
        One file, or an index followed by the shards that it names, which need not exist yet. A file
        without a standard name counts if it is the folder's only checkpoint. The list is empty if
        no weights are found.
    """
    for name in _WEIGHT_FILES:
        file = folder / name
        if file.is_file():
            shards = read_json(file).get("weight_map", {}) if file.suffix == ".json" else {}
            return [file, *sorted({folder / Path(shard).name for shard in shards.values()})]
    checkpoints = [
        file for file in folder.iterdir() if file.suffix in (".safetensors", ".pth", ".pt", ".ckpt")
    ]
    return checkpoints if len(checkpoints) == 1 else []


def read_json(file: Path) -> Config:
    """Read one of a model's JSON files.

    Args:
        file: The file's path.

    Returns:
        The object that it holds.

    Raises:
        InputError: If the file is missing, or does not hold a JSON object.
    """
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{file}: cannot be read ({getattr(error, 'strerror', None) or error}). "
            "Give a folder that transformers, timm, open_clip or peft saved."
        ) from None


def _fetch_folder(name: str, error_prefix: str, needed: Sequence[str]) -> Path:
    """Return the local folder `name`, or else fetch one of the files `needed` from the Hub."""
    folder = Path(name).expanduser().absolute()
    if not folder.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return _fetch_from_hub(name, error_prefix, needed)
    if not folder.is_dir():
        raise InputError(
            f"{error_prefix}: there is no folder {folder}. Give one that holds {CONFIG} and the "
            "weights, or a Hugging Face name such as facebook/dinov2-small."
        )
    if needed is _WEIGHT_FILES and not weight_files(folder):
        raise InputError(
            f"{error_prefix} holds no model.safetensors or pytorch_model.bin. {_WEIGHTS_ADVICE}"
        )
    if is_adapter(folder) and any("adapter" not in file.name for file in weight_files(folder)):
        raise InputError(
            f"{error_prefix} holds both a model and an adapter. Give each its own folder."
        )
    return folder


def _fetch_from_hub(repo: str, error_prefix: str, needed: Sequence[str]) -> Path:
    """Fetch one of the files `needed`, any shards and the configuration; return their folder."""
    folder = _download(repo, error_prefix, needed).parent
    if needed is _WEIGHT_FILES:
        for shard in weight_files(folder)[1:]:
            _download(repo, error_prefix, [shard.name])
    with suppress(InputError):  # The code that reads these files reports what is missing.
        config = read_json(_download(repo, error_prefix, _CONFIG_FILES))
        # timm's and open_clip's configurations include their preprocessing.
        if "architecture" not in config and "model_cfg" not in config:
            _download(repo, error_prefix, PROCESSOR_FILES)
    return folder


def _download(repo: str, error_prefix: str, names: Sequence[str]) -> Path:
    """Return the first of `names` in the Hub's local cache, or else the first that downloads."""
    from huggingface_hub import hf_hub_download

    errors = []
    for local_only in (True, False):
        for name in names:
            try:
                return Path(hf_hub_download(repo, name, local_files_only=local_only))
            except Exception as error:  # The client's errors share no base class.
                errors.append(error)
    first_online_error = errors[len(names)]
    cause = str(first_online_error).strip().splitlines()[0]
    raise DownloadError(
        f"{error_prefix}: cannot be downloaded ({cause}). "
        "Check the name and the network, or give the path of a copy on this machine."
    )


def _fetch_from_torchvision() -> Path:
    """Return ResNet-18's ImageNet weights in torch's cache, and download them if need be."""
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
                f"Put that file at {path}. Or: {_WEIGHTS_ADVICE}"
            ) from None
    return path
