"""Models whose scores are averaged. Those on the same frozen backbone run it once."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from protoprop.backbones import SHAPING
from protoprop.backbones.base import Backbone, Features
from protoprop.backbones.inputs import BackboneInputs
from protoprop.data import Split, View, cached_images
from protoprop.data.images.transforms import eval_batch_size, resized, to_images
from protoprop.methods.base import Model
from protoprop.settings import Settings, World


def backbone_owners(members: Sequence[Settings]) -> list[int]:
    """For each member, the first whose backbone it can share; often itself."""
    keys = [
        [getattr(settings.with_frozen_backbone(), name) for name in (*SHAPING, "patch_grid")]
        if settings.frozen_backbone and settings.weights != "none"
        else place
        for place, settings in enumerate(members)
    ]
    return [keys.index(key) for key in keys]


class Ensemble(nn.Module):
    """A single model is an ensemble of one. Each member resizes the same images to its own size."""

    def __init__(self, models: Sequence[Model], weights: Sequence[float]) -> None:
        super().__init__()
        self._registered, self.models = nn.ModuleList(models), list(models)
        self.weights = list(weights)
        self.largest_size = max(model.backbone.image_size for model in models)
        self.owners = backbone_owners([model.settings for model in models])
        self._backbones = {owner: self.models[owner].backbone for owner in self.owners}

    def features(self, images: Tensor) -> list[Features]:
        """Return each member's features of (batch, 3, side, side) images from 0 to 255."""
        return self._finished([self.fixed_features(owner, images) for owner in self._backbones])

    def fixed_features(self, member: int, images: Tensor) -> list[Tensor]:
        """Return what one member's backbone takes, from the same images."""
        backbone = self._backbones[self.owners[member]]
        return backbone.fixed_features(resized(images, backbone.image_size))

    def _finished(self, fixed: Sequence[list[Tensor]]) -> list[Features]:
        by_owner = dict(zip(self._backbones, fixed, strict=True))
        return [m.backbone(by_owner[o]) for m, o in zip(self.models, self.owners, strict=True)]

    @torch.no_grad()
    def features_of(self, split: Split, view: View) -> Iterator[list[Features]]:
        """Yield the same for each batch of a split. A frozen backbone's come from the cache."""
        backbones = list(self._backbones.values())
        cached = {b: BackboneInputs(b, split, view, b.image_size) for b in backbones if b.is_frozen}
        steps = [inputs.eval_batch_size for inputs in cached.values()]
        steps += [
            eval_batch_size(b.image_size, b.mean.device) for b in backbones if b not in cached
        ]
        step = min(steps)

        def computed(backbone: Backbone) -> Iterator[list[Tensor]]:
            pixels = cached_images(split, view).pixels
            for start in range(0, len(pixels), step):
                batch = torch.tensor(pixels[start : start + step], device=backbone.mean.device)
                yield backbone.fixed_features(to_images(batch, backbone.image_size))

        streams = [cached[b].in_order(step) if b in cached else computed(b) for b in backbones]
        yield from map(self._finished, zip(*streams, strict=True))

    def embed(self, features: Sequence[Features]) -> list[Tensor]:
        return [model.embed(own) for model, own in zip(self.models, features, strict=True)]

    def classifier(self, world: World) -> Callable[[Sequence[Tensor]], Tensor]:
        """From each member's embeddings to the scores of the pairs that the data lists, or all."""
        classifiers = [model.listed_classifier(world) for model in self.models]

        def classify(embeddings: Sequence[Tensor]) -> Tensor:
            parts = zip(self.weights, classifiers, embeddings, strict=True)
            scores = (weight * score(own) for weight, score, own in parts)
            return sum(scores, next(scores))

        return classify
