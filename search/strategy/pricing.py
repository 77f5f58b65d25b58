"""Estimates of what a configuration costs, worked out from its settings alone.

The estimates are seconds on one core of a 2024 server CPU, and are right to within a factor of
two. A budget in trainings uses only their ratios, and one in wall time corrects them as it goes.
"""

from dataclasses import dataclass
from typing import Literal

from protoprop.backbones import FEATURE_CACHE_SETTINGS
from protoprop.settings import CACHEABLE_AUGMENTATIONS, Settings
from search.space import Params
from search.state.records import Run, Trial

# A backbone's forward pass takes this long for each of its parameters, on one image of this size.
_PASS_SECONDS_PER_PARAMETER = 3.2e-9
_REFERENCE_IMAGE_SIZE = 224
# A head takes this long for each training image and epoch.
_HEAD_SECONDS = 6e-4
_LINEAR_HEAD_SECONDS = 1.2e-4
# A head that is solved in closed form takes this long for each training image, in all.
_CLOSED_FORM_SECONDS = 1e-3
# A training step takes as long as this many passes, if it tunes the whole backbone or a part of it.
_FULL_TUNING_PASSES = 3.0
_PARTIAL_TUNING_PASSES = 2.5
# A measured latency is often this many times below the estimate, so a limit allows for that.
_LATENCY_TOLERANCE = 2.0
# These settings decide what a backbone costs.
BACKBONE_COST_SETTINGS = *FEATURE_CACHE_SETTINGS, "head_epochs"

# The kinds of work are computing features, training a head on them, and training through a
# backbone. Their speeds differ from one machine to another, each in its own way.
WorkKind = Literal["features", "head", "backbone"]


@dataclass(frozen=True)
class CostEstimate:
    """The estimated cost of one configuration, on all the images or on a sample.

    Args:
        work: "head" if it trains on cached features, and "backbone" if each step runs the backbone.
        epoch_seconds: The time of one epoch.
        feature_seconds: The time to compute the frozen backbone's features, which is spent once for
            all the trials that share them. It is 0 if the configuration caches none.
        feature_set: A hashable key that names those features, or None if it caches none.
        latency_ms: The time that its backbone takes for one image.
        size_mb: The size of its backbone's weights, in millions of bytes.
    """

    work: WorkKind
    epoch_seconds: float
    feature_seconds: float
    feature_set: object
    latency_ms: float
    size_mb: float


