"""Rows of memory-mapped arrays as batches on a device."""

import math
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_RESIDENT_SHARE = 0.15  # of this process's part of a GPU's memory, for one split
_PREFETCHED = 3

# A trial's training and validation rows stay on the GPU for the process's next trial.
_resident: OrderedDict[tuple[str, torch.device], list[Tensor]] = OrderedDict()
_limit = SimpleNamespace(gpu_share=1.0, spare_bytes=math.inf)


def limit_resident_rows(gpu_share: float, spare_bytes: float = math.inf) -> None:
    """Bound the GPU memory in which this process keeps images and features.

    Args:
        gpu_share: The part of the GPU that is this process's, where several trials share one.
        spare_bytes: How much of that part its training leaves free, if that was measured.
    """
    _limit.gpu_share, _limit.spare_bytes = gpu_share, spare_bytes


def _room_for_a_split(device: torch.device) -> float:
    own = _limit.gpu_share * torch.cuda.get_device_properties(device).total_memory
    return min(_RESIDENT_SHARE * own, _limit.spare_bytes / 2)  # training and validation


class BatchLoader:
    """Arrays with a row an image. On a GPU they are resident if they fit, else prefetched.

    key: names their content.
    """

    def __init__(self, arrays: Sequence[NDArray[Any]], key: str, device: torch.device) -> None:
        self.arrays, self.device = list(arrays), device
        self.resident: list[Tensor] | None = None
        size = sum(array.nbytes for array in arrays)
        if device.type == "cuda" and size <= _room_for_a_split(device):
            self.resident = self._upload(key)

    def __len__(self) -> int:
        return len(self.arrays[0])

    def batches(self, order: NDArray[np.int64], size: int) -> Iterator[list[Tensor]]:
        """The rows `order`, `size` at a time."""
        if self.resident is not None:
            for rows in torch.from_numpy(order).to(self.device).split(size):
                yield [tensor.index_select(0, rows) for tensor in self.resident]
            return
        groups = [order[start : start + size] for start in range(0, len(order), size)]
        if self.device.type == "cuda":
            yield from self._prefetch(groups)
        else:
            for group in groups:
                yield [torch.from_numpy(array[group]) for array in self.arrays]

    def _prefetch(self, groups: list[NDArray[np.int64]]) -> Iterator[list[Tensor]]:
        def read(group: NDArray[np.int64]) -> list[Tensor]:
            return [torch.from_numpy(array[group]).pin_memory() for array in self.arrays]

        with ThreadPoolExecutor(_PREFETCHED) as pool:
            ahead = deque(pool.submit(read, group) for group in groups[:_PREFETCHED])
            for index in range(len(groups)):
                if index + _PREFETCHED < len(groups):
                    ahead.append(pool.submit(read, groups[index + _PREFETCHED]))
                yield [part.to(self.device, non_blocking=True) for part in ahead.popleft().result()]

    def _upload(self, key: str) -> list[Tensor]:
        tensors = _resident.pop((key, self.device), None)
        while len(_resident) > 1:
            _resident.popitem(last=False)
        if tensors is None:
            tensors = [torch.tensor(array, device=self.device) for array in self.arrays]
        _resident[key, self.device] = tensors
        return tensors
