"""Every backbone has a frozen part, whose output can be cached, and then a fine-tuned part."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d
from typing_extensions import override

from protoprop.settings import Settings
from protoprop.support.errors import InputError
from protoprop.support.hashing import sha256_hex

_IMAGENET_MEAN = 0.485, 0.456, 0.406
_IMAGENET_STD = 0.229, 0.224, 0.225
_FROZEN_STAGES = {"none": 0, "stage1": 1, "stage2": 2, "stage3": 3}
# A block can be pooled in three ways: by its token, by its patches' mean, and by their maximum.
# Each value of the setting `pooling` selects a slice of these.
_POOLING_COUNT = 3
_ALL_POOLINGS = slice(None)
_POOLINGS = {
    "token": slice(0, 1),
    "mean": slice(1, 2),
    "token_mean": slice(0, 2),
    "token_mean_max": slice(0, 3),
}


class Features(NamedTuple):
    """The features that a backbone gives a method for a batch of images.

    Args:
        maps: The last `scales` feature maps, each (batch, channels, height, width), with the
            coarsest last.
        pooled: One vector for each whole image, (batch, width).

    Example:
        A method embeds each image by the maximum over its patches::

            def embed(self, features: Features) -> Tensor:
                return features.maps[-1].amax(dim=(2, 3))
    """

    maps: list[Tensor]
    pooled: Tensor


class BlockOutput(NamedTuple):
    """The output of one block of a network.

    Args:
        map: The feature map, (batch, channels, height, width).
        token: The network's own summary of each image, such as a class token, (batch, channels).
            It is None if the network has none at this block.
    """

    map: Tensor
    token: Tensor | None = None

    def pooled(self, poolings: slice) -> Tensor:
        """Pool the block's output in one or more ways.

        Args:
            poolings: A slice of the three poolings: the token, the mean of the patches and their
                maximum. The mean stands in for a missing token.

        Returns:
            A float32 tensor, (batch, poolings, channels).
        """
        patches = self.map.float()
        # These are functions so that only the selected ones are computed.
        pools: list[Callable[[], Tensor]] = [
            lambda: patches.mean(dim=(2, 3)) if self.token is None else self.token.float(),
            lambda: patches.mean(dim=(2, 3)),
            lambda: patches.amax(dim=(2, 3)),
        ]
        return torch.stack([pool() for pool in pools[poolings]], dim=1)


class Backbone(nn.Module):
    """A network that turns images into `Features`, in two steps of which the first can be cached.

    The features of a batch are `backbone(backbone.fixed_features(images))`. The network is a chain
    of blocks. Those before the *cut* are frozen, and those after it are fine-tuned. A subclass
    implements `_run_to_cut` and `_run_from_cut`. Use `build_backbone` to make one.

    Args:
        settings: The training's settings.
        blocks: The network's blocks, in the order in which they run.
        channels: The number of channels of the network's input, 1 or 3.

    Attributes:
        cut: The number of blocks, from the first, that are frozen.
        depth: The number of blocks, from the last, whose output is needed.
        is_frozen: Whether no part of the backbone is trained.
        frozen: The modules that are never trained, batch statistics included.
        map_shapes: The channels, height and width of each feature map.
        block_widths: The channels of each pooled block, shallowest first.
        capturable: Whether the forward pass is known to suit a CUDA graph.
        description: The configuration of the backbone's repository as JSON, or "" if it has none.
        images_cached: The number of images whose features it has computed for the cache.

    Raises:
        InputError: If `channels` is not 1 or 3, or `pooled_blocks` exceeds the number of blocks.
    """

    mean: Tensor
    std: Tensor
    image_size: int
    map_shapes: list[tuple[int, ...]]
    block_widths: list[int]
    capturable = True
    description = ""
    images_cached = 0

    def __init__(self, settings: Settings, blocks: list[nn.Module], channels: int = 3) -> None:
        super().__init__()
        if channels not in (1, 3):
            raise InputError(
                f"backbone: {settings.backbone} takes images of {channels} channels. "
                "Use one for colour or grey images."
            )
        self.settings = settings
        self.blocks = blocks
        self.channels = channels
        self.scales = settings.scales
        self._pooled_indices = _pooled_block_indices(settings, len(blocks))
        self.depth = max(self.scales, -self._pooled_indices[0])
        self.cut = _frozen_block_count(settings, len(blocks))
        self.is_frozen = settings.frozen_backbone
        self.frozen: list[nn.Module] = []
        self.normalise_by(_IMAGENET_MEAN, _IMAGENET_STD)

    def normalise_by(self, mean: ArrayLike, std: ArrayLike) -> None:
        """Set the mean and the standard deviation by which input images are normalised.

        Values that do not match the number of channels are averaged, as timm does.

        Args:
            mean: The mean of each channel, for pixel values from 0 to 1.
            std: The standard deviation of each channel, on the same scale.
        """
        for name, values in ("mean", np.ravel(mean)), ("std", np.ravel(std)):
            if len(values) != self.channels:
                values = values.mean().repeat(self.channels)
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1))

    @property
    def adaptable(self) -> list[nn.Module]:
        """The modules whose layers get adapters, if the settings ask for any."""
        return self.blocks[self.cut :]

    @property
    def has_fixed_part(self) -> bool:
        """Whether `fixed_features` does work that is worth caching."""
        return self.is_frozen or self.cut > 0

    @property
    def outputs_needed_at_cut(self) -> int:
        """The number of frozen blocks, from the last, whose output `_run_from_cut` needs."""
        return max(1, self.depth - len(self.blocks) + self.cut)

    @property
    def widths(self) -> list[int]:
        """The number of channels of each feature map in `Features.maps`."""
        return [shape[0] for shape in self.map_shapes]

    @property
    def pooled_parts(self) -> list[int]:
        """The width of each block's part of the pooled vector, repeated for each pooling."""
        poolings = _POOLINGS[self.settings.pooling]
        return self._used_widths * (poolings.stop - poolings.start)

    @property
    def pooled_width(self) -> int:
        """The width of `Features.pooled`."""
        return sum(self.pooled_parts)

    @property
    def _used_widths(self) -> list[int]:
        """The widths of the last `pooled_last` pooled blocks, or of all if that is None."""
        return self.block_widths[-(self.settings.pooled_last or 0) :]

    @property
    def token_columns(self) -> slice:
        """The columns of `Features.pooled` with the last block's token, if `pooling` has one."""
        width = sum(self._used_widths)
        return slice(width - self.widths[-1], width)

    def fixed_features(self, images: Tensor) -> list[Tensor]:
        """Normalise images, and run the part of the backbone that training cannot change.

        Args:
            images: RGB images, (batch, 3, size, size), with values from 0 to 255.

        Returns:
            The input of `forward`, without gradients. For a wholly frozen backbone, that is the
            feature maps and then the pooled blocks, (batch, poolings, channels). Otherwise it is
            the last frozen blocks' outputs, or the normalised images if there is no fixed part.
        """
        with torch.no_grad():
            if self.channels == 1:  # These weights are ITU-R 601's, which Pillow uses for grey.
                red, green, blue = images.split(1, dim=1)
                images = 0.299 * red + 0.587 * green + 0.114 * blue
            fixed = self._run_to_cut((images - 255 * self.mean).mul_(1 / (255 * self.std)))
            if not self.is_frozen:
                return fixed
            # Every pooling is computed, so that one cache serves a search over them.
            return self._pool(self._run_from_cut(fixed), _ALL_POOLINGS)

    def forward(self, fixed: list[Tensor]) -> Features:
        """Run the fine-tuned part, if there is one, and pool its output as the settings say.

        Args:
            fixed: The result of `fixed_features` for a batch.

        Returns:
            The batch's features.
        """
        poolings = _POOLINGS[self.settings.pooling]
        if not self.is_frozen:
            fixed = self._pool(self._run_from_cut(fixed), poolings)
            poolings = _ALL_POOLINGS  # Only the selected ones were computed.
        pooled = fixed[-1][:, poolings, -sum(self._used_widths) :]
        return Features(fixed[:-1], pooled.flatten(1))

    def _run_to_cut(self, images: Tensor) -> list[Tensor]:
        """Run normalised images through the first `cut` blocks, and return what the rest need."""
        raise NotImplementedError

    def _run_from_cut(self, fixed: list[Tensor]) -> list[BlockOutput]:
        """Run the remaining blocks, and return the outputs of the last `depth` blocks."""
        raise NotImplementedError

    def _pool(self, outputs: list[BlockOutput], poolings: slice) -> list[Tensor]:
        """Return the feature maps, shrunk to `patch_grid`, and then the pooled blocks.

        Those are concatenated into one tensor, (batch, poolings, channels).
        """
        maps = [output.map.float() for output in outputs[-self.scales :]]
        pooled_blocks = [outputs[index].pooled(poolings) for index in self._pooled_indices]
        pooled = torch.cat(pooled_blocks, dim=2)
        grid_size = self.settings.patch_grid
        if grid_size:
            for index, feature_map in enumerate(maps):
                if feature_map.shape[-1] > grid_size:
                    maps[index] = adaptive_avg_pool2d(feature_map, grid_size)
        return [*maps, pooled]

    def measure(self, image_size: int) -> None:
        """Set `image_size`, `map_shapes` and `block_widths`, by running one blank image.

        This leaves the backbone in evaluation mode.

        Args:
            image_size: The width and height of the input images, in pixels.
        """
        blank = torch.zeros(1, self.channels, image_size, image_size)
        self.eval()
        with torch.no_grad():
            outputs = self._run_from_cut(self._run_to_cut(blank))
            *maps, _ = self._pool(outputs, _POOLINGS[self.settings.pooling])
        self.image_size = image_size
        self.map_shapes = [tuple(feature_map.shape[1:]) for feature_map in maps]
        self.block_widths = [outputs[index].map.shape[1] for index in self._pooled_indices]

    def fixed_shapes(self) -> list[tuple[int, ...]]:
        """Return the shape of each tensor of `fixed_features`, for one image."""
        if self.is_frozen:
            return [*self.map_shapes, (_POOLING_COUNT, sum(self.block_widths))]
        blank = self.mean.new_zeros(1, 3, self.image_size, self.image_size)
        return [tuple(tensor.shape[1:]) for tensor in self.fixed_features(blank)]

    def with_shared_features(self, settings: Settings) -> Self:
        """Make a backbone that takes this frozen one's `fixed_features`, and pools them anew.

        The members of an ensemble use this to share one network.

        Args:
            settings: The settings that say how the new backbone pools.

        Returns:
            A shallow copy. It holds no layers, as `torch.export` cannot trace a model that has one
            layer under two names.
        """
        other = copy.copy(self)
        other.settings = settings
        other._modules = {}
        other._buffers = dict(self._buffers)
        return other

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # Frozen modules must not update their batch statistics.
        for module in self.frozen:
            module.eval()
        if self.settings.head_epochs:
            # The head has learnt from the pretrained statistics, and a small batch's would undo it.
            for module in self.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return self

    def stored_state(self) -> dict[str, Tensor]:
        """Return the backbone's tensors, under the names that they have in a model file."""
        return self.state_dict()

    @cached_property
    def fixed_digest(self) -> str:
        """A SHA-256 of the tensors that decide `fixed_features`, whatever their names or order."""
        tensors = [tensor.detach() for tensor in self.parameters() if not tensor.requires_grad]
        tensors += [buffer for module in self.frozen for buffer in module.buffers()]
        digests = [
            sha256_hex(tensor.cpu().contiguous().numpy().tobytes())
            for tensor in (self.mean, self.std, *tensors)
        ]
        return sha256_hex("".join(sorted(digests)))

    @property
    def fixed_identity(self) -> str:
        """A cache key: two backbones that have the same one give the same `fixed_features`."""
        settings = self.settings
        reduction = settings.patch_grid if self.is_frozen else "unreduced"
        # The layers count too: the same weights can sit in networks that compute different things.
        network = self.fixed_digest, self.frozen, self.description
        return repr((settings.scales, settings.pooled_blocks, reduction, network))


def _frozen_block_count(settings: Settings, block_count: int) -> int:
    if settings.tuned_blocks is not None:
        return max(0, block_count - settings.tuned_blocks)
    if settings.freeze == "all":
        return block_count if settings.frozen_backbone else 0
    return _FROZEN_STAGES[settings.freeze]


def _pooled_block_indices(settings: Settings, block_count: int) -> list[int]:
    """Return the negative indices of the blocks to pool, evenly spaced up to the last, -1."""
    count = settings.pooled_blocks
    if count > max(1, block_count):
        raise InputError(
            f"pooled_blocks: {settings.backbone} has {block_count} blocks, so {count} cannot be "
            f"pooled. Give {max(1, block_count)} at most."
        )
    return [-1 - step * block_count // count for step in reversed(range(count))]
