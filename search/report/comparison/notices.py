"""What makes a comparison less than fair or less than final."""

from collections.abc import Iterable, Iterator
from itertools import combinations

from search.report.comparison.entries import Comparison, ComparisonEntry
from search.report.notices import Notice, demo
from search.report.text import value_text
from search.state.records import Run

# Costs that are within this factor count as equal: a search ends on a whole training.
_EQUAL_COST = 1.1
# Settings that move scores whatever the model is.
_CONDITIONS = "world", "topk", "known_pairs", "backbone", "weights", "freeze", "image_size"


def notices(comparison: Comparison) -> list[Notice]:
    searches = [entry for entry in comparison.entries if entry.val]
    found = [*_of_each(comparison), *_unequal_cost(searches), *_unequal_terms(searches)]
    return list(dict.fromkeys([*found, *_noise(comparison), *_testing(comparison, searches)]))


def _of_each(comparison: Comparison) -> Iterator[Notice]:
    splits: dict[str, set[str]] = {}
    for entry in comparison.entries:
        if run := entry.run:
            yield from demo(run)
            title = "Data warning:" if entry.split is None else f"Data warning, on {entry.split}:"
            yield from (Notice(title, text) for text in run.data_warnings)
            splits.setdefault(run.fingerprint, set()).add(str(entry.split))
        if entry.problem:
            yield Notice(f"{entry.name} has no final result:", entry.problem)
    for names in splits.values():
        if len(names) > 1:
            yield Notice("Some splits are the very same data:", f"{_listed(sorted(names))}.")


def _unequal_cost(entries: list[ComparisonEntry]) -> Iterator[Notice]:
    costs = sorted((e.cost["spent"], e.name) for e in entries if e.cost and not e.problem)
    if costs and costs[-1][0] > _EQUAL_COST * costs[0][0]:
        low, high = (f"{spent:.1f} for {name}" for spent, name in (costs[0], costs[-1]))
        yield Notice("The costs are unequal.", f"Full trainings spent range from {low} to {high}.")


def _unequal_terms(entries: list[ComparisonEntry]) -> Iterator[Notice]:
    terms: dict[str, dict[str, list[str]]] = {}
    for entry in entries:
        for name, value in _terms(entry.run, entry).items() if entry.run else ():
            terms.setdefault(name, {}).setdefault(value, []).append(entry.model)
    for name, values in terms.items():
        if len(values) > 1:
            groups = (f"{value}: {_listed(models)}" for value, models in values.items())
            yield Notice(f"The models differ in {name}.", f"{'; '.join(groups)}.")


def _terms(run: Run, entry: ComparisonEntry) -> dict[str, str]:
    settings = run.space.settings(entry.params)
    values = {name: getattr(settings, name) for name in _CONDITIONS}
    values["image_size"] = run.space.data.sized_for(settings).image_size
    return {name: value_text(v) for name, v in values.items()} | {"metric": run.space.metric.name}


def _noise(comparison: Comparison) -> Iterator[Notice]:
    scored = [(entry, s) for entry in comparison.entries if (s := comparison.scores(entry))]
    if lone := [entry.model for entry, s in scored if len(s.seeds) == 1 and not entry.problem]:
        yield Notice("One seed gives no standard error, and no verdict:", f"{_listed(lone)}.")
    if comparison.side == "val" and (lucky := [e.model for e, _ in scored if not e.fresh]):
        yield Notice(
            "The best of many trials flatters a model.",
            f"These were not trained again on fresh seeds: {_listed(lucky)}.",
        )


def _testing(comparison: Comparison, searches: list[ComparisonEntry]) -> Iterator[Notice]:
    for split in comparison.splits:
        pairs = combinations(comparison.settled(split).items(), 2)
        if apart := [m for (a, x), (b, y) in pairs if not x.comparable(y) for m in (a, b)]:
            title = "No leader is named, as the world, top k or test images differ among"
            yield Notice(title, f"{_listed(apart)}.")
    if comparison.side == "val" and searches:
        yield Notice(
            "These are validation scores,",
            "which chose each model's settings. When you have finished searching, add --test.",
        )
    uses = {e.name: e.run.test_uses for e in searches if e.run}
    if again := [f"{name} ({number})" for name, number in uses.items() if number > 1]:
        yield Notice("The test set was used more than once by", f"{_listed(again)}.")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
