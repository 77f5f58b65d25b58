"""Fills the cache of a frozen backbone's features, ahead of the trainings that read it."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

from protoprop.backbones import CACHING
from protoprop.data import Dataset
from protoprop.settings import DataConfig, Settings
from search.space import Space


def shares_features(settings: Settings) -> bool:
    """Without pretrained weights, each seed has features of its own."""
    return settings.weights != "none" and (settings.freeze != "none" or settings.tunes_part)


class CacheFill(NamedTuple):
    """What filling the cache took.

    Args:
        seconds: The time, without loading the backbone.
        images: How many were not cached yet, and were computed by this process.
        advice: For the user.
    """

    seconds: float
    images: int
    advice: str | None


def fill_cache(settings: Settings, dataset: Dataset, data: DataConfig, device: str) -> CacheFill:
    """Compute the features on the device that will train."""
    from protoprop.backbones.deferred import training_backbone
    from protoprop.training.loop import training_inputs

    backbone = training_backbone(settings, data.sized_for(settings).image_size).to(device)
    started = time.monotonic()
    inputs, _ = training_inputs(backbone, dataset, data)
    return CacheFill(time.monotonic() - started, backbone.images_cached, inputs.advice)


def cache_features(space: Space, dataset: Dataset, advise: Callable[[str | None], None]) -> None:
    """Compute a space's only features on all of the driver's cores, as few trials might share them.

    Other features are computed by the trials that need them, so that the budget pays for those, and
    a deadline can stop them.
    """
    variants = list(itertools.islice(space.variants(CACHING), 2))
    if len(variants) > 1 or isinstance(space.budget, str):
        return
    for settings in filter(shares_features, variants):
        from protoprop.support.devices import default_device

        if default_device().type == "cuda" and space.resources.gpus_per_trial != 0:
            return  # a GPU is quick, and the driver would keep its memory
        advise(fill_cache(settings, dataset, space.data, "cpu").advice)
