"""Feed a backbone's fine-tuned part, from images or from its frozen part's cached features."""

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
from protoprop.settings import CACHEABLE_AUGMENTATIONS
from protoprop.support.cache import cache_dir
from protoprop.support.devices import precision_advice
from protoprop.support.files import DISK_FULL

_FULLY_CACHED_BATCH_SIZE = 256
# Finding a split's cache looks at each of its files, which a worker need not do for every trial.
_memoised_images = lru_cache(maxsize=4)(cached_images)


class BackboneInputs:
    """The source of one split's batches, and of the backbone's `fixed_features` for each batch.

    A batch holds cached features if possible, and pixels otherwise. Making an instance fills the
    caches on disk, which can take long. If the features do not fit there, pixels are used.

    Args:
        backbone: The backbone, on the device that the batches go to.
        split: The images.
        view: How the images are framed when they are decoded.
        image_size: The width and height of the backbone's input, in pixels.
        augmentation: The setting of that name. Features are cached only for "none" and "flip".

    Attributes:
        images: The decoded images of the split, or of the larger split that it was selected from.
        image_indices: The index in `images` of each of the split's images.
        rows: The loader of the cached features, or else of the pixels.
        precomputed: Whether the batches hold cached features.
        uncached_reason: Why a frozen part's features are not cached. It is None if they are, or if
            nothing is frozen.
        feature_bytes: The size of one image's cached features, or 0 if there are none.
    """

    def __init__(
        self,
        backbone: Backbone,
        split: Split,
        view: View,
        image_size: int,
        augmentation: str = "none",
    ) -> None:
        # A selection from a split shares that split's caches.
        parent_split, selected = split.selected_from or (split, None)
        images = _memoised_images(parent_split, view)
        use_bfloat16 = parent_split.name == "train" and backbone.settings.precision == "bfloat16"
        dtype = torch.bfloat16 if use_bfloat16 else torch.float32
        self.image_indices = np.arange(len(images.pixels)) if selected is None else selected
        self.images = images
        self.backbone = backbone
        self.image_size = image_size
        self.device = backbone.mean.device
        self.precomputed = False
        self.uncached_reason = _reason_not_to_cache(backbone, augmentation)

        arrays: list[NDArray[Any]] = [images.pixels]
        key = images.key
        if backbone.has_fixed_part and not self.uncached_reason:
            try:
                arrays, features_key = cached_features(
                    images,
                    backbone,
                    image_size,
                    dtype,
                    orientations=2 if augmentation == "flip" else 1,
                    title=f"Computing {parent_split.name} features",
                )
                key = f"{features_key}-{augmentation}"
                self.precomputed = True
            except OSError as error:
                if error.errno not in DISK_FULL:
                    raise
                self.uncached_reason = (
                    f"the disk of {cache_dir()} is too full ({error.strerror}). "
                    "Make room, point PROTOPROP_CACHE elsewhere, or lower patch_grid"
                )
        cached_bytes = sum(array.nbytes for array in arrays) if self.precomputed else 0
        self.feature_bytes = cached_bytes // max(1, len(images.pixels))
        self.rows = BatchLoader(arrays, key, self.device)

    @property
    def fully_cached(self) -> bool:
        """Whether the cache holds the backbone's final output, so that no layer is left to run."""
        return self.precomputed and self.backbone.is_frozen

    @property
    def advice(self) -> str | None:
        """A message for the user on why this training is slower than it could be, or None."""
        reason = self.uncached_reason
        if reason:
            return f"The frozen features are not cached, but computed each time: {reason}."
        if self.device.type == "cpu" and self.backbone.settings.backbone != "small":
            return precision_advice(self.backbone.settings.precision)
        return None

    def batches(
        self, order: NDArray[np.int64], windows: NDArray[np.float32], size: int
    ) -> Iterator[list[Tensor]]:
        """Load training batches onto the device.

        Args:
            order: The indices in the split of the images to load.
            windows: The augmentation of each of those images: (images, 4) from `draw_windows`, or
                (images, 0) for none. A mirrored window selects the mirror image's cached features.
            size: The batch size.

        Returns:
            An iterator over the batches, each to be passed to `features`.
        """
        rows = self.image_indices[order]
        if self.precomputed and windows.size:
            is_mirrored = windows[:, 0] < 0
            rows = np.where(is_mirrored, rows + len(self.images.pixels), rows)
        return self.rows.batches(rows, size)

    def features(self, batch: list[Tensor], windows: Tensor | None = None) -> list[Tensor]:
        """Turn a loaded batch into the backbone's `fixed_features`, computing them if need be.

        Args:
            batch: One batch from `batches`.
            windows: The augmentation of each image, (batch, 4), or None. It is applied to pixels,
                and ignored for cached features.

        Returns:
            The input of the backbone's `forward`.
        """
        if self.precomputed:
            return [rows.permute(0, 3, 1, 2) if rows.ndim == 4 else rows for rows in batch]
        return self.backbone.fixed_features(to_images(batch[0], self.image_size, windows))

    @property
    def eval_batch_size(self) -> int:
        """The batch size for passes that keep no gradients."""
        if self.fully_cached:
            return _FULLY_CACHED_BATCH_SIZE
        return eval_batch_size(self.image_size, self.device)

    def ordered_features(self, size: int | None = None) -> Iterator[list[Tensor]]:
        """Go through the split's images in their order, without augmentation.

        Args:
            size: The batch size, or None for `eval_batch_size`.

        Returns:
            An iterator over the backbone's `fixed_features` of each batch.
        """
        batches = self.rows.batches(self.image_indices, size or self.eval_batch_size)
        return map(self.features, batches)


def _reason_not_to_cache(backbone: Backbone, augmentation: str) -> str | None:
    """Return why the features cannot be cached, or None if they can or nothing is frozen."""
    if not (backbone.frozen or backbone.is_frozen):
        return None
    if not backbone.has_fixed_part:
        return "this backbone cannot be run from the middle"
    if augmentation not in CACHEABLE_AUGMENTATIONS:
        return f"augmentation: {augmentation} varies each image. Use none or flip to cache them"
    return None
