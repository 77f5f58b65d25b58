"""What a search has found, as the terminal, the report, MLflow and the export all read it."""

import statistics
from functools import cached_property

from protoprop.evaluation.variance import VarianceEstimate
from search.state import model_sources, ranking
from search.state.ranking import ScoredConfiguration
from search.state.records import DeliveredScores, FinalModel, Run, TestUse
from search.state.significance import TTestResult, mean_interval, t_test


class SearchResult:
    """The winner of a run, its final model and its test.

    Each attribute is worked out when it is first read, so make a new result after the run changes.

    Args:
        run: The search, which need not have ended.
    """

    def __init__(self, run: Run) -> None:
        self.run = run

    @cached_property
    def winner(self) -> ScoredConfiguration | None:
        """The winning configuration or, until there is one, the leader."""
        return ranking.winner(self.run)

    @cached_property
    def default(self) -> ScoredConfiguration | None:
        """The default configuration, measured in the same way as the winner."""
        return ranking.default_configuration(self.run)

    @cached_property
    def is_finished(self) -> bool:
        """Whether every training has ended, so that the winner is final."""
        return not ranking.unfinished_count(self.run)

    @cached_property
    def made_from(self) -> str:
        """The digest of the trainings that `best/` must be made from to be up to date."""
        return model_sources.made_from(self.run)

    @cached_property
    def final_model(self) -> FinalModel | None:
        """The record of `best/`, unless the search has gone on since."""
        model = self.run.final_model
        return model if model and model.made_from == self.made_from else None

    @cached_property
    def test(self) -> TestUse | None:
        """The last test, unless the search has found another winner, seeds or `best/` since."""
        if self.winner is None or not self.run.tests:
            return None
        last = self.run.tests[-1]
        tested = {seed["trial"] for seed in last.details["seeds"]}
        if tested != {seed.number for seed in self.winner.seeds}:
            return None
        if "made_from" not in last.details:  # in formats 1 and 2, best/ was the winner's best seed
            return last if self.run.space.ensemble == 1 else None
        return last if last.details["made_from"] == self.made_from else None

    @property
    def delivered(self) -> DeliveredScores | None:
        """What `best/` does on the test images, if its test is current."""
        return self.test.details.get("delivered") if self.test else None

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """The interval of the winner's validation score, over pairs and seeds.

        It is None without two evaluation seeds, as a seed that was chosen has an inflated score.
        """
        if self.winner is None or not self.winner.is_unbiased:
            return None
        peaks = (seed.best(self.run.metric) for seed in self.winner.seeds)
        known = [peak.noise for peak in peaks if peak and peak.noise]  # not in formats 1 and 2
        between_pairs = (
            VarianceEstimate(*map(statistics.fmean, zip(*known, strict=True))) if known else None
        )
        return mean_interval(self._scores(self.winner), between_pairs)

    @cached_property
    def gain(self) -> TTestResult | None:
        """The winner's gain over the default configuration: on the test, or else on validation."""
        if self.test:
            stored = self.test.details["verdict"]
            return TTestResult(**stored) if stored else None
        if self.winner is None or self.default is None or self.winner.trial.number == 0:
            return None
        return t_test(self._scores(self.winner), self._scores(self.default))

    def _scores(self, configuration: ScoredConfiguration) -> list[float]:
        return [ranking.score(seed, self.run.metric)[0] for seed in configuration.seeds]
