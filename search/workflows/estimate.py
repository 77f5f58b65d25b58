"""`--dry-run`'s guess at a search's hours and disk, from a few real steps on this machine."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from protoprop.data import Dataset, Split
from protoprop.data.images.transforms import evaluation_view, training_view
from protoprop.settings import CACHEABLE
from protoprop.support.devices import default_device, device_name
from protoprop.training.loop import validation_epochs
from protoprop.training.probe import probe
from search.cluster import requirements, sizing
from search.cluster.machine import usable_cpus, usable_memory
from search.space import Space
from search.space.grid import size
from search.space.sections import seconds
from search.state.cost import price
from search.state.records import Run, Trial
from search.strategy.plan import first_plan
from search.strategy.pricing import Pricing

_CPU_BATCH = 16
_VALIDATION_COST = 1 / 3  # of a training step on as many images
_CHECKPOINT_TO_WEIGHTS = 3  # Adam keeps two more numbers for each weight


@dataclass(frozen=True)
class TimeEstimate:
    """training_hours: of one trial. The search's and the finalists' are on all of `device`.

    at_once: how many trials that runs at a time. On a GPU it is taken to be one.
    feature_hours: for the default configuration's features; the others' are in the search's.
    trainings: what the budget buys. portfolio: the entries that fit, each with its hours.
    """

    device: str
    training_hours: float
    feature_hours: float
    search_hours: float
    finalist_hours: float
    run_bytes: float
    cache_bytes: float
    at_once: int
    trainings: float
    portfolio: list[tuple[Trial, float]]


def estimate(run: Run, dataset: Dataset) -> TimeEstimate:
    space = run.space
    device = torch.device("cpu") if space.resources.gpus_per_trial == 0 else default_device()
    threads, at_once = _share(space, on_gpu=device.type == "cuda")
    settings = space.settings(space.default_params())
    quick = device.type == "cuda" or (
        settings.frozen_backbone and settings.augmentation in CACHEABLE
    )
    batch = min(
        settings.batch_size if quick else _CPU_BATCH, settings.batch_size, len(dataset.train)
    )
    # A few images, and weights only for language: little is downloaded or decoded.
    sample = replace(dataset, train=_first(dataset.train, batch), val=_first(dataset.val, batch))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        small = replace(
            settings, weights=settings.weights if settings.uses_text else "none", batch_size=batch
        )
        cost = probe(small, sample, space.data, device)
    finally:
        torch.set_num_threads(before)

    train, val = len(dataset.train), len(dataset.val)
    validations = len(validation_epochs(settings, train, val, run.rungs))
    images = settings.epochs * train + _VALIDATION_COST * validations * val
    trial_hours = images * cost.seconds_per_epoch / len(sample.train) / 3600
    pricing = Pricing(run)
    default = pricing.estimate(space.default_params())
    feature_hours = (train + val) * cost.feature_seconds / 3600
    if not settings.takes_steps:  # so no step was timed
        trial_hours = pricing.unit_seconds / 3600
    count, budget, bought = size(space, space.run_cap), space.budget, None
    if isinstance(budget, str):
        bought = max(at_once * seconds(budget) / 3600 - feature_hours, trial_hours) / trial_hours
    plan = first_plan(run, count, bought)
    search_hours, finalists = trial_hours * plan.search, plan.final.total
    # A backbone's work goes at the speed of the default's features, and a head's at its training's.
    backbone_hours = trial_hours
    if default.feature_seconds:
        backbone_hours = feature_hours / default.feature_seconds * pricing.unit_seconds
    portfolio = []
    for trial in plan.portfolio:
        is_head = pricing.estimate(trial.params).work == "head"
        training = price(trial, space) * (trial_hours if is_head else backbone_hours)
        portfolio.append((trial, hours := training + trial.features * backbone_hours))
        search_hours += hours - trial_hours * (price(trial, space) + trial.features)
    paused = min(space.checkpoints.paused, count) if run.rungs else 0

    models = space.checkpoints.keep + finalists + at_once + 2  # and the priors', and best/
    data = space.data.sized_for(settings)
    views = (
        (train, training_view(data, dataset, settings.augmentation)),
        (val + len(dataset.test), evaluation_view(data, dataset)),
    )
    features = train * cost.feature_bytes[0] + val * cost.feature_bytes[1]
    features *= 1 + sum(bool(trial.features) for trial in plan.portfolio)
    cores = f"{sizing.counted(at_once, 'trial')} at a time with {sizing.counted(threads, 'thread')}"
    return TimeEstimate(
        device_name(device) if device.type == "cuda" else f"this CPU, {cores} each",
        trial_hours,
        (train + val + len(dataset.test)) * cost.feature_seconds / at_once / 3600,
        min(max(search_hours / at_once, trial_hours), (space.max_hours or math.inf) + trial_hours),
        math.ceil(finalists / at_once) * trial_hours,
        cost.checkpoint_bytes * (at_once + paused + models / _CHECKPOINT_TO_WEIGHTS),
        sum(3 * count * view.size**2 for count, view in views) + features,
        at_once,
        bought or plan.total,
        portfolio,
    )


def _share(space: Space, on_gpu: bool) -> tuple[int, int]:
    """A trial's threads on this machine, as a launch would size it, and how many run at once."""
    machine = sizing.NodeShape(usable_cpus(), on_gpu, usable_memory())
    memory = requirements.main_memory(space, on_gpu)
    request = sizing.request(space.resources, [machine], on_gpu, memory)
    room, limit = max(1, request.slots(machine)), space.resources.concurrency
    return min(request.cpus, usable_cpus()), room if limit == "auto" else min(room, limit)


def _first(split: Split, count: int) -> Split:
    """So many rows, which repeat its first few images."""
    few = replace(split.select(split.name, np.arange(len(split)) < _CPU_BATCH), within=None)
    rows = np.arange(count) % len(few)
    files = tuple(few.files[row] for row in rows)
    return Split(few.name, few.root, files, few.labels[rows], few.candidate, within=(few, rows))
