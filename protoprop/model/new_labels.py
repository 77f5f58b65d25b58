"""Check and score labels that a trained model knows only by name. See docs/language.md."""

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
# The ridge penalty is this fraction of the mean squared length of the centred text features.
_RIDGE = 0.05
_ATTRIBUTE_AXIS = 1
_OBJECT_AXIS = 2


def join_with_guide(trained: Tensor, guide: Tensor) -> Tensor:
    """Combine a trained model's probabilities with zero-shot scores that also cover new labels.

    The guide says how likely each new label is. The trained model divides what is left, and
    corrects the guide on the known half of a pair with one new label.

    Args:
        trained: The model's (images, known attributes, known objects) log-probabilities.
        guide: The (images, all attributes, all objects) zero-shot logits, known labels first.

    Returns:
        Log-probabilities in the shape of `guide`.
    """
    _, attribute_count, object_count = trained.shape
    guide = guide.flatten(1).log_softmax(1).view_as(guide)
    known = guide[:, :attribute_count, :object_count]
    known_mass = known.logsumexp(dim=(_ATTRIBUTE_AXIS, _OBJECT_AXIS), keepdim=True)
    joined = guide.clone()
    joined[:, :attribute_count, :object_count] = trained + known_mass

    # These blocks are views of `joined`, and hold the pairs with exactly one new label.
    with_new_object = joined[:, :attribute_count, object_count:]
    with_new_attribute = joined[:, attribute_count:, :object_count]
    for block, new_axis, known_axis in (
        (with_new_object, _OBJECT_AXIS, _ATTRIBUTE_AXIS),
        (with_new_attribute, _ATTRIBUTE_AXIS, _OBJECT_AXIS),
    ):
        if block.numel():
            trained_marginal = trained.logsumexp(new_axis, keepdim=True)
            guide_marginal = known.logsumexp(new_axis, keepdim=True)
            corrected = block + trained_marginal - guide_marginal
            new_label_mass = block.logsumexp(known_axis, keepdim=True)
            block.copy_(corrected.log_softmax(known_axis) + new_label_mass)
    return joined


def extend_grid(known: Tensor, below: Tensor, beside: Tensor) -> Tensor:
    """Add rows for new attributes and columns for new objects to a grid of pair scores.

    Args:
        known: The (images, known attributes, known objects) scores.
        below: The (images, new attributes × all objects) scores, flattened row by row.
        beside: The (images, known attributes × new objects) scores, flattened row by row.

    Returns:
        The (images, all attributes, all objects) scores.
    """
    image_count, attribute_count, _ = known.shape
    new_columns = beside.view(image_count, attribute_count, beside.shape[1] // attribute_count)
    wider = torch.cat([known, new_columns], dim=_OBJECT_AXIS)
    object_count = wider.shape[_OBJECT_AXIS]
    new_rows = below.view(image_count, below.shape[1] // object_count, object_count)
    return torch.cat([wider, new_rows], dim=_ATTRIBUTE_AXIS)


def label_mixtures(known: Tensor, new: Tensor) -> Tensor:
    """Express each label as a mixture of the known labels, by ridge regression on text features.

    Args:
        known: The known labels' (known, width) text features.
        new: The new labels' (new, width) text features.

    Returns:
        The (known + new, known) weights. The known labels' rows are the identity matrix.
    """
    mean = known.mean(dim=0)
    identity = torch.eye(len(known), device=known.device)
    gram = (known - mean) @ (known - mean).T
    ridge = (_RIDGE * gram.diagonal().mean() + 1e-9) * identity
    weights = torch.linalg.solve(gram + ridge, (known - mean) @ (new - mean).T).T
    return torch.cat([identity, weights + 1 / len(known)])


def new_attributes_by_column(
    vocabulary: Vocabulary, attributes: NewAttributes
) -> dict[str, list[str]]:
    """Check a user's new attributes, and sort them into the model's attribute columns.

    Args:
        vocabulary: The labels that the model knows.
        attributes: A mapping from a column's name to its new values, or a list of values. With
            several attribute columns, each item of a list is written as `COLUMN=VALUE`.

    Returns:
        Every column's name, with its new attributes in normalised spelling, if it has any.

    Raises:
        InputError: The model has no such column, or an attribute is empty or already known.
    """
    column_names = [column.name for column in vocabulary.columns]
    requested: list[tuple[str, str]] = []
    if isinstance(attributes, Mapping):
        for name, labels in attributes.items():
            requested += [(name, label) for label in _as_list(labels)]
    elif vocabulary.column_sizes:
        for text in _as_list(attributes):
            name, _, label = text.partition("=")
            requested.append((name, label))
    else:
        requested = [(column_names[0], label) for label in _as_list(attributes)]

    by_column: dict[str, list[str]] = {name: [] for name in column_names}
    for name, label in requested:
        if name not in by_column:
            raise InputError(
                f"the model has no attribute column {name!r}. {did_you_mean(name, column_names)} "
                f"Name a new attribute with its column, as in {column_names[0]}=VALUE."
            )
        by_column[name].append(label)
    return {
        column.name: checked_new_labels(by_column[column.name], column.vocabulary.attributes)
        for column in vocabulary.columns
    }


def _as_list(labels: Iterable[str]) -> list[str]:
    return [labels] if isinstance(labels, str) else list(labels)


def checked_new_labels(labels: Iterable[str], known: Sequence[str]) -> list[str]:
    """Normalise the spelling of new labels, and check that they are really new.

    Args:
        labels: The new labels. A single string counts as one label.
        known: The labels of the same kind that the model has.

    Returns:
        The normalised labels, in order and without repeats.

    Raises:
        InputError: A label is empty, or reads in a prompt like a known label or an earlier new one,
            if case is ignored.
    """
    label_by_phrase = {label_phrase(label, {}).lower(): label for label in known}
    new_labels = []
    for label in dict.fromkeys(map(normalise_label, _as_list(labels))):
        if not label:
            raise InputError("a new label cannot be empty.")
        existing = label_by_phrase.setdefault(label_phrase(label, {}).lower(), label)
        if existing != label or label in known:
            raise InputError(
                f"the model knows {label!r} already, as {existing!r}. Add only new labels."
            )
        new_labels.append(label)
    return new_labels


def extended_vocabulary(
    vocabulary: Vocabulary, new_attributes: dict[str, list[str]], new_objects: list[str]
) -> Vocabulary:
    """Return a vocabulary with further labels, and with no further listed pairs.

    Args:
        vocabulary: The model's vocabulary.
        new_attributes: The new attributes of every attribute column, by its name.
        new_objects: The new objects.

    Returns:
        A copy in which new attributes follow their column's own, and new objects come last.
    """
    attributes: list[str] = []
    pairs = []
    for column in vocabulary.columns:
        pairs.append(column.vocabulary.pairs + np.array([len(attributes), 0]))
        attributes += [*column.vocabulary.attributes, *new_attributes[column.name]]
    return replace(
        vocabulary,
        attributes=tuple(attributes),
        objects=(*vocabulary.objects, *new_objects),
        pairs=np.concatenate(pairs),
        column_sizes={
            name: size + len(new_attributes[name]) for name, size in vocabulary.column_sizes.items()
        },
    )
