"""The image towers that transformers has.

Only the library's own classes are used, so no code in a model's repository ever runs.
"""

import inspect
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, revert_weight_conversion
from transformers.utils import logging

from protoprop.backbones.base import BlockOutput
from protoprop.backbones.library import LibraryBackbone, patches_as_map
from protoprop.backbones.sources import PROCESSORS, Config
from protoprop.backbones.weights import State, check_keys, translate_load_errors
from protoprop.settings import Settings
from protoprop.support.errors import InputError

_CAPTURABLE = "resnet", "vit", "dinov2", "dinov2_with_registers", "clip", "siglip"
# The values of model_type that are tested. Of another, the tokens need not be the patches in
# their order: MAE shuffles them, and YOLOS appends its own.
FAMILIES = (
    *_CAPTURABLE,
    *("regnet", "convnext", "convnextv2", "swin", "swinv2", "deit", "beit", "ijepa", "dinov3_vit"),
)
_PLAIN_OUTPUT = {"return_dict": True, "output_hidden_states": False, "output_attentions": False}
_NETWORK = "network."


class Tower(LibraryBackbone):
    def __init__(self, network: Any, family: str, image_size: int, settings: Settings) -> None:
        blocks = next(m for m in network.modules() if isinstance(m, nn.ModuleList))
        super().__init__(network, list(blocks), network.config.num_channels, settings)
        self._family, self.capturable = family, family in _CAPTURABLE
        self._pyramid = hasattr(network.config, "depths")
        self.staged = self._pyramid and len(blocks) == 4
        self._side = 0 if self._pyramid else image_size // network.config.patch_size
        self._options = _accepted(network.forward, interpolate_pos_encoding=True)

    @property
    def adaptable(self) -> list[nn.Module]:
        """A ResNet's first convolution belongs to its first stage."""
        return [self.network] if self._family == "resnet" and not self.cut else super().adaptable

    def _outputs(self, network: Any, images: Tensor, hidden: list[Tensor]) -> list[BlockOutput]:
        result = network(images, **self._options)
        pooled = None if result.pooler_output is None else result.pooler_output.flatten(1)
        return [*map(self._earlier, hidden[:-1]), self._output(result.last_hidden_state, pooled)]

    def _earlier(self, hidden: Tensor) -> BlockOutput:
        """A block of the last one's width passes the last norm too. CLIP's is for its token."""
        if self._pyramid:
            return self._output(hidden)
        parts = dict(self.network.named_children())
        normed = (parts.get("layernorm") or parts.get("norm") or parts["post_layernorm"])(hidden)
        if self._family == "clip":
            return self._output(hidden, normed[:, 0])
        return self._output(normed)

    def _output(self, hidden: Tensor, token: Tensor | None = None) -> BlockOutput:
        if hidden.ndim == 4:
            return BlockOutput(hidden, token)
        side = self._side or math.isqrt(hidden.shape[1])
        if token is None and hidden.shape[1] > side * side:
            token = hidden[:, 0]
        return BlockOutput(patches_as_map(hidden, side), token)

    def library_name(self, key: str) -> str:
        key = _within_tower(self.network, key)
        for conversion in get_model_conversion_mapping(self.network):
            if isinstance(conversion, WeightRenaming):
                key = conversion.rename_source_key(key)[0]
        return key

    def stored_state(self) -> State:
        """Under the names of the hub's files: transformers renames its modules between releases,
        but goes on reading those."""
        saved = revert_weight_conversion(self.network, self.network.state_dict())
        own = {k: v for k, v in self.state_dict().items() if not k.startswith(_NETWORK)}
        return own | {_NETWORK + name: tensor for name, tensor in saved.items()}


def build(config: Config, image_size: int, settings: Settings, state: State | None) -> Tower:
    family = str(config.get("model_type")).removesuffix("_vision_model")
    if family not in FAMILIES:
        raise InputError(
            f"backbone: {settings.backbone} is of the type {family!r}, which is not supported. "
            f"Use the same network from timm, or one of: {', '.join(sorted(FAMILIES))}."
        )
    kind = f"{family}_vision_model" if family in ("clip", "siglip") else family
    with translate_load_errors(settings):
        network = create(plain_config(config.get("vision_config") or config, kind), state)
    return Tower(network, family, image_size, settings)


@contextmanager
def quietly() -> Iterator[None]:
    """The library warns of its own defaults for SigLIP's text tower."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def plain_config(given: Config, model_type: str) -> Any:
    """A config.json can name an attention kernel, which is code on the hub."""
    values: Config = {k: v for k, v in given.items() if "_implementation" not in k} | _PLAIN_OUTPUT
    for key in "patch_size", "image_size":
        if isinstance(sides := values.get(key), list | tuple):
            if len(set(sides)) > 1:
                raise InputError(f"backbone: its {key} is {sides}, and only square ones work.")
            values[key] = sides[0]  # which is all that the library can resize positions by
    return transformers.AutoConfig.for_model(**values | {"model_type": model_type})


def create(config: Any, state: State | None, cls: Any = None) -> nn.Module:
    cls = cls or transformers.MODEL_MAPPING[type(config)]
    options = _accepted(cls.__init__, add_pooling_layer=False)  # which few checkpoints have
    if state is None:
        return cls(config, **options)
    previous = logging.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
    try:
        network, report = cls.from_pretrained(
            None,
            # The library takes tensors as they are, and training must not change the caller's.
            state_dict={name: tensor.clone() for name, tensor in state.items()},
            config=config,
            dtype="float32",
            use_kernels=False,
            ignore_mismatched_sizes=True,  # reported below, by name
            output_loading_info=True,
            **options,
        )
    finally:
        logging.set_tqdm_hook(previous)
    if mismatched := sorted(report["mismatched_keys"]):
        raise ValueError(f"their {mismatched[0][0]} has another shape")
    parts = tuple({name.partition(".")[0] + "." for name in network.state_dict()})
    unused = [k for k in report["unexpected_keys"] if _within_tower(network, k).startswith(parts)]
    check_keys(report["missing_keys"], unused)
    return network


def _within_tower(network: Any, key: str) -> str:
    """Without the name that the tower has in a classifier, or beside a text tower."""
    first, _, rest = key.partition(".")
    is_outer = first in (network.base_model_prefix, "vision_model") and not hasattr(network, first)
    return rest if is_outer else key


def _accepted(function: Any, **options: bool) -> dict[str, bool]:
    return {k: v for k, v in options.items() if k in inspect.signature(function).parameters}


@quietly()
def read_normalisation(folders: list[Path], config: Config, settings: Settings) -> tuple[Any, Any]:
    """The mean and std, for images from 0 to 1, that do what the first image processor does."""
    try:
        folder = next(f for f in folders if any((f / name).exists() for name in PROCESSORS))
        # The processor of a file that does not name one goes by the family.
        kind = transformers.AutoConfig.for_model(re.split("_with|_vision", config["model_type"])[0])
        own = transformers.AutoImageProcessor.from_pretrained(
            folder, config=kind, trust_remote_code=False
        )
        mean, std = (own.image_mean, own.image_std) if own.do_normalize else (0, 1)
        white = 255 * (own.rescale_factor if own.do_rescale else 1)
        return np.divide(mean, white), np.divide(std, white)
    except Exception:  # the library's errors for a bad file share no base class
        raise InputError(
            f"backbone: {settings.backbone} has no readable preprocessor_config.json, so how its "
            "images are normalised is unknown. Save its image processor beside it."
        ) from None
