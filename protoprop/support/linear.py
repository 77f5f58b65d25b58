"""A linear layer whose large float32 products on a CPU go to oneDNN.

PyTorch gives them to MKL, which takes twice as long on AMD's processors. The oneDNN operator is
private to PyTorch, so it is tried once, and the plain layer is used if it fails.
"""

import platform
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

LEAST_PRODUCTS = 1 << 22  # below this, the call costs more than it saves


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


@cache
def _has_onednn() -> bool:
    """Return whether this PyTorch has the private operator, and it computes what we expect."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    values = torch.arange(6, dtype=torch.float32, device="cpu")
    rows, weight, bias = values.view(2, 3), values.view(3, 2).T, values[:2]
    try:
        return torch.equal(onednn_linear(rows, weight, bias), rows @ weight.T + bias)
    except (AttributeError, RuntimeError, TypeError):
        return False


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return onednn_linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (gradient,), wanted = ctx.saved_tensors, gradients, ctx.needs_input_grad
        flat = gradient.reshape(-1, len(weight))
        return (
            _affine(gradient, weight.T) if wanted[0] else None,
            _affine(flat.T, rows.reshape(len(flat), -1).T) if wanted[1] else None,
            flat.sum(dim=0) if wanted[2] else None,
        )


def _affine(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Affine.apply(rows, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if (
            not torch.compiler.is_compiling()  # nor being exported
            and input.is_cpu
            and input.dtype == torch.float32
            and input.numel() * self.out_features >= LEAST_PRODUCTS
            and not torch.is_autocast_enabled("cpu")
            and _has_onednn()
        ):
            return _affine(input, self.weight, self.bias)
        return super().forward(input)


def use_onednn_linear(network: nn.Module) -> None:
    """Makes a library's plain linear layers ours."""
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
