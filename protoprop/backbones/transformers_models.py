"""The image networks that transformers implements can be backbones.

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
from typing_extensions import override

from protoprop.backbones.attention import use_quick_attention
from protoprop.backbones.base import BlockOutput
from protoprop.backbones.library import LibraryBackbone, patches_as_map
from protoprop.backbones.sources import PROCESSOR_FILES, Config
from protoprop.backbones.weights import State, check_keys, translate_load_errors
from protoprop.settings import Settings
from protoprop.support.errors import InputError

_PLAIN_TRANSFORMERS = "vit", "dinov2", "dinov2_with_registers", "clip", "siglip"
_CAPTURABLE_FAMILIES = "resnet", *_PLAIN_TRANSFORMERS
# These are the values of model_type that are tested. In another family, the tokens need not be the
# patches in their order: MAE shuffles them, and YOLOS appends its own.
FAMILIES = (
    *_CAPTURABLE_FAMILIES,
    "regnet",
    "convnext",
    "convnextv2",
    "swin",
    "swinv2",
    "deit",
    "beit",
    "ijepa",
    "dinov3_vit",
)
_PLAIN_OUTPUT = {"return_dict": True, "output_hidden_states": False, "output_attentions": False}
_NETWORK_PREFIX = "network."


class TransformersBackbone(LibraryBackbone):
    """A backbone that wraps an image network from transformers.

    Args:
        network: The network, without a classifier or a text tower.
        family: Its `model_type`, one of `FAMILIES`.
        image_size: The width and height of the input images, in pixels.
        settings: The training's settings.
    """

    def __init__(self, network: Any, family: str, image_size: int, settings: Settings) -> None:
        blocks = next(module for module in network.modules() if isinstance(module, nn.ModuleList))
        super().__init__(network, list(blocks), network.config.num_channels, settings)
        self._family = family
        self.capturable = family in _CAPTURABLE_FAMILIES
        # A pyramid, such as a ResNet or a Swin, has another grid size at each stage.
        self._is_pyramid = hasattr(network.config, "depths")
        self.staged = self._is_pyramid and len(blocks) == 4
        self._grid_size = 0 if self._is_pyramid else image_size // network.config.patch_size
        self._forward_options = _accepted_options(network.forward, interpolate_pos_encoding=True)

    @property
    @override
    def adaptable(self) -> list[nn.Module]:
        if self._family == "resnet" and not self.cut:
            return [self.network]  # A ResNet's first convolution belongs to its first stage.
        return super().adaptable

    @override
    def _run_network(self, network: Any, images: Tensor, hidden: list[Tensor]) -> list[BlockOutput]:
        result = network(images, **self._forward_options)
        token = None if result.pooler_output is None else result.pooler_output.flatten(1)
        earlier = [self._earlier_block_output(hidden_state) for hidden_state in hidden[:-1]]
        return [*earlier, self._block_output(result.last_hidden_state, token)]

    def _earlier_block_output(self, hidden: Tensor) -> BlockOutput:
        """Convert the hidden state of a block before the last."""
        if self._is_pyramid:
            return self._block_output(hidden)
        # The block has the last one's width, so its output passes through the final norm too.
        children = dict(self.network.named_children())
        final_norm = children.get("layernorm") or children.get("norm") or children["post_layernorm"]
        normed = final_norm(hidden)
        if self._family == "clip":  # CLIP's final norm is for the class token alone.
            return self._block_output(hidden, token=normed[:, 0])
        return self._block_output(normed)

    def _block_output(self, hidden: Tensor, token: Tensor | None = None) -> BlockOutput:
        """Convert a map or a sequence of tokens. Any class token is the default for `token`."""
        if hidden.ndim == 4:
            return BlockOutput(hidden, token)
        grid_size = self._grid_size or math.isqrt(hidden.shape[1])
        if token is None and hidden.shape[1] > grid_size * grid_size:
            token = hidden[:, 0]
        return BlockOutput(patches_as_map(hidden, grid_size), token)

    @override
    def network_key(self, key: str) -> str:
        key = _without_outer_prefix(self.network, key)
        for conversion in get_model_conversion_mapping(self.network):
            if isinstance(conversion, WeightRenaming):
                key = conversion.rename_source_key(key)[0]
        return key

    def stored_state(self) -> State:
        """Return the backbone's tensors, under the names that the Hub's files use.

        transformers renames its modules between releases, but goes on reading those names.

        Returns:
            The backbone's own buffers, and the network's tensors with the prefix "network.".
        """
        network_state = revert_weight_conversion(self.network, self.network.state_dict())
        buffers = {
            name: tensor
            for name, tensor in self.state_dict().items()
            if not name.startswith(_NETWORK_PREFIX)
        }
        return buffers | {_NETWORK_PREFIX + name: tensor for name, tensor in network_state.items()}


def build(
    config: Config, image_size: int, settings: Settings, state: State | None
) -> TransformersBackbone:
    """Build a backbone from the image network of a transformers model.

    Args:
        config: The content of the model's config.json.
        image_size: The width and height of the input images, in pixels.
        settings: The training's settings.
        state: The weights, or None for random ones.

    Returns:
        The backbone, which `build_backbone` goes on to measure and freeze.

    Raises:
        InputError: If the model is not of one of `FAMILIES`, or the weights do not fit it.
    """
    family = str(config.get("model_type")).removesuffix("_vision_model")
    if family not in FAMILIES:
        raise InputError(
            f"backbone: {settings.backbone} is of the type {family!r}, which is not supported. "
            f"Use the same network from timm, or one of: {', '.join(sorted(FAMILIES))}."
        )
    model_type = f"{family}_vision_model" if family in ("clip", "siglip") else family
    with translate_load_errors(settings):
        vision_config = safe_config(config.get("vision_config") or config, model_type)
        network = create_network(vision_config, state)
    if family in _PLAIN_TRANSFORMERS:
        use_quick_attention(network)
    return TransformersBackbone(network, family, image_size, settings)


@contextmanager
def silence_warnings() -> Iterator[None]:
    """Let transformers log only errors, as it warns of its own defaults for SigLIP's text tower."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def safe_config(saved: Config, model_type: str) -> Any:
    """Make a transformers configuration from saved values, without any that would run remote code.

    A config.json can name an attention kernel, which is code on the Hub.

    Args:
        saved: The content of a config.json, or its part for one tower.
        model_type: The library's name for the kind of network.

    Returns:
        The library's configuration object, set to return no hidden states or attention weights.

    Raises:
        InputError: If the patches or the images are not square.
    """
    values: Config = {key: value for key, value in saved.items() if "_implementation" not in key}
    values |= _PLAIN_OUTPUT
    for key in "patch_size", "image_size":
        sizes = values.get(key)
        if isinstance(sizes, list | tuple):
            if len(set(sizes)) > 1:
                raise InputError(f"backbone: its {key} is {sizes}, and only square ones work.")
            values[key] = sizes[0]  # The library resizes position embeddings only by one number.
    values["model_type"] = model_type
    return transformers.AutoConfig.for_model(**values)


