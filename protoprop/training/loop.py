"""A seeded, resumable training, advanced from one validation to the next."""

import io
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from protoprop.backbones.base import Backbone
from protoprop.backbones.inputs import BackboneInputs
from protoprop.compat import upgrade_checkpoint
from protoprop.data.dataset import Dataset
from protoprop.data.images.transforms import draw_windows, evaluation_view, training_view
from protoprop.evaluation import loop as scoring
from protoprop.evaluation.held_out import Scores, held_out_scores
from protoprop.evaluation.metrics import Metrics, NaNScoreError
from protoprop.methods.base import TrainingSet
from protoprop.methods.registry import build_model
from protoprop.model.serialisation import serialise, without_backbone
from protoprop.settings import DataConfig, Settings
from protoprop.support.devices import keep_freed_memory, training_device
from protoprop.support.errors import InputError
from protoprop.training.optimizer import Optimizer

CHECKPOINT_FORMAT = 2
_GPU_STEPS_BETWEEN_CHECKS = 50  # looking at the loss makes the host wait for the GPU
# Validating costs about a third of what training on as many images does, so with this many
# training images for each validation image it stays near a tenth of the whole.
_TRAINED_PER_VALIDATED = 3


class DivergedError(ArithmeticError):
    """The loss or the scores are no longer finite."""


@dataclass(frozen=True)
class ValidationResult:
    """losses and seconds cover the training since the previous validation."""

    epoch: float
    metrics: Metrics
    losses: dict[str, float]
    seconds: float


