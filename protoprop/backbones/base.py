"""What every backbone is: a frozen part, whose output can be cached, and a tuned part."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from protoprop.settings import Settings
from protoprop.support.errors import InputError
from protoprop.support.hashing import sha256_hex

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_FROZEN_STAGES = {"none": 0, "stage1": 1, "stage2": 2, "stage3": 3}


class Features(NamedTuple):
    """maps: the last `scales` feature maps, (batch, channels, height, width), coarsest last.

    pooled: (batch, width), the whole image as one vector.
    """

    maps: list[Tensor]
    pooled: Tensor


class BlockOutput(NamedTuple):
    """A block's map and, if the network has one there, its own summary of the image."""

    map: Tensor
    token: Tensor | None = None

    def pooled(self, kinds: slice) -> Tensor:
        """(batch, kinds, channels)."""
        patches = self.map.float()
        pools: list[Callable[[], Tensor]] = [
            lambda: patches.mean(dim=(2, 3)) if self.token is None else self.token.float(),
            lambda: patches.mean(dim=(2, 3)),
            lambda: patches.amax(dim=(2, 3)),
        ]
        return torch.stack([pool() for pool in pools[kinds]], dim=1)


_KINDS = 3  # of pooling: the token, the mean and the maximum
_POOLINGS = {
    "token": slice(0, 1),
    "mean": slice(1, 2),
    "token_mean": slice(0, 2),
    "token_mean_max": slice(0, 3),
}


