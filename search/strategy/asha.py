"""ASHA with promotion (Li et al. 2020), paced to the budget. See docs/search-method.md.

A rung is an epoch at which trials pause, and the end of a training counts as the last rung. Trials
that always run whole stand apart: trial 0, the portfolio's, requested ones, and those of a method
that is solved in closed form.
"""

import bisect
import itertools
import math
import operator
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from search.space import Space
from search.state.cost import START_COST, full_epochs, was_cut_short
from search.state.records import Role, Run, Trial
from search.strategy.allocation import plan_rung_sizes
from search.strategy.curves import best_score_until, is_flat

# Before this many optimizer steps, validation says more about the start than about the settings.
_MIN_STEPS = 20
# Shares of a training. Past the latest, stopping saves too little to be worth a mistake.
_EARLIEST, _LATEST = 1 / 50, 0.8
# Of the second level's trials, the share that a model proposes late and that skip the first pause.
_DIRECT = 0.6
# The first level then has fewer to promote, and takes this share of the trials that it would have.
_SCREENED = 0.5
# A budget that takes this many trials straight to the second level does without the first.
_UNSCREENED_FROM = 80
# A trial is ranked by its score plus this share of what it gained since the rung before.
_MOMENTUM = 0.5
# Checkpoints kept at a rung beyond its promotions to come, as quotas can still grow.
_SPARE = 2


def plan_rungs(space: Space, train_images: int) -> tuple[float, ...]:
    """All below the space's largest `epochs`."""
    stopping, epochs = space.early_terminate, space.largest("epochs")
    if stopping.type == "none":
        return ()
    if (first := stopping.min_epochs) != "auto":
        powers = (float(round(first * stopping.eta**k, 9)) for k in itertools.count())
        return tuple(itertools.takewhile(lambda rung: rung <= _LATEST * epochs, powers))
    # From an early screen to the end of the training, in equal ratios of about `eta`.
    steps_per_epoch = max(train_images / space.largest("batch_size"), 1)
    first = min(max(epochs * _EARLIEST, _MIN_STEPS / steps_per_epoch), epochs / 2)
    count = max(1, round(math.log(epochs / first, stopping.eta)))
    rungs = {_tidy(first * (epochs / first) ** (k / count)) for k in range(count)}
    return tuple(sorted(rung for rung in rungs if rung < epochs))


def _tidy(epoch: float) -> float:
    """Whole epochs where possible, at which the trainer validates anyway."""
    return float(round(epoch) if epoch >= 0.75 else f"{epoch:.2g}")


@dataclass(frozen=True)
class AshaMove:
    """Train `trial`, or a new one if None, up to the rung `until`, or to its end if None."""

    trial: Trial | None
    until: float | None


@dataclass(frozen=True)
class AshaStep:
    """move: None if there is none until a trial has reported. idle: paused, with no prospect."""

    move: AshaMove | None
    idle: list[Trial]


