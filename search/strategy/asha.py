"""ASHA with promotion (Li et al. 2020), paced to the budget. See docs/search-method.md.

A rung is an epoch at which trials pause, and the best of them are promoted to the next rung. The
end of a training counts as the last rung, so a list by rung has one more item than `Run.rungs`. A
trial is granted a rung once it has been started towards that rung or a later one.

Trials that always run to their end take no part: trial 0, the portfolio's, requested ones, and
those of a method that is solved in closed form.
"""

import bisect
import itertools
import math
import operator
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from search.space import Space
from search.state.cost import START_COST, full_epochs, was_cut_short
from search.state.records import Role, Run, Trial
from search.strategy.allocation import plan_rung_sizes
from search.strategy.curves import best_score_until, is_flat

# Before this many optimizer steps, validation says more about the start than about the settings.
_MIN_STEPS = 20
# An automatic first rung comes no earlier than this share of a training.
_EARLIEST_RUNG_SHARE = 1 / 50
# Past this share of a training, stopping saves too little to be worth a mistake.
_LATEST_RUNG_SHARE = 0.8
# This share of the second rung's trials is proposed late by the surrogate, and skips the first.
_SKIPPING_SHARE = 0.6
# The first rung then has fewer to promote, and takes this share of the trials that it would have.
_SCREENED_SHARE = 0.5
# If the budget can take this many trials straight to the second rung, all trials skip the first.
_MIN_TRIALS_FOR_ALL_TO_SKIP = 80
# A trial is ranked by its score plus this share of what it gained since the rung before.
_MOMENTUM = 0.5
# A rung keeps this many checkpoints beyond its promotions to come, since its size can still grow.
_SPARE_CHECKPOINTS = 2


def plan_rungs(space: Space, train_images: int) -> tuple[float, ...]:
    """Choose the epochs at which a search's trials pause.

    Args:
        space: Gives the key `early_terminate`, and the largest `epochs` and `batch_size`.
        train_images: The number of training images.

    Returns:
        The rungs in rising order, in ratios of about `eta`, and all below the largest `epochs`.
        There are none if early termination is turned off.
    """
    stopping = space.early_terminate
    epochs = space.largest("epochs")
    if stopping.type == "none":
        return ()
    min_epochs = stopping.min_epochs
    if min_epochs != "auto":
        all_rungs = (
            float(round(min_epochs * stopping.eta**power, 9)) for power in itertools.count()
        )
        latest = _LATEST_RUNG_SHARE * epochs
        return tuple(itertools.takewhile(lambda rung: rung <= latest, all_rungs))
    # The rungs run from an early one to the end of the training, in equal ratios.
    steps_per_epoch = max(train_images / space.largest("batch_size"), 1)
    first = min(max(epochs * _EARLIEST_RUNG_SHARE, _MIN_STEPS / steps_per_epoch), epochs / 2)
    count = max(1, round(math.log(epochs / first, stopping.eta)))
    rungs = {_round_epoch(first * (epochs / first) ** (index / count)) for index in range(count)}
    return tuple(sorted(rung for rung in rungs if rung < epochs))


def _round_epoch(epoch: float) -> float:
    """Round to a whole epoch, where the trainer validates anyway, or a small one to two digits."""
    if epoch >= 0.75:
        return float(round(epoch))
    return float(f"{epoch:.2g}")


@dataclass(frozen=True)
class AshaMove:
    """A promotion, or the start of a new trial.

    Args:
        trial: The trial to promote, or None to start a new one.
        until: The epoch of the rung at which it is to pause, or None to train it to its end.
    """

    trial: Trial | None
    until: float | None


@dataclass(frozen=True)
class AshaStep:
    """What ASHA advises for a free worker.

    Args:
        move: What to train. None if there is nothing, at least until another trial has reported.
        to_prune: The paused trials whose checkpoints are not worth keeping. They may include the
            trial of `move`, which the caller must then spare.
    """

    move: AshaMove | None
    to_prune: list[Trial]


class _RungState(NamedTuple):
    """The trials at each rung.

    Args:
        granted: How many trials have been started towards the rung or a later one.
        under_way: How many of those are active, and have yet to reach it.
        waiting: The trials that are paused or pruned there, best first. The last rung has no item.
    """

    granted: list[int]
    under_way: list[int]
    waiting: list[list[Trial]]


