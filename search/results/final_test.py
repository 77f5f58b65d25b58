"""The one place where a search meets its test images."""

import shlex
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from protoprop.data import Dataset, cached_images, fingerprint, reopen_dataset, with_clean_test
from protoprop.data.identity import images_digest
from protoprop.data.images.survey import require_usable
from protoprop.evaluation.answers import Marked
from protoprop.evaluation.metrics import Metrics
from protoprop.evaluation.noise import PairTotal, mean_totals, pair_noise
from protoprop.model.predictor import Predictor, load
from protoprop.settings import BUILTIN_ROOT, World
from protoprop.support.errors import InputError
from search.results import analysis
from search.results.delivered import delivered
from search.results.export import export_winner, load_trial
from search.space.loading import absolute
from search.state.delivery import made_from
from search.state.evidence import FILE, PREDICTIONS_FILE, Curve, Evidence, restore_test_files
from search.state.journal import Journal
from search.state.ranking import Contender, baseline, mean_and_error, outstanding, winner
from search.state.records import Run, TestUse
from search.state.verdict import compare, mean_interval

_TOP_KS = (1, 2, 3)
_Curves = dict[str, list[Curve]]  # for each group, one a seed


def run_test(journal: Journal, data: str | None = None) -> TestUse:
    """Tests `best/`, and the winner's and priors' seeds. Hold the run's lock: it records the use.

    data: where the data set is now, if it has moved.
    """
    run = journal.run
    best, priors = decided_winner(run), baseline(run)
    whole = run_dataset(run, data)
    dataset = _testable(whole, data or run.space.data.root)
    export_winner(run, dataset)  # a crash may have come between the last trial and the export
    ours, curves = _score(run, best, dataset)
    theirs, priors_curves = (
        _score(run, priors, dataset) if priors and best.trial.number else ({}, {})
    )
    scores = [seed["test"][run.metric] for seed in ours["seeds"]]
    by_pair, verdict = ours["by_pair"][run.metric.removesuffix("_exact")], None
    if theirs:
        rivals = [seed["test"][run.metric] for seed in theirs["seeds"]]
        lead = mean_totals([by_pair], [theirs.pop("by_pair")[run.metric.removesuffix("_exact")]])
        verdict = asdict(compare(scores, rivals, pairs=pair_noise(lead)))
    model = load(run.folder / "best", trust_code=True)
    marked = Marked(dataset.vocabulary, dataset.test.labels, model.guess(dataset.test))
    settings = run.space.settings(best.params)
    details = {
        "metric": run.metric,
        "world": settings.world,
        "topk": settings.topk,
        "seeds": ours["seeds"],
        "baseline": theirs or None,
        "verdict": verdict,
        "interval": mean_interval(scores, pair_noise(by_pair)),
        "by_pair": ours["by_pair"],
        "delivered": delivered(model, dataset, marked, measure(model, dataset)[0]),
        "made_from": made_from(run),
        "images": images_digest(whole.test),
        "left_out": dict(dataset.left_out),
    }
    use = TestUse(time.time(), len(run.search_trials), best.trial.number, ours["test"], details)

    first, *others = (
        Evidence(
            time=use.time,
            attributes=list(own.group.vocabulary.attributes),
            objects=list(dataset.vocabulary.objects),
            winner_curves=curves.get(own.group.name, []),
            baseline_curves=priors_curves.get(own.group.name, []),
            outcomes=analysis.outcomes(own),
            groups=analysis.groups(own, dataset.test),
            attribute_points=analysis.patch_points(model, own, side=0),
            object_points=[] if own.place else analysis.patch_points(model, own, side=1),
            examples=analysis.examples(model, own),
            column=own.group.name,
        )
        for own in analysis.by_group(marked, cached_images(dataset.test, model.view).pixels)
    )
    evidence, trial = replace(first, others=others), best.seeds[0].number
    # In one transaction, so that a crash leaves neither results without a record nor the reverse.
    table = analysis.to_parquet(marked, dataset.test, run.space.data.separator, trial, model.world)
    journal.add_test(use, {FILE: evidence.to_json(), PREDICTIONS_FILE: table})
    restore_test_files(run.folder)
    return use


