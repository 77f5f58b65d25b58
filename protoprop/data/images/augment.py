"""Augmentation as one affine map an image: drawn for an epoch, applied a batch at a time."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

_MAX_SHIFT = 1 / 12  # of the side
_CROP_AREA = 0.08, 1.0
_CROP_ASPECT = 3 / 4, 4 / 3
_CROP_TRIES = 10


def draw_windows(
    kind: str, aspects: NDArray[np.float32], side: int, rng: np.random.Generator
) -> NDArray[np.float32]:
    """The part of each image to show: (images, 4) half-width, half-height, centre x and y.

    The image spans -1 to 1, and a negative half-width mirrors it.
    aspects: the originals' width / height. side: the stored images' side in pixels.
    """
    count = len(aspects)
    size, centre = np.ones((count, 2)), np.zeros((count, 2))
    if kind == "crop":
        size = _crop_sizes(aspects, rng)
        centre = rng.uniform(-1, 1, (count, 2)) * (1 - size)
    if "shift" in kind:
        most = max(1, round(side * _MAX_SHIFT))  # whole pixels, which do not blur
        centre = rng.integers(-most, most + 1, (count, 2)) * 2 / side
    if kind != "shift":
        size[:, 0] *= rng.choice([-1, 1], count)
    return np.hstack([size, centre]).astype(np.float32)


def _crop_sizes(aspects: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.float64]:
    """The random resized crop: the first of a few tries that fits, else the largest that does."""
    shape = _CROP_TRIES, len(aspects)
    area = rng.uniform(*_CROP_AREA, shape)
    low, high = np.log(_CROP_ASPECT)
    stretch = np.exp(rng.uniform(low, high, shape)) / aspects
    tries = np.sqrt(np.stack([area * stretch, area / stretch], axis=-1))
    least = aspects.clip(*_CROP_ASPECT) / aspects
    largest = np.stack([least, 1 / least], axis=-1).clip(max=1)
    sizes = np.concatenate([tries, largest[None]])
    return sizes[(sizes <= 1).all(axis=-1).argmax(axis=0), np.arange(len(aspects))]


def to_images(pixels: Tensor, size: int, windows: Tensor | None = None) -> Tensor:
    """uint8 (batch, side, side, 3) to float (batch, 3, size, size), channels-last."""
    images = pixels.permute(0, 3, 1, 2).float()
    if windows is not None:
        steps = (torch.arange(size, device=pixels.device) * 2 + 1) / size - 1
        x, y = (windows[:, :2, None] * steps + windows[:, 2:, None]).unbind(dim=1)
        grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
        images = grid_sample(images, grid, padding_mode="border", align_corners=False)
    return resized(images, size)


def resized(images: Tensor, size: int) -> Tensor:
    """Return float images (batch, 3, side, side) with that side, channels-last."""
    if images.shape[-1] != size:
        images = interpolate(images, size=(size, size), mode="bilinear")
    return images.contiguous(memory_format=torch.channels_last)
