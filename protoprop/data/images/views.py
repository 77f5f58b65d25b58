"""How a data set's images are framed and batched for a model."""

import torch

from protoprop.data.dataset import Dataset
from protoprop.data.images.decoding import Fit, View
from protoprop.settings import DataConfig

_FITS: dict[str, Fit] = {"whole": "stretch", "pad": "pad", "center": "center"}


def evaluation_view(data: DataConfig, dataset: Dataset) -> View:
    """Images smaller than `image_size` are stored as they are, and enlarged on the device."""
    return _view(data, dataset, data.decode_size or data.image_size, _FITS[data.crop])


def training_view(data: DataConfig, dataset: Dataset, augmentation: str) -> View:
    if augmentation != "crop":
        return evaluation_view(data, dataset)
    # Crops are taken from the whole image.
    return _view(data, dataset, round((data.decode_size or data.image_size) * 256 / 224), "stretch")


def _view(data: DataConfig, dataset: Dataset, side: int, fit: Fit) -> View:
    return View(min(side, dataset.native_size or side), fit, dataset.white)


def inference_batch(image_size: int, device: torch.device) -> int:
    """Images a batch where no gradient is kept; on a CPU, few enough to stay in its cache."""
    pixels = 1 << (23 if device.type == "cuda" else 19)
    return min(max(pixels // image_size**2, 8), 1024)
