"""What a configuration costs on this machine, from a few real steps."""

import time
from dataclasses import dataclass, replace

import torch

from protoprop.data.dataset import Dataset
from protoprop.evaluation.loop import embed
from protoprop.settings import DataConfig, Settings
from protoprop.training.loop import Trainer


@dataclass(frozen=True)
class Probe:
    """peak_bytes: GPU memory that PyTorch reserved, without its context's; 0 on a CPU.

    feature_bytes: of cached features, for one training image and for one validation image.
    feature_seconds: to compute those of one image.
    """

    peak_bytes: int
    seconds_per_epoch: float
    checkpoint_bytes: int
    feature_bytes: tuple[int, int]
    feature_seconds: float


def probe(
    settings: Settings, dataset: Dataset, data: DataConfig, device: torch.device | None = None
) -> Probe:
    # The rate changes no cost, and a configuration that would diverge must be measurable too.
    trainer = Trainer(replace(settings, lr=1e-8, backbone_lr=None), dataset, data, device=device)
    on_gpu = trainer.device.type == "cuda"
    quick = trainer.train_inputs.ready and not settings.method.trains_through_text_tower
    warm, timed = (5, 20) if on_gpu or quick else (1, 2)
    trainer.optimizer.steps = max(trainer.optimizer.steps, warm + timed + 1)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    trainer.train_to(warm / trainer.steps_per_epoch)
    started = time.perf_counter()
    trainer.train_to((warm + timed) / trainer.steps_per_epoch)
    seconds = (time.perf_counter() - started) / timed * trainer.steps_per_epoch
    if on_gpu and not settings.drop_last:
        # A partial batch runs beside the captured step, and cannot use that one's memory.
        graph, trainer.optimizer.graph = trainer.optimizer.graph, None
        trainer.train_to((warm + timed + 1) / trainer.steps_per_epoch)
        trainer.optimizer.graph = graph
    if on_gpu:
        embed(trainer.model, trainer.val_inputs.in_order())
    peak = torch.cuda.max_memory_reserved() if on_gpu else 0
    features = trainer.train_inputs.feature_bytes, trainer.val_inputs.feature_bytes
    inputs, feature_seconds = trainer.train_inputs, 0.0
    if inputs.precomputed:
        images = torch.zeros(8, 3, inputs.image_size, inputs.image_size, device=trainer.device)
        started = time.perf_counter()
        inputs.backbone.fixed_features(images)[0].sum().item()
        feature_seconds = (time.perf_counter() - started) / len(images)
    return Probe(peak, seconds, len(trainer.checkpoint()), features, feature_seconds)
