"""Gaussian process regression with an RBF kernel and a length scale for each parameter."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_solve, cholesky, lapack
from scipy.optimize import minimize

Array = NDArray[np.float64]

# These are log-normal priors, as (median, standard deviation of the log). Points lie in a unit
# cube, whose diagonal grows as the root of the dimension, and so does the median length scale.
_LENGTH_SCALE_PRIOR = 0.3, 1.0
_SIGNAL_PRIOR = 1.0, 1.0
_NOISE_PRIOR = 0.1, 1.0
# A fitted hyperparameter stays within this many standard deviations of its prior's median.
_MAX_DEVIATIONS = 4
_MAX_ITERATIONS = 25


@dataclass(frozen=True)
class Kernel:
    """An RBF kernel with observation noise.

    Args:
        scales: The length scale of each input column, with shape (columns,).
        signal: The prior variance of the function.
        noise: The variance of an observation around the function.
    """

    scales: Array
    signal: float
    noise: float

    @classmethod
    def fit(cls, x: Array, y: Array, column_axes: NDArray[np.int64]) -> "Kernel":
        """Fit the hyperparameters to observations, by maximising their posterior probability.

        Args:
            x: The inputs, from 0 to 1, with shape (points, columns).
            y: The targets, with shape (points,). They should have about mean 0 and variance 1.
            column_axes: For each column, the index of the parameter that it belongs to. The columns
                of one parameter share a length scale.

        Returns:
            The fitted kernel.
        """
        axis_count = column_axes.max() + 1
        median_scale, scale_deviation = _LENGTH_SCALE_PRIOR
        scale_priors = [(median_scale * axis_count**0.5, scale_deviation)] * axis_count
        priors = np.array([*scale_priors, _SIGNAL_PRIOR, _NOISE_PRIOR])
        prior_mean = np.log(priors[:, 0])
        prior_deviation = priors[:, 1]

        # `log_values` has the log of each length scale, and then of the signal and of the noise.
        def to_kernel(log_values: Array) -> "Kernel":
            signal, noise = np.exp(log_values[-2:])
            return cls(np.exp(log_values[column_axes]), signal, noise)

        def negative_log_posterior(log_values: Array) -> tuple[float, Array]:
            value, by_column, by_variance = to_kernel(log_values)._negative_log_likelihood(x, y)
            z_scores = (log_values - prior_mean) / prior_deviation
            gradient = np.append(np.bincount(column_axes, by_column), by_variance)
            return value + z_scores @ z_scores / 2, gradient + z_scores / prior_deviation

        reach = _MAX_DEVIATIONS * prior_deviation
        bounds = np.column_stack([prior_mean - reach, prior_mean + reach])
        options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-4}
        result = minimize(
            negative_log_posterior, prior_mean, jac=True, bounds=bounds, options=options
        )
        return to_kernel(result.x)

    def covariance(self, first: Array, second: Array) -> Array:
        """Return the covariance of the function's values at two sets of points, without the noise.

        Args:
            first: The first points, with shape (m, columns).
            second: The second points, with shape (n, columns).

        Returns:
            The covariances, with shape (m, n).
        """
        a = first / self.scales
        b = second / self.scales
        # This expands log(signal) - |a - b|² / 2, so that one matrix product does most of the work.
        exponent = a @ b.T
        exponent -= (a * a).sum(axis=1)[:, None] / 2 - np.log(self.signal)
        exponent -= (b * b).sum(axis=1) / 2
        return np.exp(exponent, out=exponent)

    def _negative_log_likelihood(self, x: Array, y: Array) -> tuple[float, Array, list[float]]:
        """Return the negative log marginal likelihood, and its gradients.

        The first gradient is by the log of each column's length scale, and the second by the logs
        of the signal and of the noise.
        """
        covariance = self.covariance(x, x)
        factor = cholesky(covariance + self.noise * np.eye(len(x)), lower=True, check_finite=False)
        inverse_factor = lapack.dtrtri(factor, lower=True)[0]
        inverse = inverse_factor.T @ inverse_factor
        weights = inverse @ y
        # This is twice the gradient by the covariance matrix.
        slope = inverse - np.outer(weights, weights)
        weighted_slope = slope * covariance
        z = x / self.scales
        by_column = weighted_slope.sum(axis=1) @ z**2 - (z * (weighted_slope @ z)).sum(axis=0)
        value = y @ weights / 2 + np.log(factor.diagonal()).sum()
        return value, by_column, [weighted_slope.sum() / 2, self.noise * slope.trace() / 2]


class Posterior:
    """A Gaussian process with a prior mean of zero, conditioned on observations.

    Args:
        kernel: The kernel, which may have been fitted to other observations.
        x: The inputs, with shape (points, columns).
        y: The targets, with shape (points,).
    """

    def __init__(self, kernel: Kernel, x: Array, y: Array) -> None:
        covariance = kernel.covariance(x, x) + kernel.noise * np.eye(len(x))
        factor = cholesky(covariance, lower=True, check_finite=False)
        self._kernel = kernel
        self._x = x
        self._weights = cho_solve((factor, True), y, check_finite=False)
        # Single precision is ample for a deviation, and halves the cost of a proposal.
        self._inverse_factor = lapack.dtrtri(factor, lower=True)[0].astype(np.float32)

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Predict the function at some points.

        Args:
            points: The inputs, with shape (points, columns).

        Returns:
            The mean and the standard deviation without the noise, each with shape (points,).
        """
        cross = self._kernel.covariance(self._x, points)
        # The floor keeps out subnormal numbers, which are slow to multiply.
        explained = self._inverse_factor @ np.maximum(cross, 1e-12, dtype=np.float32)
        variance = self._kernel.signal - np.einsum("ij,ij->j", explained, explained)
        return self._weights @ cross, np.sqrt(variance.clip(min=0))
