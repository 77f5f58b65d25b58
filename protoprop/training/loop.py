"""A seeded, resumable training, which advances from one validation to the next."""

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
from protoprop.evaluation.held_out import ScoresByWorld, held_out_scores
from protoprop.evaluation.metrics import Metrics, NaNScoreError
from protoprop.methods.base import TrainingSet
from protoprop.methods.registry import build_model
from protoprop.model.serialisation import serialise, without_backbone
from protoprop.settings import DataConfig, Settings
from protoprop.support.devices import keep_freed_memory, training_device
from protoprop.support.errors import InputError
from protoprop.training.optimizer import Optimizer

CHECKPOINT_FORMAT = 2
_GPU_STEPS_BETWEEN_CHECKS = 50  # Reading the loss makes the host wait for the GPU.
# Validating costs about a third of what training on as many images does, so with this many
# training images for each validation image it stays near a tenth of the whole.
_TRAINED_PER_VALIDATED = 3


class DivergedError(ArithmeticError):
    """The training has diverged: its loss, features or scores are no longer finite."""


@dataclass(frozen=True)
class ValidationResult:
    """The result of one validation, and of the training since the previous one.

    Args:
        epoch: The number of epochs trained so far, which may be fractional.
        metrics: The metrics on the validation images.
        losses: Each loss's mean over the steps since the previous validation.
        seconds: The wall time of those steps and of this validation.
    """

    epoch: float
    metrics: Metrics
    losses: dict[str, float]
    seconds: float


