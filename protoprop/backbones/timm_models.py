"""Any timm model whose features are a map, or a square of patch tokens."""

import math
import re
from contextlib import ExitStack
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from protoprop.backbones.base import BlockOutput
from protoprop.backbones.library import LibraryBackbone, patches_as_map
from protoprop.backbones.sources import Config
from protoprop.backbones.weights import State, check_keys, translate_load_errors
from protoprop.settings import Settings
from protoprop.support.errors import InputError

_BLOCK_LISTS = "blocks", "stages", "layers"
# A buffer of the networks whose `token` has to leave out other tokens. A model stored without it
# was trained with those, and must go on seeing them.
_PATCHES_ONLY = "patches_only"


class TimmBackbone(LibraryBackbone):
    capturable = False  # unknown, and a failed capture cannot be undone

    def __init__(self, network: Any, channels: int, settings: Settings) -> None:
        super().__init__(network, _blocks(network), channels, settings)
        self._prefix = getattr(network, "num_prefix_tokens", 0)
        self._mark_token(settings)

    def shared(self, settings: Settings) -> Self:
        if self.settings.pooling == "mean":  # which reads no token, and so has not marked it
            self._mark_token(settings)
        return super().shared(settings)

    def _mark_token(self, settings: Settings) -> None:
        if getattr(self.network, "attn_pool", None) is not None:
            patches_only = not getattr(self.network, "pool_include_prefix", True)
        else:  # Registers are no summary of the image.
            patches_only = not any("cls_token" in name for name in self.network.state_dict())
        if patches_only and self._prefix and settings.pooling != "mean":
            self.network.register_buffer(_PATCHES_ONLY, torch.ones(1))

    def _load_from_state_dict(self, state: State, prefix: str, *others: Any) -> None:
        if f"{prefix}network.{_PATCHES_ONLY}" not in state:
            self.network._buffers.pop(_PATCHES_ONLY, None)
        super()._load_from_state_dict(state, prefix, *others)

    def _outputs(self, network: Any, images: Tensor, hidden: list[Tensor]) -> list[BlockOutput]:
        if self.depth > 1:
            last, (*earlier, _) = network.forward_intermediates(images, indices=self.depth)
        else:
            last, earlier = network.forward_features(images), []
        if last.ndim == 3:
            side = math.isqrt(last.shape[1] - self._prefix)
            return [
                *map(BlockOutput, earlier),
                BlockOutput(patches_as_map(last, side), self._token(last)),
            ]
        if last.ndim != 4:
            raise ValueError("it has no spatial feature map")
        if last.shape[1] != network.num_features or getattr(network, "output_fmt", "") == "NHWC":
            last = last.permute(0, 3, 1, 2)
        return [*map(BlockOutput, earlier), BlockOutput(last)]

    def _token(self, tokens: Tensor) -> Tensor | None:
        """A transformer's attention pooling, or else its class token."""
        skipped = self._prefix if hasattr(self.network, _PATCHES_ONLY) else 0
        if getattr(self.network, "attn_pool", None) is not None:
            return self.network.attn_pool(tokens[:, skipped:])
        return tokens[:, 0] if self._prefix > skipped else None


def _blocks(network: nn.Module) -> list[nn.Module]:
    children = dict(network.named_children())
    for name in _BLOCK_LISTS:
        if isinstance(blocks := children.get(name), nn.Sequential | nn.ModuleList):
            return list(blocks)
    return [child for name, child in children.items() if re.fullmatch(r"(layer|s)\d", name)]


def build(config: Config, image_size: int, settings: Settings, state: State | None) -> TimmBackbone:
    """config: a config.json as timm writes it, or just its `architecture`."""
    name = config["architecture"]
    if not timm.is_model(name):
        raise InputError(
            f"backbone: {name!r} is unknown. Use resnet18, small, a timm name, a Hugging Face "
            "name such as facebook/dinov2-small, or a folder's path such as ./my-model."
        )
    with translate_load_errors(settings):
        # A downloaded config.json may shape the network, but not name files to read.
        given = config.get("model_args") or {}
        arguments = {k: v for k, v in given.items() if not re.match("pretrained|checkpoint", k)}
        shape = config.get("pretrained_cfg", config).get("input_size") or [3]
        arguments = {"in_chans": shape[0]} | arguments | {"num_classes": 0}
        if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            arguments["img_size"] = image_size
        network = _create(name, arguments, state)
    backbone = TimmBackbone(network, arguments["in_chans"], settings)
    backbone.normalise_by(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    return backbone


def _create(name: str, arguments: Config, state: State | None) -> Any:
    """timm's loader renames old keys and resizes position embeddings, but passes over tensors that
    are missing or left over. So each module that it makes reports what torch found on loading."""
    if state is None:
        return timm.create_model(name, **arguments)
    reports = []

    def listen(module: nn.Module, *_: object) -> None:
        hook = module.register_load_state_dict_post_hook(lambda _, keys: reports.append(keys))
        hooks.enter_context(hook)

    source = {"state_dict": dict(state), "custom_load": False}
    with ExitStack() as hooks, register_module_module_registration_hook(listen):
        network: Any = timm.create_model(name, True, pretrained_cfg_overlay=source, **arguments)
    classifiers = network.pretrained_cfg.get("classifier") or ()
    missing, unused = ([k for k in keys if not k.startswith(classifiers)] for keys in reports[-1])
    check_keys(missing, [key for key in unused if hasattr(network, key.partition(".")[0])])
    return network
