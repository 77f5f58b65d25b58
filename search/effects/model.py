"""A Gaussian process over a trial's settings and how far it was trained.

A score is the sum of four parts: the mean at its rung, one main effect for each setting, the
settings' interactions in pairs, and a part of the trial's own, which holds its seed's luck. The
last three change smoothly from rung to rung. Trials are stopped on scores that the model has seen,
so conditioning on all of them leaves no selection bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag, cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from search.strategy.sampling.gaussian_process import Array

# As a share of a setting's range: values that are closer than this have similar effects.
_LENGTH_SCALE = 0.25
# The log-normal priors of the hyperparameters, as (mean, deviation) of the logarithm. Scores are
# standardised, and the settings' variances share theirs.
_ALL_MAIN_EFFECTS = np.log(0.3), 1.5
_RUNG_PRIORS = [
    (-1.0, 1.0),  # how fast the settings' effects change from rung to rung
    (-0.5, 1.0),  # the same for a trial's own part
    (-1.0, 1.5),  # the variance of a trial's own part
]
_GROWTH = 0.0, 0.5  # of the differences between trials, from each rung to the next
_INTERACTIONS = np.log(3), 1.0
# A tight prior on a rung's mean would credit the promoted trials' settings with what all learn.
_MEAN_VARIANCE = 100.0
_JITTER = 1e-3
_ITERATIONS = 25
_FINITE_STEP = 1e-5


@dataclass(frozen=True)
class Factor:
    """One setting, as points in a unit cube.

    Args:
        tried: Its value in each trial, with shape (trials, columns).
        grid: The values at which its effect is wanted, with shape (values, columns).
        weights: The share of the space's configurations that each value of the grid stands for.
    """

    tried: Array
    grid: Array
    weights: Array

    def covariance(self, first: Array, second: Array) -> Array:
        """Return the prior covariance of an effect whose mean over the space is zero."""
        to_first, to_second = (_kernel(each, self.grid) @ self.weights for each in (first, second))
        overall = self.weights @ _kernel(self.grid, self.grid) @ self.weights
        return _kernel(first, second) - to_first[:, None] - to_second + overall


class LearningCurveModel:
    """Fits the hyperparameters to the trials' scores, and gives the posterior at full length.

    Args:
        factors: The searched settings.
        curves: Each trial's scores at the rungs that it reached.
        epochs: The epoch of each rung and, last, that of a whole training.
    """

    def __init__(
        self, factors: Sequence[Factor], curves: Sequence[Sequence[float]], epochs: Sequence[float]
    ) -> None:
        self._factors = factors
        self._trial = np.repeat(np.arange(len(curves)), [len(curve) for curve in curves])
        self._rung = np.concatenate([np.arange(len(curve)) for curve in curves])
        scores = np.concatenate([np.asarray(curve) for curve in curves])
        rung_means = np.bincount(self._rung, scores) / np.bincount(self._rung)
        centred = scores - rung_means[self._rung]
        self._offset, self._scale = rung_means[-1], centred.std() or 1.0
        self._scores = centred / self._scale
        log_epochs = np.log(np.asarray(epochs) / epochs[-1])
        self._progress = log_epochs / (-log_epochs[0] or 1)  # from -1 to 0
        self._main_effects = np.array([f.covariance(f.tried, f.tried) for f in factors])
        self._same_trial = self._trial[:, None] == self._trial
        same_rung = self._rung[:, None] == self._rung
        self._means = _MEAN_VARIANCE * same_rung + _JITTER * np.eye(len(scores))
        self._logs = self._most_probable_hyperparameters()
        self._factorised = cho_factor(self._covariance(self._logs), lower=True)
        self._weights = cho_solve(self._factorised, self._scores)

    def full_length_scores(self) -> Array:
        """Return what each trial is expected to score if it is trained to the end."""
        shared, own = self._between_rungs(self._logs)
        is_own = np.arange(self._trial[-1] + 1)[:, None] == self._trial
        cross = self._between_trials(self._logs)[:, self._trial] * shared[-1, self._rung]
        cross += is_own * own[-1, self._rung]
        return self.full_length_mean() + self._scale * cross @ self._weights

    def full_length_mean(self) -> float:
        """Return the expected score of a whole training, averaged over the space."""
        cross = _MEAN_VARIANCE * (self._rung == self._rung.max())
        return float(self._offset + self._scale * cross @ self._weights)

    def draw_effects(self, count: int) -> list[Array]:
        """Return posterior draws of each setting's main effect, with shape (count, grid values)."""
        variances = np.exp(self._logs[: len(self._factors)])
        to_end = self._between_rungs(self._logs)[0][-1]
        scaled = list(zip(variances, self._factors, strict=True))
        cross = np.vstack([v * f.covariance(f.grid, f.tried) for v, f in scaled])
        cross = cross[:, self._trial] * to_end[self._rung]
        prior = to_end[-1] * block_diag(*(v * f.covariance(f.grid, f.grid) for v, f in scaled))
        draws = np.random.default_rng(0).multivariate_normal(
            cross @ self._weights,
            prior - cross @ cho_solve(self._factorised, cross.T),
            count,
            check_valid="ignore",  # centring makes the covariance singular
            method="eigh",
        )
        ends = np.cumsum([len(factor.grid) for factor in self._factors])
        return np.split(self._scale * draws, ends[:-1], axis=1)

    def _most_probable_hyperparameters(self) -> Array:
        count = len(self._factors)
        mean, deviation = _ALL_MAIN_EFFECTS
        variances = [(mean - np.log(count), deviation)] * count
        growths = [_GROWTH] * (len(self._progress) - 1)
        centre, spread = np.array([*variances, *_RUNG_PRIORS, *growths, _INTERACTIONS]).T

        def negative_log_posterior(logs: Array) -> tuple[float, Array]:
            value, gradient = self._negative_log_likelihood(logs)
            distance = (logs - centre) / spread
            return value + distance @ distance / 2, gradient + distance / spread

        bounds = np.column_stack([centre - 4 * spread, centre + 4 * spread])
        options = {"maxiter": _ITERATIONS, "ftol": 1e-4}
        return minimize(negative_log_posterior, centre, jac=True, bounds=bounds, options=options).x

    def _negative_log_likelihood(self, logs: Array) -> tuple[float, Array]:
        """Return it with its gradient, which is the sum of `slope` times the kernel's."""
        factorised = cho_factor(self._covariance(logs), lower=True)
        inverse = cho_solve(factorised, np.eye(len(self._scores)))
        weights = inverse @ self._scores
        value = self._scores @ weights / 2 + np.log(factorised[0].diagonal()).sum()
        slope = (inverse - np.outer(weights, weights)) / 2

        shared, own = self._between_rungs(logs)
        of_trial = np.eye(self._trial[-1] + 1)[self._trial]
        of_rung = np.eye(len(self._progress))[self._rung]
        by_trials = of_trial.T @ (slope * shared[np.ix_(self._rung, self._rung)]) @ of_trial
        between_trials = self._between_trials(logs)
        between_scores = between_trials[np.ix_(self._trial, self._trial)]
        by_shared = of_rung.T @ (slope * between_scores) @ of_rung
        by_own = of_rung.T @ (slope * self._same_trial) @ of_rung

        gradient, count = np.zeros(len(logs)), len(self._factors)
        parts = np.exp(logs[:count, None, None]) * self._main_effects
        total = parts.sum(axis=0)
        gradient[:count] = np.tensordot(parts * (1 + np.exp(logs[-1]) * (total - parts)), by_trials)
        gradient[-1] = ((between_trials - total) * by_trials).sum()
        for index in range(count, len(logs) - 1):
            moved = logs + _FINITE_STEP * np.eye(len(logs))[index]
            moved_shared, moved_own = self._between_rungs(moved)
            change = (moved_shared - shared) * by_shared + (moved_own - own) * by_own
            gradient[index] = change.sum() / _FINITE_STEP
        return value, gradient

    def _covariance(self, logs: Array) -> Array:
        rungs, trials = np.ix_(self._rung, self._rung), np.ix_(self._trial, self._trial)
        shared, own = self._between_rungs(logs)
        of_settings = self._between_trials(logs)[trials] * shared[rungs]
        return self._means + of_settings + self._same_trial * own[rungs]

    def _between_trials(self, logs: Array) -> Array:
        """Return the covariance of the main effects and of their products in pairs."""
        parts = np.exp(logs[: len(self._factors), None, None]) * self._main_effects
        total = parts.sum(axis=0)
        return total + np.exp(logs[-1]) * (total**2 - (parts**2).sum(axis=0)) / 2

    def _between_rungs(self, logs: Array) -> tuple[Array, Array]:
        """Return the covariance between rungs of the settings' part, and of a trial's own."""
        shared_rate, own_rate, own_variance, *growths, _ = logs[len(self._factors) :]
        amplitude = np.exp(np.cumsum([0, *growths]))
        scale = np.outer(amplitude, amplitude)
        apart = np.abs(self._progress[:, None] - self._progress)
        shared = scale * np.exp(-apart * np.exp(shared_rate))
        return shared, scale * np.exp(own_variance - apart * np.exp(own_rate))


def _kernel(first: Array, second: Array) -> Array:
    return np.exp(-cdist(first, second, "sqeuclidean") / (2 * _LENGTH_SCALE**2))
