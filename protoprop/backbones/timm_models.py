"""Any timm model can be a backbone, if its features are a map or a square of patch tokens."""

import math
import re
from contextlib import ExitStack
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from typing_extensions import override

from protoprop.backbones.base import BlockOutput
from protoprop.backbones.library import LibraryBackbone, patches_as_map
from protoprop.backbones.sources import Config
from protoprop.backbones.weights import State, check_keys, translate_load_errors
from protoprop.settings import Settings
from protoprop.support.errors import InputError

_BLOCK_LISTS = "blocks", "stages", "layers"
# This buffer marks a network whose `token` has to leave out the tokens before the patches. A model
# that was stored without it was trained with those tokens, and must go on seeing them.
_PATCHES_ONLY = "patches_only"


class TimmBackbone(LibraryBackbone):
    """A backbone that wraps a network from timm.

    Args:
        network: The network, without a classifier.
        channels: The number of channels of its input, 1 or 3.
        settings: The training's settings.
    """

    # Whether a timm network suits a CUDA graph is unknown, and a failed capture cannot be undone.
    capturable = False

    def __init__(self, network: Any, channels: int, settings: Settings) -> None:
        super().__init__(network, _find_blocks(network), channels, settings)
        self._prefix_tokens = getattr(network, "num_prefix_tokens", 0)
        self._mark_patches_only(settings)

    @override
    def with_shared_features(self, settings: Settings) -> Self:
        # Mean pooling reads no token, so it has not marked the network.
        if self.settings.pooling == "mean":
            self._mark_patches_only(settings)
        return super().with_shared_features(settings)

    def _mark_patches_only(self, settings: Settings) -> None:
        """Register the buffer `_PATCHES_ONLY`, if this network and this pooling call for it."""
        if getattr(self.network, "attn_pool", None) is not None:
            patches_only = not getattr(self.network, "pool_include_prefix", True)
        else:  # Register tokens are no summary of the image.
            patches_only = not any("cls_token" in name for name in self.network.state_dict())
        if patches_only and self._prefix_tokens and settings.pooling != "mean":
            self.network.register_buffer(_PATCHES_ONLY, torch.ones(1))

    def _load_from_state_dict(self, state: State, prefix: str, *others: Any) -> None:
        has_network = "network" in self._modules  # One that shares another's features has none.
        if has_network and f"{prefix}network.{_PATCHES_ONLY}" not in state:
            self.network._buffers.pop(_PATCHES_ONLY, None)
        super()._load_from_state_dict(state, prefix, *others)

    @override
    def _run_network(self, network: Any, images: Tensor, hidden: list[Tensor]) -> list[BlockOutput]:
        if self.depth > 1:
            last, intermediates = network.forward_intermediates(images, indices=self.depth)
            *earlier_maps, _ = intermediates
        else:
            last = network.forward_features(images)
            earlier_maps = []
        earlier = [BlockOutput(feature_map) for feature_map in earlier_maps]
        if last.ndim == 3:
            grid_size = math.isqrt(last.shape[1] - self._prefix_tokens)
            return [*earlier, BlockOutput(patches_as_map(last, grid_size), self._token(last))]
        if last.ndim != 4:
            raise ValueError("it has no spatial feature map")
        if last.shape[1] != network.num_features or getattr(network, "output_fmt", "") == "NHWC":
            last = last.permute(0, 3, 1, 2)
        return [*earlier, BlockOutput(last)]

    def _token(self, tokens: Tensor) -> Tensor | None:
        """Return a transformer's attention pooling, or else its class token, or else None."""
        skipped = self._prefix_tokens if hasattr(self.network, _PATCHES_ONLY) else 0
        if getattr(self.network, "attn_pool", None) is not None:
            return self.network.attn_pool(tokens[:, skipped:])
        return tokens[:, 0] if self._prefix_tokens > skipped else None


def _find_blocks(network: nn.Module) -> list[nn.Module]:
    """Return a network's blocks by timm's usual names for them, or none if it uses others."""
    children = dict(network.named_children())
    for name in _BLOCK_LISTS:
        blocks = children.get(name)
        if isinstance(blocks, nn.Sequential | nn.ModuleList):
            return list(blocks)
    return [child for name, child in children.items() if re.fullmatch(r"(layer|s)\d", name)]


def build(config: Config, image_size: int, settings: Settings, state: State | None) -> TimmBackbone:
    """Build a backbone from a timm model.

    Args:
        config: A config.json as timm writes it, or a dict with only its `architecture`.
        image_size: The width and height of the input images, in pixels.
        settings: The training's settings.
        state: The weights, or None for random ones.

    Returns:
        The backbone, which `build_backbone` goes on to measure and freeze.

    Raises:
        InputError: If timm does not know the architecture, or the weights do not fit it.
    """
    name = config["architecture"]
    if not timm.is_model(name):
        raise InputError(
            f"backbone: {name!r} is unknown. Use resnet18, small, a timm name, a Hugging Face "
            "name such as facebook/dinov2-small, or a folder's path such as ./my-model."
        )
    with translate_load_errors(settings):
        # A downloaded config.json may shape the network, but not name files to read.
        model_args = {
            key: value
            for key, value in (config.get("model_args") or {}).items()
            if not re.match("pretrained|checkpoint", key)
        }
        input_shape = config.get("pretrained_cfg", config).get("input_size") or [3]
        arguments = {"in_chans": input_shape[0]} | model_args | {"num_classes": 0}
        if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            arguments["img_size"] = image_size
        network = _create_network(name, arguments, state)
    backbone = TimmBackbone(network, arguments["in_chans"], settings)
    backbone.normalise_by(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    return backbone


def _create_network(name: str, arguments: Config, state: State | None) -> Any:
    """Create a timm model, and check that any weights fit it."""
    if state is None:
        return timm.create_model(name, **arguments)
    # timm's loader renames old keys and resizes position embeddings, but passes over tensors that
    # are missing or left over. So each module that it makes reports what torch found on loading.
    reports = []

    def report_loading(module: nn.Module, *_: object) -> None:
        hook = module.register_load_state_dict_post_hook(lambda _, keys: reports.append(keys))
        hooks.enter_context(hook)

    source = {"state_dict": dict(state), "custom_load": False}
    with ExitStack() as hooks, register_module_module_registration_hook(report_loading):
        network: Any = timm.create_model(
            name, pretrained=True, pretrained_cfg_overlay=source, **arguments
        )
    classifiers = network.pretrained_cfg.get("classifier") or ()
    missing_keys, unexpected_keys = reports[-1]
    missing = [key for key in missing_keys if not key.startswith(classifiers)]
    unused = [
        key
        for key in unexpected_keys
        if not key.startswith(classifiers) and hasattr(network, key.partition(".")[0])
    ]
    check_keys(missing, unused)
    return network
