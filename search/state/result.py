"""What a search has found, as the terminal, the report, MLflow and the export all read it."""

import statistics
from functools import cached_property

from protoprop.evaluation.variance import VarianceEstimate
from search.state import model_sources, ranking
from search.state.ranking import ScoredConfiguration
from search.state.records import FinalModel, FinalModelScores, Run, TestUse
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
        """The winning configuration or, until it is chosen, the leader. None without a score."""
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
        """The record of `best/`, or None if there is none or the search has gone on since."""
        model = self.run.final_model
        return model if model and model.made_from == self.made_from else None

    @cached_property
    def test(self) -> TestUse | None:
        """The last test, or None if there is none or the winner, its seeds or `best/` changed."""
        if self.winner is None or not self.run.tests:
            return None
        last_test = self.run.tests[-1]
        tested_trials = {seed["trial"] for seed in last_test.details["seeds"]}
        if tested_trials != {seed.number for seed in self.winner.seeds}:
            return None
        if "made_from" not in last_test.details:
            # In journal formats 1 and 2, best/ was the winner's best seed alone.
            return last_test if self.run.space.ensemble == 1 else None
        return last_test if last_test.details["made_from"] == self.made_from else None

    @property
    def final_model_scores(self) -> FinalModelScores | None:
        """The test metrics of the final model, or None unless its test is current."""
        return self.test.details.get("delivered") if self.test else None

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of the winner's validation score, or None without 2 evaluation seeds."""
        # A seed that took part in the choice has an inflated score.
        if self.winner is None or not self.winner.is_unbiased:
            return None
        best_evaluations = (seed.best(self.run.metric) for seed in self.winner.seeds)
        # Journal formats 1 and 2 did not record the noise between pairs.
        noises = [best.noise for best in best_evaluations if best and best.noise]
        pair_noise = None
        if noises:
            variances, dofs = zip(*noises, strict=True)
            pair_noise = VarianceEstimate(statistics.fmean(variances), statistics.fmean(dofs))
        return mean_interval(self._seed_scores(self.winner), pair_noise)

    @cached_property
    def gain(self) -> TTestResult | None:
        """The winner's gain over the default, if they differ: on the test, else on validation."""
        if self.test:
            fields = self.test.details["verdict"]
            return TTestResult(**fields) if fields else None
        if self.winner is None or self.default is None or self.winner.trial.number == 0:
            return None
        return t_test(self._seed_scores(self.winner), self._seed_scores(self.default))

    def _seed_scores(self, configuration: ScoredConfiguration) -> list[float]:
        return [ranking.score(seed, self.run.metric)[0] for seed in configuration.seeds]
