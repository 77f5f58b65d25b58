"""Fills the cache of a frozen backbone's features, ahead of the trainings that read it."""

import itertools
from collections.abc import Callable

from protoprop.backbones import CACHING
from protoprop.data import Dataset
from protoprop.settings import DataConfig, Settings
from search.space import Space

# With more combinations than this, some may never be tried, and only the priors' are computed.
_MOST_VARIANTS = 4


def shares_features(settings: Settings) -> bool:
    """Without pretrained weights, each seed has features of its own."""
    return settings.weights != "none" and (settings.freeze != "none" or settings.tunes_part)


def fill_cache(settings: Settings, dataset: Dataset, data: DataConfig, device: str) -> str | None:
    """Compute the features on the device that will train, and return any advice for the user."""
    from protoprop.backbones.build import build_backbone
    from protoprop.training.inputs import training_inputs

    backbone = build_backbone(settings, data.sized_for(settings).image_size).to(device)
    return training_inputs(backbone, dataset, data)[0].advice


def cache_features(space: Space, dataset: Dataset, advise: Callable[[str | None], None]) -> None:
    """On the driver. A trial would compute them on its share of the cores while the rest waited."""
    variants = list(itertools.islice(space.variants(CACHING), _MOST_VARIANTS + 1))
    if len(variants) > min(_MOST_VARIANTS, space.run_cap):
        variants = list(space.variants(()))
    for settings in filter(shares_features, variants):
        from protoprop.support.devices import default_device

        if default_device().type == "cuda" and space.resources.gpus_per_trial != 0:
            return  # a GPU is quick, and the driver would keep its memory
        advise(fill_cache(settings, dataset, space.data, "cpu"))