class PromotionAsha:
    """Decides whether to promote a trial or to start a new one.

    It counts the rungs anew from the run's trials at each call, so it has no state to restore.

    Args:
        run: The search, which is only read.

    Attributes:
        rung_costs: The cost of taking a trial like the default configuration to each rung from the
            one below, in full trainings.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._full_epochs = full_epochs(run.space)
        epochs = [0.0, *run.rungs, run.space.largest("epochs")]
        self.rung_costs = [
            (end - start) / self._full_epochs + START_COST
            for start, end in itertools.pairwise(epochs)
        ]
        self._rung_count = len(self.rung_costs)
        self._shares = [run.space.early_terminate.eta**-rung for rung in range(self._rung_count)]
        self._promotion_scores: dict[tuple[int, int], float] = {}

    def rung_sizes(
        self, remaining: float, max_new_trials: int, granted: list[int] | None = None
    ) -> tuple[list[int], int]:
        """Plan how many trials reach each rung.

        Args:
            remaining: The full trainings that the search may still spend, or infinity.
            max_new_trials: How many new trials it may start.
            granted: How many trials have been granted each rung already. None means no trials.

        Returns:
            The size of each rung, and how many of the trials skip the pause at the first rung.
        """
        granted = granted or [0] * self._rung_count
        costs = self.rung_costs
        shares = list(self._shares)
        skipping_share = 0.0
        if self._run.space.sampler == "surrogate" and len(granted) > 2 and remaining < math.inf:
            whole_budget = remaining + sum(map(operator.mul, granted, costs))
            # This is the mean cost of a trial that goes straight to the second rung.
            trial_cost = costs[0] + sum(map(operator.mul, shares, costs[1:]))
            if whole_budget >= _MIN_TRIALS_FOR_ALL_TO_SKIP * trial_cost:
                skipping_share = 1
                shares[0] = shares[1]
            else:
                skipping_share = _SKIPPING_SHARE
                shares[0] = skipping_share * shares[1] + _SCREENED_SHARE
        sizes = plan_rung_sizes(
            remaining, costs, shares, granted, max_trials=granted[0] + max_new_trials
        )
        skipping = int(skipping_share * sizes[1]) if skipping_share else 0
        return sizes, skipping

    def next_step(
        self,
        remaining: float,
        max_new_trials: int,
        rate: Callable[[Trial], float] = lambda trial: trial.rate,
    ) -> AshaStep:
        """Choose what a free worker should train, without changing the run.

        A promotion comes first, to the highest rung that has a place. Next comes a new trial.

        Args:
            remaining: The full trainings that the search may still spend, or infinity.
            max_new_trials: How many new trials it may start.
            rate: Gives the cost of a trial's epoch relative to the default's, as `Trial.rate` does.

        Returns:
            The next move, and the paused trials to prune.
        """
        state = self._count_rungs()
        granted, under_way, waiting = state
        typical_rate = statistics.median([rate(trial) for trial in self._asha_trials()] or [1.0])
        sizes, skipping = self.rung_sizes(remaining / typical_rate, max_new_trials, granted)

        def first_affordable_promotion(rungs: Iterable[int]) -> AshaMove | None:
            for rung in rungs:
                if waiting[rung - 1]:
                    best, until = waiting[rung - 1][0], self._pause_epoch(rung)
                    if self._promotion_cost(best, until, rate) <= remaining + 1e-9:
                        return AshaMove(best, until)
            return None

        highest_first = range(self._rung_count - 1, 0, -1)
        move = first_affordable_promotion(
            rung
            for rung in highest_first
            if granted[rung] < _places_so_far(rung, sizes, skipping if rung == 1 else 0, state)
        )
        if move is None and granted[0] < sizes[0]:
            skips_first_rung = granted[0] >= sizes[0] - skipping and granted[1] < sizes[1]
            move = AshaMove(None, self._pause_epoch(1 if skips_first_rung else 0))
        may_train_more = remaining < math.inf or granted[-1] < sizes[-1]
        if move is None and may_train_more and not any(under_way[:-1]):
            # The rungs cannot be filled as planned, as when trials diverged, so the best trials get
            # what is left. Trials on their last stretch are paid for and change no ranking, so none
            # of them is awaited.
            move = first_affordable_promotion(highest_first)
        return AshaStep(move, self._trials_to_prune(sizes, state))

    def _asha_trials(self) -> list[Trial]:
        """Return the trials that pause at rungs."""
        sampled = (trial for trial in self._run.trials[1:] if trial.role == Role.SEARCH)
        return [trial for trial in sampled if self._run.space.takes_steps(trial.params)]

    def _count_rungs(self) -> _RungState:
        rungs = self._run.rungs
        goal_counts = [0] * self._rung_count
        under_way = [0] * self._rung_count
        waiting: list[list[Trial]] = [[] for _ in rungs]
        for trial in self._asha_trials():
            goal = bisect.bisect_left(rungs, trial.until or math.inf)
            goal_counts[goal] += 1
            if trial.active:
                for rung in range(bisect.bisect_right(rungs, trial.epochs), goal + 1):
                    under_way[rung] += 1
            elif goal == len(rungs) or was_cut_short(trial, self._run.space):
                continue
            elif trial.state in ("paused", "pruned"):
                waiting[goal].append(trial)
        for trials in waiting:
            trials.sort(key=self._promotion_score, reverse=True)
        granted = [sum(goal_counts[rung:]) for rung in range(self._rung_count)]
        return _RungState(granted, under_way, waiting)

    def _trials_to_prune(self, sizes: list[int], state: _RungState) -> list[Trial]:
        """Return the paused trials with no prospect of promotion, or beyond `checkpoints.paused`.

        The low rungs give way first, since their trials are the cheapest to train again.
        """
        promising: list[Trial] = []
        for rung in range(len(state.waiting), 0, -1):
            places = sizes[rung] - state.granted[rung] + _SPARE_CHECKPOINTS
            best = state.waiting[rung - 1][:places]
            promising += [trial for trial in best if trial.state == "paused"]
        to_keep = {trial.number for trial in promising[: self._run.space.checkpoints.paused]}
        return [
            trial
            for trial in itertools.chain.from_iterable(state.waiting)
            if trial.state == "paused" and trial.number not in to_keep
        ]

    def _pause_epoch(self, rung: int) -> float | None:
        """Return the epoch of the rung with this index, or None for the end of the training."""
        return self._run.rungs[rung] if rung < len(self._run.rungs) else None

    def _promotion_cost(
        self, trial: Trial, until: float | None, rate: Callable[[Trial], float]
    ) -> float:
        """Return the cost of training a trial up to `until`, from 0 if it has no checkpoint."""
        start = trial.epochs if trial.checkpoint else 0
        end = min(until or math.inf, self._run.space.epochs(trial.params))
        return rate(trial) * (end - start) / self._full_epochs + START_COST

    def _promotion_score(self, trial: Trial) -> float:
        """Return what ranks a trial at its rung: its best score, plus part of its recent gain."""
        key = trial.number, len(trial.evaluations)
        if key not in self._promotion_scores:
            metric = self._run.metric
            earlier_rungs = [rung for rung in self._run.rungs if rung < trial.epochs]
            score = best_score_until(trial, metric)
            if earlier_rungs:
                gain = score - best_score_until(trial, metric, earlier_rungs[-1])
                score += _MOMENTUM * gain
            if is_flat(trial, metric):
                score -= 1  # A flat curve goes last: its best score is on the leaderboard already.
            self._promotion_scores[key] = score
        return self._promotion_scores[key]


def _places_so_far(rung: int, sizes: list[int], skipping: int, state: _RungState) -> int:
    """Return how many trials a rung may have been granted by now.

    A rung fills in step with the one below. Each of the `skipping` trials, which are the last to
    start and do not pause below, adds a place when it starts.
    """
    reported_below = state.granted[rung - 1] - state.under_way[rung - 1]
    expected_below = sizes[rung - 1] - skipping
    filled_share = min(1.0, reported_below / expected_below) if expected_below > 0 else 1.0
    yet_to_start = sizes[0] - state.granted[0]
    return int((sizes[rung] - skipping) * filled_share) + max(0, skipping - yet_to_start)
