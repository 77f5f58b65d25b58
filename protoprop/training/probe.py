"""Measure what training a configuration costs on this machine, from a few real steps."""

import time
from dataclasses import dataclass, replace

import torch

from protoprop.backbones.inputs import BackboneInputs
from protoprop.data.dataset import Dataset
from protoprop.evaluation.loop import embed_batches
from protoprop.settings import DataConfig, Settings
from protoprop.training.loop import Trainer


@dataclass(frozen=True)
class TrainingCost:
    """The time, memory and disk space that training one configuration takes.

    Args:
        peak_bytes: The GPU memory that PyTorch reserved, without the CUDA context's. It is 0 on a
            CPU.
        seconds_per_epoch: The wall time of an epoch of the data set that was measured, without
            validation.
        checkpoint_bytes: The size of a checkpoint.
        feature_bytes: The size of the cached features of one training image, and of one validation
            image. Each is 0 if none are cached.
        feature_seconds: The time to compute one image's cached features, or 0 if none are cached.
    """

    peak_bytes: int
    seconds_per_epoch: float
    checkpoint_bytes: int
    feature_bytes: tuple[int, int]
    feature_seconds: float


def measure_cost(
    settings: Settings, dataset: Dataset, data: DataConfig, device: torch.device | None = None
) -> TrainingCost:
    """Train a configuration for a few steps, and measure its cost.

    Like any `Trainer`, this seeds torch's generator and fills the data set's caches on disk.

    Args:
        settings: The configuration.
        dataset: The data set, usually a small sample of the real one.
        data: The data's keys, which give the images' size and framing.
        device: The device to measure on, or None for the default one.

    Returns:
        The cost, with the time extrapolated to an epoch of `dataset`.
    """
    # The learning rate changes no cost, and a configuration that would diverge must be measurable.
    trainer = Trainer(replace(settings, lr=1e-8, backbone_lr=None), dataset, data, device=device)
    on_gpu = trainer.device.type == "cuda"
    has_quick_steps = (
        trainer.train_inputs.fully_cached and not settings.method.trains_through_text_tower
    )
    warmup_steps, timed_steps = (5, 20) if on_gpu or has_quick_steps else (1, 2)
    total_steps = warmup_steps + timed_steps
    trainer.optimizer.steps = max(trainer.optimizer.steps, total_steps + 1)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()

    trainer.train_to(warmup_steps / trainer.steps_per_epoch)
    started = time.perf_counter()
    trainer.train_to(total_steps / trainer.steps_per_epoch)
    seconds_per_epoch = (time.perf_counter() - started) / timed_steps * trainer.steps_per_epoch

    peak_bytes = 0
    if on_gpu:
        if not settings.drop_last:
            # A partial batch runs beside the captured step, and cannot use that step's memory.
            graph = trainer.optimizer.graph
            trainer.optimizer.graph = None
            trainer.train_to((total_steps + 1) / trainer.steps_per_epoch)
            trainer.optimizer.graph = graph
        embed_batches(
            trainer.model, trainer.val_inputs.ordered_features()
        )  # Validation takes memory too.
        peak_bytes = torch.cuda.max_memory_reserved()

    feature_seconds = _feature_seconds(trainer.train_inputs)
    return TrainingCost(
        peak_bytes=peak_bytes,
        seconds_per_epoch=seconds_per_epoch,
        checkpoint_bytes=len(trainer.checkpoint()),
        feature_bytes=(trainer.train_inputs.feature_bytes, trainer.val_inputs.feature_bytes),
        feature_seconds=feature_seconds,
    )


def _feature_seconds(inputs: BackboneInputs) -> float:
    """Return the time to compute one image's cached features, or 0 if none are cached."""
    if not inputs.precomputed:
        return 0.0
    images = torch.zeros(8, 3, inputs.image_size, inputs.image_size, device=inputs.device)
    started = time.perf_counter()
    inputs.backbone.fixed_features(images)[0].sum().item()  # `item` waits for the device.
    return (time.perf_counter() - started) / len(images)
