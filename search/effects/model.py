"""A Gaussian process over a trial's settings and how far it was trained.

A score is the sum of four parts: the mean at its rung, one main effect for each setting, the
settings' interactions in pairs, and the trial's residual, which holds its seed's luck. The last
three change smoothly from rung to rung. Trials are stopped on scores that the model has seen, so
conditioning on all of them leaves no selection bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag, cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from search.strategy.sampling.gaussian_process import Array

# Values that are closer than this share of a setting's range have similar effects.
_LENGTH_SCALE = 0.25

# The hyperparameters are fitted to standardised scores. They are kept as a vector of logarithms,
# `log_values`, in the order of their priors here. Each prior is normal, as (mean, deviation).
# First comes the variance of each setting's main effect. All the settings share this prior's mean.
_MAIN_EFFECTS_PRIOR = np.log(0.3), 1.5
_RUNG_PRIORS = [
    (-1.0, 1.0),  # This is how fast the settings' effects change from rung to rung.
    (-0.5, 1.0),  # This is how fast a trial's residual changes.
    (-1.0, 1.5),  # This is the variance of a trial's residual.
]
# Next comes the growth of the differences between trials, from each rung to the next.
_GROWTH_PRIOR = 0.0, 0.5
# Last comes the weight of the interactions.
_INTERACTIONS_PRIOR = np.log(3), 1.0

# A tight prior on a rung's mean would credit the promoted trials' settings with what all learn.
_RUNG_MEAN_VARIANCE = 100.0
_JITTER = 1e-3
_MAX_ITERATIONS = 25
_FINITE_DIFFERENCE_STEP = 1e-5


@dataclass(frozen=True)
class Factor:
    """One setting, with its values as the features of `UnitCube`.

    Args:
        tried: Its value in each trial, with shape (trials, columns).
        grid: The values at which its effect is wanted, with shape (values, columns).
        weights: The share that each value of the grid stands for, among the space's configurations
            to which the setting applies.
        applies: Whether it applies to each trial, with shape (trials,). Where it does not, its
            effect is zero, and its value in `tried` is ignored.
    """

    tried: Array
    grid: Array
    weights: Array
    applies: Array

    def covariance(self, first: Array, second: Array) -> Array:
        """Return the prior covariance of a main effect whose mean over the space is zero.

        Args:
            first: Values of the setting, with shape (m, columns).
            second: Other values, with shape (n, columns).

        Returns:
            The centred RBF kernel between them, with shape (m, n).
        """
        first_means = _rbf_kernel(first, self.grid) @ self.weights
        second_means = _rbf_kernel(second, self.grid) @ self.weights
        overall_mean = self.weights @ _rbf_kernel(self.grid, self.grid) @ self.weights
        return _rbf_kernel(first, second) - first_means[:, None] - second_means + overall_mean


class LearningCurveModel:
    """A model of learning curves that predicts the end of a training. It is fitted when created.

    Args:
        factors: The searched settings.
        curves: Each trial's scores at the rungs that it reached, of which there is at least one.
        epochs: The epoch of each rung and, last, that of a whole training.
    """

    def __init__(
        self, factors: Sequence[Factor], curves: Sequence[Sequence[float]], epochs: Sequence[float]
    ) -> None:
        self._factors = factors
        self._trial_count = len(curves)
        # All the curves' scores form one vector. These give each score's trial and its rung.
        self._trial_index = np.repeat(np.arange(len(curves)), [len(curve) for curve in curves])
        self._rung_index = np.concatenate([np.arange(len(curve)) for curve in curves])
        scores = np.concatenate([np.asarray(curve) for curve in curves])

        rung_means = np.bincount(self._rung_index, scores) / np.bincount(self._rung_index)
        centred = scores - rung_means[self._rung_index]
        self._offset = rung_means[-1]
        self._scale = centred.std() or 1.0
        self._scores = centred / self._scale

        # Progress runs on a log scale, from -1 at the first rung to 0 at the end.
        log_epochs = np.log(np.asarray(epochs) / epochs[-1])
        self._progress = log_epochs / (-log_epochs[0] or 1)

        self._main_effect_kernels = np.array(
            [
                factor.covariance(factor.tried, factor.tried)
                * np.outer(factor.applies, factor.applies)
                for factor in factors
            ]
        )
        self._same_trial = self._trial_index[:, None] == self._trial_index
        same_rung = self._rung_index[:, None] == self._rung_index
        self._fixed_covariance = _RUNG_MEAN_VARIANCE * same_rung + _JITTER * np.eye(len(scores))

        self._log_values = self._fit_hyperparameters()
        self._cholesky = cho_factor(self._score_covariance(self._log_values), lower=True)
        self._weights = cho_solve(self._cholesky, self._scores)

    def full_length_scores(self) -> Array:
        """Return each trial's expected score if it is trained to the end, with shape (trials,)."""
        effect_rungs, residual_rungs = self._rung_covariances(self._log_values)
        between_trials = self._trial_covariance(self._log_values)
        is_of_trial = np.arange(self._trial_count)[:, None] == self._trial_index
        cross = between_trials[:, self._trial_index] * effect_rungs[-1, self._rung_index]
        cross += is_of_trial * residual_rungs[-1, self._rung_index]
        return self.full_length_mean() + self._scale * cross @ self._weights

    def full_length_mean(self) -> float:
        """Return the expected score of a whole training, averaged over the space."""
        cross = _RUNG_MEAN_VARIANCE * (self._rung_index == self._rung_index.max())
        return float(self._offset + self._scale * cross @ self._weights)

    def draw_effects(self, count: int) -> list[Array]:
        """Draw each setting's main effect at the end of a training from the posterior.

        Args:
            count: The number of draws. Their random seed is fixed.

        Returns:
            For each factor, the differences from `full_length_mean` at the values of its grid,
            with shape (count, values).
        """
        variances = np.exp(self._log_values[: len(self._factors)])
        effect_rungs, _ = self._rung_covariances(self._log_values)
        with_last_rung = effect_rungs[-1]
        cross_blocks = []
        prior_blocks = []
        for variance, factor in zip(variances, self._factors, strict=True):
            with_trials = factor.covariance(factor.grid, factor.tried) * factor.applies
            cross_blocks.append(variance * with_trials)
            prior_blocks.append(variance * factor.covariance(factor.grid, factor.grid))
        cross = np.vstack(cross_blocks)[:, self._trial_index] * with_last_rung[self._rung_index]
        prior = with_last_rung[-1] * block_diag(*prior_blocks)
        draws = np.random.default_rng(0).multivariate_normal(
            mean=cross @ self._weights,
            cov=prior - cross @ cho_solve(self._cholesky, cross.T),
            size=count,
            check_valid="ignore",  # Centring makes the covariance singular.
            method="eigh",
        )
        ends = np.cumsum([len(factor.grid) for factor in self._factors])
        return np.split(self._scale * draws, ends[:-1], axis=1)

    def _fit_hyperparameters(self) -> Array:
        """Return the logarithms of the hyperparameters with the highest posterior probability."""
        factor_count = len(self._factors)
        mean, deviation = _MAIN_EFFECTS_PRIOR
        variance_priors = [(mean - np.log(factor_count), deviation)] * factor_count
        growth_priors = [_GROWTH_PRIOR] * (len(self._progress) - 1)
        priors = [*variance_priors, *_RUNG_PRIORS, *growth_priors, _INTERACTIONS_PRIOR]
        prior_mean, prior_deviation = np.array(priors).T

        def negative_log_posterior(log_values: Array) -> tuple[float, Array]:
            value, gradient = self._negative_log_likelihood(log_values)
            z_scores = (log_values - prior_mean) / prior_deviation
            return value + z_scores @ z_scores / 2, gradient + z_scores / prior_deviation

        reach = 4 * prior_deviation
        bounds = np.column_stack([prior_mean - reach, prior_mean + reach])
        options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-4}
        result = minimize(
            negative_log_posterior, prior_mean, jac=True, bounds=bounds, options=options
        )
        return result.x

    def _negative_log_likelihood(self, log_values: Array) -> tuple[float, Array]:
        """Return the negative log marginal likelihood, and its gradient by `log_values`."""
        cholesky = cho_factor(self._score_covariance(log_values), lower=True)
        inverse = cho_solve(cholesky, np.eye(len(self._scores)))
        weights = inverse @ self._scores
        value = self._scores @ weights / 2 + np.log(cholesky[0].diagonal()).sum()
        # This is the gradient by the covariance of the scores. The chain rule gives the rest.
        slope = (inverse - np.outer(weights, weights)) / 2

        # These are the gradients by the covariance between trials, and by the two between rungs.
        rungs = np.ix_(self._rung_index, self._rung_index)
        trials = np.ix_(self._trial_index, self._trial_index)
        effect_rungs, residual_rungs = self._rung_covariances(log_values)
        between_trials = self._trial_covariance(log_values)
        trial_one_hot = np.eye(self._trial_count)[self._trial_index]
        rung_one_hot = np.eye(len(self._progress))[self._rung_index]
        by_trials = trial_one_hot.T @ (slope * effect_rungs[rungs]) @ trial_one_hot
        by_effect_rungs = rung_one_hot.T @ (slope * between_trials[trials]) @ rung_one_hot
        by_residual_rungs = rung_one_hot.T @ (slope * self._same_trial) @ rung_one_hot

        gradient = np.zeros(len(log_values))
        factor_count = len(self._factors)
        main_effects = self._main_effect_covariances(log_values)
        total = main_effects.sum(axis=0)
        with_interactions = main_effects * (1 + np.exp(log_values[-1]) * (total - main_effects))
        gradient[:factor_count] = np.tensordot(with_interactions, by_trials)
        gradient[-1] = ((between_trials - total) * by_trials).sum()
        # The matrices between rungs are small, so finite differences do for their hyperparameters.
        for index in range(factor_count, len(log_values) - 1):
            moved = log_values + _FINITE_DIFFERENCE_STEP * np.eye(len(log_values))[index]
            moved_effect_rungs, moved_residual_rungs = self._rung_covariances(moved)
            effect_change = (moved_effect_rungs - effect_rungs) * by_effect_rungs
            residual_change = (moved_residual_rungs - residual_rungs) * by_residual_rungs
            gradient[index] = (effect_change + residual_change).sum() / _FINITE_DIFFERENCE_STEP
        return value, gradient

    def _score_covariance(self, log_values: Array) -> Array:
        """Return the covariance between all the scores, with shape (scores, scores)."""
        rungs = np.ix_(self._rung_index, self._rung_index)
        trials = np.ix_(self._trial_index, self._trial_index)
        effect_rungs, residual_rungs = self._rung_covariances(log_values)
        of_settings = self._trial_covariance(log_values)[trials] * effect_rungs[rungs]
        return self._fixed_covariance + of_settings + self._same_trial * residual_rungs[rungs]

    def _main_effect_covariances(self, log_values: Array) -> Array:
        """Return each main effect's covariance, with shape (factors, trials, trials)."""
        return np.exp(log_values[: len(self._factors), None, None]) * self._main_effect_kernels

    def _trial_covariance(self, log_values: Array) -> Array:
        """Return the covariance between trials of the main effects and their products in pairs."""
        main_effects = self._main_effect_covariances(log_values)
        total = main_effects.sum(axis=0)
        return total + np.exp(log_values[-1]) * (total**2 - (main_effects**2).sum(axis=0)) / 2

    def _rung_covariances(self, log_values: Array) -> tuple[Array, Array]:
        """Return the covariance between rungs of the settings' effects, and that of a residual."""
        rung_values = log_values[len(self._factors) : -1]
        log_effect_rate, log_residual_rate, log_residual_variance, *log_growths = rung_values
        amplitude = np.exp(np.cumsum([0, *log_growths]))
        scale = np.outer(amplitude, amplitude)
        distance = np.abs(self._progress[:, None] - self._progress)
        effects = scale * np.exp(-distance * np.exp(log_effect_rate))
        residual = scale * np.exp(log_residual_variance - distance * np.exp(log_residual_rate))
        return effects, residual


def _rbf_kernel(first: Array, second: Array) -> Array:
    return np.exp(-cdist(first, second, "sqeuclidean") / (2 * _LENGTH_SCALE**2))
