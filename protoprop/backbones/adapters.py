"""Small trainable additions to a frozen network, from peft. A stored model has them merged in."""

import re
from pathlib import Path
from typing import Any, TypeVar

import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from protoprop.backbones.base import Backbone
from protoprop.backbones.library import LibraryBackbone
from protoprop.backbones.weights import check_keys, read_weights, translate_load_errors

Network = TypeVar("Network", bound=nn.Module)


def add_adapters(backbone: Backbone) -> None:
    """Freezes the network, and adapts each linear layer and convolution after the cut."""
    settings = backbone.settings
    inside = {module for block in backbone.adaptable for module in block.modules()}
    targets = [
        name
        for name, module in backbone.named_modules()
        if module in inside
        and isinstance(module, nn.Linear | nn.Conv2d)
        and getattr(module, "groups", 1) == 1
    ]
    config: Any
    if settings.adapter == "ia3":
        config = peft.IA3Config(target_modules=targets, feedforward_modules=[])
    else:
        rank = settings.adapter_rank
        config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets)
    peft.inject_adapter_in_model(config, backbone)


def merge_saved(backbone: LibraryBackbone, folder: Path) -> None:
    """Merges in the adapter that peft saved there, less its part in a head or a text tower."""
    network, saved = backbone.network, read_weights(folder)
    parts = {name.partition(".")[0] for name in network.state_dict()}
    with translate_load_errors(backbone.settings):
        names = {backbone.library_name(key.removeprefix("base_model.model.")): key for key in saved}
        state = {name: saved[key] for name, key in names.items() if name.split(".")[0] in parts}
        if not state:
            raise ValueError("the adapter changes none of its layers")
        config: Any = peft.PeftConfig.from_pretrained(str(folder))
        config.modules_to_save = None  # whose tensors simply take the network's place
        peft.inject_adapter_in_model(config, network, state_dict=state)
        for pattern in getattr(config, "alpha_pattern", ()):
            if not any(re.fullmatch(rf"(.*\.)?{pattern}", n) for n, _ in network.named_modules()):
                raise ValueError(f"the adapter's alpha_pattern {pattern} names no layer")
        report: Any = peft.set_peft_model_state_dict(network, state)
        check_keys([k for k in report.missing_keys if ".default" in k], report.unexpected_keys)
        del merged(network).requires_grad_().peft_config


def merged(network: Network) -> Network:
    """Brings it back to its own shape, in which it computes the same."""
    for name, module in list(network.named_modules()):
        if isinstance(module, BaseTunerLayer):
            module.merge()
            network.set_submodule(name, module.get_base_layer())
    return network
