"""A frozen backbone whose network is loaded only when features have to be computed.

A head on cached features trains in less time than its backbone takes to load. So a process keeps
what it has learned of each backbone, which is small, and only the last network.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from protoprop.backbones import SHAPING
from protoprop.backbones.base import Backbone
from protoprop.backbones.build import build_backbone
from protoprop.backbones.sources import fetch_weights, files_of
from protoprop.settings import Settings
from protoprop.support.cache import file_stamp


@dataclass(frozen=True)
class _Description:
    """All that a training on cached features needs of a network."""

    map_shapes: list[tuple[int, ...]]
    block_widths: list[int]
    digest: str
    identity: str
    capturable: bool


_descriptions: dict[object, _Description] = {}
_last_network: dict[object, Backbone] = {}


def training_backbone(settings: Settings, image_size: int) -> Backbone:
    """Return the backbone, deferred if the training neither stores it nor looks inside it."""
    published = settings.from_repository and settings.weights != "none"
    if settings.frozen_backbone and published and not settings.plugin:
        return DeferredBackbone(settings, image_size)
    return build_backbone(settings, image_size)


class DeferredBackbone(Backbone):
    """Stands in for the backbone that `build_backbone` gives.

    Args:
        settings: The training's.
        image_size: The side of the images that it takes.
    """

    def __init__(self, settings: Settings, image_size: int) -> None:
        torch.nn.Module.__init__(self)
        self.settings, self.image_size = settings, image_size
        self.is_frozen, self.frozen = True, []
        self.register_buffer("mean", torch.empty(0), persistent=False)  # it shows the device
        weights = fetch_weights(settings)
        assert weights is not None
        shape = [getattr(settings, name) for name in (*SHAPING, "patch_grid", "pooling")]
        self._key = *shape, image_size, *map(file_stamp, files_of(weights))
        if self._key not in _descriptions:
            network = self._load()
            _descriptions[self._key] = _Description(
                network.map_shapes,
                network.block_widths,
                network.fixed_digest,
                network.fixed_identity,
                network.capturable,
            )
        self._description = found = _descriptions[self._key]
        self.map_shapes, self.block_widths = found.map_shapes, found.block_widths
        self.fixed_digest, self.capturable = found.digest, found.capturable

    @property
    def fixed_identity(self) -> str:
        """That of the network which it stands in for."""
        return self._description.identity

    def fixed_features(self, images: Tensor) -> list[Tensor]:
        """Load the network if need be, and run it."""
        return self._network.fixed_features(images)

    @cached_property
    def _network(self) -> Backbone:
        return self._load().to(self.mean.device)

    def _load(self) -> Backbone:
        if self._key not in _last_network:
            _last_network.clear()
            # A training must draw the same numbers whether or not the network is at hand, and it
            # must not be built in the precision of the step that first needs it.
            with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
                network = build_backbone(self.settings, self.image_size)
            _last_network[self._key] = network.to(memory_format=torch.channels_last)
        return _last_network[self._key]
