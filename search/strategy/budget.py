"""What a search may still spend, whether its budget is in trainings, in wall time or unlimited.

Amounts are in full trainings of the default configuration, unless their name says seconds.
"""

import math
from collections import defaultdict
from collections.abc import Callable

from typing_extensions import override

from search.state.cost import START_COST, committed_cost, full_epochs, goal_epoch, seconds_left
from search.state.ranking import has_open_request, leaderboard, unfinished_count
from search.state.records import Run, Trial
from search.strategy.allocation import FINALIST_SHARE, FinalistPlan, plan_finalists
from search.strategy.pricing import Pricing, WorkKind

# The last rung and the finalists leave all workers but one idle for about this many trainings'
# time. That is planned for, up to a share of the remaining budget.
_IDLE_TRAININGS_PER_WORKER = 1.5
_MAX_IDLE_SHARE = 0.15
# A higher budget reopens a decided search if it leaves at least this many trainings.
_MIN_EXTENSION = 0.5
# Assembling best/, the report and the upload to MLflow take a fixed time, and one that grows with
# the backbones' size. They never get more than a share of the budget.
_EXPORT_SECONDS = 7.0
_EXPORT_SECONDS_PER_MB = 0.025
_MAX_EXPORT_SHARE = 0.35


class Budget:
    """A budget that is a number of full trainings, or is infinite if the space sets none.

    It keeps no account of its own: each amount is computed from the run's trials when asked for.

    Args:
        run: The search.
        pricing: What its configurations cost.

    Attributes:
        is_unlimited: Whether the space sets no budget.
    """

    def __init__(self, run: Run, pricing: Pricing) -> None:
        self._run = run
        self._pricing = pricing
        self.is_unlimited = run.space.budget is None

    @property
    def is_known(self) -> bool:
        """Whether `total` can be relied on, which for wall time needs a measured speed."""
        return True

    @property
    def is_past_deadline(self) -> bool:
        """Whether the trials under way must stop. Only a budget in wall time has a deadline."""
        return False

    @property
    def allows_extension(self) -> bool:
        """Whether enough is left to go on with a search that has ended."""
        return self.remaining() >= _MIN_EXTENSION

    @property
    def worker_count(self) -> int:
        """How many workers spend the budget at once. Only wall time runs on while they wait."""
        return 1

    def total(self) -> float:
        """Return the budget of the whole search, in full trainings, including what is spent.

        If `max_hours` has ended the search early, the total is reduced, so that the finalists get
        their usual share in proportion to what the search trials have cost.
        """
        run = self._run
        nominal = self._nominal_total()
        if self.is_unlimited or not run.stop_reason:
            return nominal
        search_cost = committed_cost(run.search_trials, run.space)
        finalist_cost = plan_finalists(run.space, nominal).total * (1 + START_COST)
        ended_early = nominal - search_cost - finalist_cost >= 1
        return min(nominal, search_cost / (1 - FINALIST_SHARE)) if ended_early else nominal

    def remaining(self) -> float:
        """Return the full trainings that remain once the active trials have reached their goals."""
        return self.total() - committed_cost(self._run.trials, self._run.space)

    def finalist_plan(self) -> FinalistPlan:
        """Return how many trainings this budget sets aside to select and evaluate the winner."""
        return plan_finalists(self._run.space, self.total())

    def rate_function(self) -> Callable[[Trial], float]:
        """Return a function that gives the cost of a trial's epoch, relative to the default's."""
        return lambda trial: trial.rate

    def full_training_cost(self, trial: Trial) -> float:
        """Return the cost of training a trial's configuration from start to end, on another seed.

        Args:
            trial: The trial, with its price set.

        Returns:
            The cost in full trainings, without that of a backbone's features.
        """
        space = self._run.space
        rate = self.rate_function()(trial)
        return rate * space.epochs(trial.params) / full_epochs(space) + START_COST

    def cost_to_goal(self, trial: Trial) -> float:
        """Return the cost of taking a trial from where it is to the epoch where it pauses or ends.

        Args:
            trial: The trial, with its price set. It need not have been added to the run.

        Returns:
            The cost in full trainings, with one start and any features that it has yet to compute.
        """
        training = trial.rate * self._epochs_ahead(trial) / full_epochs(self._run.space)
        features = 0 if trial.evaluations else trial.features
        return training + START_COST + features

    def affords(self, trial: Trial, reserve: float = 0) -> bool:
        """Return whether the remaining budget can take a trial to its goal.

        Args:
            trial: The trial, with its price set.
            reserve: The full trainings that must be left over.

        Returns:
            True if `cost_to_goal` fits and, in wall time, the trial would end before the deadline.
        """
        return self.cost_to_goal(trial) <= self.remaining() - reserve + 1e-9

    def can_reach(self, trial: Trial, epoch: float) -> bool:
        """Return whether a worker that is free now could train a trial up to an epoch.

        Args:
            trial: The trial, with its price set.
            epoch: The epoch to reach. Any beyond the trial's goal means that goal.

        Returns:
            In wall time, whether it would get that far before the deadline. Otherwise, whether the
            budget affords all the way to its goal, since nothing would stop it earlier.
        """
        return self.affords(trial)

    def trainings_in_time(self, trial: Trial) -> float:
        """Return how many trainings like a new trial's could end before the deadline.

        The workers' time may add up to a training that none of them could finish.

        Args:
            trial: The trial, with its price set.

        Returns:
            The number, which is infinite unless the budget is in wall time.
        """
        return math.inf

    def _nominal_total(self) -> float:
        """Return the whole budget in full trainings, regardless of `max_hours`."""
        budget = self._run.space.budget
        return math.inf if budget is None else float(budget)

    def _epochs_ahead(self, trial: Trial, epoch: float = math.inf) -> float:
        """Return the epochs up to `epoch` or the trial's goal, from 0 if it must start again."""
        start = trial.epochs if trial.checkpoint or trial.active else 0
        return min(epoch, goal_epoch(trial, self._run.space)) - start


