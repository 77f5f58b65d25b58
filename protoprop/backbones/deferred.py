"""A frozen backbone can defer loading its network until features have to be computed.

A head on cached features trains in less time than its backbone takes to load. So a process keeps
a small description of each backbone that it has loaded, and only the last network.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from typing_extensions import override

from protoprop.backbones import BACKBONE_SETTINGS
from protoprop.backbones.base import Backbone
from protoprop.backbones.build import build_backbone
from protoprop.backbones.sources import fetch_weights, model_files
from protoprop.settings import Settings
from protoprop.support.cache import file_stamp


@dataclass(frozen=True)
class _Description:
    """This is all that a training on cached features needs to know about a network."""

    map_shapes: list[tuple[int, ...]]
    block_widths: list[int]
    digest: str
    identity: str
    capturable: bool


_descriptions: dict[object, _Description] = {}
_last_network: dict[object, Backbone] = {}


def training_backbone(settings: Settings, image_size: int) -> Backbone:
    """Return the backbone for a training, without loading its network if that can be avoided.

    Args:
        settings: The training's settings.
        image_size: The width and height of the input images, in pixels.

    Returns:
        A `DeferredBackbone` if the training neither stores the network nor looks inside it, as
        when a built-in method uses a repository's pretrained backbone wholly frozen. Otherwise,
        the result of `build_backbone`.
    """
    is_published = settings.backbone_is_repository and settings.weights != "none"
    if settings.frozen_backbone and is_published and not settings.plugin:
        return DeferredBackbone(settings, image_size)
    return build_backbone(settings, image_size)


class DeferredBackbone(Backbone):
    """A stand-in for a frozen backbone, which loads the real one when `fixed_features` is called.

    The first instance that a process makes for a network loads it at once, to learn its shapes.

    Args:
        settings: The training's settings.
        image_size: The width and height of the input images, in pixels.
    """

    def __init__(self, settings: Settings, image_size: int) -> None:
        torch.nn.Module.__init__(self)
        self.settings = settings
        self.image_size = image_size
        self.is_frozen = True
        self.frozen = []
        # Callers learn the backbone's device from this buffer.
        self.register_buffer("mean", torch.empty(0), persistent=False)

        weights = fetch_weights(settings)
        assert weights is not None
        setting_values = [
            getattr(settings, name) for name in (*BACKBONE_SETTINGS, "patch_grid", "pooling")
        ]
        self._key = (*setting_values, image_size, *map(file_stamp, model_files(weights)))
        if self._key not in _descriptions:
            network = self._load()
            _descriptions[self._key] = _Description(
                map_shapes=network.map_shapes,
                block_widths=network.block_widths,
                digest=network.fixed_digest,
                identity=network.fixed_identity,
                capturable=network.capturable,
            )
        self._description = _descriptions[self._key]
        self.map_shapes = self._description.map_shapes
        self.block_widths = self._description.block_widths
        self.fixed_digest = self._description.digest
        self.capturable = self._description.capturable

    @property
    @override
    def fixed_identity(self) -> str:
        return self._description.identity

    @override
    def fixed_features(self, images: Tensor) -> list[Tensor]:
        return self._network.fixed_features(images)

    @cached_property
    def _network(self) -> Backbone:
        return self._load().to(self.mean.device)

    def _load(self) -> Backbone:
        """Return the real backbone, which is built unless it is the last one that was loaded."""
        if self._key not in _last_network:
            _last_network.clear()
            # A training must draw the same numbers whether or not the network is loaded already,
            # and the network must not be built in the precision of the step that first needs it.
            with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
                network = build_backbone(self.settings, self.image_size)
            _last_network[self._key] = network.to(memory_format=torch.channels_last)
        return _last_network[self._key]
