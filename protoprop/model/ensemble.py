"""An ensemble averages its members' scores. Members on the same frozen backbone run it once."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from protoprop.backbones import BACKBONE_SETTINGS
from protoprop.backbones.base import Backbone, Features
from protoprop.backbones.inputs import BackboneInputs
from protoprop.data import Split, View, cached_images
from protoprop.data.images.transforms import eval_batch_size, resize_images, to_images
from protoprop.methods.base import Model
from protoprop.settings import Settings, World


def backbone_owners(members: Sequence[Settings]) -> list[int]:
    """Return for each member the index of the first member whose backbone it can share.

    Members share a backbone if it is frozen and pretrained, and their settings give it the same
    output.

    Args:
        members: Each member's settings.

    Returns:
        An index for each member, which is its own if no earlier member has its backbone.
    """
    keys: list[object] = []
    for index, settings in enumerate(members):
        if settings.frozen_backbone and settings.weights != "none":
            frozen = settings.with_frozen_backbone()
            keys.append([getattr(frozen, name) for name in (*BACKBONE_SETTINGS, "patch_grid")])
        else:
            keys.append(index)  # This equals no other member's key.
    return [keys.index(key) for key in keys]


class Ensemble(nn.Module):
    """An ensemble scores each pair by the weighted sum of its members' scores.

    A single model is an ensemble of one. Each member resizes the same images to its own size.

    Args:
        models: The members.
        weights: The factor for each member's scores.

    Attributes:
        largest_size: The largest image size of any member, in pixels.
        owners: For each member, the index of the member whose backbone runs on its behalf.
    """

    def __init__(self, models: Sequence[Model], weights: Sequence[float]) -> None:
        super().__init__()
        self._registered = nn.ModuleList(models)  # This lets `to` and `eval` reach the members.
        self.models = list(models)
        self.weights = list(weights)
        self.largest_size = max(model.backbone.image_size for model in models)
        self.owners = backbone_owners([model.settings for model in models])
        self._backbones = {owner: self.models[owner].backbone for owner in self.owners}

    def features(self, images: Tensor) -> list[Features]:
        """Run the members' backbones on a batch of images, each shared backbone only once.

        Args:
            images: (batch, 3, size, size) images with values from 0 to 255.

        Returns:
            Each member's features.
        """
        fixed = [self.fixed_features(owner, images) for owner in self._backbones]
        return self._finish_features(fixed)

    def fixed_features(self, member: int, images: Tensor) -> list[Tensor]:
        """Resize images for one member, and run the part of its backbone that is never trained.

        Args:
            member: The member's index.
            images: (batch, 3, size, size) images with values from 0 to 255.

        Returns:
            The tensors that the `forward` of the member's backbone takes.
        """
        backbone = self._backbones[self.owners[member]]
        return backbone.fixed_features(resize_images(images, backbone.image_size))

    def _finish_features(self, fixed: Sequence[list[Tensor]]) -> list[Features]:
        """Compute each member's features from the fixed features of each distinct backbone."""
        by_owner = dict(zip(self._backbones, fixed, strict=True))
        return [
            model.backbone(by_owner[owner])
            for model, owner in zip(self.models, self.owners, strict=True)
        ]

    @torch.no_grad()
    def features_of(self, split: Split, view: View) -> Iterator[list[Features]]:
        """Compute the members' features of a split's images, a batch at a time and in order.

        A frozen backbone's features come from the feature cache.

        Args:
            split: The images.
            view: How they are framed and resized, before each member resizes them again.

        Yields:
            Each member's features of one batch.
        """
        backbones = list(self._backbones.values())
        cached_inputs = {
            backbone: BackboneInputs(backbone, split, view, backbone.image_size)
            for backbone in backbones
            if backbone.is_frozen
        }
        batch_sizes = [inputs.eval_batch_size for inputs in cached_inputs.values()]
        for backbone in backbones:
            if backbone not in cached_inputs:
                batch_sizes.append(eval_batch_size(backbone.image_size, backbone.mean.device))
        batch_size = min(batch_sizes)

        def compute_batches(backbone: Backbone) -> Iterator[list[Tensor]]:
            pixels = cached_images(split, view).pixels
            device = backbone.mean.device
            for start in range(0, len(pixels), batch_size):
                batch = torch.tensor(pixels[start : start + batch_size], device=device)
                yield backbone.fixed_features(to_images(batch, backbone.image_size))

        streams = []
        for backbone in backbones:
            if backbone in cached_inputs:
                streams.append(cached_inputs[backbone].ordered_features(batch_size))
            else:
                streams.append(compute_batches(backbone))
        yield from map(self._finish_features, zip(*streams, strict=True))

    def embed(self, features: Sequence[Features]) -> list[Tensor]:
        """Turn each member's backbone features into its image embeddings.

        Args:
            features: Each member's features of one batch of images.

        Returns:
            Each member's (images, dim) embeddings.
        """
        return [
            model.embed(member_features)
            for model, member_features in zip(self.models, features, strict=True)
        ]

    def classifier(self, world: World) -> Callable[[Sequence[Tensor]], Tensor]:
        """Return a function that maps the members' embeddings to the weighted sum of their scores.

        Args:
            world: "closed" scores the pairs that the data lists, and "open" every pair.

        Returns:
            A function from what `embed` returns to uncalibrated (images, pairs) scores.
        """
        classifiers = [model.listed_classifier(world) for model in self.models]

        def classify(embeddings: Sequence[Tensor]) -> Tensor:
            members = zip(self.weights, classifiers, embeddings, strict=True)
            scores = (weight * score(embedding) for weight, score, embedding in members)
            first = next(scores)
            return sum(scores, start=first)

        return classify
