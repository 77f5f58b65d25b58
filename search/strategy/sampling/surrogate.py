"""`search.SurrogateSampler`, an Optuna sampler with a Gaussian process on the scores' ranks."""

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
from typing_extensions import override

from search.strategy.sampling.cube import Point, UnitCube
from search.strategy.sampling.gaussian_process import Array, Kernel, Posterior

# Until so many trials have a result, points are drawn at random.
_STARTUP_TRIALS = 8
# Every third of those is the nearest to the default configuration among so many draws.
_STARTUP_DRAWS = 16
# The upper confidence bound lies this many standard deviations above the mean.
_UCB_DEVIATIONS = 2.0
# The kernel is fitted again whenever the number of results has grown by this factor.
_REFIT_GROWTH = 1.5
# These limit the trials in a fit of the kernel, and in a prediction those with and without a score.
_MAX_FITTED = 128
_MAX_SCORED = 256
_MAX_PENDING = 128
# So many points are drawn anywhere, and as many again near the best few trials.
DRAW_COUNT = 512
_LEADER_COUNT = 8
_LOCAL_STEP = 0.2
# So many of the best draws are rounded to real points, and scored again.
_SHORTLIST_SIZE = 16
# A draw keeps a distance from earlier trials. That is a share of the step of an even grid of as
# many trials, but at most a share of a parameter's range.
_DISTANCE_IN_GRID_STEPS = 0.25
_MAX_DISTANCE = 0.1

_thread_pools = cache(ThreadpoolController)


