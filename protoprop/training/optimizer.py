"""An optimisation step runs forward, loss, backward and Adam, and never waits for the device."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from protoprop.backbones.inputs import BackboneInputs
from protoprop.methods.base import Model
from protoprop.settings import Settings
from protoprop.support.devices import training_dtype

_ALGORITHMS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
_STEPS_BEFORE_CAPTURE = 3


@cache
def _side_stream() -> torch.cuda.Stream:
    # All trials share one stream, as cuBLAS keeps a workspace for each stream that it has seen.
    return torch.cuda.Stream()


class GraphedStep:
    """Run a training step as one CUDA graph, which spares a fast GPU the launch of each kernel.

    The first few calls run the step plainly, so that its lazily created state exists. The next call
    captures it, and from then on the graph is replayed.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._arguments: list[Tensor] = []

    def __call__(self, step: Callable[[list[Tensor]], None], arguments: list[Tensor]) -> None:
        """Take one step.

        Args:
            step: The same function at every call, which must never wait for the device. It is not
                kept, as a reference cycle would hold a finished trial's GPU memory.
            arguments: Its tensors, which must have the same shapes at every call.
        """
        self._calls += 1
        stream = _side_stream()
        if self._calls <= _STEPS_BEFORE_CAPTURE:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step(arguments)
            torch.cuda.current_stream().wait_stream(stream)
            return
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            self._arguments = [argument.clone() for argument in arguments]
            # The mode is thread_local, as the prefetching threads go on pinning memory meanwhile.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                step(self._arguments)
        torch._foreach_copy_(self._arguments, arguments)
        self._graph.replay()


class EMA:
    """An exponential moving average of a model's trained weights and batch statistics.

    Args:
        model: The model, in training mode. The statistics of its frozen modules are left out.
        decay: The weight of the old average at each update. With 0, it holds and does nothing.

    Attributes:
        sums: The running averages. They start at 0 and are scaled up when used, as Adam's moments
            are, so that the starting weights have no part in the average.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        statistics = [
            buffer
            for module in model.modules()
            if module.training and getattr(module, "track_running_stats", False)
            for buffer in module.buffers()
            if buffer.is_floating_point()
        ]
        trained = [
            parameter.detach() for parameter in model.parameters() if parameter.requires_grad
        ]
        self._model_tensors = trained + statistics if decay else []
        self._decay = decay
        self.sums = [torch.zeros_like(tensor) for tensor in self._model_tensors]

    def update(self) -> None:
        """Move the average toward the model's current values, once after each step."""
        if self.sums:
            torch._foreach_lerp_(self.sums, self._model_tensors, 1 - self._decay)

    def load(self, sums: list[Tensor]) -> None:
        """Restore the average from a checkpoint.

        Args:
            sums: The saved `sums`, which are copied in place.
        """
        for tensor, saved in zip(self.sums, sums, strict=True):
            tensor.copy_(saved)

    @contextmanager
    def applied(self, steps: int) -> Iterator[None]:
        """Give the model the averaged values within the context, and its own values back after it.

        The values are copied in place, as a CUDA graph relies on the tensors' addresses.

        Args:
            steps: The number of updates so far, for the bias correction. With 0, nothing changes.
        """
        if not (self.sums and steps):
            yield
            return
        current = [tensor.clone() for tensor in self._model_tensors]
        torch._foreach_copy_(
            self._model_tensors, torch._foreach_div(self.sums, 1 - self._decay**steps)
        )
        try:
            yield
        finally:
            torch._foreach_copy_(self._model_tensors, current)


def lr_factor(settings: Settings, step: int, steps: int) -> float:
    """Return the fraction of the peak learning rate that a step uses.

    Args:
        settings: The settings, of which `schedule` and `warmup` are read.
        step: The step's number, from 0.
        steps: The number of steps in the whole training.

    Returns:
        1 on the constant schedule. On the cosine schedule, it rises linearly to 1 during the
        warm-up, and then falls toward 0.
    """
    if settings.schedule == "constant":
        return 1.0
    warmup_steps = round(settings.warmup * steps)
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return (1 + math.cos(math.pi * (step - warmup_steps) / (steps - warmup_steps))) / 2


