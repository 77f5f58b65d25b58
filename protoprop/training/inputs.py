"""The images or cached features that one training reads."""

from protoprop.backbones.base import Backbone
from protoprop.backbones.inputs import Inputs
from protoprop.data import Dataset
from protoprop.data.images.views import evaluation_view, training_view
from protoprop.settings import DataConfig


def training_inputs(
    backbone: Backbone, dataset: Dataset, data: DataConfig
) -> tuple[Inputs, Inputs]:
    """For training and for validation. The first call with a frozen part fills the cache."""
    settings = backbone.settings
    data, augmentation = data.sized_for(settings), settings.augmentation
    view, size = training_view(data, dataset, augmentation), data.image_size
    for_validation = Inputs(backbone, dataset.val, evaluation_view(data, dataset), size)
    if not settings.trains:
        return for_validation, for_validation
    for_training = Inputs(backbone, dataset.train, view, size, augmentation)
    for_training.uncached = for_training.uncached or for_validation.uncached
    return for_training, for_validation
