"""Score a trained model on any labelled images, whose labels are matched to its own by name."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from protoprop.data.dataset import Split
from protoprop.data.images.scan import require_usable
from protoprop.data.labels import LabelRow, Labels, Pair, label_array, named_pairs
from protoprop.data.vocabulary import Vocabulary
from protoprop.evaluation.answers import AnswerMetrics, GradedAnswers, nest_column_metrics
from protoprop.evaluation.loop import metrics_from_blocks
from protoprop.evaluation.metrics import Metrics
from protoprop.model.predictor import Predictor
from protoprop.settings import World
from protoprop.support.errors import InputError, did_you_mean
from protoprop.support.wording import short_list

_MAX_CONFUSIONS = 10


class PairConfusion(NamedTuple):
    """This counts the images of one pair for which one other pair was predicted.

    Args:
        true: The images' pair.
        predicted: The pair that was predicted in its place.
        images: How many images that happened to.
    """

    true: Pair
    predicted: Pair
    images: int


@dataclass(frozen=True)
class Assessment:
    """An assessment holds a model's metrics on some labelled images.

    Args:
        answers: The accuracies and the calibration error of `predict`'s answers.
        protocol: The standard protocol's metrics, such as HM and AUC. It is None unless the images
            show both seen and unseen pairs.
        biases: For each attribute column, the bias at which `hm_at_val_bias` is taken.
        world: The world that was predicted in.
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
        return nest_column_metrics(metrics) | {
            "world": self.world,
            "images": self.images,
            "left_out": self.left_out,
            "unknown_attributes": self.unknown_attributes,
            "unknown_objects": self.unknown_objects,
            "new_pairs": self.new_pairs,
            "confusions": [confusion._asdict() for confusion in self.confusions],
        }


class _MatchedLabels(NamedTuple):
    """These are some labels in a model's terms, with pairs as indices into its open world.

    Args:
        rows: The rows whose labels the model all knows.
        cells: For each of those rows, its pairs in each of the model's attribute columns.
        listed_pairs: The pairs that the labels' data lists, with images or not.
        unknown_attributes: For each attribute that the model does not know, how many rows have it.
        unknown_objects: The same for objects.
    """

    rows: list[LabelRow]
    cells: list[list[list[int]]]
    listed_pairs: list[int]
    unknown_attributes: dict[str, int]
    unknown_objects: dict[str, int]


def assess(
    model: Predictor, labels: Labels, world: World | None = None, new_share: float | None = None
) -> Assessment:
    """Score a model on labelled images, with every metric that these images define.

    The accuracies are those of `predict`'s answers. The standard protocol's metrics have the
    images' own pairs as candidates, whether or not the model's data lists them.

    Args:
        model: The model.
        labels: The images and their labels. Rows with a label that the model does not know are
            left out. Nothing here checks whether the model was trained on an image.
        world: The world to predict in. None takes the model's own.
        new_share: The expected fraction of images of unseen pairs, as in `Predictor.predict`.

    Returns:
        The metrics, the commonest confusions, and what could not be scored.

    Raises:
        InputError: The model does not know an attribute column or any row's labels, an image is
            unreadable, or the model cannot be scored fairly in the open world.
    """
    vocabulary = model.vocabulary
    settings = model.card.recipe.settings
    # Formats 1 and 2 predict in the closed world, whichever they were validated in.
    world = world or ("open" if settings.world == "open" else model.world)
    if world == "open" and settings.world == "closed" and model.card.depends_on_pair_list:
        raise InputError(
            "this model was trained with known_pairs: listed, so its open-world scores would "
            "depend on the pairs that its test lists. Use the closed world, or train one with "
            "known_pairs: all."
        )
    open_vocabulary = vocabulary.open_world()
    pair_names = named_pairs(open_vocabulary)
    matched = _match_labels(labels, vocabulary, pair_names)
    if not matched.rows:
        unknown = [*matched.unknown_attributes, *matched.unknown_objects]
        raise InputError(
            f"{labels.name}: no image has an attribute and an object that the model knows. It does "
            f"not know {short_list(unknown)}; its attributes are "
            f"{short_list(vocabulary.attributes)} and its objects "
            f"{short_list(vocabulary.objects)}. "
            "Spell the labels as its data did."
        )
    files = tuple(row.file for row in matched.rows)
    require_usable(
        labels.root, files, "Restore or remove them; --missing skip leaves out those gone"
    )

    # The indices in `truth` are the open world's, whichever world is scored.
    longest_cell = max(1, *(len(cell) for row_cells in matched.cells for cell in row_cells))
    objects = [vocabulary.objects.index(row.object) for row in matched.rows]
    truth = label_array(matched.cells, objects, len(vocabulary.columns), longest_cell)
    shown_pairs = truth[truth >= 0]
    new_pairs = np.setdiff1d(shown_pairs, vocabulary.open_indices())

    # Only the open world has scores for pairs that the model's data does not list.
    scored_world: World = "open" if len(new_pairs) else world
    if scored_world == "open":
        scored_vocabulary = open_vocabulary
        scored_pairs = np.arange(len(open_vocabulary.seen))
    else:
        scored_vocabulary = vocabulary
        scored_pairs = vocabulary.open_indices()
    is_in_data = np.isin(scored_pairs, [*shown_pairs, *matched.listed_pairs])
    is_candidate = open_vocabulary.seen[scored_pairs] | is_in_data | (world == "open")
    split_labels = np.where(truth < 0, truth, scored_pairs.searchsorted(truth))
    split = Split("val", labels.root, files, split_labels, is_candidate)

    graded = GradedAnswers(open_vocabulary, truth, model.top_answers(split, world, new_share))
    protocol = None
    biases: dict[str, float] = {}
    if any(column_labels.has_seen_and_unseen for column_labels in graded.columns):
        blocks = model.scores(split, scored_world, with_plausibility=scored_world == world)
        biases = model.fitted_biases(world) if new_share is None else model.biases(world, new_share)
        protocol = metrics_from_blocks(blocks, scored_vocabulary, split, "closed", settings.topk)
    mistakes = Counter(_mistakes(graded))
    commonest = sorted(mistakes.items(), key=lambda item: (-item[1], item[0]))[:_MAX_CONFUSIONS]
    return Assessment(
        answers=graded.metrics(),
        protocol=protocol,
        biases=biases,
        world=world,
        images=len(matched.rows),
        left_out=len(labels.rows) - len(matched.rows),
        unknown_attributes=matched.unknown_attributes,
        unknown_objects=matched.unknown_objects,
        new_pairs=[pair_names[pair] for pair in new_pairs],
        confusions=[
            PairConfusion(pair_names[true], pair_names[predicted], count)
            for (true, predicted), count in commonest
        ],
    )