class PromotionAsha:
    """prices: of taking a trial to each level from the one below, in full trainings."""

    def __init__(self, run: Run) -> None:
        self._run, self._full = run, full_epochs(run.space)
        self._marks = marks = [*run.rungs, run.space.largest("epochs")]
        steps = zip([0.0, *marks], marks, strict=False)
        self.prices = [(end - start) / self._full + START_COST for start, end in steps]
        self._shares = [run.space.early_terminate.eta**-level for level in range(len(marks))]
        self._merits: dict[tuple[int, int], float] = {}

    def quotas(
        self, remaining: float, room: int, have: list[int] | None = None
    ) -> tuple[list[int], int]:
        """How many trials reach each level, and how many of them skip the first pause.

        remaining: what the search may still spend; infinite without a budget.
        room: how many new trials it may start.
        """
        have, prices, shares = have or [0] * len(self._marks), self.prices, list(self._shares)
        direct = 0.0
        if self._run.space.sampler == "surrogate" and len(have) > 2 and remaining < math.inf:
            whole = remaining + sum(map(operator.mul, have, prices))
            each = prices[0] + sum(map(operator.mul, shares, prices[1:]))
            direct = 1 if whole >= _UNSCREENED_FROM * each else _DIRECT
            shares[0] = direct * shares[1] + (_SCREENED if direct < 1 else 0)
        quotas = plan_rung_sizes(remaining, prices, shares, have, have[0] + room)
        return quotas, int(direct * quotas[1]) if direct else 0

    def look(
        self, remaining: float, room: int, rate: Callable[[Trial], float] = lambda trial: trial.rate
    ) -> AshaStep:
        """Return the next move. rate: gives the cost of a trial's epoch, as `Trial.rate` does."""
        have, due, waiting = self._census()
        typical_rate = statistics.median(list(map(rate, self._climbers())) or [1.0])
        quotas, direct = self.quotas(remaining / typical_rate, room, have)
        promotable = (
            AshaMove(trial, self._until(level))
            for level in range(len(have) - 1, 0, -1)
            if have[level] < _allowed(level, quotas, direct if level == 1 else 0, have, due)
            for trial in waiting[level - 1][:1]
        )
        move = next((m for m in promotable if self._price(m, rate) <= remaining + 1e-9), None)
        if move is None and have[0] < quotas[0]:
            late = have[0] >= quotas[0] - direct and have[1] < quotas[1]
            move = AshaMove(None, self._until(int(late)))
        unmet = remaining < math.inf or have[-1] < quotas[-1]
        if move is None and unmet and not any(due[:-1]):
            # Quotas that cannot be met, as when trials diverged: what is left goes to the best.
            # Trials on their last stretch are paid for and change no ranking, so none is awaited.
            heads = [AshaMove(w[0], self._until(k + 1)) for k, w in enumerate(waiting) if w]
            move = next(
                (m for m in reversed(heads) if self._price(m, rate) <= remaining + 1e-9), None
            )
        return AshaStep(move, self._idle(waiting, quotas, have))

    def _climbers(self) -> list[Trial]:
        sampled = (trial for trial in self._run.trials[1:] if trial.role == Role.SEARCH)
        return [trial for trial in sampled if self._run.space.takes_steps(trial.params)]

    def _census(self) -> tuple[list[int], list[int], list[list[Trial]]]:
        """For each level: the trials granted it, those yet to reach it, and those stopped there."""
        levels, rungs = len(self._marks), self._run.rungs
        granted, due = [0] * levels, [0] * levels
        waiting: list[list[Trial]] = [[] for _ in rungs]
        for trial in self._climbers():
            level = bisect.bisect_left(rungs, trial.until or math.inf)
            granted[level] += 1
            if trial.active:
                for ahead in range(bisect.bisect_right(rungs, trial.epochs), level + 1):
                    due[ahead] += 1
            elif level == len(rungs) or was_cut_short(trial, self._run.space):
                continue
            elif trial.state in ("paused", "pruned"):
                waiting[level].append(trial)
        for trials in waiting:
            trials.sort(key=self._merit, reverse=True)
        return [sum(granted[level:]) for level in range(levels)], due, waiting

    def _idle(self, waiting: list[list[Trial]], quotas: list[int], have: list[int]) -> list[Trial]:
        """The low rungs give way first, since their trials are the cheapest to train again."""
        kept: list[Trial] = []
        for level in range(len(waiting), 0, -1):
            hopeful = waiting[level - 1][: quotas[level] - have[level] + _SPARE]
            kept += [trial for trial in hopeful if trial.state == "paused"]
        numbers = {trial.number for trial in kept[: self._run.space.checkpoints.paused]}
        return [t for ts in waiting for t in ts if t.state == "paused" and t.number not in numbers]

    def _until(self, level: int) -> float | None:
        return self._run.rungs[level] if level < len(self._run.rungs) else None

    def _price(self, move: AshaMove, rate: Callable[[Trial], float]) -> float:
        assert move.trial is not None
        start = move.trial.epochs if move.trial.checkpoint else 0
        end = min(move.until or math.inf, self._run.space.epochs(move.trial.params))
        return rate(move.trial) * (end - start) / self._full + START_COST

    def _merit(self, trial: Trial) -> float:
        key = trial.number, len(trial.evaluations)
        if key not in self._merits:
            metric, rungs = self._run.metric, self._run.rungs
            before = [rung for rung in rungs if rung < trial.epochs]
            score = best_score_until(trial, metric)
            gain = score - best_score_until(trial, metric, before[-1]) if before else 0
            # A flat curve goes last: its best score is on the leaderboard already.
            self._merits[key] = score + _MOMENTUM * gain - is_flat(trial, metric)
        return self._merits[key]


def _allowed(level: int, quotas: list[int], direct: int, have: list[int], due: list[int]) -> int:
    """How many trials `level` may hold by now: it fills in step with the one below."""
    reported, below = have[level - 1] - due[level - 1], quotas[level - 1] - direct
    filled = min(1.0, reported / below) if below > 0 else 1.0
    return int((quotas[level] - direct) * filled) + max(0, direct - (quotas[0] - have[0]))