class Trainer:
    """Trains one configuration. On a CPU, the seed and thread count decide every bit of it.

    plan: the epochs at which it validates, among them the `rungs`.
    validations: how many of those are behind it.
    """

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        data: DataConfig,
        seed: int = 0,
        rungs: Sequence[float] = (),
        device: torch.device | None = None,
    ) -> None:
        if len(dataset.train) < 2:
            raise InputError(f"{dataset.name}: training needs two images or more. Add some.")
        self.settings, self.dataset, self.data, self.seed = settings, dataset, data, seed
        self.device = device or training_device()
        self.plan = validation_epochs(settings, len(dataset.train), len(dataset.val), rungs)
        self.plan = self.plan if settings.takes_steps else self.plan[-1:]
        self.batch_size = min(settings.batch_size, len(dataset.train))
        self.steps_per_epoch, left_over = divmod(len(dataset.train), self.batch_size)
        if not settings.drop_last and left_over > 1:  # HSIC and batch norm need two images
            self.steps_per_epoch += 1
        self.step = self.validations = 0
        self._has_begun = False
        self._scored_step: int | None = None
        self._embeddings: Tensor | None = None

        if self.device.type == "cpu":
            keep_freed_memory()
        torch.manual_seed(seed)
        size = data.sized_for(settings).image_size
        self.model = build_model(settings, dataset.vocabulary, size).to(self.device)
        if self.model.starts_informed:  # so that training cannot leave it worse than it began
            self.plan.insert(0, 0.0)
        self.train_inputs, self.val_inputs = training_inputs(self.model.backbone, dataset, data)
        self.optimizer = Optimizer(self.model, self.train_inputs, self._step_at(settings.epochs))

    @property
    def done(self) -> bool:
        return self.validations == len(self.plan)

    def advance(self) -> ValidationResult:
        """Trains up to the next point of the plan, and validates there."""
        started, epoch = time.perf_counter(), self.plan[self.validations]
        losses = self.train_to(epoch)
        metrics = self.validate()
        self.validations += 1
        return ValidationResult(epoch, metrics, losses, time.perf_counter() - started)

    def skip(self, validations: int) -> None:
        """Trains on, without validating, until that many points of the plan are behind."""
        if validations > self.validations:
            self.train_to(self.plan[validations - 1])
            self.validations = validations

    def train_to(self, epoch: float) -> dict[str, float]:
        """Returns the mean losses on the way."""
        first, last = self.step, self._step_at(epoch)
        self._begin()
        self.model.train()
        while self.step < last and self.settings.takes_steps:
            self._train_within_epoch(last)
        totals = self.optimizer.take_totals()
        self._check_finite(totals.get("loss", 0.0))
        return {name: total / (last - first) for name, total in totals.items() if last > first}

    def validate(self) -> Metrics:
        dataset, world, topk = self.dataset, self.settings.world, self.settings.topk
        with self._scoring():
            embeddings = self._validation_embeddings()
            self._check_finite(embeddings.sum().item())
            try:
                blocks = scoring.score_blocks(self.model, embeddings, world)
                return scoring.measure(blocks, dataset.vocabulary, dataset.val, world, topk)
            except NaNScoreError:
                raise DivergedError(f"the scores are not finite at step {self.step}") from None

    def weights(self) -> bytes:
        """The model as a safetensors file, without a backbone that is as it was published."""
        with self._scoring():
            return serialise(self.model)

    def held_out(self) -> Scores:
        """Its scores on the validation images."""
        with self._scoring():
            embeddings = self._validation_embeddings()
            return held_out_scores(
                self.model, embeddings, self.dataset.vocabulary, self.dataset.val
            )

    def checkpoint(self) -> bytes:
        """All that `restore` needs. Data order and augmentation follow from seed and step."""
        on_gpu = self.device.type == "cuda"
        # A new trainer has these already, from the pretrained weights or from the seed.
        frozen = {name for name, p in self.model.named_parameters() if not p.requires_grad}
        state = {
            "format": CHECKPOINT_FORMAT,
            "step": self.step,
            "validations": self.validations,
            "model": {k: v for k, v in self.model.state_dict().items() if k not in frozen},
            "optimizer": self.optimizer.state_dict(),
            "rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state(self.device) if on_gpu else None,
        }
        torch.save(state, buffer := io.BytesIO())
        return buffer.getvalue()

    def restore(self, checkpoint: bytes) -> None:
        state = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
        if state["format"] > CHECKPOINT_FORMAT:
            raise InputError("a checkpoint is from a later release. Upgrade protoprop-search.")
        state = upgrade_checkpoint(state)
        self.step, self.validations = state["step"], state["validations"]
        self._has_begun, self._scored_step = True, None
        stored = (
            without_backbone(state["model"]) if self.settings.frozen_backbone else state["model"]
        )
        self.model.load_state_dict(self.model.state_dict() | stored)
        self.optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["rng"])
        if self.device.type == "cuda" and state["cuda_rng"] is not None:
            torch.cuda.set_rng_state(state["cuda_rng"], self.device)

    def _begin(self) -> None:
        """Prepare the model for its first step, unless a checkpoint holds it prepared."""
        if self._has_begun:
            return
        self._has_begun = True
        if self.settings.head_epochs and not self.settings.frozen_backbone:
            self._train_head()
        elif self.settings.trains:
            with torch.no_grad():
                self.model.eval().before_training(self._training_set())

    def _train_head(self) -> None:
        """Start from a head that was trained on the frozen backbone (Kumar et al. 2022).

        A random head's first gradients would distort the pretrained features.
        """
        settings = self.settings
        frozen = replace(settings.with_frozen_backbone(), epochs=settings.head_epochs)
        head = Trainer(frozen, self.dataset, self.data, self.seed, device=self.device)
        head.train_to(frozen.epochs)
        with head._scoring():
            trained = without_backbone(head.model.state_dict())
            self.model.load_state_dict(self.model.state_dict() | trained)

    @contextmanager
    def _scoring(self) -> Iterator[None]:
        """Meanwhile the model is as it would be stored: averaged, and with its solved parts."""
        self._begin()
        with self.optimizer.ema.applied(self.step):
            if self._scored_step != self.step:
                self._scored_step, self._embeddings = self.step, None
                if self.settings.trains:
                    with torch.no_grad():
                        self.model.eval().before_scoring(self._training_set())
            yield

    def _training_set(self) -> TrainingSet:
        labels = torch.from_numpy(self.dataset.train.labels).to(self.device)
        model, inputs = self.model, self.train_inputs
        return TrainingSet(model.targets(labels), lambda: map(model.backbone, inputs.in_order()))

    def _validation_embeddings(self) -> Tensor:
        if self._embeddings is None:
            self._embeddings = scoring.embed(self.model, self.val_inputs.in_order())
        return self._embeddings

    def _step_at(self, epoch: float) -> int:
        return max(1, round(epoch * self.steps_per_epoch)) if epoch else 0

    def _train_within_epoch(self, last: int) -> None:
        epoch, done = divmod(self.step, self.steps_per_epoch)
        size, steps = self.batch_size, min(last - self.step, self.steps_per_epoch - done)
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(len(self.dataset.train))[done * size : (done + steps) * size]
        images, kind = self.train_inputs.images, self.settings.augmentation
        aspects = images.aspects[self.train_inputs.chosen]
        windows = np.empty((len(aspects), 0), dtype=np.float32)
        if kind != "none":
            windows = draw_windows(kind, aspects, images.pixels.shape[1], rng)

        columns = (self.dataset.train.labels, windows)
        on_device = [torch.from_numpy(c[order]).to(self.device).split(size) for c in columns]
        rows = self.train_inputs.batches(order, windows[order], size)
        for batch in zip(rows, *on_device, strict=True):
            self.optimizer.step(self.step, *batch)
            self.step += 1
            if self.device.type == "cpu" or self.step % _GPU_STEPS_BETWEEN_CHECKS == 0:
                self._check_finite(self.optimizer.totals["loss"].item())

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise DivergedError(f"the loss or the features are not finite at step {self.step}")


def validation_epochs(
    settings: Settings, train_images: int, val_images: int, rungs: Sequence[float] = ()
) -> list[float]:
    """Every `eval_every` epochs, at each rung, and at the end."""
    interval = settings.eval_every or next(
        (f for f in (0.125, 0.25, 0.5) if f * train_images >= _TRAINED_PER_VALIDATED * val_images),
        1.0,
    )
    fixed = [rung for rung in rungs if rung < settings.epochs] + [settings.epochs]
    regular = [round(k * interval, 9) for k in range(1, math.ceil(settings.epochs / interval))]
    apart = [epoch for epoch in regular if not any(math.isclose(epoch, f) for f in fixed)]
    return sorted({*fixed, *apart})


def training_inputs(
    backbone: Backbone, dataset: Dataset, data: DataConfig
) -> tuple[BackboneInputs, BackboneInputs]:
    """For training and for validation. The first call with a frozen part fills the cache."""
    settings = backbone.settings
    data, augmentation = data.sized_for(settings), settings.augmentation
    view, size = training_view(data, dataset, augmentation), data.image_size
    for_validation = BackboneInputs(backbone, dataset.val, evaluation_view(data, dataset), size)
    if not settings.trains:
        return for_validation, for_validation
    for_training = BackboneInputs(backbone, dataset.train, view, size, augmentation)
    for_training.uncached = for_training.uncached or for_validation.uncached
    return for_training, for_validation
