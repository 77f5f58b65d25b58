"""Fills the cache of a frozen backbone's features, ahead of the trainings that read it."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

from protoprop.backbones import FEATURE_CACHE_SETTINGS
from protoprop.data import Dataset
from protoprop.settings import DataConfig, Settings
from search.space import Space


def shares_features(settings: Settings) -> bool:
    """Return whether a configuration's backbone has frozen features that other trials can reuse.

    Args:
        settings: The configuration.

    Returns:
        True if at least a part of the backbone is frozen, and it has pretrained weights. Without
        those, each seed has features of its own.
    """
    return settings.weights != "none" and (
        settings.freeze != "none" or settings.tunes_part_of_backbone
    )


class CacheFill(NamedTuple):
    """What it cost to fill the feature cache.

    Args:
        seconds: The time that it took, without loading the backbone.
        images: How many images were not cached yet, and were computed by this process.
        advice: A message for the user about the cache, if there is one.
    """

    seconds: float
    images: int
    advice: str | None


def fill_cache(settings: Settings, dataset: Dataset, data: DataConfig, device: str) -> CacheFill:
    """Compute the features of the training and validation images that the cache on disk lacks.

    Args:
        settings: The configuration, which names the backbone.
        dataset: The images.
        data: The space's `data` section.
        device: The type of the device that will train, such as "cpu" or "cuda".

    Returns:
        The time that it took, and how many images were computed.
    """
    from protoprop.backbones.deferred import training_backbone
    from protoprop.training.loop import training_inputs

    backbone = training_backbone(settings, data.with_image_size_of(settings).image_size).to(device)
    started = time.monotonic()
    train_inputs, _ = training_inputs(backbone, dataset, data)
    return CacheFill(time.monotonic() - started, backbone.images_cached, train_inputs.advice)


def cache_features(space: Space, dataset: Dataset, advise: Callable[[str | None], None]) -> None:
    """Fill the feature cache on the driver's CPU, if all trials of a space use the same features.

    The driver has all of the machine's cores, where a trial may have only a few. It does nothing if
    the space has several sets of features, if its budget is in wall time, or if trials will use a
    GPU. The trials that need the features then compute them, so that the budget pays for that and
    a deadline can stop it.

    Args:
        space: The search space.
        dataset: The images.
        advise: Is given the cache's advice for the user, or None if it has none.
    """
    variants = list(itertools.islice(space.variants(FEATURE_CACHE_SETTINGS), 2))
    has_time_budget = isinstance(space.budget, str)
    if len(variants) > 1 or has_time_budget:
        return
    for settings in filter(shares_features, variants):
        from protoprop.support.devices import default_device

        if default_device().type == "cuda" and space.resources.gpus_per_trial != 0:
            return  # A GPU is quick, and the driver would hold on to some of its memory.
        advise(fill_cache(settings, dataset, space.data, "cpu").advice)
