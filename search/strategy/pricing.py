"""What a configuration should cost, worked out from its settings alone.

The estimates are seconds on one core of a 2024 server CPU, and are right to within a factor of
two. A budget in trainings uses only their ratios, and one in wall time corrects them as it goes.
"""

from dataclasses import dataclass
from typing import Literal

from protoprop.backbones import CACHING
from protoprop.settings import CACHEABLE, Settings
from search.space import Params
from search.state.records import Run, Trial

# For a pass of one image of 224 px through a backbone, for each of its parameters.
_PASS_SECONDS, _PASS_SIDE = 3.2e-9, 224
# For one training image of one epoch of a head, and for one of a head that is solved.
_HEAD_SECONDS, _LINEAR_HEAD_SECONDS, _SOLVE_SECONDS = 6e-4, 1.2e-4, 1e-3
# In passes: a training step of a whole backbone, and one that tunes a part of it.
_WHOLE_STEP, _PART_STEP = 3.0, 2.0
# A measured latency is often this many times below the estimate, which so rules out only the rest.
_LATENCY_DOUBT = 2.0
# The settings that decide what a backbone costs.
COSTLY = *CACHING, "head_epochs"

# The kinds of work, whose speeds differ from one machine to another in their own ways.
WorkKind = Literal["features", "head", "backbone"]


@dataclass(frozen=True)
class CostEstimate:
    """What one configuration costs on some images.

    Args:
        work: What its training mostly is.
        epoch_seconds: For one epoch.
        feature_seconds: For the frozen backbone's features, which all its users share.
        feature_set: Names those features; None if it caches none.
        latency_ms: Of its backbone.
        size_mb: Of its backbone.
    """

    work: WorkKind
    epoch_seconds: float
    feature_seconds: float
    feature_set: object
    latency_ms: float
    size_mb: float


class Pricing:
    """Prices the configurations of one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._estimates: dict[object, CostEstimate] = {}
        self._by_number: dict[int, CostEstimate] = {}
        self._default = self.estimate(run.space.default_params())
        self.unit_work = self._default.work
        self.unit_seconds = self._default.epoch_seconds * run.space.prior("epochs")

    def estimate(self, params: Params, sample: int | None = None) -> CostEstimate:
        """Return the cost on all the images, or on a sample with that many for training."""
        key = *params.items(), sample
        if key not in self._estimates:
            self._estimates[key] = self._estimate(self._run.space.settings(params), sample)
        return self._estimates[key]

    def of(self, trial: Trial) -> CostEstimate:
        """Return the cost of a trial, which need not be one of the run's yet."""
        trials, number = self._run.trials, trial.number
        if number >= len(trials) or trials[number] is not trial:
            return self.estimate(trial.params, trial.sample)
        if number not in self._by_number:
            self._by_number[number] = self.estimate(trial.params, trial.sample)
        return self._by_number[number]

    def is_paid_for(self, estimate: CostEstimate) -> bool:
        """Return whether its features need no computing beyond what a trial has begun."""
        return estimate.feature_set is None or any(
            self.of(trial).feature_set == estimate.feature_set
            for trial in self._run.trials
            if not trial.origin and (trial.active or trial.evaluations)
        )

    def priced(self, trial: Trial) -> Trial:
        """Set the trial's `rate` and `features`. The default configuration's features are free."""
        estimate = self.of(trial)
        trial.rate = estimate.epoch_seconds / self._default.epoch_seconds
        if estimate.feature_set != self._default.feature_set and not self.is_paid_for(estimate):
            trial.features = estimate.feature_seconds / self.unit_seconds
        return trial

    def could_be_delivered(self, params: Params) -> bool:
        """Return False if its backbone alone is sure to break the limits on the final model."""
        limits, estimate = self._run.space.limits, self.estimate(params)
        slow = limits.latency_ms and estimate.latency_ms > _LATENCY_DOUBT * limits.latency_ms
        return not (slow or (limits.size_mb and estimate.size_mb > 1.1 * limits.size_mb))

    def _estimate(self, settings: Settings, sample: int | None) -> CostEstimate:
        train, val = self._run.images
        if sample:
            train, val = min(sample, train), min(sample // 2, val)
        size = self._run.backbone_sizes.get(settings.backbone, 0)
        side = self._run.space.data.sized_for(settings).image_size
        one_pass = size * _PASS_SECONDS * (side / _PASS_SIDE) ** 2
        head = _LINEAR_HEAD_SECONDS if settings.method.linear_head else _HEAD_SECONDS
        if not settings.takes_steps:
            head = _SOLVE_SECONDS / settings.epochs
        usage = 1000 * one_pass, 4 * size / 1e6
        if settings.frozen_backbone and settings.augmentation in CACHEABLE:
            images = val + train * settings.trains * (1 + (settings.augmentation == "flip"))
            frozen = settings.with_frozen_backbone()
            shape = [getattr(frozen, name) for name in CACHING if name != "image_size"]
            name = *shape, side, settings.augmentation, sample
            return CostEstimate("head", train * head, images * one_pass, name, *usage)
        passes = _PART_STEP if settings.tunes_part or settings.freeze != "none" else _WHOLE_STEP
        passes = 1 if settings.frozen_backbone else passes
        return CostEstimate("backbone", train * (head + passes * one_pass), 0, None, *usage)
