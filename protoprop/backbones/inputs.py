"""What the tuned part of a backbone is fed: images, or its frozen part's cached features."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from protoprop.backbones.base import Backbone
from protoprop.backbones.feature_cache import cached_features
from protoprop.data import Split, View, cached_images
from protoprop.data.images.batches import BatchLoader
from protoprop.data.images.transforms import eval_batch_size, to_images
from protoprop.settings import CACHEABLE
from protoprop.support.cache import cache_dir
from protoprop.support.devices import precision_advice
from protoprop.support.files import DISK_FULL

_READY_BATCH = 256
# Finding a split's cache looks at each of its files, which a worker need not do for every trial.
_images = lru_cache(maxsize=4)(cached_images)


class BackboneInputs:
    """One split's rows, and how a batch of them becomes the backbone's fixed features.

    precomputed: whether those come from the cache. uncached: why not, where a part is frozen.
    feature_bytes: what the cache takes for one image.
    chosen: the rows of `images` that it has.
    """

    def __init__(
        self,
        backbone: Backbone,
        split: Split,
        view: View,
        image_size: int,
        augmentation: str = "none",
    ) -> None:
        whole, chosen = split.within or (split, None)  # a selection shares its split's caches
        images, name = _images(whole, view), whole.name
        halved = name == "train" and backbone.settings.precision == "bfloat16"
        dtype = torch.bfloat16 if halved else torch.float32
        self.chosen = np.arange(len(images.pixels)) if chosen is None else chosen
        self.images, self.backbone, self.image_size = images, backbone, image_size
        self.device = backbone.mean.device
        self.precomputed, self.uncached = False, _obstacle(backbone, augmentation)
        arrays: list[NDArray[Any]] = [images.pixels]
        key = images.key
        if backbone.has_fixed_part and not self.uncached:
            sides, title = 1 + (augmentation == "flip"), f"Computing {name} features"
            try:
                arrays, key = cached_features(images, backbone, image_size, dtype, sides, title)
                key, self.precomputed = f"{key}-{augmentation}", True
            except OSError as error:
                if error.errno not in DISK_FULL:
                    raise
                self.uncached = (
                    f"the disk of {cache_dir()} is too full ({error.strerror}). "
                    "Make room, point PROTOPROP_CACHE elsewhere, or lower patch_grid"
                )
        stored = sum(array.nbytes for array in arrays) if self.precomputed else 0
        self.feature_bytes = stored // max(1, len(images.pixels))
        self.rows = BatchLoader(arrays, key, self.device)

    @property
    def ready(self) -> bool:
        """Whether no part of the backbone is left to run."""
        return self.precomputed and self.backbone.is_frozen

    @property
    def advice(self) -> str | None:
        """What the user should know about the speed of this training."""
        if self.uncached:
            return f"The frozen features are not cached, but computed each time: {self.uncached}."
        if self.device.type == "cpu" and self.backbone.settings.backbone != "small":
            return precision_advice(self.backbone.settings.precision)
        return None

    def batches(
        self, order: NDArray[np.int64], windows: NDArray[np.float32], size: int
    ) -> Iterator[list[Tensor]]:
        """The rows for the images `order`, each to be seen through its row of `windows`."""
        order = self.chosen[order]
        if self.precomputed and windows.size:
            order = order + len(self.images.pixels) * (windows[:, 0] < 0)
        return self.rows.batches(order, size)

    def features(self, batch: list[Tensor], windows: Tensor | None = None) -> list[Tensor]:
        if self.precomputed:
            return [rows.permute(0, 3, 1, 2) if rows.ndim == 4 else rows for rows in batch]
        return self.backbone.fixed_features(to_images(batch[0], self.image_size, windows))

    @property
    def eval_batch_size(self) -> int:
        return _READY_BATCH if self.ready else eval_batch_size(self.image_size, self.device)

    def in_order(self, size: int | None = None) -> Iterator[list[Tensor]]:
        """The fixed features of the images as they are."""
        return map(self.features, self.rows.batches(self.chosen, size or self.eval_batch_size))


def _obstacle(backbone: Backbone, augmentation: str) -> str | None:
    if not (backbone.frozen or backbone.is_frozen):
        return None
    if not backbone.has_fixed_part:
        return f"{backbone.settings.backbone} cannot be run from the middle"
    if augmentation not in CACHEABLE:
        return f"augmentation: {augmentation} varies each image. Use none or flip to cache them"
    return None
