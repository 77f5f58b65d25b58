"""A linear layer that computes large float32 products on a CPU with oneDNN.

PyTorch gives them to MKL, which takes twice as long on AMD's processors. The oneDNN operator is
private to PyTorch, so it is tried once, and the plain layer is used if it fails.
"""

import platform
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

# For a product with fewer scalar multiplications, the call to oneDNN costs more than it saves.
MIN_MULTIPLICATIONS = 1 << 22


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `rows @ weight.T + bias` with PyTorch's private oneDNN operator, with no gradient.

    Args:
        rows: Float32 inputs on the CPU, of shape (..., in_features).
        weight: The weights, of shape (out_features, in_features).
        bias: The bias, of shape (out_features,), or None for none.

    Returns:
        The outputs, of shape (..., out_features).
    """
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


@cache
def _has_onednn() -> bool:
    """Return whether this PyTorch has the private operator, and it computes what we expect."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    values = torch.arange(6, dtype=torch.float32, device="cpu")
    rows = values.view(2, 3)
    weight = values.view(3, 2).T
    bias = values[:2]
    try:
        return torch.equal(onednn_linear(rows, weight, bias), rows @ weight.T + bias)
    except (AttributeError, RuntimeError, TypeError):
        return False


class _Affine(torch.autograd.Function):
    """This gives `onednn_linear` a gradient, whose products also go to oneDNN."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return onednn_linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        (gradient,) = gradients
        needs_gradient = ctx.needs_input_grad
        flat_gradient = gradient.reshape(-1, len(weight))
        rows_gradient = weight_gradient = bias_gradient = None
        if needs_gradient[0]:
            rows_gradient = _affine(gradient, weight.T)
        if needs_gradient[1]:
            flat_rows = rows.reshape(len(flat_gradient), -1)
            weight_gradient = _affine(flat_gradient.T, flat_rows.T)
        if needs_gradient[2]:
            bias_gradient = flat_gradient.sum(dim=0)
        return rows_gradient, weight_gradient, bias_gradient


def _affine(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _Affine.apply(rows, weight, bias)


class Linear(nn.Linear):
    """A `torch.nn.Linear` that uses oneDNN for large float32 inputs on an x86-64 CPU.

    Its arguments and parameters are those of the plain layer, which it falls back to for all
    other inputs, under autocast, and while it is compiled or exported.
    """

    @override
    def forward(self, input: Tensor) -> Tensor:
        if (
            not torch.compiler.is_compiling()  # An export counts as compiling too.
            and input.is_cpu
            and input.dtype == torch.float32
            and input.numel() * self.out_features >= MIN_MULTIPLICATIONS
            and not torch.is_autocast_enabled("cpu")
            and _has_onednn()
        ):
            return _affine(input, self.weight, self.bias)
        return super().forward(input)


def use_onednn_linear(network: nn.Module) -> None:
    """Turn each plain `torch.nn.Linear` in a network into this module's `Linear`, in place.

    Args:
        network: The network, such as one from a library. Its parameters are not touched, nor are
            layers of a subclass of `torch.nn.Linear`.
    """
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
