"""What a comparison is made of: each model's search on each split."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal

from protoprop.evaluation.variance import PairTotal
from search.space import Params
from search.state.cost import cost
from search.state.records import DeliveredScores, Run
from search.state.result import SearchResult

Side = Literal["val", "test"]
# The columns of the paper's Table 1.
MEASURES = "auc", "best_seen", "best_unseen", "hm"
# Those whose differences are shown; comparison.json has all four.
DIFFERENCED = "auc", "hm"


@dataclass(frozen=True)
class EntryScores:
    """mean: the figures to report, with standard errors. seeds: each training's own.

    protocol: the world and top k that they were scored by. images: a digest of the test's.
    by_pair: for a test, each metric's totals by pair.
    """

    mean: dict[str, float]
    seeds: dict[int, dict[str, float]]
    protocol: tuple[str, int] | None = None
    images: str | None = None
    by_pair: dict[str, list[PairTotal]] = field(default_factory=dict)

    def by_seed(self, key: str) -> dict[int, float]:
        return {seed: metrics[key] for seed, metrics in self.seeds.items()}

    def comparable(self, other: "EntryScores") -> bool:
        """If not, a gap between the two says nothing about their models."""
        return self.protocol == other.protocol and len({self.images, other.images} - {None}) < 2


@dataclass(frozen=True)
class ComparisonEntry:
    """split: None for the data as it is. run: None until its search has begun.

    cost: `budget` and `spent`, in full trainings of the priors, and the workers' `seconds`.
    fresh: whether its seeds are others than the one that its settings were chosen on.
    problem: why it has no scores, or only provisional ones. failed: whether that is an error
    which this very command met.
    """

    model: str
    split: str | None
    run: Run | None = None
    cost: dict[str, Any] | None = None
    params: Params = field(default_factory=dict)
    val: EntryScores | None = None
    test: EntryScores | None = None
    fresh: bool = True
    problem: str | None = None
    failed: bool = False

    @property
    def name(self) -> str:
        return self.model if self.split is None else f"{self.model} on {self.split}"

    @property
    def delivered(self) -> DeliveredScores | None:
        """The test figures of its `best/`, as `predict` answers."""
        return SearchResult(self.run).delivered if self.run else None

    @property
    def chosen(self) -> Params:
        searched = [p.name for p in self.run.space.searched] if self.run else []
        return {name: self.params[name] for name in searched if name in self.params}


@dataclass(frozen=True)
class Comparison:
    """against: the model that differences are taken from. testing: whether --test was given."""

    entries: Sequence[ComparisonEntry]
    against: str
    testing: bool = False

    @cached_property
    def models(self) -> list[str]:
        return list(dict.fromkeys(entry.model for entry in self.entries))

    @cached_property
    def splits(self) -> list[str | None]:
        return list(dict.fromkeys(entry.split for entry in self.entries))

    @cached_property
    def runs(self) -> list[Run]:
        return [entry.run for entry in self.entries if entry.run]

    @cached_property
    def side(self) -> Side:
        """Test, once that was asked for or every run has recorded its own."""
        tested = [entry.test is not None for entry in self.entries if entry.val]
        return "test" if any(tested) and (self.testing or all(tested)) else "val"

    def scores(self, entry: ComparisonEntry) -> EntryScores | None:
        return entry.test if self.side == "test" else entry.val

    def settled(self, split: str | None) -> dict[str, EntryScores]:
        """By model, the scores on `split` that will not change."""
        sound = (e for e in self.entries if e.split == split and not e.problem)
        return {entry.model: scores for entry in sound if (scores := self.scores(entry))}


def search_entry(model: str, split: str | None, run: Run) -> ComparisonEntry:
    seconds = sum(trial.seconds for trial in run.trials if trial.origin is None)
    result = SearchResult(run)
    total, best = asdict(cost(run)) | {"seconds": seconds}, result.winner
    if best is None:
        errors = (trial.error for trial in reversed(run.trials) if trial.error)
        return ComparisonEntry(model, split, run, total, problem=next(errors, "it has no score"))
    problem = None if result.is_finished else "its search is unfinished"
    settings = run.space.settings(best.params)
    protocol = settings.world, settings.topk
    seeds = {trial.seed: peak.val for trial in best.seeds if (peak := trial.best(run.metric))}
    val, test = EntryScores(best.val, seeds, protocol), None
    if use := result.test:
        seeds = {seed["seed"]: seed["test"] for seed in use.details["seeds"]}
        images, by_pair = use.details.get("images"), use.details.get("by_pair", {})
        test = EntryScores(use.test, seeds, protocol, images, by_pair)
    fresh = best.is_unbiased or len(run.search_trials) == 1
    return ComparisonEntry(model, split, run, total, best.params, val, test, fresh, problem)
