"""A trained model that also ranks labels which it knows only by name. See docs/language.md."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from protoprop.backbones.base import Features
from protoprop.backbones.sources import fetch_text_tower
from protoprop.data.readers.names import tidy
from protoprop.data.vocabulary import Group, Vocabulary
from protoprop.evaluation.calibration import Calibration
from protoprop.methods.text_features import (
    attribute_phrases,
    label_prompts,
    prompt_for,
    spoken,
    tower_in,
)
from protoprop.model.predictor import Predictor, Scorer
from protoprop.settings import World
from protoprop.support.errors import InputError, did_you_mean

Added = Iterable[str] | Mapping[str, Iterable[str]]
_RIDGE = 0.05  # of the mean squared length of the centred text features


class WithLabels(Predictor):
    """Its vocabulary has the new labels after each group's own, and after the objects."""

    def __init__(self, base: Predictor, attributes: Added, objects: Iterable[str]) -> None:
        vars(self).update(vars(base), _joints={}, _last=None, world="open")
        self._base, old = base, base.vocabulary
        self._added = _by_group(old, attributes), _checked(objects, old.objects)
        self.vocabulary = _extended(old, *self._added)
        models = base.ensemble.models
        readers = [place for place, model in enumerate(models) if model.settings.uses_text]
        if not readers:
            raise InputError(
                "this model was trained without language, so a name tells it nothing. Search with "
                "--space custom-language, or with --set node_features=text."
            )
        self._place = max(readers, key=lambda place: models[place].has_prompts)
        self._reader = models[self._place]
        self._encode()

    def with_labels(self, attributes: Added = (), objects: Iterable[str] = ()) -> Predictor:
        more, (added, earlier) = _by_group(self.vocabulary, attributes), self._added
        both = {name: own + more[name] for name, own in added.items()}
        return WithLabels(self._base, both, earlier + _checked(objects, self.vocabulary.objects))

    def biases(self, world: World, new_share: float | None = None) -> dict[str, float]:
        """Whoever adds labels expects new pairs, however few the model's own data had."""
        if new_share is None:
            return self.fitted_biases(world)
        return super().biases(world, new_share)

    def embed(self, features: list[Features]) -> list[Tensor]:
        """After the members', any that the prompts meet."""
        reader = self._reader
        named = [reader.prompts.embed(features[self._place])] if reader.has_prompts else []
        return self._base.embed(features) + named

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as the model without them, and the labels."""
        return WithLabels, (self._base, *self._added)

    def save(self, folder: Path) -> None:
        raise InputError("added labels are not stored. Save the model without them.")

    def _encode(self) -> None:
        """For each group, the features of its new attributes × all objects, and its old × new."""
        reader, names, old = self._reader, self.card.recipe.data.spoken, self._base.vocabulary
        try:
            tower = tower_in(fetch_text_tower(reader.settings)).cpu()
        except InputError as error:
            raise InputError(f"new labels need the model's text tower. {error}") from None
        template, stored = reader.settings.prompt, reader.words
        objects = [spoken(label, names) for label in self.vocabulary.objects]
        known = len(old.objects)
        assert stored is not None
        if tower.encode(label_prompts(template, [], objects[:1])) @ stored[-known].cpu() < 0.999:
            raise InputError(
                "the text tower is not the one that this model was trained with. Restore it."
            )

        def encode(texts: list[str]) -> Tensor:
            return (tower.encode(texts) if texts else stored[:0]).to(self.device)

        self._texts, phrases = [], attribute_phrases(self.vocabulary, names)
        for group, whole in zip(old.groups, self.vocabulary.groups, strict=True):
            values = phrases[whole.attributes]
            count = len(group.vocabulary.attributes)
            if reader.has_prompts:
                blocks = (values[count:], objects), (values[:count], objects[known:])
                texts = [
                    [prompt_for(template, a, o) for a in rows for o in own] for rows, own in blocks
                ]
            else:
                texts = [
                    label_prompts(template, values[count:], []),
                    label_prompts(template, [], objects[known:]),
                ]
            self._texts.append(tuple(map(encode, texts)))
        tower_in.cache_clear()

    def _scorer(self, world: World) -> Scorer:
        """What, with the model's bias and temperature, gives the probabilities of `_joined`."""
        if world != "open":
            raise InputError("a new label is in no listed pair. Leave out the closed world.")
        base, reader = self._base, self._reader
        score, fitted = base._scorer(world), self.card.calibration[world]
        zero_shot = reader.prompts.classifier(world) if reader.has_prompts else None
        olds, news = (model.joint(world).vocabulary.groups for model in (base, self))

        def unseen(group: Group, own: Calibration) -> Tensor:
            return own.bias * torch.tensor(~group.vocabulary.seen, device=self.device)

        def extended(embeddings: Sequence[Tensor]) -> Tensor:
            scores, image, parts = score(embeddings[: len(self.card.members)]), embeddings[-1], []
            named = zero_shot(image) if zero_shot else scores
            for old, new, texts in zip(olds, news, self._texts, strict=True):
                own, shape = fitted[old.name], (len(old.vocabulary.attributes), -1)
                logits = (scores[:, old.pairs] + unseen(old, own)) / own.temperature
                trained = logits.log_softmax(dim=1).unflatten(1, shape)
                if zero_shot:
                    added = [reader.prompts.logits(image @ each.T) for each in texts]
                    guide = _filled(named[:, old.pairs].unflatten(1, shape), *added)
                else:
                    guide = self._extrapolated(trained, old, *texts)
                parts.append(
                    own.temperature * _joined(trained, guide).flatten(1) - unseen(new, own)
                )
            return torch.cat(parts, dim=1)

        return extended

    def _extrapolated(
        self, trained: Tensor, group: Group, attributes: Tensor, objects: Tensor
    ) -> Tensor:
        """With no matching image tower, scores are taken to be linear in the text features."""
        words = self._reader.words
        assert words is not None
        rows = _mixtures(words[group.attributes], attributes)
        return rows @ trained @ _mixtures(words[-trained.shape[2] :], objects).T


