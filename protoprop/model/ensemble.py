"""Models whose scores are averaged. Those on the same frozen backbone run it once."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from protoprop.backbones import SHAPING
from protoprop.backbones.base import Features
from protoprop.backbones.inputs import Inputs
from protoprop.data import Split, View, cached_images
from protoprop.data.images.augment import to_images
from protoprop.data.images.views import inference_batch
from protoprop.methods.base import Model
from protoprop.settings import Settings, World


def backbone_owners(members: Sequence[Settings]) -> list[int]:
    """For each member, the first whose backbone it can share; often itself."""
    keys = [
        [getattr(settings, name) for name in (*SHAPING, "patch_grid")]
        if settings.frozen_backbone and settings.weights != "none"
        else place
        for place, settings in enumerate(members)
    ]
    return [keys.index(key) for key in keys]


class Ensemble(nn.Module):
    """A single model is an ensemble of one. All members take the same images."""

    def __init__(self, models: Sequence[Model], weights: Sequence[float], image_size: int) -> None:
        super().__init__()
        self._registered, self.models = nn.ModuleList(models), list(models)
        self.weights, self.image_size = list(weights), image_size
        self._owners = backbone_owners([model.settings for model in models])

    def features(self, images: Tensor) -> list[Features]:
        """Each member's. images: (batch, 3, image_size, image_size), from 0 to 255."""
        owners = dict.fromkeys(self._owners)
        return self._finished({o: self.models[o].backbone.fixed_features(images) for o in owners})

    def _finished(self, fixed: dict[int, list[Tensor]]) -> list[Features]:
        return [m.backbone(fixed[o]) for m, o in zip(self.models, self._owners, strict=True)]

    @torch.no_grad()
    def features_of(self, split: Split, view: View) -> Iterator[list[Features]]:
        """The same for each batch of a split, from the caches if every backbone is frozen."""
        size, backbones = self.image_size, {o: self.models[o].backbone for o in self._owners}
        if all(backbone.is_frozen for backbone in backbones.values()):
            inputs = [Inputs(backbone, split, view, size) for backbone in backbones.values()]
            step = min(own.batch_size for own in inputs)
            for batches in zip(*(own.in_order(step) for own in inputs), strict=True):
                yield self._finished(dict(zip(backbones, batches, strict=True)))
            return
        pixels, device = cached_images(split, view).pixels, backbones[0].mean.device
        for start in range(0, len(pixels), step := inference_batch(size, device)):
            batch = torch.tensor(pixels[start : start + step], device=device)
            yield self.features(to_images(batch, size))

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