class Optimizer:
    """Take a model's training steps, with the schedule, precision and EMA that its settings give.

    Args:
        model: The model to train, on its device.
        inputs: The source of the training batches.
        steps: The number of steps in the whole training, which the schedules span.

    Attributes:
        totals: Each loss's sum since the last `take_totals`, on the device.
        ema: The moving average of the weights.
        graph: The step as a CUDA graph, or None on a CPU or if the model cannot be captured.
    """

    def __init__(self, model: Model, inputs: BackboneInputs, steps: int) -> None:
        self.model = model
        self.inputs = inputs
        self.steps = steps
        settings = model.settings
        device = inputs.device
        on_gpu = device.type == "cuda"
        self.totals: dict[str, Tensor] = {}
        self._dtype = training_dtype(settings.precision, device)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)
        self._backbone = torch.compile(model.backbone) if settings.compile else model.backbone
        capturable = model.backbone.capturable or (model.backbone.is_frozen and inputs.precomputed)
        self.graph = GraphedStep() if on_gpu and capturable and model.capturable else None
        # A graph has one shape, so an epoch's last, partial batch is trained on without it.
        self._full_batch_size = min(settings.batch_size, len(inputs.image_indices))

        backbone_parameters = [
            parameter for parameter in model.backbone.parameters() if parameter.requires_grad
        ]
        head_parameters = [
            parameter
            for name, parameter in model.named_parameters()
            if not name.startswith("backbone.")
        ]
        # Adam needs a group even for a model that has nothing to train.
        has_no_parameters = not (head_parameters or backbone_parameters)
        groups = []
        for parameters, peak_lr in (
            (head_parameters, settings.lr),
            (backbone_parameters, settings.backbone_lr or settings.lr),
        ):
            if parameters or has_no_parameters:
                # A captured step reads its learning rate from a tensor.
                lr = torch.tensor(peak_lr, device=device)
                groups.append({"params": parameters, "peak": peak_lr, "lr": lr})
        self.ema = EMA(model, settings.ema_decay)
        self._adam = _ALGORITHMS[settings.optimizer](
            groups, weight_decay=settings.weight_decay, fused=True, capturable=on_gpu
        )

    def step(self, number: int, rows: list[Tensor], labels: Tensor, windows: Tensor) -> None:
        """Train on one batch, and add its losses to `totals`.

        Args:
            number: The step's number, from 0, which decides the learning rate.
            rows: A batch of pixels or cached features, from `BackboneInputs.batches`.
            labels: The batch's rows of the training split's labels.
            windows: The augmentation: (batch, 4) from `draw_windows`, or (batch, 0) for none.
        """
        settings = self.model.settings
        for group in self._adam.param_groups:
            group["lr"].fill_(group["peak"] * lr_factor(settings, number, self.steps))
        self.model.before_step(number, self.steps)
        if self.graph is None or len(labels) < self._full_batch_size:
            self._step([labels, windows, *rows])
        else:
            self.graph(self._step, [labels, windows, *rows])

    def _step(self, batch: list[Tensor]) -> None:
        """Run the part of a step that a CUDA graph can capture."""
        labels, windows, *rows = batch
        self._adam.zero_grad()
        is_mixed = self._dtype != torch.float32
        with torch.autocast(labels.device.type, self._dtype, enabled=is_mixed, cache_enabled=False):
            features = self._backbone(
                self.inputs.features(rows, windows if windows.numel() else None)
            )
        losses = self.model.objective(features, labels)
        self._scaler.scale(losses["loss"]).backward()
        self._scaler.step(self._adam)
        self._scaler.update()
        self.ema.update()
        if not self.totals:
            self.totals = {name: torch.zeros_like(loss) for name, loss in losses.items()}
        torch._foreach_add_(list(self.totals.values()), [loss.detach() for loss in losses.values()])

    def take_totals(self) -> dict[str, float]:
        """Return each loss's sum since the last call, and reset it. This waits for the device."""
        totals = {name: total.item() for name, total in self.totals.items()}
        for total in self.totals.values():
            total.zero_()
        return totals

    def state_dict(self) -> dict[str, Any]:
        """Return the states of Adam, the gradient scaler and the EMA, for a checkpoint."""
        return {
            "adam": self._adam.state_dict()["state"],
            "scaler": self._scaler.state_dict(),
            "average": self.ema.sums,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the states of Adam, the gradient scaler and the EMA.

        Args:
            state: A result of `state_dict`, possibly from another device.
        """
        # The parameter groups stay this optimizer's own, as they depend on the device.
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state["adam"]})
        self.ema.load(state["average"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