class Trainer:
    """Train one configuration, and validate it at planned epochs.

    Call `advance` until `done`. To resume, make a trainer with the same arguments, and `restore` a
    `checkpoint`. On a CPU, the seed and the thread count decide every bit of the result.

    Making a trainer seeds torch's global generator, builds the model and fills the caches of images
    and features on disk.

    Args:
        settings: The configuration to train.
        dataset: The data set, whose test split is not used.
        data: The data's keys, which give the images' size and framing.
        seed: The seed of the initial weights, the data order and the augmentation.
        rungs: Further epochs at which to validate, so that a scheduler can pause the training.
        device: The device to train on, or None for the default one.

    Attributes:
        plan: The epochs at which it validates, in order.
        validations: The number of those that it has passed.
        step: The number of optimisation steps taken.

    Raises:
        InputError: If there are fewer than two training images, or the model cannot be built.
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
        self.settings = settings
        self.dataset = dataset
        self.data = data
        self.seed = seed
        self.device = device or training_device()
        self.plan = validation_epochs(settings, len(dataset.train), len(dataset.val), rungs)
        if not settings.takes_steps:
            self.plan = self.plan[-1:]  # Every validation would give the same result.
        self.batch_size = min(settings.batch_size, len(dataset.train))
        self.steps_per_epoch, left_over = divmod(len(dataset.train), self.batch_size)
        if not settings.drop_last and left_over > 1:  # HSIC and batch norm need two images.
            self.steps_per_epoch += 1
        self.step = 0
        self.validations = 0
        self._is_prepared = False
        self._scored_step: int | None = None
        self._embeddings: Tensor | None = None

        if self.device.type == "cpu":
            keep_freed_memory()
        torch.manual_seed(seed)
        image_size = data.with_image_size_of(settings).image_size
        self.model = build_model(settings, dataset.vocabulary, image_size).to(self.device)
        if self.model.starts_informed:
            # The untrained model is validated too, so that training cannot leave it worse.
            self.plan.insert(0, 0.0)
        self.train_inputs, self.val_inputs = training_inputs(self.model.backbone, dataset, data)
        self.optimizer = Optimizer(self.model, self.train_inputs, self._step_at(settings.epochs))

    @property
    def done(self) -> bool:
        """Whether the last planned validation has been passed."""
        return self.validations == len(self.plan)

    def advance(self) -> ValidationResult:
        """Train up to the next epoch of `plan`, and validate there.

        Returns:
            The validation's metrics, with the mean losses and the time since the previous one.

        Raises:
            DivergedError: If the loss, the features or the scores are not finite.
        """
        started = time.perf_counter()
        epoch = self.plan[self.validations]
        losses = self.train_to(epoch)
        metrics = self.validate()
        self.validations += 1
        return ValidationResult(epoch, metrics, losses, time.perf_counter() - started)

    def fast_forward(self, validations: int) -> None:
        """Train past planned validations without running them, as when their results are known.

        Args:
            validations: The number of epochs of `plan`, from its start, to have passed. Nothing
                happens if the trainer is that far already.

        Raises:
            DivergedError: If the loss is not finite.
        """
        if validations > self.validations:
            self.train_to(self.plan[validations - 1])
            self.validations = validations

    def train_to(self, epoch: float) -> dict[str, float]:
        """Train up to an epoch, without validating.

        Args:
            epoch: The number of epochs since the start of the training, which may be fractional.

        Returns:
            The means over these steps of "loss" and of each unweighted term, "loss_<name>". It is
            empty if no step was taken.

        Raises:
            DivergedError: If the loss is not finite.
        """
        first_step = self.step
        last_step = self._step_at(epoch)
        self._prepare_model()
        self.model.train()
        while self.step < last_step and self.settings.takes_steps:
            self._train_within_epoch(last_step)
        totals = self.optimizer.take_totals()
        self._check_finite(totals.get("loss", 0.0))
        if last_step <= first_step:
            return {}
        return {name: total / (last_step - first_step) for name, total in totals.items()}

    def validate(self) -> Metrics:
        """Evaluate the model on the validation images, without moving on in `plan`.

        Returns:
            The metrics in the settings' `world`. With an EMA, they are of the averaged weights.

        Raises:
            DivergedError: If the features or the scores are not finite.
        """
        dataset = self.dataset
        world = self.settings.world
        with self._scoring_mode():
            embeddings = self._validation_embeddings()
            self._check_finite(embeddings.sum().item())
            try:
                blocks = scoring.model_score_blocks(self.model, embeddings, world)
                return scoring.metrics_from_blocks(
                    blocks, dataset.vocabulary, dataset.val, world, self.settings.topk
                )
            except NaNScoreError:
                raise DivergedError(f"the scores are not finite at step {self.step}") from None

    def weights(self) -> bytes:
        """Serialise the model for prediction, as `validate` would score it now.

        Returns:
            The content of a safetensors file. It leaves out a backbone that is as it was published.
        """
        with self._scoring_mode():
            return serialise(self.model)

    def validation_scores(self) -> ScoresByWorld:
        """Return the model's scores on the validation images, to calibrate and ensemble with."""
        with self._scoring_mode():
            embeddings = self._validation_embeddings()
            return held_out_scores(
                self.model, embeddings, self.dataset.vocabulary, self.dataset.val
            )

    def checkpoint(self) -> bytes:
        """Serialise all that `restore` needs to resume the training exactly.

        The data order and the augmentation are not stored, as they follow from the seed and step.

        Returns:
            The progress, the trained weights, and the optimizer's and random generators' states.
        """
        on_gpu = self.device.type == "cuda"
        # A new trainer has these already, from the pretrained weights or from the seed.
        frozen_names = {
            name for name, parameter in self.model.named_parameters() if not parameter.requires_grad
        }
        model_state = {
            name: tensor
            for name, tensor in self.model.state_dict().items()
            if name not in frozen_names
        }
        state = {
            "format": CHECKPOINT_FORMAT,
            "step": self.step,
            "validations": self.validations,
            "model": model_state,
            "optimizer": self.optimizer.state_dict(),
            "rng": torch.get_rng_state(),
            "cuda_rng": torch.cuda.get_rng_state(self.device) if on_gpu else None,
        }
        buffer = io.BytesIO()
        torch.save(state, buffer)
        return buffer.getvalue()

    def restore(self, checkpoint: bytes) -> None:
        """Resume from a checkpoint, which also sets the state of torch's global generator.

        Args:
            checkpoint: What `checkpoint` returned for a trainer with the same arguments. That
                trainer may have been on another device.

        Raises:
            InputError: If a later release wrote the checkpoint.
        """
        state = torch.load(io.BytesIO(checkpoint), map_location="cpu", weights_only=True)
        if state["format"] > CHECKPOINT_FORMAT:
            raise InputError("a checkpoint is from a later release. Upgrade protoprop-search.")
        state = upgrade_checkpoint(state)
        self.step = state["step"]
        self.validations = state["validations"]
        self._is_prepared = True
        self._scored_step = None
        model_state = state["model"]
        if self.settings.frozen_backbone:
            model_state = without_backbone(model_state)
        self.model.load_state_dict(self.model.state_dict() | model_state)
        self.optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["rng"])
        if self.device.type == "cuda" and state["cuda_rng"] is not None:
            torch.cuda.set_rng_state(state["cuda_rng"], self.device)

    def _prepare_model(self) -> None:
        """Prepare the model for its first step, unless that is done or a checkpoint holds it."""
        if self._is_prepared:
            return
        self._is_prepared = True
        if self.settings.head_epochs and not self.settings.frozen_backbone:
            self._train_head()
        elif self.settings.trains:
            with torch.no_grad():
                self.model.eval().before_training(self._training_set())

    def _train_head(self) -> None:
        """Start from a head that was trained on the frozen backbone (Kumar et al. 2022).

        A random head's first gradients would distort the pretrained features.
        """
        settings = replace(self.settings.with_frozen_backbone(), epochs=self.settings.head_epochs)
        head_trainer = Trainer(settings, self.dataset, self.data, self.seed, device=self.device)
        head_trainer.train_to(settings.epochs)
        with head_trainer._scoring_mode():
            head_state = without_backbone(head_trainer.model.state_dict())
            self.model.load_state_dict(self.model.state_dict() | head_state)

    @contextmanager
    def _scoring_mode(self) -> Iterator[None]:
        """Hold the model as it would be stored: with its EMA weights, after `before_scoring`."""
        self._prepare_model()
        with self.optimizer.ema.applied(self.step):
            if self._scored_step != self.step:
                self._scored_step = self.step
                self._embeddings = None
                if self.settings.trains:
                    with torch.no_grad():
                        self.model.eval().before_scoring(self._training_set())
            yield

    def _training_set(self) -> TrainingSet:
        labels = torch.from_numpy(self.dataset.train.labels).to(self.device)
        model = self.model
        inputs = self.train_inputs
        return TrainingSet(
            model.targets(labels), lambda: map(model.backbone, inputs.ordered_features())
        )

    def _validation_embeddings(self) -> Tensor:
        """Embed the validation images, once for each step. Call it within `_scoring_mode`."""
        if self._embeddings is None:
            self._embeddings = scoring.embed_batches(self.model, self.val_inputs.ordered_features())
        return self._embeddings

    def _step_at(self, epoch: float) -> int:
        """Convert epochs to steps, of which any positive number of epochs has at least one."""
        return max(1, round(epoch * self.steps_per_epoch)) if epoch else 0

    def _train_within_epoch(self, last_step: int) -> None:
        """Train until `last_step` or the end of the current epoch, whichever comes first."""
        epoch, steps_done = divmod(self.step, self.steps_per_epoch)
        steps = min(last_step - self.step, self.steps_per_epoch - steps_done)
        batch_size = self.batch_size
        # The whole epoch is drawn each time, so that it is the same wherever the training paused.
        rng = np.random.default_rng([self.seed, epoch])
        epoch_order = rng.permutation(len(self.dataset.train))
        order = epoch_order[steps_done * batch_size : (steps_done + steps) * batch_size]
        images = self.train_inputs.images
        aspects = images.aspects[self.train_inputs.image_indices]
        windows = np.empty((len(aspects), 0), dtype=np.float32)
        if self.settings.augmentation != "none":
            windows = draw_windows(self.settings.augmentation, aspects, images.pixels.shape[1], rng)

        labels = self.dataset.train.labels
        label_batches = torch.from_numpy(labels[order]).to(self.device).split(batch_size)
        window_batches = torch.from_numpy(windows[order]).to(self.device).split(batch_size)
        row_batches = self.train_inputs.batches(order, windows[order], batch_size)
        for batch in zip(row_batches, label_batches, window_batches, strict=True):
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
    """Plan a training's validations: every `eval_every` epochs, at each rung, and at the end.

    Without `eval_every`, the interval is the shortest of 1/8, 1/4, 1/2 and 1 epoch that keeps
    validation to about a tenth of the time.

    Args:
        settings: The settings, of which `epochs` and `eval_every` are read.
        train_images: The number of training images.
        val_images: The number of validation images.
        rungs: Further epochs at which to validate. Those beyond the last epoch are ignored.

    Returns:
        The epochs, in increasing order.
    """
    interval = settings.eval_every or _default_validation_interval(train_images, val_images)
    required = [rung for rung in rungs if rung < settings.epochs] + [settings.epochs]
    epochs = set(required)
    for multiple in range(1, math.ceil(settings.epochs / interval)):
        epoch = round(multiple * interval, 9)
        if not any(math.isclose(epoch, required_epoch) for required_epoch in required):
            epochs.add(epoch)
    return sorted(epochs)


