"""Build a backbone from settings, or restore one from a stored model's tensors.

Each model library takes seconds to import, so only the one that is needed is imported.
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
from protoprop.backbones.configs import architecture_difference, is_timm, read_config
from protoprop.backbones.sources import Config
from protoprop.backbones.weights import State, build_from_weights, translate_load_errors
from protoprop.settings import Settings
from protoprop.support.errors import InputError
from protoprop.support.linear import use_onednn_linear

# This buffer holds a repository's config.json as bytes, so that a stored model needs no other file.
_ARCHITECTURE_BUFFER = "architecture"
_OUTSIDE_BACKBONE = re.compile(r"(text_model|classifier|head|fc)\.")


def build_backbone(settings: Settings, image_size: int, pretrained: bool = True) -> Backbone:
    """Build the backbone that the settings describe, and download its files if they are missing.

    Args:
        settings: The training's settings.
        image_size: The width and height of the input images, in pixels.
        pretrained: Whether to load `settings.weights`. If False, the weights are random.

    Returns:
        The backbone, on the CPU and in training mode, with its frozen part frozen and any adapters
        added.

    Raises:
        InputError: If the backbone or its weights cannot be found or read, or do not fit each other
            or the settings.
    """
    folder = sources.fetch_repository(settings) if settings.backbone_is_repository else None
    weights_path = sources.fetch_weights(settings) if pretrained else None
    config = read_config(folder) if folder else {"architecture": settings.backbone}
    weights_config = read_config(weights_path, required=False) if weights_path else {}
    difference = architecture_difference(config, weights_config)
    if difference:
        raise InputError(
            f"weights: {settings.weights} do not fit backbone {settings.backbone}: they are of "
            f"another network ({difference}). Name their folder or repository as backbone."
        )

    build = partial(_build_with_library, config, image_size, settings)
    if folder and weights_path and sources.is_adapter(weights_path):
        from protoprop.backbones.adapters import merge_saved_adapter

        if sources.weight_files(folder):
            base_weights = folder
        else:
            base_weights = sources.fetch_repository_weights(settings)
        backbone = build_from_weights(build, base_weights)
        merge_saved_adapter(backbone, weights_path)
    elif weights_path:
        backbone = build_from_weights(build, weights_path)
    else:
        backbone = build(None)

    _set_normalisation(backbone, [weights_path, folder], config, weights_config)
    _finish_building(backbone, config, image_size)
    if settings.has_adapters:
        from protoprop.backbones.adapters import add_adapters

        add_adapters(backbone)
    return backbone.train()


def count_parameters(settings: Settings, image_size: int, downloaded: bool = True) -> int:
    """Estimate the number of a backbone's parameters.

    The header of a repository's safetensors file is read if possible. Otherwise the backbone is
    built with random weights, which leaves torch's random state as it was.

    Args:
        settings: The settings that describe the backbone.
        image_size: The image size in pixels, unless the settings give one.
        downloaded: Whether the weights may be fetched. If False, the backbone is always built.

    Returns:
        The number of parameters, without those of a classifier head or a text tower.
    """
    path = (
        sources.fetch_weights(settings) if downloaded and settings.backbone_is_repository else None
    )
    file = path / "model.safetensors" if path else None
    if file and file.is_file():
        with suppress(safetensors.SafetensorError), safetensors.safe_open(file, "pt") as tensors:
            all_names = tensors.keys()
            names = [name for name in all_names if not _OUTSIDE_BACKBONE.match(name)]
            return sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
    with torch.random.fork_rng(devices=[]):
        backbone = build_backbone(settings, settings.image_size or image_size, pretrained=False)
    return sum(parameter.numel() for parameter in backbone.parameters())


def restore_backbone(settings: Settings, image_size: int, stored: State) -> Backbone:
    """Rebuild a backbone from its stored tensors, without opening any file.

    Args:
        settings: The settings that it was trained with.
        image_size: The width and height of the input images, in pixels.
        stored: The tensors that `stored_state` returned.

    Returns:
        The backbone, in training mode. Any adapters remain merged into its weights.
    """
    config = {"architecture": settings.backbone}
    if settings.backbone_is_repository:
        config = json.loads(stored[_ARCHITECTURE_BUFFER].numpy().tobytes())
    if is_timm(config):
        backbone = _build_with_library(config, image_size, settings, state=None)
    else:
        # transformers has to load the network's tensors itself, as it may have renamed them.
        network_state = {
            name.removeprefix("network."): tensor for name, tensor in stored.items() if "." in name
        }
        backbone_buffers = {name: tensor for name, tensor in stored.items() if "." not in name}
        backbone = _build_with_library(config, image_size, settings, network_state)
        stored = backbone.state_dict() | backbone_buffers
    _finish_building(backbone, config, image_size)
    backbone.load_state_dict(stored)
    return backbone.train()


def stored_state(backbone: Backbone) -> State:
    """Return a backbone's tensors as a model file holds them.

    Args:
        backbone: The backbone, which is not changed.

    Returns:
        The tensors by name, with any adapters merged into the weights.
    """
    if backbone.settings.has_adapters:
        from protoprop.backbones.adapters import merge_adapters

        backbone = merge_adapters(copy.deepcopy(backbone))
    return backbone.stored_state()


def _build_with_library(
    config: Config, image_size: int, settings: Settings, state: State | None
) -> Any:
    """Build a backbone with the library that has its network. Without a state, it is random."""
    if settings.backbone in staged.NAMES:
        return staged.build(settings, state)
    if is_timm(config):
        from protoprop.backbones import timm_models

        return timm_models.build(config, image_size, settings, state)
    from protoprop.backbones import transformers_models

    return transformers_models.build(config, image_size, settings, state)


def _set_normalisation(
    backbone: Backbone, paths: list[Path | None], config: Config, weights_config: Config
) -> None:
    """Normalise images as the weights' folder says, or else as the backbone's folder does.

    `paths` are those two, in that order, and either may be None.
    """
    settings = backbone.settings
    if not is_timm(config):
        from protoprop.backbones.transformers_models import read_normalisation

        folders = [path for path in paths if path]
        backbone.normalise_by(*read_normalisation(folders, config, settings))
        return
    for timm_config in config, weights_config:  # The later one overrides the earlier.
        preprocessing = timm_config.get("pretrained_cfg", timm_config)
        with translate_load_errors(settings):
            if preprocessing.keys() >= {"mean", "std"}:
                backbone.normalise_by(preprocessing["mean"], preprocessing["std"])


def _finish_building(backbone: Backbone, config: Config, image_size: int) -> None:
    """Record the configuration, measure the features' shapes and freeze the frozen part."""
    settings = backbone.settings
    if settings.backbone_is_repository:
        backbone.description = json.dumps(config)
        encoded = bytearray(backbone.description.encode())
        backbone.register_buffer(_ARCHITECTURE_BUFFER, torch.frombuffer(encoded, dtype=torch.uint8))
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
