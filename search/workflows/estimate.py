"""Estimate a search's time and disk space for `--dry-run`, by timing a few real steps."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from protoprop.data import Dataset, Split
from protoprop.data.images.transforms import evaluation_view, training_view
from protoprop.settings import CACHEABLE_AUGMENTATIONS
from protoprop.support.devices import default_device, device_name
from protoprop.training.loop import validation_epochs
from protoprop.training.probe import measure_cost
from search.cluster import requirements, sizing
from search.cluster.machine import usable_cpus, usable_memory
from search.space import Space
from search.space.grid import count_configurations
from search.space.sections import budget_seconds
from search.state.cost import full_training_cost
from search.state.records import Run, Trial
from search.strategy.plan import forecast_search
from search.strategy.pricing import Pricing

_CPU_BATCH_SIZE = 16
_VALIDATION_COST = 1 / 3  # A validation costs this fraction of training on as many images.
_CHECKPOINT_TO_WEIGHTS = 3  # Adam keeps two more numbers for each weight.


@dataclass(frozen=True)
class TimeEstimate:
    """This is the expected wall time and disk space of a search on this machine.

    Args:
        device: A description of the hardware that the estimate is for.
        training_hours: The time of one full training of the default configuration.
        feature_hours: The time to cache the default configuration's frozen features. That of other
            configurations' features is part of `search_hours`.
        search_hours: The time of the search trials, which share all of `device`.
        finalist_hours: The time of the trainings after them, which share it too.
        run_bytes: The size of the checkpoints and weights that the run keeps.
        cache_bytes: The size of the cached images and features, on each node.
        parallel_trials: How many trials run at a time. On a GPU it is taken to be one.
        trainings: How many full trainings the budget buys.
        portfolio: The portfolio's entries that fit in the budget, each with its hours on a worker.
    """

    device: str
    training_hours: float
    feature_hours: float
    search_hours: float
    finalist_hours: float
    run_bytes: float
    cache_bytes: float
    parallel_trials: int
    trainings: float
    portfolio: list[tuple[Trial, float]]


def estimate(run: Run, dataset: Dataset) -> TimeEstimate:
    """Time a few training steps of the default configuration here, and extrapolate to the search.

    Args:
        run: The search that is planned. It is not changed.
        dataset: Its data, of which only a few images are opened.

    Returns:
        The expected hours and bytes.
    """
    space = run.space
    device = torch.device("cpu") if space.resources.gpus_per_trial == 0 else default_device()
    on_gpu = device.type == "cuda"
    threads, parallel_trials = _threads_and_parallel_trials(space, on_gpu)
    settings = space.settings(space.default_params())
    train_images = len(dataset.train)
    val_images = len(dataset.val)
    test_images = len(dataset.test)

    # Time the steps. Pretrained weights are loaded only for language, so little is downloaded.
    batch_size = min(settings.batch_size, train_images)
    has_cached_features = (
        settings.frozen_backbone and settings.augmentation in CACHEABLE_AUGMENTATIONS
    )
    if not (on_gpu or has_cached_features):
        batch_size = min(batch_size, _CPU_BATCH_SIZE)
    sample = replace(
        dataset,
        train=_repeat_first_images(dataset.train, batch_size),
        val=_repeat_first_images(dataset.val, batch_size),
    )
    previous_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        weights = settings.weights if settings.uses_text_features else "none"
        probe_settings = replace(settings, weights=weights, batch_size=batch_size)
        measured = measure_cost(probe_settings, sample, space.data, device)
    finally:
        torch.set_num_threads(previous_threads)

    # Scale that up to one full training.
    validations = len(validation_epochs(settings, train_images, val_images, run.rungs))
    image_passes = settings.epochs * train_images + _VALIDATION_COST * validations * val_images
    trial_hours = image_passes * measured.seconds_per_epoch / len(sample.train) / 3600
    pricing = Pricing(run)
    default_cost = pricing.estimate(space.default_params())
    feature_hours = (train_images + val_images) * measured.feature_seconds / 3600
    if not settings.takes_steps:  # No step was timed.
        trial_hours = pricing.unit_seconds / 3600

    # Plan the search. A budget in wall time is first converted to full trainings.
    configurations = count_configurations(space, space.run_cap)
    affordable_trainings = None
    if isinstance(space.budget, str):
        worker_hours = parallel_trials * budget_seconds(space.budget) / 3600 - feature_hours
        affordable_trainings = max(worker_hours, trial_hours) / trial_hours
    plan = forecast_search(run, configurations, affordable_trainings)
    search_hours = trial_hours * plan.search
    finalists = plan.final.total

    # A backbone's work goes at the speed of the default's features, and a head's at its training's.
    backbone_hours = trial_hours
    if default_cost.feature_seconds:
        backbone_hours = feature_hours / default_cost.feature_seconds * pricing.unit_seconds
    portfolio = []
    for trial in plan.portfolio:
        is_head = pricing.estimate(trial.params).work == "head"
        training_hours = full_training_cost(trial, space) * (
            trial_hours if is_head else backbone_hours
        )
        entry_hours = training_hours + trial.features * backbone_hours
        portfolio.append((trial, entry_hours))
        # The plan has counted this entry at the speed of the default's training.
        search_hours += entry_hours - trial_hours * (
            full_training_cost(trial, space) + trial.features
        )
    longest_hours = (space.max_hours or math.inf) + trial_hours

    # Add up the disk space. The two further models are the default configuration's and `best/`.
    paused = min(space.checkpoints.paused, configurations) if run.rungs else 0
    stored_models = space.checkpoints.keep + finalists + parallel_trials + 2
    checkpoints = parallel_trials + paused + stored_models / _CHECKPOINT_TO_WEIGHTS
    data = space.data.with_image_size_of(settings)
    train_size = training_view(data, dataset, settings.augmentation).size
    eval_size = evaluation_view(data, dataset).size
    image_bytes = 3 * (train_images * train_size**2 + (val_images + test_images) * eval_size**2)
    bytes_per_train_image, bytes_per_val_image = measured.feature_bytes
    feature_set_bytes = train_images * bytes_per_train_image + val_images * bytes_per_val_image
    feature_sets = 1 + sum(1 for trial in plan.portfolio if trial.features)

    if on_gpu:
        hardware = device_name(device)
    else:
        hardware = (
            f"this CPU, {sizing.counted(parallel_trials, 'trial')} at a time with "
            f"{sizing.counted(threads, 'thread')} each"
        )
    all_images = train_images + val_images + test_images
    return TimeEstimate(
        device=hardware,
        training_hours=trial_hours,
        feature_hours=all_images * measured.feature_seconds / parallel_trials / 3600,
        search_hours=min(max(search_hours / parallel_trials, trial_hours), longest_hours),
        finalist_hours=math.ceil(finalists / parallel_trials) * trial_hours,
        run_bytes=measured.checkpoint_bytes * checkpoints,
        cache_bytes=image_bytes + feature_set_bytes * feature_sets,
        parallel_trials=parallel_trials,
        trainings=affordable_trainings or plan.total,
        portfolio=portfolio,
    )


def _threads_and_parallel_trials(space: Space, on_gpu: bool) -> tuple[int, int]:
    """Return a trial's threads on this machine, as a launch would size it, and how many run."""
    machine = sizing.NodeShape(usable_cpus(), on_gpu, usable_memory())
    memory = requirements.estimate_main_memory(space, on_gpu)
    trial_request = sizing.trial_request(space.resources, [machine], on_gpu, memory)
    parallel_trials = max(1, trial_request.slots(machine))
    if space.resources.concurrency != "auto":
        parallel_trials = min(parallel_trials, space.resources.concurrency)
    return min(trial_request.cpus, usable_cpus()), parallel_trials


def _repeat_first_images(split: Split, count: int) -> Split:
    """Return a split of `count` rows that repeat the first few images, so few are decoded."""
    first = split.select(split.name, np.arange(len(split)) < _CPU_BATCH_SIZE)
    first = replace(first, selected_from=None)
    rows = np.arange(count) % len(first)
    files = tuple(first.files[row] for row in rows)
    labels = first.labels[rows]
    return Split(
        first.name, first.root, files, labels, first.candidate, selected_from=(first, rows)
    )
