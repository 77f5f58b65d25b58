"""Adapters (LoRA and IA3, from peft) are small trainable additions to a frozen network.

A stored model has them merged into its weights.
"""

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
    """Freeze a backbone's weights, and add trainable adapters to it in place.

    Each linear layer and ungrouped convolution in `backbone.adaptable` gets one.

    Args:
        backbone: The backbone, whose settings give the kind of adapter and its rank.
    """
    settings = backbone.settings
    adaptable_modules = {module for block in backbone.adaptable for module in block.modules()}
    targets = [
        name
        for name, module in backbone.named_modules()
        if module in adaptable_modules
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


def merge_saved_adapter(backbone: LibraryBackbone, folder: Path) -> None:
    """Merge an adapter that peft saved into a backbone's weights, in place.

    The parts of the adapter that belong to a classifier head or a text tower are ignored.

    Args:
        backbone: The backbone, with the weights of the adapter's base model.
        folder: The folder that holds the adapter's configuration and weights.

    Raises:
        InputError: If the adapter cannot be read, or does not fit the backbone.
    """
    network = backbone.network
    saved = read_weights(folder)
    top_level_names = {name.partition(".")[0] for name in network.state_dict()}
    with translate_load_errors(backbone.settings):
        state = {}
        for saved_key, tensor in saved.items():
            key = backbone.network_key(saved_key.removeprefix("base_model.model."))
            if key.split(".")[0] in top_level_names:
                state[key] = tensor
        if not state:
            raise ValueError("the adapter changes none of its layers")

        config: Any = peft.PeftConfig.from_pretrained(str(folder))
        config.modules_to_save = None  # Their saved tensors simply replace the network's.
        peft.inject_adapter_in_model(config, network, state_dict=state)
        for pattern in getattr(config, "alpha_pattern", ()):
            module_names = (name for name, _ in network.named_modules())
            if not any(re.fullmatch(rf"(.*\.)?{pattern}", name) for name in module_names):
                raise ValueError(f"the adapter's alpha_pattern {pattern} names no layer")
        report: Any = peft.set_peft_model_state_dict(network, state)
        missing_adapter_keys = [key for key in report.missing_keys if ".default" in key]
        check_keys(missing_adapter_keys, report.unexpected_keys)

        merge_adapters(network)
        network.requires_grad_()
        del network.peft_config


def merge_adapters(network: Network) -> Network:
    """Fold each adapter into the layer that it adapts, and remove it, in place.

    Args:
        network: A network with peft's adapters.

    Returns:
        The same network, which has its original layers again and gives the same output.
    """
    for name, module in list(network.named_modules()):
        if isinstance(module, BaseTunerLayer):
            module.merge()
            network.set_submodule(name, module.get_base_layer())
    return network
