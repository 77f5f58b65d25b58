"""What the final test computes. It needs the data and the models, but not the run's folder."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from protoprop.data import Dataset, Split, cached_images
from protoprop.evaluation import answers
from protoprop.evaluation.answers import GradedAnswers
from protoprop.evaluation.loop import measure
from protoprop.evaluation.metrics import Metrics
from protoprop.evaluation.variance import (
    PairTotal,
    hm_totals,
    mean_totals,
    pair_variance,
    totals_of_column_mean,
)
from protoprop.model.assembly import Trained, benchmark_model
from protoprop.model.predictor import Predictor
from protoprop.model.serialisation import Backbones
from protoprop.model.stored import StoredModel
from protoprop.settings import World
from search.cluster.workers import TaskContext
from search.results import error_analysis
from search.state.evidence import Evidence, SeenUnseenCurve
from search.state.ranking import mean_and_error
from search.state.records import DeliveredScores, SeedTest
from search.state.significance import score_interval

_TOP_KS = (1, 2, 3)
_PROTOCOL = {
    key + world for key in ("hm", "auc", "hm_at_val_bias") for world in ("", "_open", "_closed")
}


@dataclass(frozen=True)
class SeedScores:
    """One configuration's single models on the test set, by the field's protocol.

    Args:
        seeds: Each model's trial number, seed and metrics, as the journal stores them.
        by_pair: For `hm` and `auc`, each pair's part in the seeds' mean.
        curves: For each attribute column, each seed's curve of seen against unseen accuracy.
    """

    seeds: list[SeedTest]
    by_pair: dict[str, list[PairTotal]]
    curves: dict[str, list[SeenUnseenCurve]]

    @property
    def means(self) -> dict[str, float]:
        """Each metric's mean over the seeds, and its standard error."""
        return mean_and_error([seed["test"] for seed in self.seeds])

    def of(self, metric: str) -> list[float]:
        """Return each seed's value of one metric."""
        return [seed["test"][metric] for seed in self.seeds]


@dataclass(frozen=True)
class Measurements:
    """All that a test finds.

    Args:
        winner: The scores of the winning configuration.
        priors: Those of the default configuration, unless that is the winner.
        delivered: The figures of `best/`, as in `summary.json`.
        evidence: What the report draws.
        predictions: The content of `predictions.parquet`.
    """

    winner: SeedScores
    priors: SeedScores | None
    delivered: DeliveredScores
    evidence: Evidence
    predictions: bytes


@dataclass(frozen=True)
class FinalTestTask:
    """The task that scores a run's models on the test images.

    Args:
        final_model: The model in `best/`.
        winner: The winning configuration's single models.
        priors: The default configuration's; none if that is the winner.
        backbones: The frozen backbones that the single models leave out.
        test: The test split under the user's own file names, which a worker's copy does not keep.
        time: When the test began.
    """

    final_model: StoredModel
    winner: Sequence[Trained]
    priors: Sequence[Trained]
    backbones: Backbones
    test: Split
    time: float

    def __call__(self, workplace: TaskContext) -> Measurements:
        """Score every model on the workplace's test images."""
        dataset = workplace.dataset()
        winner = self._score(self.winner, dataset)
        priors = self._score(self.priors, dataset) if self.priors else None
        model = Predictor(self.final_model.card, self.final_model.weights)
        marked = GradedAnswers(
            dataset.vocabulary, dataset.test.labels, model.top_answers(dataset.test)
        )
        first, *others = (
            Evidence(
                time=self.time,
                attributes=list(column.group.vocabulary.attributes),
                objects=list(dataset.vocabulary.objects),
                winner_curves=winner.curves.get(column.group.name, []),
                baseline_curves=priors.curves.get(column.group.name, []) if priors else [],
                outcomes=error_analysis.outcomes(column),
                groups=error_analysis.groups(column, dataset.test),
                attribute_points=error_analysis.patch_points(model, column, side=0),
                object_points=[]
                if column.place
                else error_analysis.patch_points(model, column, side=1),
                examples=error_analysis.examples(model, column),
                column=column.group.name,
            )
            for column in error_analysis.by_group(
                marked, cached_images(dataset.test, model.view).pixels
            )
        )
        separator, trial = model.card.recipe.data.separator, winner.seeds[0]["trial"]
        return Measurements(
            winner,
            priors,
            delivered(model, dataset, marked, protocol_metrics(model, dataset)[0]),
            replace(first, others=others),
            error_analysis.to_parquet(marked, self.test, separator, trial, model.world),
        )

    def _score(self, models: Sequence[Trained], dataset: Dataset) -> SeedScores:
        seeds: list[SeedTest] = []
        curves: dict[str, list[SeenUnseenCurve]] = {}
        totals: dict[str, list[list[PairTotal]]] = {"hm": [], "auc": []}
        for model in models:
            figures, metrics = protocol_metrics(
                benchmark_model(model, dataset, self.backbones), dataset
            )
            member = model.member
            assert member.trial is not None
            seeds.append({"trial": member.trial, "seed": member.recipe.seed, "test": figures})
            for name, group in metrics.by_column.items():
                curves.setdefault(name, []).append(error_analysis.thinned(*group.curve))
            for metric, each in totals.items():
                each.append(metrics.by_pair(metric))
        by_pair = {metric: mean_totals(each) for metric, each in totals.items()}
        return SeedScores(seeds, by_pair, curves)


