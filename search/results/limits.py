"""What a set of trainings would cost to use as one model, and whether the limits allow that."""

import math
import statistics
from collections.abc import Sequence

from protoprop.model.assembly import Trained
from protoprop.model.latency import Latency
from protoprop.model.serialisation import left_out_digest
from search.state.records import Run
from search.strategy.pricing import CostEstimate, Pricing

# With no limit on the size, a further member joins only while the model stays below this.
_DEFAULT_SIZE_MB = 750
# After a model has broken a limit, the estimates must stay this much further below it.
_CAUTION = 0.95


class LimitChecker:
    """Starts from each backbone's estimated size and time, and learns from each built model."""

    def __init__(self, run: Run) -> None:
        self._run, self._pricing = run, Pricing(run)
        self._limits = limits = run.space.limits
        self._most_ms, self._most_mb = limits.latency_ms or math.inf, limits.size_mb
        self._measured: dict[object, float] = {}
        self._ratios: dict[str, float] = {}  # of a network's measured time to its estimate
        self._head_ms = 0.0
        self._digests: dict[Trained, str | None] = {}

    def latency_ms(self, models: Sequence[Trained]) -> float:
        """Return the expected time of these models together."""
        passes = {self._pass(model): self._backbone_ms(model) for model in models}
        return sum(passes.values()) + self._head_ms * len(models)

    def size_mb(self, models: Sequence[Trained]) -> float:
        """Return the expected size of these models' file."""
        for model in models:
            if model not in self._digests:
                self._digests[model] = left_out_digest(model.weights)
        frozen = {self._digests[m]: self._estimate(m).size_mb for m in models if self._digests[m]}
        return sum(frozen.values()) + sum(len(model.weights) for model in models) / 1e6

    def fits(self, models: Sequence[Trained]) -> bool:
        """Return whether these models are expected to keep the limits."""
        most_mb = self._most_mb or (_DEFAULT_SIZE_MB if len(models) > 1 else math.inf)
        return self.latency_ms(models) <= self._most_ms and self.size_mb(models) <= most_mb

    def excess(self, latency_ms: float, size_mb: float) -> float:
        """Return by what factor these figures exceed the limits; 1 or less if they keep them."""
        limits = self._limits
        return max(
            latency_ms / (limits.latency_ms or math.inf), size_mb / (limits.size_mb or math.inf)
        )

    def learn(self, models: Sequence[Trained], latency: Latency, size_mb: float) -> None:
        """Take in the measurements of a model with these members."""
        for model, ms in zip(models, latency.backbone_ms, strict=True):
            self._measured[self._pass(model)] = ms
            if estimated := self._estimate(model).latency_ms:
                self._ratios[model.member.recipe.settings.backbone] = ms / estimated
        passes = {self._pass(model): self._backbone_ms(model) for model in models}
        self._head_ms = max(latency.total_ms - sum(passes.values()), 0) / len(models)
        if latency.total_ms > (self._limits.latency_ms or math.inf):
            self._most_ms *= _CAUTION
        if self._most_mb and size_mb > (self._limits.size_mb or math.inf):
            self._most_mb = min(self._most_mb, _CAUTION * self.size_mb(models))

    def _backbone_ms(self, model: Trained) -> float:
        if (key := self._pass(model)) in self._measured:
            return self._measured[key]
        usual = statistics.median(self._ratios.values() or [1.0])
        ratio = self._ratios.get(model.member.recipe.settings.backbone, usual)
        return ratio * self._estimate(model).latency_ms

    def _pass(self, model: Trained) -> object:
        """Return what is the same for all models that share one pass through a backbone."""
        is_pretrained = model.member.recipe.settings.weights != "none"
        return (is_pretrained and self._estimate(model).feature_set) or model.member.trial

    def _estimate(self, model: Trained) -> CostEstimate:
        assert model.member.trial is not None
        return self._pricing.estimate(self._run.trials[model.member.trial].params)
