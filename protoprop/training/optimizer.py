"""One optimisation step: forward, loss, backward and Adam, with no wait for the device."""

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
_WARMUP_STEPS = 3


@cache
def _side_stream() -> torch.cuda.Stream:
    # One for all trials: cuBLAS keeps a workspace for each stream that it has seen.
    return torch.cuda.Stream()


class GraphedStep:
    """A training step as one CUDA graph, which spares a fast GPU the launch of each kernel.

    It calls `step` plainly a few times, so that lazy state exists, then captures and replays it.

    `step` must take tensors of fixed shapes, and never wait for the device. It is passed at each
    call, not kept: a reference cycle would hold a finished trial's GPU memory.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._arguments: list[Tensor] = []

    def __call__(self, step: Callable[[list[Tensor]], None], arguments: list[Tensor]) -> None:
        self._calls += 1
        stream = _side_stream()
        if self._calls <= _WARMUP_STEPS:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step(arguments)
            torch.cuda.current_stream().wait_stream(stream)
            return
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            self._arguments = [argument.clone() for argument in arguments]
            # thread_local: the prefetching threads go on pinning memory meanwhile.
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                step(self._arguments)
        torch._foreach_copy_(self._arguments, arguments)
        self._graph.replay()


class EMA:
    """An exponential moving average of a model's weights and batch statistics.

    With a decay of 0 it holds nothing, and does nothing.

    sums: they start at 0 and are scaled up when used, as Adam's moments are, so that the starting
    weights have no part in the average.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        statistics = [
            buffer
            for module in model.modules()
            if module.training and getattr(module, "track_running_stats", False)
            for buffer in module.buffers()
            if buffer.is_floating_point()
        ]
        trained = [p.detach() for p in model.parameters() if p.requires_grad]
        self._live, self._decay = trained + statistics if decay else [], decay
        self.sums = [torch.zeros_like(tensor) for tensor in self._live]

    def update(self) -> None:
        if self.sums:
            torch._foreach_lerp_(self.sums, self._live, 1 - self._decay)

    def load(self, sums: list[Tensor]) -> None:
        for ours, theirs in zip(self.sums, sums, strict=True):
            ours.copy_(theirs)

    @contextmanager
    def applied(self, steps: int) -> Iterator[None]:
        """The model holds the average meanwhile; in place, as a CUDA graph knows the addresses."""
        if not (self.sums and steps):
            yield
            return
        current = [tensor.clone() for tensor in self._live]
        torch._foreach_copy_(self._live, torch._foreach_div(self.sums, 1 - self._decay**steps))
        try:
            yield
        finally:
            torch._foreach_copy_(self._live, current)


def lr_factor(settings: Settings, step: int, steps: int) -> float:
    if settings.schedule == "constant":
        return 1.0
    warmup = round(settings.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


class Optimizer:
    """Trains `model` on batches of `inputs`, and adds up the losses on the device.

    steps: the length of the whole training, which the schedules span.
    """

    def __init__(self, model: Model, inputs: BackboneInputs, steps: int) -> None:
        self.model, self.inputs, self.steps = model, inputs, steps
        settings, device = model.settings, inputs.device
        on_gpu = device.type == "cuda"
        self.totals: dict[str, Tensor] = {}
        self._dtype = training_dtype(settings.precision, device)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._dtype == torch.float16)
        self._backbone = torch.compile(model.backbone) if settings.compile else model.backbone
        capturable = model.backbone.capturable or (model.backbone.is_frozen and inputs.precomputed)
        self.graph = GraphedStep() if on_gpu and capturable and model.capturable else None
        # A graph has one shape, so an epoch's last, partial batch is trained on without it.
        self._whole_batch = min(settings.batch_size, len(inputs.chosen))

        tuned = [p for p in model.backbone.parameters() if p.requires_grad]
        rest = [p for name, p in model.named_parameters() if not name.startswith("backbone.")]
        groups = [
            # A captured step reads its rate from a tensor.
            {"params": params, "peak": lr, "lr": torch.tensor(lr, device=device)}
            for params, lr in ((rest, settings.lr), (tuned, settings.backbone_lr or settings.lr))
            if params or not (rest or tuned)
        ]
        self.ema = EMA(model, settings.ema_decay)
        self._adam = _ALGORITHMS[settings.optimizer](
            groups, weight_decay=settings.weight_decay, fused=True, capturable=on_gpu
        )

    def step(self, number: int, rows: list[Tensor], labels: Tensor, windows: Tensor) -> None:
        """windows: (batch, 4) from `draw_windows`, or (batch, 0) without augmentation."""
        settings = self.model.settings
        for group in self._adam.param_groups:
            group["lr"].fill_(group["peak"] * lr_factor(settings, number, self.steps))
        self.model.before_step(number, self.steps)
        if self.graph is None or len(labels) < self._whole_batch:
            self._step([labels, windows, *rows])
        else:
            self.graph(self._step, [labels, windows, *rows])

    def _step(self, batch: list[Tensor]) -> None:
        labels, windows, *rows = batch
        self._adam.zero_grad()
        mixed = self._dtype != torch.float32
        with torch.autocast(labels.device.type, self._dtype, mixed, cache_enabled=False):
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
        torch._foreach_add_(list(self.totals.values()), [v.detach() for v in losses.values()])

    def take_totals(self) -> dict[str, float]:
        """The losses summed since the last call. This waits for the device."""
        totals = {name: total.item() for name, total in self.totals.items()}
        for total in self.totals.values():
            total.zero_()
        return totals

    def state_dict(self) -> dict[str, Any]:
        return {
            "adam": self._adam.state_dict()["state"],
            "scaler": self._scaler.state_dict(),
            "average": self.ema.sums,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The groups stay this optimiser's own: the checkpoint may come from another device.
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state["adam"]})
        self.ema.load(state["average"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