class Pricing:
    """Estimates the cost of one run's configurations, and caches the estimates.

    Args:
        run: The run, which gives the space, the numbers of images and the backbones' sizes.

    Attributes:
        unit_work: The kind of work that training the default configuration is.
        unit_seconds: The estimated time of the budget's unit, which is one full training of the
            default configuration without computing its features.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._by_configuration: dict[object, CostEstimate] = {}
        self._by_trial_number: dict[int, CostEstimate] = {}
        self._default = self.estimate(run.space.default_params())
        self.unit_work = self._default.work
        self.unit_seconds = self._default.epoch_seconds * run.space.prior("epochs")

    def estimate(self, params: Params, sample: int | None = None) -> CostEstimate:
        """Estimate the cost of a configuration.

        Args:
            params: The configuration.
            sample: The number of training images of a probe, or None for all the images.

        Returns:
            The estimate, which is not corrected for this machine's speed.
        """
        key = *params.items(), sample
        if key not in self._by_configuration:
            settings = self._run.space.settings(params)
            self._by_configuration[key] = self._compute_estimate(settings, sample)
        return self._by_configuration[key]

    def estimate_trial(self, trial: Trial) -> CostEstimate:
        """Estimate the cost of a trial's configuration, on the images that the trial uses.

        Args:
            trial: The trial, which need not have been added to the run yet.

        Returns:
            The same as `estimate`, but faster for a trial of the run.
        """
        trials, number = self._run.trials, trial.number
        if number >= len(trials) or trials[number] is not trial:
            return self.estimate(trial.params, trial.sample)
        if number not in self._by_trial_number:
            self._by_trial_number[number] = self.estimate(trial.params, trial.sample)
        return self._by_trial_number[number]

    def are_features_paid_for(self, estimate: CostEstimate) -> bool:
        """Return whether a configuration can be trained without paying for new features.

        Args:
            estimate: The configuration's estimate.

        Returns:
            True if it caches no features, or if a trial of this run that is active or has a score
            uses the same ones. Results that a warm start carried over do not count.
        """
        return estimate.feature_set is None or any(
            self.estimate_trial(trial).feature_set == estimate.feature_set
            for trial in self._run.trials
            if not trial.origin and (trial.active or trial.evaluations)
        )

    def assign_price(self, trial: Trial) -> Trial:
        """Set a new trial's `rate` and `features` in place, by which the budget charges it.

        The first trial that uses a backbone's features pays for them. Those of the default
        configuration are free.

        Args:
            trial: The trial, before it is added to the run.

        Returns:
            The same trial.
        """
        estimate = self.estimate_trial(trial)
        trial.rate = estimate.epoch_seconds / self._default.epoch_seconds
        has_default_features = estimate.feature_set == self._default.feature_set
        if not has_default_features and not self.are_features_paid_for(estimate):
            trial.features = estimate.feature_seconds / self.unit_seconds
        return trial

    def may_meet_limits(self, params: Params) -> bool:
        """Return whether a configuration might meet the space's `limits` on the final model.

        Args:
            params: The configuration.

        Returns:
            False only if its backbone alone is sure to be too slow or too large.
        """
        limits = self._run.space.limits
        estimate = self.estimate(params)
        if limits.latency_ms and estimate.latency_ms > _LATENCY_TOLERANCE * limits.latency_ms:
            return False
        return not (limits.size_mb and estimate.size_mb > 1.1 * limits.size_mb)

    def _compute_estimate(self, settings: Settings, sample: int | None) -> CostEstimate:
        train_images, val_images = self._run.images
        if sample:
            train_images = min(sample, train_images)
            val_images = min(sample // 2, val_images)
        parameter_count = self._run.backbone_sizes.get(settings.backbone, 0)
        image_size = self._run.space.data.with_image_size_of(settings).image_size
        relative_area = (image_size / _REFERENCE_IMAGE_SIZE) ** 2
        pass_seconds = parameter_count * _PASS_SECONDS_PER_PARAMETER * relative_area
        head_seconds = _LINEAR_HEAD_SECONDS if settings.method.linear_head else _HEAD_SECONDS
        if not settings.takes_steps:
            head_seconds = _CLOSED_FORM_SECONDS / settings.epochs
        latency_ms = 1000 * pass_seconds
        size_mb = 4 * parameter_count / 1e6

        if settings.frozen_backbone and settings.augmentation in CACHEABLE_AUGMENTATIONS:
            cached_images = val_images
            if settings.trains:
                views = 2 if settings.augmentation == "flip" else 1
                cached_images += train_images * views
            frozen = settings.with_frozen_backbone()
            backbone_key = [
                getattr(frozen, name) for name in FEATURE_CACHE_SETTINGS if name != "image_size"
            ]
            return CostEstimate(
                work="head",
                epoch_seconds=train_images * head_seconds,
                feature_seconds=cached_images * pass_seconds,
                feature_set=(*backbone_key, image_size, settings.augmentation, sample),
                latency_ms=latency_ms,
                size_mb=size_mb,
            )

        if settings.frozen_backbone:
            passes = 1.0
        elif settings.tunes_part_of_backbone or settings.freeze != "none":
            passes = _PARTIAL_TUNING_PASSES
        else:
            passes = _FULL_TUNING_PASSES
        return CostEstimate(
            work="backbone",
            epoch_seconds=train_images * (head_seconds + passes * pass_seconds),
            feature_seconds=0,
            feature_set=None,
            latency_ms=latency_ms,
            size_mb=size_mb,
        )
