"""Estimate the size and latency of a possible ensemble, and check them against a run's limits."""

import math
import statistics
from collections.abc import Sequence

from protoprop.model.assembly import TrainedModel
from protoprop.model.latency import Latency
from protoprop.model.serialisation import left_out_digest
from search.state.records import Run
from search.strategy.pricing import CostEstimate, Pricing

# With no limit on the size, a further member joins only while the model stays below this.
_DEFAULT_SIZE_MB = 750
# After a model has broken a limit, the estimates must stay this much further below it.
_SAFETY_FACTOR = 0.95


class LimitChecker:
    """This predicts whether an ensemble would keep the limits on size and latency.

    It starts from each backbone's estimated size and time, and `learn` corrects those with the
    measurements of each model that is built. Latencies are for one image on one CPU thread.

    Args:
        run: The search, whose space has the limits and whose trials trained the models.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._pricing = Pricing(run)
        self._limits = run.space.limits
        # The estimates must keep these two, which `learn` may lower below the user's limits.
        self._target_ms = self._limits.latency_ms or math.inf
        self._target_mb = self._limits.size_mb
        self._measured_ms: dict[object, float] = {}
        # This holds each backbone's measured time divided by its estimate, by its name.
        self._time_ratios: dict[str, float] = {}
        self._head_ms = 0.0
        self._backbone_digests: dict[TrainedModel, str | None] = {}

    def latency_ms(self, models: Sequence[TrainedModel]) -> float:
        """Estimate an ensemble's latency, in which a shared pass through a backbone counts once.

        Args:
            models: The members.

        Returns:
            The time in milliseconds.
        """
        return self._all_backbones_ms(models) + self._head_ms * len(models)

    def size_mb(self, models: Sequence[TrainedModel]) -> float:
        """Estimate the size of an ensemble's file, in which a shared backbone counts once.

        Args:
            models: The members.

        Returns:
            The size in millions of bytes.
        """
        frozen_mb = {}
        for model in models:
            if model not in self._backbone_digests:
                self._backbone_digests[model] = left_out_digest(model.weights)
            digest = self._backbone_digests[model]
            if digest:
                frozen_mb[digest] = self._estimate(model).size_mb
        return sum(frozen_mb.values()) + sum(len(model.weights) for model in models) / 1e6

    def fits(self, models: Sequence[TrainedModel]) -> bool:
        """Return whether an ensemble is expected to keep the limits.

        Args:
            models: The members. If there are several and the run does not limit the size, they
                must still fit in 750 MB.

        Returns:
            True if both its estimated latency and its estimated size are allowed.
        """
        max_mb = self._target_mb or (_DEFAULT_SIZE_MB if len(models) > 1 else math.inf)
        return self.latency_ms(models) <= self._target_ms and self.size_mb(models) <= max_mb

    def excess(self, latency_ms: float, size_mb: float) -> float:
        """Return the factor by which a latency and a size exceed the run's limits.

        Args:
            latency_ms: A time in milliseconds.
            size_mb: A size in millions of bytes.

        Returns:
            The larger of their ratios to their limits. It is 1 or less if they keep both.
        """
        latency_ratio = latency_ms / (self._limits.latency_ms or math.inf)
        size_ratio = size_mb / (self._limits.size_mb or math.inf)
        return max(latency_ratio, size_ratio)

    def learn(self, models: Sequence[TrainedModel], latency: Latency, size_mb: float) -> None:
        """Correct later estimates with the measurements of a model that was built.

        If the model broke a limit, `fits` becomes stricter too.

        Args:
            models: The model's members.
            latency: Its measured times.
            size_mb: The size of its weights, in millions of bytes.
        """
        for model, measured_ms in zip(models, latency.backbone_ms, strict=True):
            self._measured_ms[self._pass_key(model)] = measured_ms
            estimated_ms = self._estimate(model).latency_ms
            if estimated_ms:
                backbone = model.member.recipe.settings.backbone
                self._time_ratios[backbone] = measured_ms / estimated_ms
        self._head_ms = max(latency.total_ms - self._all_backbones_ms(models), 0) / len(models)
        if latency.total_ms > (self._limits.latency_ms or math.inf):
            self._target_ms *= _SAFETY_FACTOR
        if self._target_mb and size_mb > (self._limits.size_mb or math.inf):
            self._target_mb = min(self._target_mb, _SAFETY_FACTOR * self.size_mb(models))

    def _all_backbones_ms(self, models: Sequence[TrainedModel]) -> float:
        ms_by_pass = {self._pass_key(model): self._backbone_ms(model) for model in models}
        return sum(ms_by_pass.values())

    def _backbone_ms(self, model: TrainedModel) -> float:
        """Return the backbone's measured time, or else its estimate scaled by the others' error."""
        key = self._pass_key(model)
        if key in self._measured_ms:
            return self._measured_ms[key]
        median_ratio = statistics.median(self._time_ratios.values() or [1.0])
        ratio = self._time_ratios.get(model.member.recipe.settings.backbone, median_ratio)
        return ratio * self._estimate(model).latency_ms

    def _pass_key(self, model: TrainedModel) -> object:
        """Return a key that is the same for all models that share one pass through a backbone."""
        if model.member.recipe.settings.weights != "none":
            feature_set = self._estimate(model).feature_set
            if feature_set:
                return feature_set
        return model.member.trial

    def _estimate(self, model: TrainedModel) -> CostEstimate:
        assert model.member.trial is not None
        return self._pricing.estimate(self._run.trials[model.member.trial].params)
