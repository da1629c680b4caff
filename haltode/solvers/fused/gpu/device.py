"""Running emitted code on a GPU. See `csrc/cuda/kernels.h`.

The host waits for the device once in each pass, to learn if the heap sufficed and a row failed.
"""

from array import array
from collections.abc import Sequence
from struct import pack

import torch
from torch import Tensor

from haltode._torch import Gradients
from haltode.core.problem import Problem, TimeTable
from haltode.core.solution import Status
from haltode.solvers.fused.building import emitted_text
from haltode.solvers.fused.gpu import nvrtc
from haltode.solvers.fused.gpu.heap import HeapPlanner, capacity
from haltode.solvers.fused.gpu.workers import Worker, worker_for
from haltode.solvers.fused.methods import describe_method
from haltode.solvers.fused.passes import (
    KernelPasses,
    KernelProblem,
    Tensors,
    address,
    compact,
    in_plain_memory,
    pack_inputs,
)
from haltode.solvers.fused.program.encoding import EncodedModel, TracedModel
from haltode.solvers.fused.tracing.trace import Trace

_MOST_GRADIENT_NUMBERS = 2**25  # in the workers' own gradients together
_FIRST_STEPS = 32


def cuda_text(
    model: TracedModel,
    encoded: EncodedModel,
    dtype: torch.dtype,
    method: str,
    adjoint: str,
    worker: Worker,
) -> str:
    code = emitted_text(model, encoded, dtype, method, adjoint, worker.tile)
    return f'{worker.macros()}{code}#include "cuda/kernels.h"\n'


class DeviceKernel:
    """One model's kernels on one device, with its program in the device's memory."""

    def __init__(
        self, model: TracedModel, encoded: EncodedModel, like: Tensor, method: str, adjoint: str
    ) -> None:
        outline = model, encoded, like.dtype, method, adjoint
        self.device, self.worker = like.device, worker_for(*outline)
        text = cuda_text(*outline, self.worker)
        self.module = nvrtc.CudaModule(text, like.device, self.worker.helpers)
        self.method = self.upload(describe_method(method, adjoint), torch.float64)
        self.literals = self.upload(encoded.literals.tolist(), like.dtype)
        tape = _FIRST_STEPS * (24 + 5 * encoded.x_size * like.dtype.itemsize)
        self.heaps = {
            "forward": HeapPlanner(
                self.device, for_a_worker=self.worker.forward_bytes, for_a_row=tape
            ),
            "backward": HeapPlanner(self.device, for_a_worker=self.worker.backward_bytes),
            "tangent": HeapPlanner(self.device, for_a_worker=self.worker.backward_bytes),
        }
        code, literals = (
            self.upload(encoded.code.tolist(), torch.int32),
            self.upload(encoded.literals.tolist(), torch.float64),
        )

        def load(heap: Tensor) -> list[Tensor]:
            self.launch("load", heap, 1, pack("2P", code.data_ptr(), literals.data_ptr()))
            return []

        self.program, _ = HeapPlanner(self.device, fixed=16 * len(encoded.code)).run(load, 1)

    def upload(self, numbers: Sequence[float], dtype: torch.dtype) -> Tensor:
        return torch.tensor(numbers, dtype=dtype, device="cpu").to(self.device, non_blocking=True)

    def launch(self, name: str, heap: Tensor, workers: int, fields: bytes) -> None:
        shared = min(self.worker.fast_bytes(name), self.module.most_shared_bytes)
        head = pack("P3q", heap.data_ptr(), capacity(heap), workers, shared)
        self.module.launch(name, workers, shared, head + fields)

    def workers_for(self, batch: int) -> int:
        return min(batch, self.worker.for_a_processor * self.module.processors)


