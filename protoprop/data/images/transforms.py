"""How images are framed, augmented and resized for a model.

Augmentation is one affine map an image, drawn for an epoch and applied a batch at a time.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from protoprop.data.dataset import Dataset
from protoprop.data.images.decoding import Fit, View
from protoprop.settings import DataConfig

_MAX_SHIFT = 1 / 12  # of the side
_CROP_AREA = 0.08, 1.0
_CROP_ASPECT = 3 / 4, 4 / 3
_CROP_TRIES = 10
_FITS: dict[str, Fit] = {"whole": "stretch", "pad": "pad", "center": "center"}


def draw_windows(
    kind: str, aspects: NDArray[np.float32], stored_size: int, rng: np.random.Generator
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
        most = max(1, round(stored_size * _MAX_SHIFT))  # whole pixels, which do not blur
        centre = rng.integers(-most, most + 1, (count, 2)) * 2 / stored_size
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


def evaluation_view(data: DataConfig, dataset: Dataset) -> View:
    """Images smaller than `image_size` are stored as they are, and enlarged on the device."""
    return _view(data, dataset, data.decode_size or data.image_size, _FITS[data.crop])


def training_view(data: DataConfig, dataset: Dataset, augmentation: str) -> View:
    if augmentation != "crop":
        return evaluation_view(data, dataset)
    # Crops are taken from the whole image.
    return _view(data, dataset, round((data.decode_size or data.image_size) * 256 / 224), "stretch")


def _view(data: DataConfig, dataset: Dataset, size: int, fit: Fit) -> View:
    return View(min(size, dataset.native_size or size), fit, dataset.white)


def eval_batch_size(image_size: int, device: torch.device) -> int:
    """Images a batch where no gradient is kept; on a CPU, few enough to stay in its cache."""
    pixels = 1 << (23 if device.type == "cuda" else 19)
    return min(max(pixels // image_size**2, 8), 1024)
