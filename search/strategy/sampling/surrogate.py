"""`search.SurrogateSampler`: a Gaussian process on the ranks of the trials' scores."""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from scipy.spatial.distance import cdist
from scipy.special import ndtri
from threadpoolctl import ThreadpoolController

from search.strategy.sampling.cube import Point, UnitCube
from search.strategy.sampling.gaussian_process import Array, Kernel, Posterior

_STARTUP = 8
_OPTIMISM = 2.0  # standard deviations
_REFIT_GROWTH = 1.5
# The most points in a fit of the kernel, in a prediction, and still without a score.
_FITTED, _MODELLED, _PENDING = 128, 256, 128
# Draws: so many anywhere, and as many near the best few. The top ones are scored again.
DRAWS, _LEADERS, _STEP, _SHORTLIST = 512, 8, 0.2, 16
# Of the first trials, every third is the nearest to the priors among so many draws.
_NEAR_PRIORS = 16
# A draw stays this far from earlier trials: a share of an even grid's step, and at most of a range.
_APART, _FARTHEST_APART = 0.25, 0.1
_thread_pools = cache(ThreadpoolController)


class SurrogateSampler(BaseSampler):
    """Proposes the point with the highest mean + 2 deviations, in milliseconds at any study size.

    Pruned and running trials count with their score so far, and failed ones as the worst. A first
    trial that was enqueued is taken for your best guess, and some early draws lean towards it.
    Parameters that not all trials have are drawn uniformly. It takes one objective.

    An answer depends only on `seed` and the study, so a reloaded study goes on as it would have.

    candidates: the only points to choose from, each with all of the parameters.
    canonical: maps a point to the one that would really be tried, if several mean the same.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        candidates: Sequence[Point] = (),
        canonical: Callable[[Point], Point] = dict,
    ) -> None:
        self._seed = int(np.random.default_rng().integers(2**32)) if seed is None else seed
        self._candidates, self._canonical = candidates, canonical
        self._fitted: tuple[bytes, Kernel] | None = None

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        trials = study.get_trials(deepcopy=False)
        ended = [t for t in trials if t.state in (TrialState.COMPLETE, TrialState.PRUNED)]
        spaces = [t.distributions for t in ended or trials if t.distributions]
        shared = spaces[0] if spaces else {}
        for space in spaces:
            if space != shared:
                shared = {name: each for name, each in shared.items() if space.get(name) == each}
        return {name: each for name, each in shared.items() if not each.single()}

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        self._raise_error_if_multi_objective(study)
        rng = np.random.default_rng([self._seed, trial.number, zlib.crc32(param_name.encode())])
        return UnitCube({param_name: param_distribution}).point(rng.random(1))[param_name]

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        self._raise_error_if_multi_objective(study)
        if not search_space:
            return {}
        past, rng = _Past(study, search_space), np.random.default_rng([self._seed, trial.number])
        listed = past.untried(self._candidates)
        # One thread: the same sums on any number of cores, and none taken from the trials.
        with _thread_pools().limit(limits=1):
            if len(past.scored) < _STARTUP:
                points = self._early(past, listed, rng, lean=trial.number % 3 == 0)
            else:
                points = self._modelled(past, listed, rng)
        return dict((past.untried(points) or points)[0])

    def _early(
        self, past: "_Past", listed: list[Point], rng: np.random.Generator, lean: bool
    ) -> list[Point]:
        cube = past.cube
        if listed:
            points = [listed[row] for row in rng.permutation(len(listed))[:_NEAR_PRIORS]]
        else:
            points = self._points(cube, rng.random((_NEAR_PRIORS, cube.dimensions)))
        if not (lean and past.priors):
            return points
        x = cube.features(cube.locate([past.priors.params, *points]))
        return [points[i] for i in np.argsort(((x[1:] - x[0]) ** 2).sum(axis=1), kind="stable")]

    def _modelled(
        self, past: "_Past", listed: list[Point], rng: np.random.Generator
    ) -> list[Point]:
        """The most promising points, best first."""
        cube, y = past.cube, _normalised(past.scores)
        chosen = _subset(y, _MODELLED)
        # A trial with no score yet counts as the median, which sends the next one elsewhere.
        units = past.locate([*(past.scored[i] for i in chosen), *past.pending[-_PENDING:]])
        known = cube.features(units)
        y = np.append(y[chosen], np.zeros(len(units) - len(chosen)))
        posterior = Posterior(self._kernel(past), known, y)
        apart = min(_APART / len(known) ** (1 / cube.dimensions), _FARTHEST_APART)

        def best_first(units: Array) -> list[int]:
            x = cube.features(units)
            mean, deviation = posterior.predict(x)
            order = np.argsort(-mean - _OPTIMISM * deviation, kind="stable")
            if not listed:  # a near copy would only repeat a result
                crowded = cdist(x[order], known, "chebyshev").min(axis=1) < apart
                order = order[np.argsort(crowded, kind="stable")]
            return order[:_SHORTLIST].tolist()

        points = listed
        if not listed:  # rounding and `canonical` move a draw, so the best are scored again
            drawn = _draw(units[:_LEADERS], rng)
            points = self._points(cube, drawn[best_first(drawn)])
        return [points[index] for index in best_first(cube.locate(points))]

    def _points(self, cube: UnitCube, units: Array) -> list[Point]:
        return [self._canonical(cube.point(unit)) for unit in units]

    def _kernel(self, past: "_Past") -> Kernel:
        """Fitted to the first trials, as many as there were when their number last grew by half."""
        count = _STARTUP
        while math.ceil(count * _REFIT_GROWTH) <= len(past.scored):
            count = math.ceil(count * _REFIT_GROWTH)
        y = _normalised(past.scores[:count])
        chosen = _subset(y, _FITTED)
        x = past.cube.features(past.locate([past.scored[index] for index in chosen]))
        data, fitted = x.tobytes() + y[chosen].tobytes(), self._fitted
        if fitted is None or fitted[0] != data:
            self._fitted = fitted = data, Kernel.fit(x, y[chosen], past.cube.groups)
        return fitted[1]


class _Past:
    """The study's trials in the space. scores: those of `scored`, where higher is better."""

    def __init__(self, study: Study, space: Mapping[str, BaseDistribution]) -> None:
        self.cube, self._key = UnitCube(space), itemgetter(*space)
        self._sign = 1 if study.direction == StudyDirection.MAXIMIZE else -1
        trials = [
            trial
            for trial in study.get_trials(deepcopy=False)
            if trial.distributions == space or space.items() <= trial.distributions.items()
        ]
        self._tried = {self._key(trial.params) for trial in trials}
        self.scored = [t for t in trials if t.intermediate_values or t.state.is_finished()]
        self.pending = [t for t in trials if not (t.intermediate_values or t.state.is_finished())]
        self.scores = np.array([self._score(trial) for trial in self.scored])
        self.priors = next((t for t in trials[:1] if "fixed_params" in t.system_attrs), None)
        stops = any(trial.state == TrialState.PRUNED for trial in trials)
        if stops and self.scored[0] is self.priors:
            self.scores[0] = min(self.scores[0], self._as_if_stopped(self.scored[0]))

    def untried(self, points: Sequence[Point]) -> list[Point]:
        return [point for point in points if self._key(point) not in self._tried]

    def locate(self, trials: Sequence[FrozenTrial]) -> Array:
        return self.cube.locate([trial.params for trial in trials])

    def _score(self, trial: FrozenTrial) -> float:
        value, curve = trial.value, trial.intermediate_values
        if value is None and curve and trial.state != TrialState.FAIL:
            value = curve[max(curve)]
        return -math.inf if value is None or math.isnan(value) else self._sign * value

    def _as_if_stopped(self, priors: FrozenTrial) -> float:
        """The priors run to the end, where even bad ones outscore trials that were stopped.

        So they count with their score at the first step where they were not in the top third.
        """
        for step, value in sorted(priors.intermediate_values.items()):
            then = [self._sign * t.intermediate_values.get(step, math.nan) for t in self.scored]
            sound = np.array(then)[np.array(then) <= self.scores]
            if 3 * (sound > self._sign * value).sum() > len(sound):
                return self._sign * value
        return math.inf


def _draw(leaders: Array, rng: np.random.Generator) -> Array:
    shape = DRAWS, leaders.shape[1]
    steps = rng.normal(0, _STEP, shape) * rng.uniform(0.1, 1.5, (DRAWS, 1))
    near = leaders[rng.integers(len(leaders), size=DRAWS)] + steps
    near = np.where(rng.random(shape) < 1 / shape[1], rng.random(shape), near)
    return np.vstack([rng.random(shape), 1 - abs(1 - near % 2)])


def _normalised(scores: Array) -> Array:
    """Ranks as quantiles of a standard normal distribution. Equal scores share their rank."""
    ordered = np.sort(scores)
    ranks = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return ndtri(ranks / (2 * len(scores)))


def _subset(y: Array, most: int) -> list[int]:
    """Best first. Beyond `most`: the best half of that many, and an even spread of the rest."""
    order = np.argsort(-y, kind="stable")
    if len(y) <= most:
        return order.tolist()
    rest = np.linspace(most // 2, len(y) - 1, most - most // 2).astype(int)
    return [*order[: most // 2].tolist(), *order[rest].tolist()]