def create_network(config: Any, state: State | None, network_class: Any = None) -> nn.Module:
    """Create a transformers network, and check that any weights fit it.

    Args:
        config: The result of `safe_config`.
        state: The weights, which are copied, or None for random ones.
        network_class: The class to create, or None for the configuration's model without a head.

    Returns:
        The network, in float32.

    Raises:
        ValueError: If a tensor that matters is missing, is left over or has another shape.
    """
    network_class = network_class or transformers.MODEL_MAPPING[type(config)]
    # Few checkpoints have the weights of a pooling layer.
    options = _accepted_options(network_class.__init__, add_pooling_layer=False)
    if state is None:
        return network_class(config, **options)

    previous_hook = logging.set_tqdm_hook(
        lambda progress_bar, args, kwargs: progress_bar(*args, **kwargs | {"disable": True})
    )
    try:
        network, report = network_class.from_pretrained(
            None,
            # The library takes tensors as they are, and training must not change the caller's.
            state_dict={name: tensor.clone() for name, tensor in state.items()},
            config=config,
            dtype="float32",
            use_kernels=False,
            ignore_mismatched_sizes=True,  # They are reported below, by name.
            output_loading_info=True,
            **options,
        )
    finally:
        logging.set_tqdm_hook(previous_hook)

    mismatched = sorted(report["mismatched_keys"])
    if mismatched:
        raise ValueError(f"their {mismatched[0][0]} has another shape")
    prefixes = tuple({name.partition(".")[0] + "." for name in network.state_dict()})
    unused = [
        key
        for key in report["unexpected_keys"]
        if _without_outer_prefix(network, key).startswith(prefixes)
    ]
    check_keys(report["missing_keys"], unused)
    return network


def _without_outer_prefix(network: Any, key: str) -> str:
    """Remove the name that the network has within a classifier, or beside a text tower."""
    first, _, rest = key.partition(".")
    is_outer = first in (network.base_model_prefix, "vision_model") and not hasattr(network, first)
    return rest if is_outer else key


def _accepted_options(function: Any, **options: bool) -> dict[str, bool]:
    """Return those of the keyword arguments that a function has parameters for."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name in parameters}


@silence_warnings()
def read_normalisation(folders: list[Path], config: Config, settings: Settings) -> tuple[Any, Any]:
    """Read how a model's image processor rescales and normalises its images.

    Args:
        folders: The folders to look in. The first that has an image processor is used.
        config: The content of the model's config.json.
        settings: The settings, whose `backbone` an error names.

    Returns:
        The mean and the standard deviation that do the same to pixel values from 0 to 1.

    Raises:
        InputError: If no image processor can be read.
    """
    try:
        folder = next(folder for folder in folders if _has_image_processor(folder))
        # If the file does not name the processor's class, the family decides it.
        family = re.split("_with|_vision", config["model_type"])[0]
        family_config = transformers.AutoConfig.for_model(family)
        processor = transformers.AutoImageProcessor.from_pretrained(
            folder, config=family_config, trust_remote_code=False
        )
        mean = processor.image_mean if processor.do_normalize else 0
        std = processor.image_std if processor.do_normalize else 1
        white = 255 * (processor.rescale_factor if processor.do_rescale else 1)
        return np.divide(mean, white), np.divide(std, white)
    except Exception:  # The library's errors for a bad file share no base class.
        raise InputError(
            f"backbone: {settings.backbone} has no readable preprocessor_config.json, so how its "
            "images are normalised is unknown. Save its image processor beside it."
        ) from None


def _has_image_processor(folder: Path) -> bool:
    return any((folder / name).exists() for name in PROCESSOR_FILES)
