"""The warnings that a comparison is not fair, or not final."""

from collections.abc import Iterable, Iterator
from itertools import combinations

from search.report.comparison.entries import Comparison, ComparisonEntry
from search.report.notices import Notice, demo_notices
from search.report.text import value_text
from search.state.records import Run

# Costs within this factor count as equal, because a search ends on a whole training.
_EQUAL_COST_FACTOR = 1.1
# These settings move the scores whatever the model is.
_CONDITIONS = "world", "topk", "known_pairs", "backbone", "weights", "freeze", "image_size"


def notices(comparison: Comparison) -> list[Notice]:
    """List what a reader must know before relying on a comparison.

    Args:
        comparison: The comparison.

    Returns:
        Notices, without repeats, on the data, on missing results, on unequal costs or conditions,
        on too few seeds, and on the use of the test set.
    """
    scored_entries = [entry for entry in comparison.entries if entry.val]
    all_notices = [
        *_data_and_problems(comparison),
        *_unequal_costs(scored_entries),
        *_unequal_conditions(scored_entries),
        *_unreliable_seeds(comparison),
        *_test_set_notices(comparison, scored_entries),
    ]
    return list(dict.fromkeys(all_notices))


def _data_and_problems(comparison: Comparison) -> Iterator[Notice]:
    splits_by_fingerprint: dict[str, set[str]] = {}
    for entry in comparison.entries:
        run = entry.run
        if run:
            yield from demo_notices(run)
            title = "Data warning:" if entry.split is None else f"Data warning, on {entry.split}:"
            for text in run.data_warnings:
                yield Notice(title, text)
            splits_by_fingerprint.setdefault(run.fingerprint, set()).add(str(entry.split))
        if entry.problem:
            yield Notice(f"{entry.name} has no final result:", entry.problem)
    for splits in splits_by_fingerprint.values():
        if len(splits) > 1:
            yield Notice("Some splits are the very same data:", f"{_join_unique(sorted(splits))}.")


def _unequal_costs(entries: list[ComparisonEntry]) -> Iterator[Notice]:
    costs = sorted(
        (entry.cost["spent"], entry.name) for entry in entries if entry.cost and not entry.problem
    )
    if not costs:
        return
    least, cheapest = costs[0]
    most, dearest = costs[-1]
    if most > _EQUAL_COST_FACTOR * least:
        yield Notice(
            "The costs are unequal.",
            f"Full trainings spent range from {least:.1f} for {cheapest} to {most:.1f} for "
            f"{dearest}.",
        )


def _unequal_conditions(entries: list[ComparisonEntry]) -> Iterator[Notice]:
    # `models_by_condition[name][value]` lists the models whose winner has that value.
    models_by_condition: dict[str, dict[str, list[str]]] = {}
    for entry in entries:
        if entry.run is None:
            continue
        for name, value in _conditions_of(entry.run, entry).items():
            models_by_condition.setdefault(name, {}).setdefault(value, []).append(entry.model)
    for name, models_by_value in models_by_condition.items():
        if len(models_by_value) > 1:
            parts = (
                f"{value}: {_join_unique(models)}" for value, models in models_by_value.items()
            )
            yield Notice(f"The models differ in {name}.", f"{'; '.join(parts)}.")


def _conditions_of(run: Run, entry: ComparisonEntry) -> dict[str, str]:
    """Return the winner's values for `_CONDITIONS`, and the search's metric, as text."""
    settings = run.space.settings(entry.params)
    values = {name: getattr(settings, name) for name in _CONDITIONS}
    values["image_size"] = run.space.data.with_image_size_of(settings).image_size
    values["metric"] = run.space.metric.name
    return {name: value_text(value) for name, value in values.items()}


def _unreliable_seeds(comparison: Comparison) -> Iterator[Notice]:
    with_one_seed = []
    with_biased_seeds = []
    for entry in comparison.entries:
        scores = comparison.scores(entry)
        if scores is None:
            continue
        if len(scores.seeds) == 1 and not entry.problem:
            with_one_seed.append(entry.model)
        if not entry.is_unbiased:
            with_biased_seeds.append(entry.model)
    if with_one_seed:
        yield Notice(
            "One seed gives no standard error, and no verdict:", f"{_join_unique(with_one_seed)}."
        )
    if comparison.scored_on == "val" and with_biased_seeds:
        yield Notice(
            "The best of many trials flatters a model.",
            f"These were not trained again on fresh seeds: {_join_unique(with_biased_seeds)}.",
        )


def _test_set_notices(
    comparison: Comparison, scored_entries: list[ComparisonEntry]
) -> Iterator[Notice]:
    for split in comparison.splits:
        scores = comparison.final_scores(split)
        incomparable = []
        for first, second in combinations(scores, 2):
            if not scores[first].comparable(scores[second]):
                incomparable += [first, second]
        if incomparable:
            title = "No leader is named, as the world, top k or test images differ among"
            yield Notice(title, f"{_join_unique(incomparable)}.")
    if comparison.scored_on == "val" and scored_entries:
        yield Notice(
            "These are validation scores,",
            "which chose each model's settings. When you have finished searching, add --test.",
        )
    uses = {entry.name: entry.run.test_uses for entry in scored_entries if entry.run}
    repeated = [f"{name} ({count})" for name, count in uses.items() if count > 1]
    if repeated:
        yield Notice("The test set was used more than once by", f"{_join_unique(repeated)}.")


def _join_unique(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