def _match_labels(labels: Labels, vocabulary: Vocabulary, pair_names: list[Pair]) -> _MatchedLabels:
    """Look the labels up in a model's vocabulary, whose open world has the pairs `pair_names`."""
    column_names = _match_columns(labels, vocabulary)
    pair_indices = {pair: index for index, pair in enumerate(pair_names)}

    def as_model_pair(pair: Pair) -> Pair:
        if vocabulary.column_sizes:
            return (*pair[:2], column_names[labels.column_of(pair)])
        return pair[:2]

    def known_indices(pairs: Iterable[Pair]) -> list[int]:
        return [pair_indices[pair] for pair in map(as_model_pair, pairs) if pair in pair_indices]

    rows, cells = [], []
    for row in labels.rows:
        given_cells = labels.cells(row)
        known_cells: dict[str, list[int]] = {column.name: [] for column in vocabulary.columns}
        for name, cell in zip(column_names, given_cells, strict=True):
            known_cells[name] = known_indices(cell)
        # A row is scored if the model knows a value of every cell that is not blank.
        given_count = sum(1 for cell in given_cells if cell)
        known_count = sum(1 for indices in known_cells.values() if indices)
        if row.object in vocabulary.objects and known_count == given_count:
            rows.append(row)
            cells.append(list(known_cells.values()))

    attributes = [_attribute_name(as_model_pair(pair)) for row in labels.rows for pair in row.pairs]
    objects = [row.object for row in labels.rows]
    return _MatchedLabels(
        rows=rows,
        cells=cells,
        listed_pairs=known_indices(pair for pairs in labels.listed.values() for pair in pairs),
        unknown_attributes=_count_unknown(attributes, set(map(_attribute_name, pair_names))),
        unknown_objects=_count_unknown(objects, set(vocabulary.objects)),
    )


def _match_columns(labels: Labels, vocabulary: Vocabulary) -> list[str]:
    """Return the model's name for each of the labels' attribute columns, which may be fewer."""
    names = {column.name.casefold(): column.name for column in vocabulary.columns}
    if len(names) == len(labels.attribute_columns) == 1:
        return list(names.values())
    for name in labels.attribute_columns:
        if name.casefold() not in names:
            raise InputError(
                f"{labels.name}: the model has no attribute column named {name!r}. "
                f"{did_you_mean(name, names.values())} Name the columns as its data did."
            )
    return [names[name.casefold()] for name in labels.attribute_columns]


def _mistakes(graded: GradedAnswers) -> Iterator[tuple[int, int]]:
    """Yield the first true pair and the predicted pair, for each wrong column of each image."""
    predicted = graded.answers.labels
    object_count = len(graded.vocabulary.objects)
    for index, column_labels in enumerate(graded.columns):
        is_wrong = column_labels.known & ~graded.pair_correct(index)
        true_pairs = graded.labels[is_wrong, index, 0]
        predicted_pairs = predicted[is_wrong, index] * object_count + predicted[is_wrong, -1]
        yield from zip(true_pairs.tolist(), predicted_pairs.tolist(), strict=True)


def _attribute_name(pair: Pair) -> str:
    """Return a pair's attribute, as in "red" or, with several columns, "colour: red"."""
    attribute, _, *column = pair
    return ": ".join([*column, attribute])


def _count_unknown(names: Iterable[str], known: set[str]) -> dict[str, int]:
    return {name: count for name, count in sorted(Counter(names).items()) if name not in known}
