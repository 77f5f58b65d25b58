"""The content of a comparison: an entry for each model's search on each split."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal

from protoprop.evaluation.variance import PairTotal
from search.space import Params
from search.state.cost import cost
from search.state.records import FinalModelScores, Run
from search.state.result import SearchResult

# These are the columns of the paper's Table 1.
TABLE_METRICS = "auc", "best_seen", "best_unseen", "hm"
# The page shows the differences in these metrics, and comparison.json has those in all four.
DIFFERENCE_METRICS = "auc", "hm"


@dataclass(frozen=True)
class EntryScores:
    """The scores of one search's winner, on validation or on the test, as fractions.

    Args:
        mean: Each metric's mean over the seeds, with its standard error under `<key>_se`.
        seeds: Each training's own metrics, by seed.
        protocol: The world and the top k that they were scored by.
        images: For a test, a checksum of its images, if one was recorded.
        by_pair: For a test, each pair's part in each metric, if that was recorded.
    """

    mean: dict[str, float]
    seeds: dict[int, dict[str, float]]
    protocol: tuple[str, int] | None = None
    images: str | None = None
    by_pair: dict[str, list[PairTotal]] = field(default_factory=dict)

    def by_seed(self, key: str) -> dict[int, float]:
        """Return one metric of each training.

        Args:
            key: The metric, such as "hm".

        Returns:
            Its value by seed.
        """
        return {seed: metrics[key] for seed, metrics in self.seeds.items()}

    def comparable(self, other: "EntryScores") -> bool:
        """Return whether a gap between these scores and others says anything about the models.

        Args:
            other: Another model's scores.

        Returns:
            True if both have the same protocol, and their images are not known to differ.
        """
        image_checksums = {self.images, other.images} - {None}
        return self.protocol == other.protocol and len(image_checksums) < 2


@dataclass(frozen=True)
class ComparisonEntry:
    """One model's search on one split, which is a row of the comparison.

    Args:
        model: The name of the model or variant.
        split: The name of the split, or None for the data as it is.
        run: The search, or None until it has begun.
        cost: Its `budget` and what it has `spent`, in full trainings of the default
            configuration, and the workers' `seconds`.
        params: The winner's configuration.
        val: The winner's validation scores, or None until there is a winner.
        test: Its test scores, or None unless it has an up-to-date test.
        is_unbiased: Whether its scores come from seeds that had no part in choosing its settings.
        problem: Why it has no scores, or only provisional ones.
        failed: Whether that problem is an error that the running command met.
    """

    model: str
    split: str | None
    run: Run | None = None
    cost: dict[str, Any] | None = None
    params: Params = field(default_factory=dict)
    val: EntryScores | None = None
    test: EntryScores | None = None
    is_unbiased: bool = True
    problem: str | None = None
    failed: bool = False

    @property
    def name(self) -> str:
        """The model with its split, if it has one, such as "compcos on 4:6"."""
        return self.model if self.split is None else f"{self.model} on {self.split}"

    @property
    def final_model_scores(self) -> FinalModelScores | None:
        """The test scores of its final model, or None unless it has an up-to-date test."""
        return SearchResult(self.run).final_model_scores if self.run else None

    @property
    def searched_params(self) -> Params:
        """The winner's values for the settings that were searched."""
        names = [parameter.name for parameter in self.run.space.searched] if self.run else []
        return {name: self.params[name] for name in names if name in self.params}


@dataclass(frozen=True)
class Comparison:
    """Several models, each searched on the same one or more splits.

    Args:
        entries: An entry for each model on each split.
        against: The reference model, from which differences are taken.
        testing: Whether the test was asked for, as by `--test`.
    """

    entries: Sequence[ComparisonEntry]
    against: str
    testing: bool = False

    @cached_property
    def models(self) -> list[str]:
        """The models' names, in the order given."""
        return list(dict.fromkeys(entry.model for entry in self.entries))

    @cached_property
    def splits(self) -> list[str | None]:
        """The splits' names in the order given, or `[None]` for the data as it is."""
        return list(dict.fromkeys(entry.split for entry in self.entries))

    @cached_property
    def runs(self) -> list[Run]:
        """The searches that have begun."""
        return [entry.run for entry in self.entries if entry.run]

    @cached_property
    def scored_on(self) -> Literal["val", "test"]:
        """Which scores are shown: the test's if all runs have one, or if any has with `testing`."""
        is_tested = [entry.test is not None for entry in self.entries if entry.val]
        return "test" if any(is_tested) and (self.testing or all(is_tested)) else "val"

    def scores(self, entry: ComparisonEntry) -> EntryScores | None:
        """Return the scores that the comparison shows for an entry.

        Args:
            entry: One of the entries.

        Returns:
            Its test or validation scores, as `scored_on` says, or None if it has none.
        """
        return entry.test if self.scored_on == "test" else entry.val

    def final_scores(self, split: str | None) -> dict[str, EntryScores]:
        """Return the scores on one split that will not change any more.

        Args:
            split: The split, or None for the data as it is.

        Returns:
            The scores by model, without the models whose search is unfinished or has failed.
        """
        scores_by_model = {}
        for entry in self.entries:
            scores = self.scores(entry)
            if entry.split == split and scores and not entry.problem:
                scores_by_model[entry.model] = scores
        return scores_by_model


def search_entry(model: str, split: str | None, run: Run) -> ComparisonEntry:
    """Make a comparison's entry from a search.

    Args:
        model: The name of the model or variant.
        split: The name of the split, or None for the data as it is.
        run: The search, which need not have ended.

    Returns:
        The entry, which has a `problem` if the search is unfinished or has no score.
    """
    worker_seconds = sum(trial.seconds for trial in run.trials if trial.origin is None)
    run_cost = asdict(cost(run)) | {"seconds": worker_seconds}
    result = SearchResult(run)
    best = result.winner
    if best is None:
        errors = (trial.error for trial in reversed(run.trials) if trial.error)
        return ComparisonEntry(model, split, run, run_cost, problem=next(errors, "it has no score"))

    settings = run.space.settings(best.params)
    protocol = settings.world, settings.topk
    val_by_seed = {}
    for trial in best.seeds:
        peak = trial.best(run.metric)
        if peak:
            val_by_seed[trial.seed] = peak.val

    test_scores = None
    use = result.test
    if use:
        test_scores = EntryScores(
            mean=use.test,
            seeds={seed["seed"]: seed["test"] for seed in use.details["seeds"]},
            protocol=protocol,
            images=use.details.get("images"),
            by_pair=use.details.get("by_pair", {}),
        )
    return ComparisonEntry(
        model,
        split,
        run,
        cost=run_cost,
        params=best.params,
        val=EntryScores(best.val, val_by_seed, protocol),
        test=test_scores,
        is_unbiased=best.is_unbiased or len(run.search_trials) == 1,
        problem=None if result.is_finished else "its search is unfinished",
    )
