"""From settings, or from a stored model's tensors, to a backbone.

Each library takes seconds to import, so only the one that is needed is.
"""

import copy
import json
import math
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch

from protoprop.backbones import sources, staged
from protoprop.backbones.base import Backbone
from protoprop.backbones.configs import difference, is_timm, read_config
from protoprop.backbones.sources import Config
from protoprop.backbones.weights import State, build_from_weights, translate_load_errors
from protoprop.settings import Settings
from protoprop.support.errors import InputError
from protoprop.support.linear import use_onednn_linear

# A repository's config.json, as bytes among the tensors: a stored model needs no other file.
_ARCHITECTURE = "architecture"
_OUTSIDE_BACKBONE = re.compile(r"(text_model|classifier|head|fc)\.")


def build_backbone(settings: Settings, image_size: int, pretrained: bool = True) -> Backbone:
    """A backbone at its starting weights or, unless `pretrained`, at random ones."""
    folder = sources.fetch_repository(settings) if settings.from_repository else None
    path = sources.fetch_weights(settings) if pretrained else None
    config = read_config(folder) if folder else {"architecture": settings.backbone}
    theirs = read_config(path, required=False) if path else {}
    if other := difference(config, theirs):
        raise InputError(
            f"weights: {settings.weights} do not fit backbone {settings.backbone}: they are of "
            f"another network ({other}). Name their folder or repository as backbone."
        )
    build = partial(_network, config, image_size, settings)
    if folder and path and sources.is_adapter(path):
        from protoprop.backbones.adapters import merge_saved

        base = folder if sources.weight_files(folder) else sources.own_weights(settings)
        merge_saved(backbone := build_from_weights(build, base), path)
    else:
        backbone = build_from_weights(build, path) if path else build(None)
    _normalise(backbone, [(path, theirs), (folder, config)])
    _complete(backbone, config, image_size)
    if settings.has_adapters:
        from protoprop.backbones.adapters import add_adapters

        add_adapters(backbone)
    return backbone.train()


def count_parameters(settings: Settings, image_size: int, downloaded: bool = True) -> int:
    """Return about how many parameters the backbone has, from its weights' header if possible."""
    path = sources.fetch_weights(settings) if downloaded and settings.from_repository else None
    file = path / "model.safetensors" if path else None
    if file and file.is_file():
        with suppress(safetensors.SafetensorError), safetensors.safe_open(file, "pt") as tensors:
            names = [name for name in tensors.keys() if not _OUTSIDE_BACKBONE.match(name)]  # noqa: SIM118
            return sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
    with torch.random.fork_rng(devices=[]):
        backbone = build_backbone(settings, settings.image_size or image_size, pretrained=False)
    return sum(parameter.numel() for parameter in backbone.parameters())


def restore_backbone(settings: Settings, image_size: int, stored: State) -> Backbone:
    """The backbone whose `stored_state` this is. It opens no file."""
    config = {"architecture": settings.backbone}
    if settings.from_repository:
        config = json.loads(stored[_ARCHITECTURE].numpy().tobytes())
    if is_timm(config):
        backbone = _network(config, image_size, settings, None)
    else:  # transformers reads the tensors, as it may have renamed them
        own = {k.removeprefix("network."): v for k, v in stored.items() if "." in k}
        backbone = _network(config, image_size, settings, own)
        stored = backbone.state_dict() | {k: v for k, v in stored.items() if "." not in k}
    _complete(backbone, config, image_size)
    backbone.load_state_dict(stored)
    return backbone.train()


def stored_state(backbone: Backbone) -> State:
    if backbone.settings.has_adapters:
        from protoprop.backbones.adapters import merged

        backbone = merged(copy.deepcopy(backbone))
    return backbone.stored_state()


def _network(config: Config, image_size: int, settings: Settings, state: State | None) -> Any:
    if settings.backbone in staged.NAMES:
        return staged.build(settings, state)
    if is_timm(config):
        from protoprop.backbones import timm_models

        return timm_models.build(config, image_size, settings, state)
    from protoprop.backbones import transformers_models

    return transformers_models.build(config, image_size, settings, state)


def _normalise(backbone: Backbone, described: list[tuple[Path | None, Config]]) -> None:
    """As the first of these folders that says how: that of the weights, then the backbone's."""
    settings, config = backbone.settings, described[-1][1]
    if not is_timm(config):
        from protoprop.backbones.transformers_models import read_normalisation

        folders = [folder for folder, _ in described if folder]
        backbone.normalise_by(*read_normalisation(folders, config, settings))
        return
    for stated in (each.get("pretrained_cfg", each) for _, each in reversed(described)):
        with translate_load_errors(settings):
            if stated.keys() >= {"mean", "std"}:
                backbone.normalise_by(stated["mean"], stated["std"])


def _complete(backbone: Backbone, config: Config, image_size: int) -> None:
    settings = backbone.settings
    if settings.from_repository:
        backbone.description = json.dumps(config)
        text = bytearray(backbone.description.encode())
        backbone.register_buffer(_ARCHITECTURE, torch.frombuffer(text, dtype=torch.uint8))
    try:
        backbone.measure(image_size)
    except InputError:
        raise
    except (RuntimeError, ValueError, AttributeError, AssertionError) as error:
        raise InputError(
            f"backbone: {settings.backbone} cannot give {backbone.depth} feature map(s) at "
            f"{image_size} px ({' '.join(str(error).split())[:200]}). "
            "Change image_size, scales, pooled_blocks or the backbone."
        ) from None
    for module in backbone.frozen:
        module.requires_grad_(False)
    use_onednn_linear(backbone)