class Backbone(nn.Module):
    """`self(self.fixed_features(images))` gives the `Features`.

    A subclass is a chain of `blocks`, of which the first `cut` are frozen. It supplies `_start` and
    `_finish`, the two sides of that cut.

    depth: of how many blocks, the last ones, `_finish` gives the output.
    frozen: the modules that are never trained, batch statistics included.
    map_shapes: the channels, height and width of each map.
    block_widths: the channels of each pooled block, shallowest first.
    capturable: whether its forward pass is known to suit a CUDA graph.
    description: a repository's configuration, in JSON.
    images_cached: for how many images it has computed features for the cache.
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
        self.settings, self.blocks, self.channels = settings, blocks, channels
        self.scales, self._pooled = settings.scales, _pooled_blocks(settings, len(blocks))
        self.depth = max(self.scales, -self._pooled[0])
        self.cut = _frozen_blocks(settings, len(blocks))
        self.is_frozen = settings.frozen_backbone
        self.frozen: list[nn.Module] = []
        self.normalise_by(*_IMAGENET)

    def normalise_by(self, mean: ArrayLike, std: ArrayLike) -> None:
        """For images from 0 to 1. Values that are not one a channel are averaged, as in timm."""
        for name, given in ("mean", np.ravel(mean)), ("std", np.ravel(std)):
            values = given if len(given) == self.channels else given.mean().repeat(self.channels)
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1))

    @property
    def adaptable(self) -> list[nn.Module]:
        """Where adapters go."""
        return self.blocks[self.cut :]

    @property
    def has_fixed_part(self) -> bool:
        """Whether `fixed_features` does work that is worth caching."""
        return self.is_frozen or self.cut > 0

    @property
    def kept_at_cut(self) -> int:
        """How many of the frozen blocks' outputs `_finish` needs."""
        return max(1, self.depth - len(self.blocks) + self.cut)

    @property
    def widths(self) -> list[int]:
        """The channels of each map."""
        return [shape[0] for shape in self.map_shapes]

    @property
    def pooled_parts(self) -> list[int]:
        """The width of each block's part of the pooled vector, once for each kind of pooling."""
        kinds = _POOLINGS[self.settings.pooling]
        return self._used_widths * (kinds.stop - kinds.start)

    @property
    def pooled_width(self) -> int:
        """The width of the pooled vector."""
        return sum(self.pooled_parts)

    @property
    def _used_widths(self) -> list[int]:
        return self.block_widths[-(self.settings.pooled_last or 0) :]

    @property
    def token_columns(self) -> slice:
        """Where `pooled` has the last block's token, under a `pooling` that has one."""
        width = sum(self._used_widths)
        return slice(width - self.widths[-1], width)

    def fixed_features(self, images: Tensor) -> list[Tensor]:
        """All that training cannot change. images: (batch, 3, size, size), from 0 to 255."""
        with torch.no_grad():
            if self.channels == 1:  # ITU-R 601, as Pillow makes an image grey
                red, green, blue = images.split(1, dim=1)
                images = 0.299 * red + 0.587 * green + 0.114 * blue
            fixed = self._start((images - 255 * self.mean).mul_(1 / (255 * self.std)))
            if not self.is_frozen:
                return fixed
            # Every kind of pooling, so that one cache serves a search over them.
            return self._reduce(self._finish(fixed), slice(None))

    def forward(self, fixed: list[Tensor]) -> Features:
        kinds = _POOLINGS[self.settings.pooling]
        if not self.is_frozen:
            fixed, kinds = self._reduce(self._finish(fixed), kinds), slice(None)
        return Features(fixed[:-1], fixed[-1][:, kinds, -sum(self._used_widths) :].flatten(1))

    def _start(self, images: Tensor) -> list[Tensor]:
        """Normalised images through the first `cut` blocks: what `_finish` needs of them."""
        raise NotImplementedError

    def _finish(self, fixed: list[Tensor]) -> list[BlockOutput]:
        """The other blocks."""
        raise NotImplementedError

    def _reduce(self, outputs: list[BlockOutput], kinds: slice) -> list[Tensor]:
        """The maps, then the pooled blocks side by side: (batch, kinds, channels)."""
        maps = [output.map.float() for output in outputs[-self.scales :]]
        pooled = torch.cat([outputs[index].pooled(kinds) for index in self._pooled], dim=2)
        if side := self.settings.patch_grid:
            maps = [adaptive_avg_pool2d(m, side) if m.shape[-1] > side else m for m in maps]
        return [*maps, pooled]

    def measure(self, image_size: int) -> None:
        """Find the shapes of the features, from one blank image."""
        blank = torch.zeros(1, self.channels, image_size, image_size)
        with torch.no_grad():
            outputs = self.eval()._finish(self._start(blank))
            *maps, _ = self._reduce(outputs, _POOLINGS[self.settings.pooling])
        self.image_size = image_size
        self.map_shapes = [tuple(feature_map.shape[1:]) for feature_map in maps]
        self.block_widths = [outputs[index].map.shape[1] for index in self._pooled]

    def fixed_shapes(self) -> list[tuple[int, ...]]:
        """Return the shape of each tensor of `fixed_features`, for one image."""
        if self.is_frozen:
            return [*self.map_shapes, (_KINDS, sum(self.block_widths))]
        blank = self.mean.new_zeros(1, 3, self.image_size, self.image_size)
        return [tuple(tensor.shape[1:]) for tensor in self.fixed_features(blank)]

    def shared(self, settings: Settings) -> Self:
        """Return a backbone that takes this frozen one's `fixed_features`, and pools them its way.

        It holds no layers, as `torch.export` cannot trace a model that has one under two names.
        """
        other = copy.copy(self)
        other.settings = settings
        other._modules, other._buffers = {}, dict(self._buffers)
        return other

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.frozen:
            module.eval()
        return self

    def stored_state(self) -> dict[str, Tensor]:
        """The state as a model file holds it."""
        return self.state_dict()

    @cached_property
    def fixed_digest(self) -> str:
        """Of the values that decide `fixed_features`, whatever a library calls them."""
        tensors = [p.detach() for p in self.parameters() if not p.requires_grad]
        tensors += [buffer for module in self.frozen for buffer in module.buffers()]
        digests = [
            sha256_hex(tensor.cpu().contiguous().numpy().tobytes())
            for tensor in (self.mean, self.std, *tensors)
        ]
        return sha256_hex("".join(sorted(digests)))

    @property
    def fixed_identity(self) -> str:
        """Two backbones that have it in common give the same `fixed_features`."""
        settings = self.settings
        reduction = settings.patch_grid if self.is_frozen else "unreduced"
        # The layers too: the same values can sit in networks that compute different things.
        network = self.fixed_digest, self.frozen, self.description
        return repr((settings.scales, settings.pooled_blocks, reduction, network))


def _frozen_blocks(settings: Settings, blocks: int) -> int:
    if settings.tuned_blocks is not None:
        return max(0, blocks - settings.tuned_blocks)
    if settings.freeze == "all":
        return blocks if settings.frozen_backbone else 0
    return _FROZEN_STAGES[settings.freeze]


def _pooled_blocks(settings: Settings, blocks: int) -> list[int]:
    """Evenly spaced up to the last, which is -1."""
    count = settings.pooled_blocks
    if count > max(1, blocks):
        raise InputError(
            f"pooled_blocks: {settings.backbone} has {blocks} blocks, so {count} cannot be pooled. "
            f"Give {max(1, blocks)} at most."
        )
    return [-1 - step * blocks // count for step in reversed(range(count))]