class DeviceProblem(KernelProblem):
    def __init__(self, kernel: DeviceKernel, problem: Problem, trace: Trace) -> None:
        self.kernel = kernel
        super().__init__(problem, trace)

    @torch.no_grad()
    def _copy(
        self,
        problem: Problem,
        trace: Trace,
        settings: bytes,
        tensors: list[Tensor],
        impulses: "array[int]",
    ) -> None:
        upload, span, count = self.kernel.upload, problem.span, len(trace.row_data)
        y0 = in_plain_memory(problem.y0).detach().clone()
        rows = [x.detach().reshape(self.batch, x.shape[1:].numel()) for x in tensors[:count]]
        shared = [
            x.detach().to(self.device, non_blocking=True).reshape(-1) for x in tensors[count:]
        ]
        self.row_data = torch.cat([y0[:, :0], *rows], 1)
        self.shared = torch.cat(
            [y0.new_zeros(1), *shared, upload(trace.numbers, self.dtype), self.kernel.literals]
        )
        self.devices, self.row_tensors = [x.device for x in tensors], count
        atol = (y0.new_zeros(sum(self.part_sizes)) + self.settings.atol).clamp(
            min=torch.finfo(self.dtype).tiny
        )
        self.direction = span.direction.detach()[:, None]
        ends = [
            end.detach().clone(memory_format=torch.contiguous_format) for end in (span.t0, span.t1)
        ]
        arrays = [y0, atol, self.shared, self.row_data, *ends, upload(impulses, torch.int64)]
        jumps, in_order = self.schedule(compact(problem.jump_t))
        self.packed, self._kept = (
            settings + pack("7P", *map(address, arrays)) + jumps,
            (arrays, in_order),
        )

    def schedule(self, times: TimeTable | None) -> tuple[bytes, object]:
        """A `Schedule`, and the tensors that it points to."""
        if times is None:
            return bytes(32), None
        keys, columns = (x.contiguous() for x in (times * self.direction).sort(stable=True))
        return pack("2P2q", keys.data_ptr(), columns.data_ptr(), *[times.shape[1]] * 2), (
            keys,
            columns,
        )

    def passes(self, t_eval: TimeTable | None, tangents: Tensors | None = None) -> KernelPasses:
        return _DevicePasses(self, t_eval, tangents)


class _DevicePasses(KernelPasses):
    def __init__(
        self, problem: DeviceProblem, t_eval: TimeTable | None, tangents: Tensors | None
    ) -> None:
        super().__init__(problem, t_eval, tangents)
        self._problem, self._kernel = problem, problem.kernel
        self._saved, self._kept = problem.schedule(self._t_eval)

    def _forward(self, request: bytes, results: bytes) -> tuple[bool, int]:
        kernel, problem, counts = self._kernel, self._problem, self.counts
        if problem.batch == 0:
            return False, 0
        workers = kernel.workers_for(problem.batch)

        def run(heap: Tensor) -> list[Tensor]:
            model = pack("2P", kernel.program.data_ptr(), kernel.method.data_ptr())
            kernel.launch("prepare", heap, 1, model + problem.packed + request + self._saved)
            kernel.launch("forward", heap, workers, results + pack("P", counts.data_ptr()))
            return [counts[0].max(), counts[5].max()]

        self._tape, (worst, most_resets) = kernel.heaps["forward"].run(run, workers, problem.batch)
        return worst > Status.EVENT, most_resets

    def _write_resets(self, times: Tensor, events: Tensor) -> None:
        fields = pack("q2P", times.shape[1], times.data_ptr(), events.data_ptr())
        self._kernel.launch("resets", self._tape, len(times), fields)

    def _backward(self, upstream: bytes, gradients: Gradients, status: Tensor) -> bool:
        kernel, problem, numbers = self._kernel, self._problem, len(self._problem.shared)
        workers = min(kernel.workers_for(problem.batch), max(1, _MOST_GRADIENT_NUMBERS // numbers))
        of_rows, of_workers = (
            torch.empty_like(problem.row_data),
            status.new_zeros(workers, numbers, dtype=torch.float64),
        )
        integrals = status.new_empty(
            problem.batch, 4
        )  # A `RowIntegral` takes at most so many words.

        def run(heap: Tensor) -> list[Tensor]:
            outputs = status, integrals, of_rows, of_workers
            for x in (*outputs, *gradients[:5]):
                if x is not None:
                    x.zero_()
            fields = pack("P", self._tape.data_ptr()) + upstream + pack_inputs(gradients)
            kernel.launch(
                "backward", heap, workers, fields + pack("4Pq", *map(address, outputs), numbers)
            )
            return [status.max()]

        (worst,) = kernel.heaps["backward"].run(run, workers)[1] if problem.batch else [0]
        row_shapes, shared_shapes = (
            problem.shapes[: problem.row_tensors],
            problem.shapes[problem.row_tensors :],
        )
        sizes = [shape.numel() for shape in shared_shapes]
        parts = [
            *of_rows.split([shape[1:].numel() for shape in row_shapes], 1),
            *of_workers.sum(0)[1 : 1 + sum(sizes)].split(sizes),
        ]
        for i, (part, device) in enumerate(zip(parts, problem.devices, strict=True), 5):
            if (gradient := gradients[i]) is not None:
                gradients[i] = gradient.copy_(part.reshape(gradient.shape)).to(device)
        return worst > 0

    def _tangent(self, results: bytes, tangents: bytes, status: Tensor) -> bool:
        kernel, workers = self._kernel, self._kernel.workers_for(self._problem.batch)

        def run(heap: Tensor) -> list[Tensor]:
            fields = (
                pack("P", self._tape.data_ptr()) + results + tangents + pack("P", status.data_ptr())
            )
            kernel.launch("tangent", heap, workers, fields)
            return [status.max()]

        return workers > 0 and kernel.heaps["tangent"].run(run, workers)[1][0] > 0
