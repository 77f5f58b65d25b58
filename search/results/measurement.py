"""Compute the final test's metrics. This needs the data and the models, but not the run folder."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from protoprop.data import Dataset, Split, cached_images
from protoprop.evaluation import answers
from protoprop.evaluation.answers import GradedAnswers
from protoprop.evaluation.loop import metrics_from_blocks
from protoprop.evaluation.metrics import Metrics
from protoprop.evaluation.variance import (
    PairTotal,
    hm_totals,
    mean_totals,
    pair_variance,
    totals_of_column_mean,
)
from protoprop.model.assembly import TrainedModel, benchmark_model
from protoprop.model.predictor import Predictor
from protoprop.model.serialisation import Backbones
from protoprop.model.stored import StoredModel
from protoprop.settings import World
from search.cluster.workers import TaskContext
from search.results import error_analysis
from search.state.evidence import Evidence, SeenUnseenCurve
from search.state.ranking import mean_and_error
from search.state.records import FinalModelScores, SeedTest
from search.state.significance import score_interval

_TOP_KS = (1, 2, 3)
# Of the standard protocol's metrics, the final model's record keeps these.
_PROTOCOL_KEYS = {
    key + suffix for key in ("hm", "auc", "hm_at_val_bias") for suffix in ("", "_open", "_closed")
}


@dataclass(frozen=True)
class SeedScores:
    """These are the test metrics of each seed of one configuration, by the standard protocol.

    Args:
        seeds: Each model's trial number, seed and metrics, as the journal stores them.
        by_pair: For `hm` and `auc`, each pair's contribution to the mean over the seeds.
        curves: For each attribute column, each seed's curve of seen against unseen accuracy.
    """

    seeds: list[SeedTest]
    by_pair: dict[str, list[PairTotal]]
    curves: dict[str, list[SeenUnseenCurve]]

    @property
    def means(self) -> dict[str, float]:
        """Each metric's mean over the seeds, and its standard error."""
        return mean_and_error([seed["test"] for seed in self.seeds])

    def values_of(self, metric: str) -> list[float]:
        """Return each seed's value of one metric.

        Args:
            metric: The metric's key, such as "hm".

        Returns:
            The values as fractions, in the order of `seeds`.
        """
        return [seed["test"][metric] for seed in self.seeds]


@dataclass(frozen=True)
class Measurements:
    """This holds everything that the final test computes.

    Args:
        winner: The metrics of the winning configuration.
        default: Those of the default configuration, or None if that is the winner.
        final_model: The metrics of `best/`, which `summary.json` has under `delivered`.
        evidence: What the report draws from the test images.
        predictions: The content of `predictions.parquet`.
    """

    winner: SeedScores
    default: SeedScores | None
    final_model: FinalModelScores
    evidence: Evidence
    predictions: bytes


@dataclass(frozen=True)
class FinalTestTask:
    """This task scores a run's models on the test images, here or on a cluster's worker.

    Args:
        final_model: The model in `best/`.
        winner: The winning configuration's single models, one for each seed.
        default: The default configuration's single models. It is empty if that is the winner.
        backbones: The frozen backbones that the single models leave out.
        test: The test split under the user's own file names, which a worker's copy does not keep.
        time: When the test began, in Unix seconds.
    """

    final_model: StoredModel
    winner: Sequence[TrainedModel]
    default: Sequence[TrainedModel]
    backbones: Backbones
    test: Split
    time: float

    def __call__(self, context: TaskContext) -> Measurements:
        """Score every model on the test images of the context's data set."""
        dataset = context.dataset()
        winner_scores = self._score_seeds(self.winner, dataset)
        default_scores = self._score_seeds(self.default, dataset) if self.default else None
        model = Predictor(self.final_model.card, self.final_model.weights)
        graded = GradedAnswers(
            dataset.vocabulary, dataset.test.labels, model.top_answers(dataset.test)
        )
        pixels = cached_images(dataset.test, model.view).pixels
        first_column, *other_columns = (
            self._evidence(model, dataset, predictions, winner_scores, default_scores)
            for predictions in error_analysis.predictions_by_column(graded, pixels)
        )
        protocol, _ = protocol_metrics(model, dataset)
        return Measurements(
            winner=winner_scores,
            default=default_scores,
            final_model=prediction_metrics(model, dataset, graded, protocol),
            evidence=replace(first_column, others=other_columns),
            predictions=error_analysis.to_parquet(
                graded,
                self.test,
                separator=model.card.recipe.data.separator,
                trial=winner_scores.seeds[0]["trial"],
                world=model.world,
            ),
        )

    def _evidence(
        self,
        model: Predictor,
        dataset: Dataset,
        predictions: error_analysis.ColumnPredictions,
        winner_scores: SeedScores,
        default_scores: SeedScores | None,
    ) -> Evidence:
        """Collect what the report draws for one attribute column."""
        column = predictions.column
        # The objects are the same in every column, so only the first shows them.
        shows_objects = predictions.column_index == 0
        return Evidence(
            time=self.time,
            attributes=list(column.vocabulary.attributes),
            objects=list(dataset.vocabulary.objects),
            winner_curves=winner_scores.curves.get(column.name, []),
            baseline_curves=default_scores.curves.get(column.name, []) if default_scores else [],
            outcomes=error_analysis.confusion_counts(predictions),
            groups=error_analysis.errors_by_extra_label(predictions, dataset.test),
            attribute_points=error_analysis.patch_points(model, predictions, "attribute"),
            object_points=(
                error_analysis.patch_points(model, predictions, "object") if shows_objects else []
            ),
            examples=error_analysis.example_images(model, predictions),
            column=column.name,
        )

    def _score_seeds(self, models: Sequence[TrainedModel], dataset: Dataset) -> SeedScores:
        seeds: list[SeedTest] = []
        curves: dict[str, list[SeenUnseenCurve]] = {}
        totals: dict[str, list[list[PairTotal]]] = {"hm": [], "auc": []}
        for model in models:
            # The predictor is not bound to a name, so that only one is in memory at a time.
            values, metrics = protocol_metrics(
                benchmark_model(model, dataset, self.backbones), dataset
            )
            member = model.member
            assert member.trial is not None
            seeds.append({"trial": member.trial, "seed": member.recipe.seed, "test": values})
            for name, column_metrics in metrics.by_column.items():
                curves.setdefault(name, []).append(
                    error_analysis.downsample_curve(*column_metrics.curve)
                )
            for metric, by_seed in totals.items():
                by_seed.append(metrics.by_pair(metric))
        by_pair = {metric: mean_totals(by_seed) for metric, by_seed in totals.items()}
        return SeedScores(seeds, by_pair, curves)


