"""Rank a model's answers, and convert between its indices and the names of labels."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from protoprop.data.vocabulary import Vocabulary
from protoprop.evaluation.joint import JointDistribution
from protoprop.model.results import MultiAttributePrediction, Prediction
from protoprop.support.errors import InputError, did_you_mean


class RankedAnswers(NamedTuple):
    """These are each image's best answers, best first, as tensors on the CPU.

    Args:
        pairs: The (images, top, attribute columns) index of each column's pair.
        labels: The (images, top, attribute columns + 1) index of each column's attribute, and then
            of the object.
        probabilities: The (images, top) probability of each whole answer.
        marginals: The marginal probability of each label, in the shape of `labels`.
    """

    pairs: Tensor
    labels: Tensor
    probabilities: Tensor
    marginals: Tensor


def rank_answers(logits: Tensor, joint: JointDistribution, top: int) -> RankedAnswers:
    """Find each image's most probable answers, as indices.

    Args:
        logits: The calibrated (images, pairs) logits.
        joint: The distribution over the world that the logits are of.
        top: The largest number of answers for each image.

    Returns:
        The answers and their probabilities.
    """
    pairs, probabilities = joint.best(logits, top)
    labels = joint.labels(pairs)
    of_all_attributes, of_all_objects = joint.marginals(logits)
    rows = torch.arange(len(labels), device=labels.device)[:, None, None]
    attribute_marginals = of_all_attributes[rows, labels[..., :-1]]
    object_marginals = of_all_objects[rows, labels[..., -1:]]
    marginals = torch.cat([attribute_marginals, object_marginals], dim=2)
    return RankedAnswers(pairs.cpu(), labels.cpu(), probabilities.cpu(), marginals.cpu())


def named_predictions(logits: Tensor, joint: JointDistribution, top: int) -> Iterator[list[Any]]:
    """Find each image's most probable answers, with the names of their labels.

    Args:
        logits: The calibrated (images, pairs) logits.
        joint: The distribution over the world that the logits are of.
        top: The largest number of answers for each image.

    Yields:
        One image's `Prediction`s or `MultiAttributePrediction`s, best first.
    """
    fields = [tensor.tolist() for tensor in rank_answers(logits, joint, top)]
    for image_fields in zip(*fields, strict=True):
        answers = zip(*image_fields, strict=True)
        yield [_name_answer(joint.vocabulary, *answer) for answer in answers]


def _name_answer(
    vocabulary: Vocabulary,
    pairs: list[int],
    labels: list[int],
    probability: float,
    marginals: list[float],
) -> Prediction | MultiAttributePrediction:
    attributes = [vocabulary.attributes[index] for index in labels[:-1]]
    obj = vocabulary.objects[labels[-1]]
    seen = bool(vocabulary.seen[pairs].all())
    if vocabulary.column_sizes:
        return MultiAttributePrediction(
            attributes=dict(zip(vocabulary.column_sizes, attributes, strict=True)),
            object=obj,
            probability=probability,
            seen=seen,
            attribute_probabilities=dict(zip(vocabulary.column_sizes, marginals[:-1], strict=True)),
            object_probability=marginals[-1],
        )
    prediction = Prediction(attributes[0], obj, probability, seen)
    prediction.attribute_probability, prediction.object_probability = marginals
    return prediction


def find_labels(
    vocabulary: Vocabulary, attribute: str | Mapping[str, str] | None, obj: str | None
) -> tuple[dict[int, int], int | None]:
    """Look up the labels of a retrieval query, for `JointDistribution.log_probability`.

    Args:
        vocabulary: The labels and pairs of the world that is searched in.
        attribute: An attribute, a mapping from some attribute columns to a value of each, or None.
        obj: An object, or None.

    Returns:
        A mapping from each named column's index to its attribute's index in the vocabulary, and
        the object's index or None.

    Raises:
        InputError: No label is given, one is unknown, an attribute is in several columns, or the
            vocabulary has no pairs with all these labels.
    """
    if isinstance(attribute, str):
        attribute = {_column_with(attribute, vocabulary): attribute}
    attributes = attribute or {}
    if not attributes and obj is None:
        raise InputError("there is nothing to look for. Give an attribute, an object or both.")

    if obj is None:
        object_index = None
        possible_objects = np.arange(len(vocabulary.objects))
    else:
        object_index = _index_of(obj, vocabulary.objects)
        possible_objects = np.array([object_index])
    column_names = [column.name for column in vocabulary.columns]
    attribute_indices = {}
    for name, value in attributes.items():
        column_index = _index_of(name, column_names, "the attribute column ")
        column = vocabulary.columns[column_index]
        attribute_index = column.attributes.start + _index_of(value, column.vocabulary.attributes)
        attribute_indices[column_index] = attribute_index
        paired_objects = vocabulary.pairs[vocabulary.pairs[:, 0] == attribute_index, 1]
        possible_objects = np.intersect1d(possible_objects, paired_objects)
    if not len(possible_objects):
        labels = " ".join(repr(label) for label in (*attributes.values(), obj) if label)
        raise InputError(f"the data lists no pair {labels}. Use the open world.")
    return attribute_indices, object_index


def _column_with(attribute: str, vocabulary: Vocabulary) -> str:
    """Return the name of the only attribute column that has this value."""
    _index_of(attribute, vocabulary.attributes)  # This refuses an unknown attribute.
    names = [
        column.name for column in vocabulary.columns if attribute in column.vocabulary.attributes
    ]
    if len(names) > 1:
        raise InputError(
            f"{attribute!r} is a value of {' and '.join(names)}. Name its attribute column."
        )
    return names[0]


def _index_of(name: str, names: Sequence[str], kind: str = "") -> int:
    if name not in names:
        raise InputError(f"the model does not know {kind}{name!r}. {did_you_mean(name, names)}")
    return names.index(name)
