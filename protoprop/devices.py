"""Which device and which precision."""

import torch

from protoprop.config import Settings


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def training_dtype(settings: Settings, device: torch.device) -> torch.dtype:
    """The backbone's precision in training. Heads, losses and evaluation are always float32."""
    if settings.precision != "auto":
        return getattr(torch, settings.precision)
    if device.type != "cuda":
        return torch.float32
    major, _ = torch.cuda.get_device_capability(device)
    return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
