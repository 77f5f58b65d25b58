"""The images or cached features that one training reads."""

from functools import lru_cache

import torch

from protoprop.backbones.base import Backbone
from protoprop.backbones.inputs import Inputs
from protoprop.data import Dataset, Split, View, cached_images
from protoprop.data.images.views import evaluation_view, training_view
from protoprop.settings import DataConfig

# Finding a split's cache looks at each of its files, which a worker need not do for every trial.
_images = lru_cache(maxsize=4)(cached_images)


def training_inputs(
    backbone: Backbone, dataset: Dataset, data: DataConfig
) -> tuple[Inputs, Inputs]:
    """For training and for validation. The first call with a frozen part fills the cache."""
    settings = backbone.settings
    data, augmentation = data.sized_for(settings), settings.augmentation
    dtype = torch.bfloat16 if settings.precision == "bfloat16" else torch.float32

    def inputs(split: Split, view: View, augmentation: str) -> Inputs:
        whole, rows = split.within or (split, None)
        precision = dtype if whole.name == "train" else torch.float32
        images, size = _images(whole, view), data.image_size
        return Inputs(images, backbone, size, whole.name, augmentation, precision, rows)

    for_training = inputs(dataset.train, training_view(data, dataset, augmentation), augmentation)
    for_validation = inputs(dataset.val, evaluation_view(data, dataset), "none")
    for_training.uncached = for_training.uncached or for_validation.uncached
    return for_training, for_validation
