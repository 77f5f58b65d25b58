"""A trained model's scores on any labelled images, matched to its vocabulary by name."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from protoprop.data.dataset import Split
from protoprop.data.images.survey import require_usable
from protoprop.data.labels import Labels
from protoprop.evaluation.answers import accuracies, calibration_error
from protoprop.evaluation.metrics import evaluate_blocks
from protoprop.model.predictor import Predictor
from protoprop.settings import World
from protoprop.support.errors import InputError
from protoprop.support.wording import some

_CONFUSIONS = 10


def assess(
    model: Predictor, labels: Labels, world: World | None = None, new_share: float | None = None
) -> dict[str, Any]:
    """What `evaluate --json` prints (docs/models.md), with the metrics that these images define.

    world: the model's own by default. The accuracies are of `predict`'s answers there. The field's
    metrics have the images' own pairs as candidates, whether or not the model's data lists them.
    """
    vocabulary, settings = model.vocabulary, model.card.recipe.settings
    # Formats 1 and 2 predict in the closed world, whichever they were validated in.
    world = world or ("open" if settings.world == "open" else model.world)
    opened = vocabulary.opened()
    if world == "open" and settings.world == "closed" and model.card.rests_on_list:
        raise InputError(
            "this model was trained with known_pairs: listed, so its open-world scores would "
            "depend on the pairs that its test lists. Use the closed world, or train one with "
            "known_pairs: all."
        )
    known = vocabulary.attributes, vocabulary.objects
    places = {opened.pair_name(index): index for index in range(len(opened.seen))}
    rows = [row for row in labels.rows if row.pair in places]
    unknown = [_strangers((row.pair[end] for row in labels.rows), known[end]) for end in (0, 1)]
    if not rows:
        raise InputError(
            f"{labels.name}: no image has an attribute and an object that the model knows. It does "
            f"not know {some([*unknown[0], *unknown[1]])}; its attributes are {some(known[0])} and "
            f"its objects {some(known[1])}. Spell the labels as its data did."
        )
    files = tuple(row.file for row in rows)
    require_usable(
        labels.root, files, "Restore or remove them; --missing skip leaves out those gone"
    )

    # Indices are the open world's, whichever world is scored.
    truth = np.array([places[row.pair] for row in rows])
    declared = [places[pair] for own in labels.listed.values() for pair in own if pair in places]
    new = np.setdiff1d(truth, vocabulary.open_indices())
    scored: World = "open" if len(new) else world
    columns = np.arange(len(opened.seen)) if scored == "open" else vocabulary.open_indices()
    candidate = opened.seen[columns] | np.isin(columns, [*truth, *declared]) | (world == "open")
    split = Split("val", labels.root, files, columns.searchsorted(truth), candidate)

    guesses, seen = model.guess(split, world, new_share), opened.seen[truth]
    right = opened.pairs[truth] == guesses.pairs
    metrics = accuracies(right, seen)
    metrics["ece"] = calibration_error(right.all(axis=1), guesses.probability)
    if seen.any() and not seen.all():
        blocks = model.scores(split, scored, weighted=scored == world)
        curve = evaluate_blocks(
            blocks, split.labels, opened.seen[columns], candidate, settings.topk
        )
        bias = model.card.calibration[world].bias_at(new_share)
        metrics |= curve.as_dict() | {"hm_at_val_bias": curve.hm_at(bias)}

    predicted = guesses.pairs @ [len(vocabulary.objects), 1]
    wrong = Counter(zip(truth[truth != predicted], predicted[truth != predicted], strict=True))
    commonest = sorted(wrong.items(), key=lambda item: (-item[1], item[0]))[:_CONFUSIONS]
    return metrics | {
        "world": world,
        "images": len(rows),
        "left_out": len(labels.rows) - len(rows),
        "unknown_attributes": unknown[0],
        "unknown_objects": unknown[1],
        "new_pairs": [opened.pair_name(pair) for pair in new],
        "confusions": [
            {"true": opened.pair_name(true), "predicted": opened.pair_name(guess), "images": count}
            for (true, guess), count in commonest
        ],
    }


def _strangers(names: Iterable[str], known: tuple[str, ...]) -> dict[str, int]:
    return {name: count for name, count in sorted(Counter(names).items()) if name not in known}
