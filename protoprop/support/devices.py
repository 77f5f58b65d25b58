"""Which device and which precision."""

import ctypes
import os
import platform
import re
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from protoprop.support.errors import InputError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_DRIVERS = {"12": 525, "13": 580}  # CUDA's major version -> the oldest driver that runs it
_NO_GPU = "", "-1", "none", "nodevfiles"


@cache
def keep_freed_memory() -> None:
    """Stops glibc from handing each step's activations back to the system, only to fault them in
    again at the next step. With a small network on a CPU, that is a good part of the time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def default_device() -> torch.device:
    """For using a model, which a CPU does soon enough: an unusable GPU is only a warning."""
    if problem := gpu_problem():
        warnings.warn(problem, stacklevel=1)
    return torch.device("cuda" if torch.cuda.is_available() and not problem else "cpu")


def training_device() -> torch.device:
    if problem := gpu_problem():
        raise InputError(problem)
    return default_device()


def gpu_problem(devices: Path = Path("/dev")) -> str | None:
    """Why this process cannot use the NVIDIA GPU that it was given, and what to do about it."""
    build, cuda = f"torch {torch.__version__}", torch.version.cuda
    other = "another build of torch (https://pytorch.org/get-started/locally)"
    if torch.cuda.is_available():
        # Of the GPU that torch would use. A trial sees only its own.
        if not cuda or has_kernels(torch.cuda.get_arch_list(), torch.cuda.get_device_capability()):
            return None
        cause = f"{build} has no kernels for the {torch.cuda.get_device_name()}. Install {other}"
    elif not _was_given_gpu(devices):
        return None
    elif cuda:
        driver = _DRIVERS.get(cuda.partition(".")[0], "of its time")
        cause = (
            f"{build} needs NVIDIA's driver {driver} or later, with its libcuda.so on the library "
            f"path. Check that with nvidia-smi, and update the driver or install {other}"
        )
    else:
        cause = f"{build} is built without CUDA. Install {other}"
    return f"this machine's GPU cannot be used: {cause}. For the CPU, set CUDA_VISIBLE_DEVICES=''."


def has_kernels(architectures: list[str], capability: tuple[int, int]) -> bool:
    """Machine code (sm_86) runs on later GPUs of its generation, and PTX (compute_86) on all."""
    found = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    return not found or any(
        (int(major), int(minor)) <= capability and (kind != "sm" or int(major) == capability[0])
        for kind, major, minor in found
    )


def _was_given_gpu(devices: Path) -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().lower() in _NO_GPU:
        return False
    for node in devices.glob("nvidia[0-9]*"):
        # SLURM and containers may show a GPU that they do not let us open.
        with suppress(OSError), node.open("rb"):
            return True
    return False


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def training_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The backbone's precision in training. Heads, losses and evaluation are always float32."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32
    major, _ = torch.cuda.get_device_capability(device)
    return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32


@cache
def cpu_has_bfloat16() -> bool | None:
    """None where the system does not say."""
    if not (info := Path("/proc/cpuinfo")).exists():
        return None
    return bool(re.search(r"\b(avx512_|amx_)?bf16\b", info.read_text()))


def precision_advice(precision: str) -> str | None:
    """For a training on this CPU. `auto` never picks bfloat16 there, as it changes the results."""
    if precision == "auto" and cpu_has_bfloat16():
        return "This CPU has bfloat16 instructions: --set precision=bfloat16 uses them."
    if precision == "bfloat16" and cpu_has_bfloat16() is False:
        return "This CPU has no bfloat16 instructions, so precision: float32 would be faster."
    return None