def _joined(trained: Tensor, guide: Tensor) -> Tensor:
    """Log-probabilities on the larger grid of `guide`, (images, attributes, objects).

    The guide says how likely each new label is. The trained model divides what is left, and
    corrects the guide on the known half of a pair with one new label.
    """
    (_, attributes, objects), guide = trained.shape, guide.flatten(1).log_softmax(1).view_as(guide)
    known, joined = guide[:, :attributes, :objects], guide.clone()
    mass = known.logsumexp(dim=(1, 2), keepdim=True)
    joined[:, :attributes, :objects] = trained + mass
    halves = (2, joined[:, :attributes, objects:]), (1, joined[:, attributes:, :objects])
    for new, block in halves:
        if block.numel():
            moved = block + trained.logsumexp(new, True) - known.logsumexp(new, True)
            block.copy_(moved.log_softmax(3 - new) + block.logsumexp(3 - new, True))
    return joined


def _filled(known: Tensor, below: Tensor, beside: Tensor) -> Tensor:
    """The grid with new objects `beside` it and new attributes `below`, which come row by row."""
    (images, attributes, objects) = known.shape
    wider = torch.cat(
        [known, beside.view(images, attributes, beside.shape[1] // attributes)], dim=2
    )
    objects = wider.shape[2]
    return torch.cat([wider, below.view(images, below.shape[1] // objects, objects)], dim=1)


def _mixtures(known: Tensor, new: Tensor) -> Tensor:
    """(known + new, known): each label as a mixture of the known ones, by ridge regression."""
    mean, same = known.mean(dim=0), torch.eye(len(known), device=known.device)
    gram = (known - mean) @ (known - mean).T
    ridge = (_RIDGE * gram.diagonal().mean() + 1e-9) * same
    weights = torch.linalg.solve(gram + ridge, (known - mean) @ (new - mean).T).T
    return torch.cat([same, weights + 1 / len(known)])


def _by_group(words: Vocabulary, attributes: Added) -> dict[str, list[str]]:
    names = [group.name for group in words.groups]
    given: dict[str, list[str]] = {name: [] for name in names}
    if isinstance(attributes, Mapping):
        listed = [(name, label) for name, own in attributes.items() for label in _each(own)]
    elif words.sizes:
        listed = [
            (name, label) for name, _, label in (text.partition("=") for text in _each(attributes))
        ]
    else:
        listed = [(names[0], label) for label in _each(attributes)]
    for name, label in listed:
        if name not in given:
            raise InputError(
                f"the model has no group {name!r}. {did_you_mean(name, names)} "
                f"Name a new attribute with its group, as in {names[0]}=VALUE."
            )
        given[name].append(label)
    return {g.name: _checked(given[g.name], g.vocabulary.attributes) for g in words.groups}


def _each(labels: Iterable[str]) -> list[str]:
    return [labels] if isinstance(labels, str) else list(labels)


def _checked(labels: Iterable[str], known: Sequence[str]) -> list[str]:
    taken, added = {spoken(label, {}).lower(): label for label in known}, []
    for label in dict.fromkeys(map(tidy, _each(labels))):
        if not label:
            raise InputError("a new label cannot be empty.")
        if (twin := taken.setdefault(spoken(label, {}).lower(), label)) != label or label in known:
            raise InputError(
                f"the model knows {label!r} already, as {twin!r}. Add only new labels."
            )
        added.append(label)
    return added


def _extended(words: Vocabulary, added: dict[str, list[str]], objects: list[str]) -> Vocabulary:
    attributes: list[str] = []
    pairs = []
    for group in words.groups:
        pairs.append(group.vocabulary.pairs + np.array([len(attributes), 0]))
        attributes += [*group.vocabulary.attributes, *added[group.name]]
    return replace(
        words,
        attributes=tuple(attributes),
        objects=(*words.objects, *objects),
        pairs=np.concatenate(pairs),
        sizes={name: size + len(added[name]) for name, size in words.sizes.items()},
    )
