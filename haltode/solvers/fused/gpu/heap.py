"""The memory in which a pass keeps its records. See `csrc/cuda/resources.h`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_SPARE_BYTES, _MARGIN = 2**16, 1.25


@dataclass
class HeapPlanner:
    """Expects a kind of pass to take as many bytes for a row, and for a worker, as it last did."""

    device: torch.device
    for_a_row: float
    for_a_worker: int = 0  # which is a chunk

    def first_heap(self, rows: int, workers: int) -> Tensor:
        expected = _MARGIN * self.for_a_row * rows + self.for_a_worker * workers
        return self._allocate(_SPARE_BYTES + math.ceil(expected))

    def next_heap(self, so_far: int, workers: int) -> Tensor:
        """After heaps of so many bytes in all have run out."""
        return self._allocate(max(so_far, self.for_a_worker * workers))

    def remember(self, used: int, rows: int, workers: int) -> None:
        self.for_a_row = max(used - self.for_a_worker * workers // 2, 0) / rows

    def _allocate(self, size: int) -> Tensor:
        """The size is a guess, so without room a smaller heap is tried."""
        while True:
            try:
                return torch.empty(size, dtype=torch.uint8, device=self.device)
            except torch.OutOfMemoryError:
                if (size := size // 2) < max(self.for_a_worker, _SPARE_BYTES):
                    raise