def protocol_metrics(model: Predictor, dataset: Dataset) -> tuple[dict[str, float], Metrics]:
    """Score a model on the test split by the standard protocol, in both worlds and at top 1 to 3.

    Args:
        model: The model, whose settings give the search's own world and `topk`.
        dataset: The data that it was trained on.

    Returns:
        All values by name, and the `Metrics` for the search's own world and `topk`. The names of
        those have no suffix, and the others have one, as in `hm_open` and `auc_top2`. The open
        world is not added for a model whose scores there depend on the test's list of pairs.
    """
    settings = model.card.recipe.settings
    world = settings.world
    topk = settings.topk
    metrics = model.evaluate(dataset.test, world, topk)
    by_suffix = {"": metrics.as_dict(model.fitted_biases(world))}
    if dataset.vocabulary.column_sizes:
        graded = GradedAnswers(
            dataset.vocabulary, dataset.test.labels, model.top_answers(dataset.test, world)
        )
        of_answers = graded.metrics().as_dict() | graded.new_combination_metrics(
            dataset.train.labels
        )
        by_suffix[""] |= {
            key: value for key, value in of_answers.items() if key.endswith("accuracy")
        }
    other_world: World = "open" if world == "closed" else "closed"
    if not (other_world == "open" and model.card.depends_on_pair_list):
        other_metrics = model.evaluate(dataset.test, other_world, topk)
        by_suffix[f"_{other_world}"] = other_metrics.as_dict(model.fitted_biases(other_world))
    for k in _TOP_KS:
        if k != topk and k <= dataset.vocabulary.seen.sum():
            by_suffix[f"_top{k}"] = model.evaluate(dataset.test, world, k).as_dict()
    all_values = {
        key + suffix: value for suffix, values in by_suffix.items() for key, value in values.items()
    }
    return all_values, metrics


def prediction_metrics(
    model: Predictor, dataset: Dataset, graded: GradedAnswers, protocol: dict[str, float]
) -> FinalModelScores:
    """Summarise how a model does on the test split when `predict` is used with its defaults.

    Args:
        model: The model.
        dataset: The data that it was trained on.
        graded: Its answers for the test images, beside the truth.
        protocol: Its values from `protocol_metrics`, of which the main ones are included.

    Returns:
        The entry `delivered` of `summary.json`: accuracies, HM, AUC, calibration and coverage, as
        fractions. docs/delivered.md describes its keys.
    """
    test = dataset.test
    world = model.world
    # The protocol's closed world leaves out validation's unseen pairs, and `predict` cannot.
    among_all_pairs = replace(test, candidate=np.ones_like(test.candidate))
    bias_sweep = metrics_from_blocks(
        model.scores(test, world), model.vocabulary, among_all_pairs, world, 1
    )

    by_column = {}
    pair_totals = []
    for index, labels in enumerate(graded.columns):
        column_sweep = bias_sweep.by_column.get(labels.column.name)
        if not column_sweep:
            continue
        correct = graded.pair_correct(index)
        seen = float(correct[labels.seen].mean())
        unseen = float(correct[labels.unseen].mean())
        by_column[labels.column.name] = {
            "hm": 2 * seen * unseen / (seen + unseen or 1),
            "hm_at_best_bias": column_sweep.hm_exact,
            "auc": column_sweep.auc,
        }
        rows = labels.seen_or_unseen
        pair_totals.append(hm_totals(correct[rows], labels.pairs[rows, 0], labels.seen[rows]))
    hm = statistics.fmean(values["hm"] for values in by_column.values())
    variance = pair_variance(totals_of_column_mean(pair_totals))

    accuracies = graded.metrics().as_dict()
    if model.vocabulary.column_sizes:
        accuracies |= graded.new_combination_metrics(dataset.train.labels)
        accuracies |= answers.flatten_column_metrics(by_column)
    top_answers = graded.answers
    scores = answers.nest_column_metrics(accuracies) | {
        "hm": hm,
        "hm_interval": score_interval(hm, variance) if variance else None,
        "hm_at_best_bias": bias_sweep.hm_exact,
        "auc": bias_sweep.auc,
        "members": len(model.card.members),
        "world": world,
        "images": len(test),
        "unseen_images": int(graded.unseen.sum()),
        "protocol": {key: value for key, value in protocol.items() if key in _PROTOCOL_KEYS},
        "reliability": answers.reliability_diagram(*graded.correct_and_confidence),
        "coverage": answers.coverage_curve(
            graded.right, top_answers.probability, top_answers.in_distribution
        ),
    }
    return cast(FinalModelScores, scores)
