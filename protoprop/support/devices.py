"""The choice of a device and a precision, and the diagnosis of a GPU that cannot be used."""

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

# These are the numbers of two parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_OLDEST_DRIVER_BY_CUDA_MAJOR = {"12": 525, "13": 580}
# These values of CUDA_VISIBLE_DEVICES hide every GPU.
_NO_GPU = "", "-1", "none", "nodevfiles"


@cache
def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory for reuse, for the rest of this process's life.

    Otherwise it hands each step's activations back to the system, only to fault them in again at
    the next step. With a small network on a CPU, that takes a good part of the time. With another
    C library, this does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def default_device() -> torch.device:
    """Choose the device for inference.

    A CPU is fast enough for that, so a GPU that is present but unusable gives only a warning.

    Returns:
        The GPU if there is a usable one, or else the CPU.
    """
    problem = gpu_problem()
    if problem:
        warnings.warn(problem, stacklevel=1)
    return torch.device("cuda" if torch.cuda.is_available() and not problem else "cpu")


def training_device() -> torch.device:
    """Choose the device for training.

    Returns:
        The GPU if this process was given one, or else the CPU.

    Raises:
        InputError: If it was given a GPU that it cannot use.
    """
    problem = gpu_problem()
    if problem:
        raise InputError(problem)
    return default_device()


def gpu_problem(devices: Path = Path("/dev")) -> str | None:
    """Explain why this process cannot use the NVIDIA GPU that it was given.

    Args:
        devices: The folder of the system's device files.

    Returns:
        A message with the cause and the remedy. It is None if the GPU works, or there is none.
    """
    build = f"torch {torch.__version__}"
    cuda_version = torch.version.cuda
    other_build = "another build of torch (https://pytorch.org/get-started/locally)"
    if torch.cuda.is_available():
        if not cuda_version:
            return None
        # Only the GPU that torch would use is checked, as a trial sees only its own.
        if has_kernels(torch.cuda.get_arch_list(), torch.cuda.get_device_capability()):
            return None
        gpu_name = torch.cuda.get_device_name()
        cause = f"{build} has no kernels for the {gpu_name}. Install {other_build}"
    elif not _was_given_gpu(devices):
        return None
    elif cuda_version:
        driver = _OLDEST_DRIVER_BY_CUDA_MAJOR.get(cuda_version.partition(".")[0], "of its time")
        cause = (
            f"{build} needs NVIDIA's driver {driver} or later, with its libcuda.so on the library "
            f"path. Check that with nvidia-smi, and update the driver or install {other_build}"
        )
    else:
        cause = f"{build} is built without CUDA. Install {other_build}"
    return f"this machine's GPU cannot be used: {cause}. For the CPU, set CUDA_VISIBLE_DEVICES=''."


def has_kernels(architectures: list[str], capability: tuple[int, int]) -> bool:
    """Check whether a build of PyTorch has CUDA kernels that run on a GPU.

    Machine code (`sm_86`) also runs on later GPUs of the same major version, and PTX
    (`compute_86`) on all later GPUs.

    Args:
        architectures: The build's targets, from `torch.cuda.get_arch_list`.
        capability: The GPU's compute capability, as (major, minor).

    Returns:
        True if some target runs on the GPU, or if the list has no target in a known form.
    """
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    if not targets:
        return True
    for kind, major, minor in targets:
        gpu_is_new_enough = (int(major), int(minor)) <= capability
        if gpu_is_new_enough and (kind != "sm" or int(major) == capability[0]):
            return True
    return False


def _was_given_gpu(devices: Path) -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip().lower() in _NO_GPU:
        return False
    for device_file in devices.glob("nvidia[0-9]*"):
        # SLURM and containers may show a GPU that they do not let us open.
        with suppress(OSError), device_file.open("rb"):
            return True
    return False


def device_name(device: torch.device) -> str:
    """Return a device's name, for records and messages.

    Args:
        device: The device.

    Returns:
        The GPU's product name, or "cpu" for any device other than a CUDA one.
    """
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def training_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the type in which the backbone computes during training.

    Heads, losses and evaluation are always in float32.

    Args:
        precision: The setting `precision`, which is "auto" or the name of a type.
        device: The device that trains.

    Returns:
        The named type. For "auto" it is bfloat16 on GPUs from Ampere on, float16 on Volta and
        Turing, and float32 on older GPUs and on CPUs.
    """
    if precision != "auto":
        return getattr(torch, precision)
    if device.type != "cuda":
        return torch.float32
    major, _ = torch.cuda.get_device_capability(device)
    if major >= 8:
        return torch.bfloat16
    if major == 7:
        return torch.float16
    return torch.float32


@cache
def cpu_has_bfloat16() -> bool | None:
    """Return whether this CPU has bfloat16 instructions, or None if the system does not say."""
    cpu_info = Path("/proc/cpuinfo")
    if not cpu_info.exists():
        return None
    return bool(re.search(r"\b(avx512_|amx_)?bf16\b", cpu_info.read_text()))


def precision_advice(precision: str) -> str | None:
    """Suggest a precision that would train faster on this CPU.

    "auto" never picks bfloat16 on a CPU, as that changes the results, so the user is told of it.

    Args:
        precision: The setting `precision`.

    Returns:
        A sentence for the user, or None if there is nothing to suggest.
    """
    if precision == "auto" and cpu_has_bfloat16():
        return "This CPU has bfloat16 instructions: --set precision=bfloat16 uses them."
    if precision == "bfloat16" and cpu_has_bfloat16() is False:
        return "This CPU has no bfloat16 instructions, so precision: float32 would be faster."
    return None