def _default_validation_interval(train_images: int, val_images: int) -> float:
    for interval in 0.125, 0.25, 0.5:
        if interval * train_images >= _TRAINED_PER_VALIDATED * val_images:
            return interval
    return 1.0


def training_inputs(
    backbone: Backbone, dataset: Dataset, data: DataConfig
) -> tuple[BackboneInputs, BackboneInputs]:
    """Prepare the sources of training and validation batches, and fill their caches on disk.

    Args:
        backbone: The backbone, on its device. The features of any frozen part are cached.
        dataset: The data set.
        data: The data's keys, which give the images' size and framing.

    Returns:
        The training inputs and the validation inputs. For a method that uses no training images,
        both are the validation inputs.
    """
    settings = backbone.settings
    data = data.with_image_size_of(settings)
    train_view = training_view(data, dataset, settings.augmentation)
    val_view = evaluation_view(data, dataset)
    val_inputs = BackboneInputs(backbone, dataset.val, val_view, data.image_size)
    if not settings.trains:
        return val_inputs, val_inputs
    train_inputs = BackboneInputs(
        backbone, dataset.train, train_view, data.image_size, settings.augmentation
    )
    # Only the training inputs' advice is shown to the user, so it has to cover both.
    train_inputs.uncached_reason = train_inputs.uncached_reason or val_inputs.uncached_reason
    return train_inputs, val_inputs
