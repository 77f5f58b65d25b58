"""Checking and scoring labels that a trained model knows only by name. See docs/language.md."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from protoprop.data.readers.names import normalise_label
from protoprop.data.vocabulary import Vocabulary
from protoprop.methods.text_features import label_phrase
from protoprop.support.errors import InputError, did_you_mean

NewAttributes = Iterable[str] | Mapping[str, Iterable[str]]
_RIDGE = 0.05  # of the mean squared length of the centred text features


def join_with_guide(trained: Tensor, guide: Tensor) -> Tensor:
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


def extend_grid(known: Tensor, below: Tensor, beside: Tensor) -> Tensor:
    """The grid with new objects `beside` it and new attributes `below`, which come row by row."""
    (images, attributes, objects) = known.shape
    wider = torch.cat(
        [known, beside.view(images, attributes, beside.shape[1] // attributes)], dim=2
    )
    objects = wider.shape[2]
    return torch.cat([wider, below.view(images, below.shape[1] // objects, objects)], dim=1)


def label_mixtures(known: Tensor, new: Tensor) -> Tensor:
    """(known + new, known): each label as a mixture of the known ones, by ridge regression."""
    mean, same = known.mean(dim=0), torch.eye(len(known), device=known.device)
    gram = (known - mean) @ (known - mean).T
    ridge = (_RIDGE * gram.diagonal().mean() + 1e-9) * same
    weights = torch.linalg.solve(gram + ridge, (known - mean) @ (new - mean).T).T
    return torch.cat([same, weights + 1 / len(known)])


def new_attributes_by_column(
    vocabulary: Vocabulary, attributes: NewAttributes
) -> dict[str, list[str]]:
    names = [group.name for group in vocabulary.columns]
    given: dict[str, list[str]] = {name: [] for name in names}
    if isinstance(attributes, Mapping):
        listed = [(name, label) for name, own in attributes.items() for label in _each(own)]
    elif vocabulary.column_sizes:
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
    return {
        g.name: checked_new_labels(given[g.name], g.vocabulary.attributes)
        for g in vocabulary.columns
    }


def _each(labels: Iterable[str]) -> list[str]:
    return [labels] if isinstance(labels, str) else list(labels)


def checked_new_labels(labels: Iterable[str], known: Sequence[str]) -> list[str]:
    taken, added = {label_phrase(label, {}).lower(): label for label in known}, []
    for label in dict.fromkeys(map(normalise_label, _each(labels))):
        if not label:
            raise InputError("a new label cannot be empty.")
        if (
            twin := taken.setdefault(label_phrase(label, {}).lower(), label)
        ) != label or label in known:
            raise InputError(
                f"the model knows {label!r} already, as {twin!r}. Add only new labels."
            )
        added.append(label)
    return added


def extended_vocabulary(
    vocabulary: Vocabulary, added: dict[str, list[str]], objects: list[str]
) -> Vocabulary:
    attributes: list[str] = []
    pairs = []
    for group in vocabulary.columns:
        pairs.append(group.vocabulary.pairs + np.array([len(attributes), 0]))
        attributes += [*group.vocabulary.attributes, *added[group.name]]
    return replace(
        vocabulary,
        attributes=tuple(attributes),
        objects=(*vocabulary.objects, *objects),
        pairs=np.concatenate(pairs),
        column_sizes={
            name: size + len(added[name]) for name, size in vocabulary.column_sizes.items()
        },
    )