class TimeBudget(Budget):
    """A budget in wall time, expressed as the full trainings that it buys at the speed seen so far.

    Its deadline comes when only the time to export the final model is left. Until there is a model
    to export, and while a request of `--try` is open, the deadline is not enforced.

    Args:
        run: The search, whose launches give the time spent.
        pricing: What its configurations cost, before the correction for this machine's speed.
    """

    _has_expired = False

    @property
    @override
    def is_known(self) -> bool:
        return any(trial.epochs for trial in self._run.trials)

    @property
    @override
    def is_past_deadline(self) -> bool:
        run, decision = self._run, self._run.decision
        # What --try asks for is trained to its end and, if it wins, measured, however late it is.
        if has_open_request(run) or (decision and decision.by_request and unfinished_count(run)):
            return False
        if self.seconds_to_train() <= 0 and any(trial.model for trial in leaderboard(run)):
            # This is remembered, since stopping trials leaves less to export and so frees time.
            self._has_expired = True
        return self._has_expired

    @property
    @override
    def allows_extension(self) -> bool:
        return self.seconds_to_train() > 0

    def seconds_to_train(self) -> float:
        """Return the seconds until the export must begin, which are 0 or less after that."""
        if self._has_expired:
            return 0
        return (seconds_left(self._run) or 0) - self._export_seconds()

    @override
    def rate_function(self) -> Callable[[Trial], float]:
        slowdowns = self._measure_slowdowns()
        pricing = self._pricing

        def corrected_rate(trial: Trial) -> float:
            work = pricing.estimate_trial(trial).work
            return trial.rate * slowdowns[work] / slowdowns[pricing.unit_work]

        return corrected_rate

    @override
    def full_training_cost(self, trial: Trial) -> float:
        estimated_cost = super().full_training_cost(trial)
        if trial.origin or not trial.epochs:
            return estimated_cost
        # The estimate is the same for every backbone, but a head on wider features is slower.
        seconds = trial.seconds / trial.epochs * self._run.space.epochs(trial.params)
        measured_cost = seconds / self._seconds_per_training(self._measure_slowdowns())
        return max(estimated_cost, measured_cost + START_COST)

    @override
    def cost_to_goal(self, trial: Trial) -> float:
        slowdowns = self._measure_slowdowns()
        seconds = sum(self._seconds_ahead(trial, slowdowns))
        return seconds / self._seconds_per_training(slowdowns) + START_COST

    @override
    def affords(self, trial: Trial, reserve: float = 0) -> bool:
        return self.can_reach(trial, math.inf) and super().affords(trial, reserve)

    @override
    def can_reach(self, trial: Trial, epoch: float) -> bool:
        slowdowns = self._measure_slowdowns()
        feature_seconds, training_seconds = self._seconds_ahead(trial, slowdowns, epoch)
        # The next trial on the same features helps to compute them.
        seconds = feature_seconds / min(self.worker_count, 2) + training_seconds
        return seconds <= self.seconds_to_train()

    @override
    def trainings_in_time(self, trial: Trial) -> float:
        seconds = sum(self._seconds_ahead(trial, self._measure_slowdowns()))
        rounds = max(self.seconds_to_train(), 0) // seconds if seconds else math.inf
        return rounds * self.worker_count

    @property
    @override
    def worker_count(self) -> int:
        return self._run.launches[-1].concurrency if self._run.launches else 1

    @override
    def _nominal_total(self) -> float:
        run, workers = self._run, self.worker_count
        slowdowns = self._measure_slowdowns()
        now = run.launches[-1].seen if run.launches else 0
        # The total is what is committed, and what the workers' time buys beyond the active trials.
        seconds_to_train = self.seconds_to_train()
        free_seconds = workers * seconds_to_train
        for trial in run.trials:
            if not trial.active:
                continue
            since = trial.evaluations[-1].time if trial.checkpoint else trial.started
            since = max(since or now, run.launches[-1].started if run.launches else 0)
            elapsed = max(now - since, 0) if trial.state == "running" else 0
            seconds_ahead = sum(self._seconds_ahead(trial, slowdowns))
            if not trial.evaluations and (trial.features or trial.number == 0):
                feature_seconds = self._pricing.estimate_trial(trial).feature_seconds
                seconds_ahead += feature_seconds * slowdowns["features"]
            free_seconds -= max(min(seconds_ahead - elapsed, seconds_to_train), 0)
        trainings = max(free_seconds, 0) / self._seconds_per_training(slowdowns)
        idle = min(_IDLE_TRAININGS_PER_WORKER * (workers - 1), _MAX_IDLE_SHARE * trainings)
        return committed_cost(run.trials, run.space) + trainings - idle

    def _seconds_ahead(
        self, trial: Trial, slowdowns: dict[WorkKind, float], epoch: float = math.inf
    ) -> tuple[float, float]:
        """Return a trial's time for features that no trial has begun, and its time for training."""
        estimate = self._pricing.estimate_trial(trial)
        features = 0 if self._pricing.are_features_paid_for(estimate) else estimate.feature_seconds
        training = estimate.epoch_seconds * self._epochs_ahead(trial, epoch)
        return features * slowdowns["features"], training * slowdowns[estimate.work]

    def _seconds_per_training(self, slowdowns: dict[WorkKind, float]) -> float:
        return self._pricing.unit_seconds * slowdowns[self._pricing.unit_work]

    def _measure_slowdowns(self) -> dict[WorkKind, float]:
        """Return the ratio of measured to estimated time, for each kind of work.

        Until they are measured, features and backbones stand in for each other, or the ratio is 1.
        """
        measured: defaultdict[WorkKind, float] = defaultdict(float)
        estimated: defaultdict[WorkKind, float] = defaultdict(float)
        for trial in self._run.trials:
            if trial.origin:
                continue
            estimate = self._pricing.estimate_trial(trial)
            measured[estimate.work] += trial.seconds
            estimated[estimate.work] += estimate.epoch_seconds * trial.epochs
            if trial.feature_images:  # Finding the features in the cache says nothing of the speed.
                measured["features"] += trial.feature_seconds
                estimated["features"] += trial.feature_images * estimate.latency_ms / 1000
        ratios = {
            work: measured[work] / seconds
            for work, seconds in estimated.items()
            if seconds and measured[work]
        }
        features = ratios.get("features", ratios.get("backbone", 1.0))
        assumed: dict[WorkKind, float] = {"features": features, "head": 1.0, "backbone": features}
        return assumed | ratios

    def _export_seconds(self) -> float:
        """Return the time to keep for the export, given the trials that it may have to include."""
        run = self._run
        backbone_sizes_mb: dict[object, float] = {}
        validation_seconds = 0.0
        for trial in run.trials:
            if not (trial.is_search_trial and (trial.model or trial.active)):
                continue
            estimate = self._pricing.estimate_trial(trial)
            if estimate.work == "backbone":
                # It has a backbone of its own, and no cached features to be validated on.
                backbone_sizes_mb[trial.number] = estimate.size_mb
                validation_seconds += estimate.latency_ms / 1000 * 2 * run.images[1]
            else:
                backbone_sizes_mb[trial.params.get("backbone")] = estimate.size_mb
        size_mb = min(sum(backbone_sizes_mb.values()), run.space.limits.size_mb or math.inf)
        seconds = _EXPORT_SECONDS + _EXPORT_SECONDS_PER_MB * size_mb
        if validation_seconds:
            seconds += validation_seconds * self._measure_slowdowns()["backbone"]
        budget_seconds = (seconds_left(run) or 0) + 3600 * run.hours
        return min(seconds, _MAX_EXPORT_SHARE * budget_seconds)


def create_budget(run: Run, pricing: Pricing) -> Budget:
    """Create the budget that a run's space asks for.

    Args:
        run: The search.
        pricing: What its configurations cost.

    Returns:
        A `TimeBudget` for a budget in wall time, and a plain `Budget` otherwise.
    """
    if isinstance(run.space.budget, str):
        return TimeBudget(run, pricing)
    return Budget(run, pricing)
