"""A trained model's scores on any labelled images, matched to its vocabulary by name."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from protoprop.data.dataset import Split
from protoprop.data.images.scan import require_usable
from protoprop.data.labels import Labels, Pair, label_array, named_pairs
from protoprop.data.vocabulary import Vocabulary
from protoprop.evaluation.answers import AnswerMetrics, GradedAnswers, nested
from protoprop.evaluation.loop import measure
from protoprop.evaluation.metrics import Metrics
from protoprop.model.predictor import Predictor
from protoprop.settings import World
from protoprop.support.errors import InputError, did_you_mean
from protoprop.support.wording import short_list

_CONFUSIONS = 10


class PairConfusion(NamedTuple):
    """A true pair, the pair that was predicted in its place, and for how many images."""

    true: Pair
    predicted: Pair
    images: int


@dataclass(frozen=True)
class Assessment:
    """A model's scores on labelled images.

    Args:
        answers: The metrics of `predict`'s answers.
        protocol: The field's metrics, if the images show both seen and unseen pairs.
        biases: For each attribute column, the bias at which `hm_at_val_bias` is taken.
        world: The one that was predicted in.
        images: How many images were scored.
        left_out: How many were not, as the model does not know one of their labels.
        unknown_attributes: For each attribute that the model does not know, how many rows have it.
        unknown_objects: The same for objects.
        new_pairs: The pairs that the images show and the model's data does not list.
        confusions: The commonest mistakes, the commonest first.
    """

    answers: AnswerMetrics
    protocol: Metrics | None
    biases: dict[str, float]
    world: World
    images: int
    left_out: int
    unknown_attributes: dict[str, int]
    unknown_objects: dict[str, int]
    new_pairs: list[Pair]
    confusions: list[PairConfusion]

    def as_dict(self) -> dict[str, Any]:
        """Return what `evaluate --json` prints, which docs/models.md describes."""
        metrics = self.answers.as_dict()
        if self.protocol is not None:
            metrics |= self.protocol.as_dict(self.biases)
        return nested(metrics) | {
            "world": self.world,
            "images": self.images,
            "left_out": self.left_out,
            "unknown_attributes": self.unknown_attributes,
            "unknown_objects": self.unknown_objects,
            "new_pairs": self.new_pairs,
            "confusions": [confusion._asdict() for confusion in self.confusions],
        }


def assess(
    model: Predictor, labels: Labels, world: World | None = None, new_share: float | None = None
) -> Assessment:
    """Score a model on labelled images, with the metrics that these images define.

    world: the model's own by default. The accuracies are of `predict`'s answers there. The field's
    metrics have the images' own pairs as candidates, whether or not the model's data lists them.
    """
    vocabulary, settings = model.vocabulary, model.card.recipe.settings
    # Formats 1 and 2 predict in the closed world, whichever they were validated in.
    world = world or ("open" if settings.world == "open" else model.world)
    opened = vocabulary.opened()
    if world == "open" and settings.world == "closed" and model.card.depends_on_pair_list:
        raise InputError(
            "this model was trained with known_pairs: listed, so its open-world scores would "
            "depend on the pairs that its test lists. Use the closed world, or train one with "
            "known_pairs: all."
        )
    names, groups = named_pairs(opened), _matched(labels, vocabulary)
    places = {pair: index for index, pair in enumerate(names)}

    def ours(pair: Pair) -> Pair:
        return (*pair[:2], *[groups[labels.column_of(pair)]] * bool(vocabulary.column_sizes))

    rows, cells = [], []
    for row in labels.rows:
        given = {group.name: list[int]() for group in vocabulary.columns}
        for name, cell in zip(groups, own := labels.cells(row), strict=True):
            given[name] = [places[pair] for pair in map(ours, cell) if pair in places]
        if row.object in vocabulary.objects and sum(map(bool, given.values())) == sum(
            map(bool, own)
        ):
            rows.append(row)
            cells.append(list(given.values()))
    values = {_value(pair) for pair in names}
    unknown = (
        _strangers((_value(ours(pair)) for row in labels.rows for pair in row.pairs), values),
        _strangers((row.object for row in labels.rows), set(vocabulary.objects)),
    )
    if not rows:
        raise InputError(
            f"{labels.name}: no image has an attribute and an object that the model knows. It does "
            f"not know {short_list([*unknown[0], *unknown[1]])}; its attributes are "
            f"{short_list(vocabulary.attributes)} and its objects "
            f"{short_list(vocabulary.objects)}. "
            "Spell the labels as its data did."
        )
    files = tuple(row.file for row in rows)
    require_usable(
        labels.root, files, "Restore or remove them; --missing skip leaves out those gone"
    )

    # Indices are the open world's, whichever world is scored.
    most = max(1, *(len(cell) for own in cells for cell in own))
    objects = [vocabulary.objects.index(row.object) for row in rows]
    truth = label_array(cells, objects, len(vocabulary.columns), most)
    listed = (ours(pair) for own in labels.listed.values() for pair in own)
    shown, declared = truth[truth >= 0], [places[pair] for pair in listed if pair in places]
    new = np.setdiff1d(shown, vocabulary.open_indices())
    scored: World = "open" if len(new) else world
    columns = np.arange(len(opened.seen)) if scored == "open" else vocabulary.open_indices()
    candidate = opened.seen[columns] | np.isin(columns, [*shown, *declared]) | (world == "open")
    numbers = np.where(truth < 0, truth, columns.searchsorted(truth))
    split = Split("val", labels.root, files, numbers, candidate)
    marked = GradedAnswers(opened, truth, model.top_answers(split, world, new_share))
    protocol = None
    biases: dict[str, float] = {}
    if any(own.has_seen_and_unseen for own in marked.columns):
        blocks = model.scores(split, scored, weighted=scored == world)
        words = opened if scored == "open" else vocabulary
        biases = model.fitted_biases(world) if new_share is None else model.biases(world, new_share)
        protocol = measure(blocks, words, split, "closed", settings.topk)
    wrong = Counter(_confusions(marked))
    commonest = sorted(wrong.items(), key=lambda item: (-item[1], item[0]))[:_CONFUSIONS]
    return Assessment(
        answers=marked.metrics(),
        protocol=protocol,
        biases=biases,
        world=world,
        images=len(rows),
        left_out=len(labels.rows) - len(rows),
        unknown_attributes=unknown[0],
        unknown_objects=unknown[1],
        new_pairs=[names[pair] for pair in new],
        confusions=[
            PairConfusion(names[true], names[predicted], count)
            for (true, predicted), count in commonest
        ],
    )


def _matched(labels: Labels, vocabulary: Vocabulary) -> list[str]:
    """The model's name for each of the labels' groups. They may have fewer than it does."""
    names = {group.name.casefold(): group.name for group in vocabulary.columns}
    if len(names) == len(labels.attribute_columns) == 1:
        return list(names.values())
    if odd := [name for name in labels.attribute_columns if name.casefold() not in names]:
        raise InputError(
            f"{labels.name}: the model has no group of attributes named {odd[0]!r}. "
            f"{did_you_mean(odd[0], names.values())} Name the columns as its data did."
        )
    return [names[name.casefold()] for name in labels.attribute_columns]


def _confusions(marked: GradedAnswers) -> Iterator[tuple[int, int]]:
    """For each group of each image that is wrong: its first true pair, and the one given."""
    guessed, objects = marked.answers.labels, len(marked.vocabulary.objects)
    for group, cells in enumerate(marked.columns):
        wrong = cells.known & ~marked.pair_right(group)
        given = guessed[wrong, group] * objects + guessed[wrong, -1]
        yield from zip(marked.labels[wrong, group, 0].tolist(), given.tolist(), strict=True)


def _value(pair: Pair) -> str:
    return ": ".join((*pair[2:], pair[0]))


def _strangers(names: Iterable[str], known: set[str]) -> dict[str, int]:
    return {name: count for name, count in sorted(Counter(names).items()) if name not in known}
