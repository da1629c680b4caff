"""One pass's kernel on one GPU, and running it to its end in bounded launches."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltode.solvers.fused import interface
from haltode.solvers.fused.gpu import nvrtc, text
from haltode.solvers.fused.gpu.heap import HeapPlanner
from haltode.solvers.fused.passes import address
from haltode.solvers.fused.program.encoding import EncodedProgram

_FIRST_STEPS = 32  # that a row is expected to take
# Of one thread in one launch. On a full processor that should take tens of milliseconds.
_MOST_OPERATIONS = {torch.float32: 2**21, torch.float64: 2**17}
_MOST_FACTOR_BYTES, _LONGEST_ROUND_WITH_FACTORS = 2**28, 256


def upload(
    numbers: Sequence[float] | NDArray[Any], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.tensor(numbers, dtype=dtype, device="cpu").to(device, non_blocking=True)


class DeviceKernel:
    """`kind` is that of the pass."""

    def __init__(
        self, program: EncodedProgram, kind: str, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.program, self.dtype, self.device = program, dtype, device
        header, self._threads = program.header, text.worker_threads(program, dtype)
        self._block = text.block_threads(self._threads)
        shared_bytes = header.frame_size * dtype.itemsize if self._threads > 1 else 0
        source = text.cuda_text(program, kind, dtype, self._threads)
        self.module = nvrtc.CudaModule(source, device, self._block, shared_bytes)
        self._integers = upload(program.integers, torch.int32, device)
        self._constants = upload(program.constants, dtype, device)
        self._weights = upload(program.weights, torch.int32, device)
        self._targets = upload(program.targets, torch.int64, device)
        self._products = [own for _, products in program.terms for own in products]
        self._sum_count = min((x.first_sum for x in self._products), default=len(program.targets))
        self._suspended_bytes = interface.constant("suspended_bytes") + 8 * header.lasting
        self._turns = max(_MOST_OPERATIONS[dtype] * self._threads // _operations(program), 1)
        step = 24 + header.recorded * dtype.itemsize
        self._heaps = HeapPlanner(device, _FIRST_STEPS * step * (kind == "forward"))

    def run(
        self, struct: Any, shared: Tensor, order: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor]:
        """Returns the heaps, and the gradient in the `shared` numbers.

        Args:
            struct: The `Pass`, short of its code.
            order: For a backward pass, the rows in the order in which they are dealt out.
        """
        weights, rows = shared.index_select(0, self._weights), struct.solve.settings.batch
        struct.code = interface.Code(*map(address, (self._integers, self._constants, weights)))
        on_device = upload(np.frombuffer(struct, np.uint8), torch.uint8, self.device)
        workers = min(rows, self.module.most_blocks * self._block // self._threads)
        factors, turns = self._room_for_factors(workers)
        pointers = upload(list(map(address, factors)), torch.int64, self.device)
        suspended = shared.new_empty(workers, self._suspended_bytes, dtype=torch.uint8)
        of_workers = shared.new_zeros(workers, self._sum_count, dtype=torch.float64)
        sums = of_workers.new_zeros(len(self._targets))
        report = shared.new_zeros(ctypes.sizeof(interface.Report) // 8, dtype=torch.int64)
        launch = interface.Launch(
            arguments=address(on_device),
            workers=workers,
            turns=turns,
            round=turns,
            suspended=address(suspended),
            suspended_bytes=self._suspended_bytes,
            report=address(report),
            order=address(order),
            sums=address(of_workers),
            sum_count=self._sum_count,
            factors=address(pointers),
        )
        heaps, used = [self._heaps.first_heap(rows, workers)], 0
        while True:
            launch.heap, launch.heap_bytes = address(heaps[-1]), len(heaps[-1])
            self._launch_workers(launch)
            launch.resuming, told = True, interface.Report(*report.tolist())
            self._heaps.for_a_worker = max(self._heaps.for_a_worker, told.chunk_bytes)
            if told.heap_used > launch.heap_bytes:
                # The round goes on, so that no sum's order depends on who found the heap full.
                used += launch.heap_bytes
                heaps.append(self._heaps.next_heap(used, workers))
                told.heap_used = 0
            else:
                self._multiply_out(factors, told.most_turns - (launch.turns - turns), sums)
                if not told.unfinished:
                    break
                launch.turns += turns
            told.unfinished = 0
            report.copy_(upload(np.frombuffer(told, np.int64), torch.int64, self.device))
        self._heaps.remember(used + told.heap_used, rows, workers)
        sums[: self._sum_count] = of_workers.sum(0)
        gradient = sums.new_zeros(len(shared) if order is not None else 0)
        return heaps, gradient.index_put_((self._targets,), sums, accumulate=True)

    def write_resets(self, paths: Tensor, times: Tensor, events: Tensor) -> None:
        batch, most = times.shape
        launch = interface.ResetsLaunch(
            address(paths), batch, most, address(times), address(events)
        )
        self.module.launch("resets", -(-batch // self._block), self._block, launch)

    def _launch_workers(self, launch: Any) -> None:
        threads = self._threads
        if threads == 1:  # A small batch is spread over the processors, in small blocks.
            threads = min(-(-launch.workers // self.module.processors), self._block)
        self.module.launch("pass", -(-launch.workers * self._threads // threads), threads, launch)

    def _room_for_factors(self, workers: int) -> tuple[list[Tensor], int]:
        """For each function, as `Launch` has them; and the turns in a round."""
        shapes = [(terms.points, terms.factor_size) for terms, _ in self.program.terms]
        in_a_turn = workers * sum(points * size for points, size in shapes) * self.dtype.itemsize
        turns = self._turns
        if in_a_turn:
            turns = max(min(turns, _MOST_FACTOR_BYTES // in_a_turn, _LONGEST_ROUND_WITH_FACTORS), 1)
        room = self._constants.new_zeros
        return [room(turns, workers * points, size) for points, size in shapes], turns

    def _multiply_out(self, factors: list[Tensor], turns: int, sums: Tensor) -> None:
        """Add the outer products of a round's first turns to the sums, and clear their factors."""
        for all_turns, (_, products) in zip(factors, self.program.terms, strict=True):
            points = all_turns[:turns].flatten(0, 1)
            for own in products:
                left, right = (
                    points.narrow(1, own.left, own.rows),
                    points.narrow(1, own.right, own.columns),
                )
                with torch.autocast(self.device.type, enabled=False):
                    product = left.T @ right
                sums.narrow(0, own.first_sum, product.numel()).add_(product.flatten())
            points.zero_()


def _operations(program: EncodedProgram) -> int:
    """Roughly the most in one turn, in which Newton's method may go round ten times."""
    counts: dict[int, int] = {}

    def in_routine(number: int) -> int:
        if number not in counts:
            counts[number] = sum(in_instruction(x) for x, _ in program.routines[number])
        return counts[number]

    def in_instruction(instruction: Any) -> int:
        operation, out, operands, detail = instruction
        if operation == "call":
            return in_routine(detail)
        if operation.startswith("factor"):
            return int(out.length**1.5)  # if it is dense
        return sum(x.length for x in operands) * (out.length if operation == "linear" else 1)

    return sum(map(in_routine, range(len(program.routines)))) + 10 * in_routine(
        interface.constant("iterate_newton")
    )
