"""One optimisation step: forward, loss, backward and Adam, with no wait for the device."""

import math
from typing import Any

import torch
from torch import Tensor

from protoprop.backbones.inputs import Inputs
from protoprop.methods.base import Model
from protoprop.settings import Settings
from protoprop.support.devices import training_dtype
from protoprop.training.average import Average
from protoprop.training.cuda_graph import GraphedStep

_ALGORITHMS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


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

    def __init__(self, model: Model, inputs: Inputs, steps: int) -> None:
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
        self.average = Average(model, settings.ema_decay)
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
        self.average.update()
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
            "average": self.average.sums,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The groups stay this optimiser's own: the checkpoint may come from another device.
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state["adam"]})
        self.average.load(state.get("average", []))
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
