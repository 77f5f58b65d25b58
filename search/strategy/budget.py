"""What a search may still spend, whether its budget is trainings, wall time or none at all."""

import math
from collections import defaultdict
from collections.abc import Callable

from search.state.cost import START_COST, committed, full_epochs, goal_epoch, seconds_left
from search.state.ranking import has_open_request, leaderboard, unfinished_count
from search.state.records import Run, Trial
from search.strategy.allocation import FINAL_SHARE, FinalistPlan, plan_finalists
from search.strategy.pricing import Pricing, WorkKind

# The last rung and the final leave most workers idle for about this many trainings' time, which is
# planned for up to a share of what is left.
_TAIL, _MOST_TAIL_SHARE = 1.5, 0.15
# A higher budget reopens a decided search if it leaves this many trainings.
_LEAST_EXTENSION = 0.5
# Assembling best/, the report and the upload to MLflow take a fixed time, and one that grows with
# the backbones' size. They never get more than a share of the budget.
_EXPORT_SECONDS, _EXPORT_SECONDS_A_MB, _MOST_EXPORT_SHARE = 7.0, 0.025, 0.35


class Budget:
    """A number of full trainings of the default configuration, which is infinite without one."""

    def __init__(self, run: Run, pricing: Pricing) -> None:
        self._run, self._pricing = run, pricing
        self.is_unlimited = run.space.budget is None

    @property
    def is_known(self) -> bool:
        """Whether `total` can be planned by."""
        return True

    @property
    def is_over(self) -> bool:
        """Whether the trials under way must stop."""
        return False

    @property
    def allows_more(self) -> bool:
        """Whether enough is left to go on with a search that has ended."""
        return self.left() >= _LEAST_EXTENSION

    def total(self) -> float:
        """Return the trainings that the whole search has.

        Where `max_hours` has cut the search short, the final shrinks in proportion.
        """
        run, whole = self._run, self._whole()
        if self.is_unlimited or not run.out_of_hours:
            return whole
        spent = committed(run.search_trials, run.space)
        is_cut = whole - spent - plan_finalists(run.space, whole).total * (1 + START_COST) >= 1
        return min(whole, spent / (1 - FINAL_SHARE)) if is_cut else whole

    def left(self) -> float:
        """Return the trainings that remain once the trials under way have reached their goals."""
        return self.total() - committed(self._run.trials, self._run.space)

    def final(self) -> FinalistPlan:
        """Return the trainings that follow the search."""
        return plan_finalists(self._run.space, self.total())

    def rates(self) -> Callable[[Trial], float]:
        """Return what gives the cost of a trial's epoch, relative to the default's."""
        return lambda trial: trial.rate

    def price(self, trial: Trial) -> float:
        """Return the trainings that its configuration takes whole, on another seed."""
        space = self._run.space
        return self.rates()(trial) * space.epochs(trial.params) / full_epochs(space) + START_COST

    def cost(self, trial: Trial) -> float:
        """Return the trainings that it takes to bring a priced trial to its goal."""
        training = trial.rate * self._epochs_ahead(trial) / full_epochs(self._run.space)
        return training + START_COST + (0 if trial.evaluations else trial.features)

    def affords(self, trial: Trial, reserve: float = 0) -> bool:
        """Return whether `cost` leaves so many trainings in reserve."""
        return self.cost(trial) <= self.left() - reserve + 1e-9

    def can_reach(self, trial: Trial, epoch: float) -> bool:
        """Return whether a worker that is free now could take the trial that far."""
        return self.affords(trial)  # only a deadline can stop it before its goal

    def _whole(self) -> float:
        budget = self._run.space.budget
        return math.inf if budget is None else float(budget)

    def _epochs_ahead(self, trial: Trial, epoch: float = math.inf) -> float:
        start = trial.epochs if trial.checkpoint or trial.active else 0
        return min(epoch, goal_epoch(trial, self._run.space)) - start