def decided_winner(run: Run) -> Contender:
    if unfinished := outstanding(run):
        raise InputError(
            f"{run.folder}: {unfinished} of its trials have not ended, so the winner may change. "
            "Run the same search command again to finish them."
        )
    if (best := winner(run)) is None:
        raise InputError(
            f"{run.folder}: no trial has a score, so there is no winner. "
            f"`protoprop status {shlex.quote(str(run.folder))}` says why; mend that and search "
            "again."
        )
    return best


def _testable(whole: Dataset, root: str) -> Dataset:
    dataset = with_clean_test(whole)
    groups = list(dataset.vocabulary.cells(dataset.test.labels))
    if not any(cells.two_sided for cells in groups):
        kind = "a seen" if groups[0].unseen.any() else "an unseen"
        raise InputError(
            f"{root}: the test split has no image of {kind} "
            "pair, so HM is undefined. Split the data anew with `protoprop data split`, and "
            "search again."
        )
    remedy = (
        "Restore or replace the files; without their rows it would be other data than was searched"
    )
    require_usable(dataset.test.root, dataset.test.files, remedy, "test images")
    return dataset


def _score(run: Run, contender: Contender, dataset: Dataset) -> tuple[dict[str, Any], _Curves]:
    """Its means and its seeds' figures, as the journal has them, and each seed's curve."""
    seeds: list[dict[str, Any]] = []
    curves: _Curves = {}
    totals: dict[str, list[list[PairTotal]]] = {"hm": [], "auc": []}
    for trial in contender.seeds:
        metrics, own = measure(load_trial(run, trial, dataset), dataset)
        seeds.append({"trial": trial.number, "seed": trial.seed, "test": metrics})
        for name, group in own.groups.items():
            curves.setdefault(name, []).append(analysis.thinned(*group.curve))
        for metric, each in totals.items():
            each.append(own.by_pair(metric))
    by_pair = {metric: mean_totals(each) for metric, each in totals.items()}
    means = mean_and_error([seed["test"] for seed in seeds])
    return {"test": means, "seeds": seeds, "by_pair": by_pair}, curves


def measure(model: Predictor, dataset: Dataset) -> tuple[dict[str, float], Metrics]:
    """The search's own protocol under plain keys, and the others under suffixed ones."""
    settings = model.card.recipe.settings
    world, topk = settings.world, settings.topk
    other: World = "open" if world == "closed" else "closed"
    own = model.evaluate(dataset.test, world, topk)
    protocols = {"": own.as_dict(model.biases(world))}
    if dataset.vocabulary.sizes:
        marked = Marked(dataset.vocabulary, dataset.test.labels, model.guess(dataset.test, world))
        figures = marked.figures() | marked.on_new_combinations(dataset.train.labels)
        protocols[""] |= {key: value for key, value in figures.items() if key.endswith("accuracy")}
    if not (other == "open" and model.card.rests_on_list):
        protocols[f"_{other}"] = model.evaluate(dataset.test, other, topk).as_dict(
            model.biases(other)
        )
    for k in _TOP_KS:
        if k != topk and k <= dataset.vocabulary.seen.sum():
            protocols[f"_top{k}"] = model.evaluate(dataset.test, world, k).as_dict()
    flat = {key + suffix: value for suffix, m in protocols.items() for key, value in m.items()}
    return flat, own


def run_dataset(run: Run, data: str | None = None) -> Dataset:
    """Split as the run had it. data: where it is now, if it has moved."""
    root = run.space.data.root if data is None else data
    if root != BUILTIN_ROOT:
        root = absolute(root)
        if not Path(root).exists():
            raise InputError(f"{root}: the run's data is not there. Say where it is with --data.")
    dataset = reopen_dataset(replace(run.space.data, root=root), run.fingerprint, run.rows)
    if (found := fingerprint(dataset)) != run.fingerprint:
        raise InputError(
            f"{root}: not the data that {run.folder} was searched on: its fingerprint is {found}, "
            f"not {run.fingerprint}. Labels, the split, or training or validation images differ. "
            "Name the original with --data, or start a new search."
        )
    return dataset