class SurrogateSampler(BaseSampler):
    """An Optuna sampler that fits a Gaussian process to the ranks of the trials' values.

    It proposes the point with the highest upper confidence bound, which is the mean plus two
    standard deviations, and takes milliseconds at any size of study. Until 8 trials have a result,
    it draws at random. It supports a single objective, in either direction.

    Pruned and running trials count with their last intermediate value, and failed ones as the
    worst. A first trial that was enqueued is taken for your best guess, and some early draws lean
    towards it. Parameters that not all trials have are drawn uniformly.

    A proposal depends only on `seed` and the study, so a reloaded study goes on as it would have.

    Args:
        seed: The random seed. With None, a random one is chosen.
        candidates: The points to choose from, each a mapping with all of the parameters. If it is
            empty, or all have been tried, points are drawn from the whole space.
        canonical: Maps a point to the one that would really be tried, where several mean the same.

    Example:
        Minimise a function of one variable::

            import optuna
            import search


            def objective(trial):
                return (trial.suggest_float("x", -5, 5) - 2) ** 2


            study = optuna.create_study(sampler=search.SurrogateSampler(seed=0))
            study.optimize(objective, n_trials=30)
            print(study.best_params)
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        candidates: Sequence[Point] = (),
        canonical: Callable[[Point], Point] = dict,
    ) -> None:
        self._seed = int(np.random.default_rng().integers(2**32)) if seed is None else seed
        self._candidates = candidates
        self._canonical = canonical
        # The last kernel is kept with the bytes of the data that it was fitted to.
        self._last_fit: tuple[bytes, Kernel] | None = None

    @override
    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        trials = study.get_trials(deepcopy=False)
        ended = [past for past in trials if past.state in (TrialState.COMPLETE, TrialState.PRUNED)]
        spaces = [past.distributions for past in ended or trials if past.distributions]
        shared = spaces[0] if spaces else {}
        for space in spaces:
            if space != shared:
                shared = {
                    name: distribution
                    for name, distribution in shared.items()
                    if space.get(name) == distribution
                }
        return {
            name: distribution for name, distribution in shared.items() if not distribution.single()
        }

    @override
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

    @override
    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        self._raise_error_if_multi_objective(study)
        if not search_space:
            return {}
        history = _History(study, search_space)
        rng = np.random.default_rng([self._seed, trial.number])
        candidates = history.untried(self._candidates)
        # One thread gives the same sums on any number of cores, and takes none from the trials.
        with _thread_pools().limit(limits=1):
            if len(history.scored) < _STARTUP_TRIALS:
                near_default = trial.number % 3 == 0
                points = self._startup_points(history, candidates, rng, near_default)
            else:
                points = self._promising_points(history, candidates, rng)
        return dict((history.untried(points) or points)[0])

    def _startup_points(
        self,
        history: "_History",
        candidates: list[Point],
        rng: np.random.Generator,
        near_default: bool,
    ) -> list[Point]:
        """Return random points, with `near_default` the nearest to the enqueued trial first."""
        cube = history.cube
        if candidates:
            rows = rng.permutation(len(candidates))[:_STARTUP_DRAWS]
            points = [candidates[row] for row in rows]
        else:
            points = self._to_points(cube, rng.random((_STARTUP_DRAWS, cube.dimensions)))
        if not (near_default and history.default_trial):
            return points
        features = cube.features(cube.locate([history.default_trial.params, *points]))
        squared_distances = ((features[1:] - features[0]) ** 2).sum(axis=1)
        return [points[index] for index in np.argsort(squared_distances, kind="stable")]

    def _promising_points(
        self, history: "_History", candidates: list[Point], rng: np.random.Generator
    ) -> list[Point]:
        """Return the points with the highest upper confidence bound, best first."""
        cube = history.cube
        targets = _normal_scores(history.scores)
        chosen = _subsample(targets, _MAX_SCORED)
        trials = [history.scored[index] for index in chosen] + history.pending[-_MAX_PENDING:]
        trial_units = history.locate(trials)
        trial_features = cube.features(trial_units)
        # A trial with no score yet counts as the median, which sends the next one elsewhere.
        targets = np.append(targets[chosen], np.zeros(len(trials) - len(chosen)))
        posterior = Posterior(self._fit_kernel(history), trial_features, targets)
        grid_size = len(trials) ** (1 / cube.dimensions)
        min_distance = min(_DISTANCE_IN_GRID_STEPS / grid_size, _MAX_DISTANCE)

        def shortlist(units: Array) -> list[int]:
            features = cube.features(units)
            mean, deviation = posterior.predict(features)
            order = np.argsort(-mean - _UCB_DEVIATIONS * deviation, kind="stable")
            if not candidates:
                # A near-duplicate of an earlier trial would only repeat a result, so it goes last.
                distances = cdist(features[order], trial_features, "chebyshev").min(axis=1)
                order = order[np.argsort(distances < min_distance, kind="stable")]
            return order[:_SHORTLIST_SIZE].tolist()

        points = candidates
        if not candidates:
            draws = _draw_units(trial_units[:_LEADER_COUNT], rng)
            # Rounding and `canonical` move a draw, so the best draws are scored again below.
            points = self._to_points(cube, draws[shortlist(draws)])
        return [points[index] for index in shortlist(cube.locate(points))]

    def _to_points(self, cube: UnitCube, units: Array) -> list[Point]:
        return [self._canonical(cube.point(unit)) for unit in units]

    def _fit_kernel(self, history: "_History") -> Kernel:
        """Return a kernel for the first trials: as many as when their number last grew by half.

        So the fit depends only on the study, and can be reused for many proposals.
        """
        count = _STARTUP_TRIALS
        while math.ceil(count * _REFIT_GROWTH) <= len(history.scored):
            count = math.ceil(count * _REFIT_GROWTH)
        targets = _normal_scores(history.scores[:count])
        chosen = _subsample(targets, _MAX_FITTED)
        x = history.cube.features(history.locate([history.scored[index] for index in chosen]))
        y = targets[chosen]
        data = x.tobytes() + y.tobytes()
        fit = self._last_fit  # It is read once, since Optuna may sample from several threads.
        if fit is None or fit[0] != data:
            fit = data, Kernel.fit(x, y, history.cube.column_axes)
            self._last_fit = fit
        return fit[1]


class _History:
    """The trials of a study that have all the parameters of a search space.

    Attributes:
        cube: The search space as a unit cube.
        scored: The trials that have ended or have reported a value.
        pending: The other trials.
        scores: The score of each of `scored`. Higher is better, whatever the study's direction.
        default_trial: The first trial, if it was enqueued.
    """

    def __init__(self, study: Study, space: Mapping[str, BaseDistribution]) -> None:
        self.cube = UnitCube(space)
        self._key = itemgetter(*space)
        self._sign = 1 if study.direction == StudyDirection.MAXIMIZE else -1
        trials = [
            trial
            for trial in study.get_trials(deepcopy=False)
            if trial.distributions == space or space.items() <= trial.distributions.items()
        ]
        self._tried = {self._key(trial.params) for trial in trials}
        self.scored: list[FrozenTrial] = []
        self.pending: list[FrozenTrial] = []
        for trial in trials:
            if trial.intermediate_values or trial.state.is_finished():
                self.scored.append(trial)
            else:
                self.pending.append(trial)
        self.scores = np.array([self._score(trial) for trial in self.scored])
        was_first_enqueued = bool(trials) and "fixed_params" in trials[0].system_attrs
        self.default_trial = trials[0] if was_first_enqueued else None
        has_pruned_trials = any(trial.state == TrialState.PRUNED for trial in trials)
        if has_pruned_trials and self.scored[0] is self.default_trial:
            self.scores[0] = min(self.scores[0], self._score_if_pruned(self.scored[0]))

    def untried(self, points: Sequence[Point]) -> list[Point]:
        """Return the points that no trial has, in their order."""
        return [point for point in points if self._key(point) not in self._tried]

    def locate(self, trials: Sequence[FrozenTrial]) -> Array:
        """Return the trials' coordinates in the unit cube."""
        return self.cube.locate([trial.params for trial in trials])

    def _score(self, trial: FrozenTrial) -> float:
        """Return a trial's value or else its last intermediate one; the worst if it has neither."""
        value, curve = trial.value, trial.intermediate_values
        if value is None and curve and trial.state != TrialState.FAIL:
            value = curve[max(curve)]
        return -math.inf if value is None or math.isnan(value) else self._sign * value

    def _score_if_pruned(self, default_trial: FrozenTrial) -> float:
        """Return the default trial's score at the first step where it was not in the top third.

        It runs to the end, where even a bad configuration outscores trials that were pruned. If it
        was always in the top third, the result is infinity.
        """
        for step, value in sorted(default_trial.intermediate_values.items()):
            values = [trial.intermediate_values.get(step, math.nan) for trial in self.scored]
            step_scores = self._sign * np.array(values)
            # This leaves out the trials that did not reach the step, or that have got worse since.
            step_scores = step_scores[step_scores <= self.scores]
            if 3 * (step_scores > self._sign * value).sum() > len(step_scores):
                return self._sign * value
        return math.inf


