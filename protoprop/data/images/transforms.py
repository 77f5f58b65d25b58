"""How images are framed, augmented and resized for a model.

Augmentation is one affine map for each image, called its window. The windows are drawn for a whole
epoch, and applied a batch at a time.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from protoprop.data.dataset import Dataset
from protoprop.data.images.decoding import Fit, View
from protoprop.settings import DataConfig

_MAX_SHIFT = 1 / 12  # This is a fraction of the image size.
_CROP_AREA = 0.08, 1.0
_CROP_ASPECT = 3 / 4, 4 / 3
_CROP_TRIES = 10
_FIT_FOR_CROP: dict[str, Fit] = {"whole": "stretch", "pad": "pad", "center": "center"}


def draw_windows(
    kind: str, aspects: NDArray[np.float32], stored_size: int, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Draw a random augmentation for each image, as the part of it that `to_images` is to show.

    Args:
        kind: The setting `augmentation`, which is "flip", "shift", "flip_shift" or "crop". All but
            "shift" mirror about half of the images.
        aspects: Each original image's width divided by its height.
        stored_size: The size of the cached images in pixels.
        rng: The generator to draw from.

    Returns:
        An array of shape (images, 4) with each window's half-width, half-height, centre x and
        centre y. The image spans -1 to 1, and a negative half-width mirrors it.
    """
    count = len(aspects)
    half_sizes = np.ones((count, 2))
    centres = np.zeros((count, 2))
    if kind == "crop":
        half_sizes = _draw_crop_sizes(aspects, rng)
        centres = rng.uniform(-1, 1, (count, 2)) * (1 - half_sizes)
    if "shift" in kind:
        # A shift by whole pixels does not blur the image.
        max_pixels = max(1, round(stored_size * _MAX_SHIFT))
        centres = rng.integers(-max_pixels, max_pixels + 1, (count, 2)) * 2 / stored_size
    if kind != "shift":
        half_sizes[:, 0] *= rng.choice([-1, 1], count)
    return np.hstack([half_sizes, centres]).astype(np.float32)


def _draw_crop_sizes(aspects: NDArray[np.float32], rng: np.random.Generator) -> NDArray[np.float64]:
    """Return the width and height of each image's random resized crop, as fractions of its own.

    The first of a few tries that fits is taken. If none does, the largest allowed crop is.
    """
    shape = _CROP_TRIES, len(aspects)
    area = rng.uniform(*_CROP_AREA, shape)
    low, high = np.log(_CROP_ASPECT)
    stretch = np.exp(rng.uniform(low, high, shape)) / aspects
    tries = np.sqrt(np.stack([area * stretch, area / stretch], axis=-1))
    least_stretch = aspects.clip(*_CROP_ASPECT) / aspects
    fallback = np.stack([least_stretch, 1 / least_stretch], axis=-1).clip(max=1)
    sizes = np.concatenate([tries, fallback[None]])
    first_that_fits = (sizes <= 1).all(axis=-1).argmax(axis=0)
    return sizes[first_that_fits, np.arange(len(aspects))]


def to_images(pixels: Tensor, size: int, windows: Tensor | None = None) -> Tensor:
    """Convert a batch of cached pixels to float images of a model's size, and augment them.

    Args:
        pixels: uint8 values of shape (batch, stored size, stored size, 3).
        size: The image size that the model takes.
        windows: The images' rows of `draw_windows`, or None for no augmentation.

    Returns:
        Floats from 0 to 255, of shape (batch, 3, size, size), in channels-last memory format.
    """
    images = pixels.permute(0, 3, 1, 2).float()
    if windows is not None:
        steps = (torch.arange(size, device=pixels.device) * 2 + 1) / size - 1
        x, y = (windows[:, :2, None] * steps + windows[:, 2:, None]).unbind(dim=1)
        grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
        images = grid_sample(images, grid, padding_mode="border", align_corners=False)
    return resize_images(images, size)


def resize_images(images: Tensor, size: int) -> Tensor:
    """Resize square images bilinearly, unless they already have the wanted size.

    Args:
        images: Floats of shape (batch, 3, any size, the same size).
        size: The wanted height and width.

    Returns:
        Floats of shape (batch, 3, size, size), in channels-last memory format.
    """
    if images.shape[-1] != size:
        images = interpolate(images, size=(size, size), mode="bilinear")
    return images.contiguous(memory_format=torch.channels_last)


def evaluation_view(data: DataConfig, dataset: Dataset) -> View:
    """Return how images are decoded and cached for validation, testing and prediction.

    Args:
        data: Gives the crop and the size, which is `decode_size` if set and else `image_size`.
        dataset: Gives the white level. If its `native_size` is smaller than that size, images are
            cached as they are, and enlarged later on the device.

    Returns:
        The view.
    """
    return _view(dataset, data.decode_size or data.image_size, _FIT_FOR_CROP[data.crop])


def training_view(data: DataConfig, dataset: Dataset, augmentation: str) -> View:
    """Return how training images are decoded and cached.

    Args:
        data: Gives the crop and the size, as in `evaluation_view`.
        dataset: Gives the white level and any limit on the size.
        augmentation: The setting of that name.

    Returns:
        The evaluation view, unless the augmentation is "crop". Random crops are taken from the
        whole image, which is then cached at 256 / 224 times the size.
    """
    if augmentation != "crop":
        return evaluation_view(data, dataset)
    return _view(dataset, round((data.decode_size or data.image_size) * 256 / 224), "stretch")


def _view(dataset: Dataset, size: int, fit: Fit) -> View:
    """Return a view of that size, or of the images' own if the data set knows it to be smaller."""
    return View(min(size, dataset.native_size or size), fit, dataset.white)


def eval_batch_size(image_size: int, device: torch.device) -> int:
    """Return the batch size for forward passes that keep no gradients.

    Args:
        image_size: The images' height and width in pixels.
        device: Where the model runs. On a CPU, a batch is small enough to stay in its cache.

    Returns:
        A number of images from 8 to 1024.
    """
    pixels_per_batch = 1 << (23 if device.type == "cuda" else 19)
    return min(max(pixels_per_batch // image_size**2, 8), 1024)