def protocol_metrics(model: Predictor, dataset: Dataset) -> tuple[dict[str, float], Metrics]:
    """The search's own protocol under plain keys, and the others under suffixed ones."""
    settings = model.card.recipe.settings
    world, topk = settings.world, settings.topk
    other: World = "open" if world == "closed" else "closed"
    own = model.evaluate(dataset.test, world, topk)
    protocols = {"": own.as_dict(model.fitted_biases(world))}
    if dataset.vocabulary.column_sizes:
        marked = GradedAnswers(
            dataset.vocabulary, dataset.test.labels, model.top_answers(dataset.test, world)
        )
        figures = marked.metrics().as_dict() | marked.on_new_combinations(dataset.train.labels)
        protocols[""] |= {key: value for key, value in figures.items() if key.endswith("accuracy")}
    if not (other == "open" and model.card.depends_on_pair_list):
        protocols[f"_{other}"] = model.evaluate(dataset.test, other, topk).as_dict(
            model.fitted_biases(other)
        )
    for k in _TOP_KS:
        if k != topk and k <= dataset.vocabulary.seen.sum():
            protocols[f"_top{k}"] = model.evaluate(dataset.test, world, k).as_dict()
    flat = {key + suffix: value for suffix, m in protocols.items() for key, value in m.items()}
    return flat, own


def delivered(
    model: Predictor, dataset: Dataset, marked: answers.GradedAnswers, protocol: dict[str, float]
) -> DeliveredScores:
    """`summary.json`'s entry of that name; docs/delivered.md has its keys.

    protocol: its figures as a single model's are measured.
    """
    test, right, guesses, world = dataset.test, marked.right, marked.answers, model.world
    # The field's closed world leaves out validation's unseen pairs, and `predict` cannot.
    every = replace(test, candidate=np.ones_like(test.candidate))
    swept = measure(model.scores(test, world), model.vocabulary, every, world, 1)
    groups, totals = {}, []
    for place, cells in enumerate(marked.columns):
        if own := swept.by_column.get(cells.column.name):
            hits = marked.pair_right(place)
            seen, unseen = float(hits[cells.seen].mean()), float(hits[cells.unseen].mean())
            hm = 2 * seen * unseen / (seen + unseen or 1)
            groups[cells.column.name] = {"hm": hm, "hm_at_best_bias": own.hm_exact, "auc": own.auc}
            kept = cells.seen_or_unseen
            totals.append(hm_totals(hits[kept], cells.pairs[kept, 0], cells.seen[kept]))
    hm, noise = (
        statistics.fmean(own["hm"] for own in groups.values()),
        pair_variance(totals_of_column_mean(totals)),
    )
    figures = marked.metrics().as_dict()
    if model.vocabulary.column_sizes:
        figures |= marked.on_new_combinations(dataset.train.labels) | answers.flattened(groups)
    scores = answers.nested(figures) | {
        "hm": hm,
        "hm_interval": noise and score_interval(hm, noise),
        "hm_at_best_bias": swept.hm_exact,
        "auc": swept.auc,
        "members": len(model.card.members),
        "world": world,
        "images": len(test),
        "unseen_images": int(marked.unseen.sum()),
        "protocol": {key: figure for key, figure in protocol.items() if key in _PROTOCOL},
        "reliability": answers.reliability(*marked.correct_and_confidence),
        "coverage": answers.coverage(right, guesses.probability, guesses.in_distribution),
    }
    return cast(DeliveredScores, scores)