def _draw_units(leaders: Array, rng: np.random.Generator) -> Array:
    """Return coordinates in the unit cube: uniform draws, and then draws near the leaders."""
    dimensions = leaders.shape[1]
    shape = DRAW_COUNT, dimensions
    steps = rng.normal(0, _LOCAL_STEP, shape) * rng.uniform(0.1, 1.5, (DRAW_COUNT, 1))
    near = leaders[rng.integers(len(leaders), size=DRAW_COUNT)] + steps
    # On average, one coordinate of each is drawn anew.
    is_redrawn = rng.random(shape) < 1 / dimensions
    near = np.where(is_redrawn, rng.random(shape), near)
    reflected_into_cube = 1 - abs(1 - near % 2)
    return np.vstack([rng.random(shape), reflected_into_cube])


def _normal_scores(scores: Array) -> Array:
    """Return the scores' ranks as standard normal quantiles. Equal scores share their rank."""
    ordered = np.sort(scores)
    ranks = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return ndtri(ranks / (2 * len(scores)))


def _subsample(scores: Array, limit: int) -> list[int]:
    """Return the indices of at most `limit` scores, best first.

    If there are more, half of those returned are the best, and half an even spread of the rest.
    """
    order = np.argsort(-scores, kind="stable")
    if len(scores) <= limit:
        return order.tolist()
    best_count = limit // 2
    spread = np.linspace(best_count, len(scores) - 1, limit - best_count).astype(int)
    return [*order[:best_count].tolist(), *order[spread].tolist()]
