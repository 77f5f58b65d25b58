"""Between a model's indices and the names that users give and get."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from protoprop.data.vocabulary import Vocabulary
from protoprop.evaluation.joint import JointDistribution
from protoprop.model.results import MultiAttributePrediction, Prediction
from protoprop.support.errors import InputError, did_you_mean


def ranked(logits: Tensor, joint: JointDistribution, top: int) -> list[Tensor]:
    """Of the best answers: pairs, labels, probabilities, and each label's own probability."""
    pairs, probabilities = joint.best(logits, top)
    labels, (attributes, objects) = joint.labels(pairs), joint.marginals(logits)
    rows = torch.arange(len(labels), device=labels.device)[:, None, None]
    marginals = torch.cat([attributes[rows, labels[..., :-1]], objects[rows, labels[..., -1:]]], 2)
    return [part.cpu() for part in (pairs, labels, probabilities, marginals)]


def predictions(logits: Tensor, joint: JointDistribution, top: int) -> Iterator[list[Any]]:
    for image in zip(*(part.tolist() for part in ranked(logits, joint, top)), strict=True):
        yield [_named(joint.vocabulary, *answer) for answer in zip(*image, strict=True)]


def _named(
    vocabulary: Vocabulary,
    pairs: list[int],
    labels: list[int],
    probability: float,
    each: list[float],
) -> Prediction | MultiAttributePrediction:
    values = [vocabulary.attributes[index] for index in labels[:-1]]
    rest = vocabulary.objects[labels[-1]], probability, bool(vocabulary.seen[pairs].all())
    if vocabulary.column_sizes:
        own = dict(zip(vocabulary.column_sizes, each, strict=False))
        return MultiAttributePrediction(
            dict(zip(vocabulary.column_sizes, values, strict=True)), *rest, own, each[-1]
        )
    one = Prediction(values[0], *rest)
    one.attribute_probability, one.object_probability = each
    return one


def find_labels(
    vocabulary: Vocabulary, attribute: str | Mapping[str, str] | None, obj: str | None
) -> tuple[dict[int, int], int | None]:
    """As `JointDistribution.log_probability` takes them."""
    names = [group.name for group in vocabulary.columns]
    if isinstance(attribute, str):
        _place(attribute, vocabulary.attributes)
        homes = [
            group.name for group in vocabulary.columns if attribute in group.vocabulary.attributes
        ]
        if len(homes) > 1:
            raise InputError(f"{attribute!r} is a value of {' and '.join(homes)}. Name its group.")
        attribute = {homes[0]: attribute}
    if not attribute and obj is None:
        raise InputError("there is nothing to look for. Give an attribute, an object or both.")
    place = None if obj is None else _place(obj, vocabulary.objects)
    wanted, possible = (
        {},
        np.arange(len(vocabulary.objects)) if place is None else np.array([place]),
    )
    for name, value in (attribute or {}).items():
        group = vocabulary.columns[number := _place(name, names, "the group ")]
        wanted[number] = group.attributes.start + _place(value, group.vocabulary.attributes)
        possible = np.intersect1d(
            possible, vocabulary.pairs[vocabulary.pairs[:, 0] == wanted[number], 1]
        )
    if not len(possible):
        labels = " ".join(map(repr, filter(None, [*(attribute or {}).values(), obj])))
        raise InputError(f"the data lists no pair {labels}. Use the open world.")
    return wanted, place


def _place(name: str, names: Sequence[str], kind: str = "") -> int:
    if name not in names:
        raise InputError(f"the model does not know {kind}{name!r}. {did_you_mean(name, names)}")
    return names.index(name)
