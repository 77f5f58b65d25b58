"""Loading rows of memory-mapped arrays onto a device in batches."""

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

# One split may take this fraction of the process's part of a GPU's memory.
_RESIDENT_SHARE = 0.15
_PREFETCHED_BATCHES = 3

# A trial's training and validation rows stay on the GPU for the process's next trial.
_resident: OrderedDict[tuple[str, torch.device], list[Tensor]] = OrderedDict()
_limit = SimpleNamespace(gpu_share=1.0, spare_bytes=math.inf)


def limit_resident_rows(gpu_share: float, spare_bytes: float = math.inf) -> None:
    """Bound the GPU memory in which this process's later `BatchLoader`s keep images and features.

    Args:
        gpu_share: The fraction of the GPU that is this process's, where several trials share one.
        spare_bytes: How much of that part its training leaves free, if that was measured.
    """
    _limit.gpu_share = gpu_share
    _limit.spare_bytes = spare_bytes


def _room_for_a_split(device: torch.device) -> float:
    """Return how many bytes of GPU memory one split may stay in."""
    process_bytes = _limit.gpu_share * torch.cuda.get_device_properties(device).total_memory
    # Training and validation share the spare memory.
    return min(_RESIDENT_SHARE * process_bytes, _limit.spare_bytes / 2)


class BatchLoader:
    """A source of batches from arrays that have a row for each image.

    On a GPU, the arrays are uploaded whole if they fit, and `resident` then holds the tensors. The
    two most recent uploads stay there for later loaders. Otherwise threads prefetch the batches.

    Args:
        arrays: Pixels or features, all of the same length. They may be memory-mapped.
        key: A name for the arrays' content. Loaders with the same key share one upload.
        device: Where the batches go.
    """

    def __init__(self, arrays: Sequence[NDArray[Any]], key: str, device: torch.device) -> None:
        self.arrays = list(arrays)
        self.device = device
        self.resident: list[Tensor] | None = None
        total_bytes = sum(array.nbytes for array in arrays)
        if device.type == "cuda" and total_bytes <= _room_for_a_split(device):
            self.resident = self._upload(key)

    def __len__(self) -> int:
        return len(self.arrays[0])

    def batches(self, order: NDArray[np.int64], size: int) -> Iterator[list[Tensor]]:
        """Load the given rows, a batch at a time.

        Args:
            order: The row numbers, in the order in which to load them.
            size: The batch size. The last batch may be smaller.

        Yields:
            For each batch, a tensor on the device for each of the arrays.
        """
        if self.resident is not None:
            for indices in torch.from_numpy(order).to(self.device).split(size):
                yield [tensor.index_select(0, indices) for tensor in self.resident]
            return
        batch_rows = [order[start : start + size] for start in range(0, len(order), size)]
        if self.device.type == "cuda":
            yield from self._prefetch(batch_rows)
        else:
            for rows in batch_rows:
                yield [torch.from_numpy(array[rows]) for array in self.arrays]

    def _prefetch(self, batch_rows: list[NDArray[np.int64]]) -> Iterator[list[Tensor]]:
        """Yield batches on the GPU, while threads read the next few into pinned memory."""

        def read(rows: NDArray[np.int64]) -> list[Tensor]:
            return [torch.from_numpy(array[rows]).pin_memory() for array in self.arrays]

        with ThreadPoolExecutor(_PREFETCHED_BATCHES) as pool:
            pending = deque(pool.submit(read, rows) for rows in batch_rows[:_PREFETCHED_BATCHES])
            for index in range(len(batch_rows)):
                if index + _PREFETCHED_BATCHES < len(batch_rows):
                    pending.append(pool.submit(read, batch_rows[index + _PREFETCHED_BATCHES]))
                yield [
                    tensor.to(self.device, non_blocking=True)
                    for tensor in pending.popleft().result()
                ]

    def _upload(self, key: str) -> list[Tensor]:
        """Return the arrays on the GPU, and evict all other uploads but the most recent one."""
        tensors = _resident.pop((key, self.device), None)
        while len(_resident) > 1:
            _resident.popitem(last=False)
        if tensors is None:
            tensors = [torch.tensor(array, device=self.device) for array in self.arrays]
        _resident[key, self.device] = tensors
        return tensors
