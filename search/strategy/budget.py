"""What a search may still spend, whether its budget is trainings, wall time or none at all."""

import math
from collections import Counter

from search.state.cost import START, committed, full_epochs, goal, seconds_left
from search.state.records import Role, Run, Trial
from search.strategy.pricing import Pricing, Work
from search.strategy.quotas import FINAL_SHARE, Final, plan_final

# The last rung and the final leave most workers idle for about this many trainings' time.
_TAIL = 1.5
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

    def total(self) -> float:
        """Return the trainings that the whole search has.

        Where `max_hours` has cut the search short, the final shrinks in proportion.
        """
        run, whole = self._run, self._whole()
        if self.is_unlimited or not run.out_of_hours:
            return whole
        spent = committed(run.search_trials, run.space)
        is_cut = whole - spent - plan_final(run.space, whole).total * (1 + START) >= 1
        return min(whole, spent / (1 - FINAL_SHARE)) if is_cut else whole

    def left(self) -> float:
        """Return the trainings that remain once the trials under way have reached their goals."""
        return self.total() - committed(self._run.trials, self._run.space)

    def final(self) -> Final:
        """Return the trainings that follow the search."""
        return plan_final(self._run.space, self.total())

    def cost(self, trial: Trial, until: float | None = None) -> float:
        """Return the trainings that it takes to bring a priced trial to `until`, or to its goal."""
        return (
            trial.rate * self._epochs_ahead(trial, until) / full_epochs(self._run.space)
            + START
            + (0 if trial.evaluations else trial.features)
        )

    def affords(self, trial: Trial, reserve: float = 0, until: float | None = None) -> bool:
        """Return whether `cost` leaves so many trainings in reserve."""
        return self.cost(trial, until) <= self.left() - reserve + 1e-9

    def _whole(self) -> float:
        budget = self._run.space.budget
        return math.inf if budget is None else float(budget)

    def _epochs_ahead(self, trial: Trial, until: float | None) -> float:
        start = trial.epochs if trial.checkpoint or trial.active else 0
        return min(until or math.inf, goal(trial, self._run.space)) - start


class TimeBudget(Budget):
    """Wall time, as the trainings that it buys at the speed seen so far."""

    @property
    def is_known(self) -> bool:
        """Whether a training has shown its speed."""
        return any(trial.epochs for trial in self._run.trials)

    @property
    def is_over(self) -> bool:
        """Whether only the export's time is left, and there is a model to export."""
        return self.seconds_to_train() <= 0 and any(
            trial.model and trial.role != Role.FOLD for trial in self._run.trials
        )

    def seconds_to_train(self) -> float:
        """Return the time until the export must begin."""
        return (seconds_left(self._run) or 0) - self._export_seconds()

    def cost(self, trial: Trial, until: float | None = None) -> float:
        """Return the time that it should take, in trainings."""
        paces = self._paces()
        return sum(self._seconds(trial, until, paces)) / self._unit_seconds(paces) + START

    def affords(self, trial: Trial, reserve: float = 0, until: float | None = None) -> bool:
        """Return whether the workers have the time, and it would end before the export."""
        features, training = self._seconds(trial, until, self._paces())
        # The next trial on the same features helps to compute them.
        alone = features / min(self._workers, 2) + training
        return alone <= self.seconds_to_train() and super().affords(trial, reserve, until)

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
                ahead = sum(self._seconds(trial, None, paces))
                if not trial.evaluations and (trial.features or trial.number == 0):
                    estimate = self._pricing.estimate(trial.params, trial.sample)
                    ahead += estimate.feature_seconds * paces["features"]
                free -= max(ahead - elapsed, 0)
        tail = _TAIL * (workers - 1)
        return committed(run.trials, run.space) + max(free / self._unit_seconds(paces) - tail, 0)

    def _seconds(
        self, trial: Trial, until: float | None, paces: dict[Work, float]
    ) -> tuple[float, float]:
        """Return its time for features that no trial has begun, and its time for training."""
        estimate = self._pricing.estimate(trial.params, trial.sample)
        features = 0 if self._pricing.is_paid_for(estimate) else estimate.feature_seconds
        training = estimate.epoch_seconds * self._epochs_ahead(trial, until)
        return features * paces["features"], training * paces[estimate.work]

    def _unit_seconds(self, paces: dict[Work, float]) -> float:
        return self._pricing.unit_seconds * paces[self._pricing.unit_work]

    def _paces(self) -> dict[Work, float]:
        """Return for each kind of work how many times as long as estimated it has taken."""
        taken: Counter[Work] = Counter()
        expected: Counter[Work] = Counter()
        computed = set()
        for trial in self._run.trials:
            if trial.origin or not trial.epochs:
                continue
            estimate = self._pricing.estimate(trial.params, trial.sample)
            taken.update({estimate.work: trial.seconds, "features": trial.feature_seconds})
            expected.update({estimate.work: estimate.epoch_seconds * trial.epochs})
            if estimate.feature_set not in computed:
                computed.add(estimate.feature_set)
                expected.update({"features": estimate.feature_seconds})
        seen = {work: taken[work] / expected[work] for work in +expected if taken[work]}
        features = seen.get("features", seen.get("backbone", 1.0))
        assumed: dict[Work, float] = {"features": features, "head": 1.0, "backbone": features}
        return assumed | seen

    def _export_seconds(self) -> float:
        run, pace = self._run, self._paces()["backbone"]
        sizes, passes = {}, {}
        for trial in run.trials:
            if trial.competes and (trial.model or trial.active):
                estimate = self._pricing.estimate(trial.params)
                is_tuned = estimate.work == "backbone"
                name = trial.number if is_tuned else trial.params.get("backbone")
                sizes[name] = estimate.size_mb
                if is_tuned:  # it has no cached features to be validated on
                    passes[name] = estimate.latency_ms / 1000 * pace * 2 * run.images[1]
        size = min(sum(sizes.values()), run.space.limits.size_mb or math.inf)
        seconds = _EXPORT_SECONDS + _EXPORT_SECONDS_A_MB * size + sum(passes.values())
        return min(seconds, _MOST_EXPORT_SHARE * ((seconds_left(run) or 0) + 3600 * run.hours))


def budget_of(run: Run, pricing: Pricing) -> Budget:
    """Return the run's budget."""
    return (TimeBudget if isinstance(run.space.budget, str) else Budget)(run, pricing)
