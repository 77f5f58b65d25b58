"""What the final test computes. It needs the data and the models, but not the run's folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from protoprop.data import Dataset, Split, cached_images
from protoprop.evaluation.answers import Marked
from protoprop.evaluation.metrics import Metrics
from protoprop.evaluation.noise import PairTotal, mean_totals
from protoprop.model.assembly import Trained, for_protocol
from protoprop.model.file import Backbones
from protoprop.model.predictor import Predictor
from protoprop.model.stored import StoredModel
from protoprop.settings import World
from search.cluster.workers import Workplace
from search.results import analysis
from search.results.delivered import delivered
from search.state.evidence import Curve, Evidence
from search.state.ranking import mean_and_error
from search.state.records import DeliveredScores, SeedTest

_TOP_KS = (1, 2, 3)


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
    curves: dict[str, list[Curve]]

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
class Measuring:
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

    def __call__(self, workplace: Workplace) -> Measurements:
        """Score every model on the workplace's test images."""
        dataset = workplace.dataset()
        winner = self._score(self.winner, dataset)
        priors = self._score(self.priors, dataset) if self.priors else None
        model = Predictor(self.final_model.card, self.final_model.weights)
        marked = Marked(dataset.vocabulary, dataset.test.labels, model.guess(dataset.test))
        first, *others = (
            Evidence(
                time=self.time,
                attributes=list(column.group.vocabulary.attributes),
                objects=list(dataset.vocabulary.objects),
                winner_curves=winner.curves.get(column.group.name, []),
                baseline_curves=priors.curves.get(column.group.name, []) if priors else [],
                outcomes=analysis.outcomes(column),
                groups=analysis.groups(column, dataset.test),
                attribute_points=analysis.patch_points(model, column, side=0),
                object_points=[] if column.place else analysis.patch_points(model, column, side=1),
                examples=analysis.examples(model, column),
                column=column.group.name,
            )
            for column in analysis.by_group(marked, cached_images(dataset.test, model.view).pixels)
        )
        separator, trial = model.card.recipe.data.separator, winner.seeds[0]["trial"]
        return Measurements(
            winner,
            priors,
            delivered(model, dataset, marked, measure(model, dataset)[0]),
            replace(first, others=others),
            analysis.to_parquet(marked, self.test, separator, trial, model.world),
        )

    def _score(self, models: Sequence[Trained], dataset: Dataset) -> SeedScores:
        seeds: list[SeedTest] = []
        curves: dict[str, list[Curve]] = {}
        totals: dict[str, list[list[PairTotal]]] = {"hm": [], "auc": []}
        for model in models:
            figures, metrics = measure(for_protocol(model, dataset, self.backbones), dataset)
            member = model.member
            assert member.trial is not None
            seeds.append({"trial": member.trial, "seed": member.recipe.seed, "test": figures})
            for name, group in metrics.groups.items():
                curves.setdefault(name, []).append(analysis.thinned(*group.curve))
            for metric, each in totals.items():
                each.append(metrics.by_pair(metric))
        by_pair = {metric: mean_totals(each) for metric, each in totals.items()}
        return SeedScores(seeds, by_pair, curves)


def measure(model: Predictor, dataset: Dataset) -> tuple[dict[str, float], Metrics]:
    """The search's own protocol under plain keys, and the others under suffixed ones."""
    settings = model.card.recipe.settings
    world, topk = settings.world, settings.topk
    other: World = "open" if world == "closed" else "closed"
    own = model.evaluate(dataset.test, world, topk)
    protocols = {"": own.as_dict(model.fitted_biases(world))}
    if dataset.vocabulary.sizes:
        marked = Marked(dataset.vocabulary, dataset.test.labels, model.guess(dataset.test, world))
        figures = marked.figures() | marked.on_new_combinations(dataset.train.labels)
        protocols[""] |= {key: value for key, value in figures.items() if key.endswith("accuracy")}
    if not (other == "open" and model.card.rests_on_list):
        protocols[f"_{other}"] = model.evaluate(dataset.test, other, topk).as_dict(
            model.fitted_biases(other)
        )
    for k in _TOP_KS:
        if k != topk and k <= dataset.vocabulary.seen.sum():
            protocols[f"_top{k}"] = model.evaluate(dataset.test, world, k).as_dict()
    flat = {key + suffix: value for suffix, m in protocols.items() for key, value in m.items()}
    return flat, own