class TimeBudget(Budget):
    """Wall time, as the trainings that it buys at the speed seen so far."""

    _has_expired = False

    @property
    def is_known(self) -> bool:
        """Whether a training has shown its speed."""
        return any(trial.epochs for trial in self._run.trials)

    @property
    def is_over(self) -> bool:
        """Whether only the export's time is left, and there is a model to export."""
        # What --try asks for is trained to its end and, if it wins, measured, however late it is.
        run, decision = self._run, self._run.decision
        if has_open_request(run) or (decision and decision.by_request and unfinished_count(run)):
            return False
        if self.seconds_to_train() <= 0 and any(trial.model for trial in leaderboard(self._run)):
            self._has_expired = True  # for good, though stopping trials leaves less to export
        return self._has_expired

    @property
    def allows_more(self) -> bool:
        """Whether any time is left for training."""
        return self.seconds_to_train() > 0

    def seconds_to_train(self) -> float:
        """Return the time until the export must begin."""
        return 0 if self._has_expired else (seconds_left(self._run) or 0) - self._export_seconds()

    def rates(self) -> Callable[[Trial], float]:
        """Return what gives a trial's rate, corrected for the speed of its kind of work."""
        paces, pricing = self._paces(), self._pricing
        return lambda trial: trial.rate * paces[pricing.of(trial).work] / paces[pricing.unit_work]

    def cost(self, trial: Trial) -> float:
        """Return the time that it should take, in trainings."""
        paces = self._paces()
        return sum(self._seconds(trial, paces)) / self._unit_seconds(paces) + START_COST

    def affords(self, trial: Trial, reserve: float = 0) -> bool:
        """Return whether it would end before the export, and the workers have the time."""
        return self.can_reach(trial, math.inf) and super().affords(trial, reserve)

    def can_reach(self, trial: Trial, epoch: float) -> bool:
        """Return whether it would get that far before the export."""
        features, training = self._seconds(trial, self._paces(), epoch)
        # The next trial on the same features helps to compute them.
        return features / min(self._workers, 2) + training <= self.seconds_to_train()

    @property
    def _workers(self) -> int:
        return self._run.launches[-1].concurrency if self._run.launches else 1

    def _whole(self) -> float:
        run, paces, workers = self._run, self._paces(), self._workers
        now = run.launches[-1].seen if run.launches else 0
        free = workers * self.seconds_to_train()
        for trial in run.trials:
            if trial.active:
                since = trial.evaluations[-1].time if trial.checkpoint else trial.started
                elapsed = max(now - (since or now), 0) if trial.state == "running" else 0
                ahead = sum(self._seconds(trial, paces))
                if not trial.evaluations and (trial.features or trial.number == 0):
                    ahead += self._pricing.of(trial).feature_seconds * paces["features"]
                free -= max(ahead - elapsed, 0)
        trainings = max(free, 0) / self._unit_seconds(paces)
        idle = min(_TAIL * (workers - 1), _MOST_TAIL_SHARE * trainings)
        return committed(run.trials, run.space) + trainings - idle

    def _seconds(
        self, trial: Trial, paces: dict[WorkKind, float], epoch: float = math.inf
    ) -> tuple[float, float]:
        """Return its time for features that no trial has begun, and its time for training."""
        estimate = self._pricing.of(trial)
        features = 0 if self._pricing.is_paid_for(estimate) else estimate.feature_seconds
        training = estimate.epoch_seconds * self._epochs_ahead(trial, epoch)
        return features * paces["features"], training * paces[estimate.work]

    def _unit_seconds(self, paces: dict[WorkKind, float]) -> float:
        return self._pricing.unit_seconds * paces[self._pricing.unit_work]

    def _paces(self) -> dict[WorkKind, float]:
        """Return for each kind of work how many times as long as estimated it has taken."""
        taken: defaultdict[WorkKind, float] = defaultdict(float)
        expected: defaultdict[WorkKind, float] = defaultdict(float)
        for trial in self._run.trials:
            if trial.origin:
                continue
            estimate = self._pricing.of(trial)
            taken[estimate.work] += trial.seconds
            expected[estimate.work] += estimate.epoch_seconds * trial.epochs
            if trial.feature_images:  # finding them in the cache says nothing of the speed
                taken["features"] += trial.feature_seconds
                expected["features"] += trial.feature_images * estimate.latency_ms / 1000
        seen = {work: taken[work] / own for work, own in expected.items() if own and taken[work]}
        features = seen.get("features", seen.get("backbone", 1.0))
        assumed: dict[WorkKind, float] = {"features": features, "head": 1.0, "backbone": features}
        return assumed | seen

    def _export_seconds(self) -> float:
        run, sizes, passes = self._run, {}, 0.0
        for trial in run.trials:
            if trial.competes and (trial.model or trial.active):
                estimate = self._pricing.of(trial)
                is_tuned = estimate.work == "backbone"
                sizes[trial.number if is_tuned else trial.params.get("backbone")] = estimate.size_mb
                if is_tuned:  # it has no cached features to be validated on
                    passes += estimate.latency_ms / 1000 * 2 * run.images[1]
        size = min(sum(sizes.values()), run.space.limits.size_mb or math.inf)
        seconds = _EXPORT_SECONDS + _EXPORT_SECONDS_A_MB * size
        seconds += passes and passes * self._paces()["backbone"]
        return min(seconds, _MOST_EXPORT_SHARE * ((seconds_left(run) or 0) + 3600 * run.hours))


def budget_of(run: Run, pricing: Pricing) -> Budget:
    """Return the run's budget."""
    return (TimeBudget if isinstance(run.space.budget, str) else Budget)(run, pricing)
