"""An attention function with which transformers' image networks train quicker on a CPU.

In bfloat16, PyTorch's fused kernel and its gradient take three to five times as long as two plain
matrix products (torch 2.14 on an AMD Zen 5, with 65 to 257 tokens). Without a gradient, the kernel
is kept: it is nearly as quick, and rounds less.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

_NAME = "protoprop"


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Attend from every token to every other. The inputs are (batch, heads, tokens, width)."""
    is_kernel_slow = query.is_cpu and query.dtype == torch.bfloat16 and query.requires_grad
    if not is_kernel_slow or options.get("dropout"):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    scaling = options.get("scaling") or query.shape[-1] ** -0.5
    weights = (scaling * query @ key.transpose(2, 3)).softmax(dim=-1)
    return (weights @ value).transpose(1, 2).contiguous(), None


def use_quick_attention(network: Any) -> None:
    """Make a network attend by plain matrix products wherever they are quicker, in place.

    Args:
        network: A vision transformer from transformers whose attention has no mask or bias.
    """
    AttentionInterface.register(_NAME, _attend)
    network.set_attn_implementation(_NAME)
