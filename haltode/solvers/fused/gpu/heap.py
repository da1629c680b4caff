"""The memory that a launch is given, and how large to make it. See `csrc/cuda/resources.h`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

HEADER_WORDS = 5  # of a `HeapHeader`, whose first three count the bytes that were taken
_SPARE_BYTES, _MARGIN, _GROWTH = 2**16, 1.25, 3


@dataclass
class HeapPlanner:
    """Expects one kind of launch to take as many bytes for each purpose as it last did."""

    device: torch.device
    fixed: float = 0
    for_a_worker: float = 0
    for_a_row: float = 0

    def run(
        self, launch: Callable[[Tensor], list[Tensor]], workers: int, rows: int = 1
    ) -> tuple[Tensor, list[int]]:
        """Call `launch(heap)` until a heap suffices. Returns that, and the launch's numbers."""
        expected = self.fixed + self.for_a_worker * workers + self.for_a_row * rows
        size, least = _SPARE_BYTES + math.ceil(_MARGIN * expected), _SPARE_BYTES
        while True:
            heap = self._allocate(size, least)
            numbers = launch(heap)
            used, working, fixed, *found = torch.stack([*heap[:3], *numbers]).tolist()
            if used <= capacity(heap):
                self.fixed = fixed
                self.for_a_worker = (working - fixed) / workers
                self.for_a_row = (used - working) / rows
                return heap, found
            size, least = max(_GROWTH * capacity(heap), used), used
            del heap

    def _allocate(self, size: int, least: int) -> Tensor:
        """A heap of `size` bytes. That is a guess, so without room a smaller one is tried."""
        while True:
            words = HEADER_WORDS + math.ceil(size / 8)
            try:
                heap = torch.empty(words, dtype=torch.int64, device=self.device)
            except torch.OutOfMemoryError:
                if size <= least * 1.05:
                    raise
                size = (size + least) // 2
            else:
                heap[:HEADER_WORDS].zero_()
                return heap


def capacity(heap: Tensor) -> int:
    return 8 * (len(heap) - HEADER_WORDS)
