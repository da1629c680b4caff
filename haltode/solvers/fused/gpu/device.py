"""A problem and its passes on a GPU. The host waits for the device after each launch."""

import ctypes
from array import array
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from haltode._torch import Gradients
from haltode.core.problem import Problem, TimeTable
from haltode.core.solution import Status
from haltode.errors import EngineError
from haltode.solvers.fused import interface
from haltode.solvers.fused.gpu import nvrtc
from haltode.solvers.fused.gpu.kernel import DeviceKernel, upload
from haltode.solvers.fused.passes import (
    KernelPasses,
    KernelProblem,
    Tensors,
    address,
    as_inputs,
    compact,
    in_plain_memory,
)
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.steps import program_for
from haltode.solvers.fused.steps.frame import Recipe
from haltode.solvers.fused.tracing.trace import Trace

_STATUS, _STEPS, _RESETS = map(interface.constant, ("status", "steps", "resets"))


def kernels_for(
    model: TracedModel, recipe: Recipe, device: torch.device
) -> dict[str, DeviceKernel]:
    """Those of all the passes, built side by side. Raises `TooLargeError` if one cannot run."""
    kinds = ["forward", "backward", *(["tangent"] if model.forward_mode else [])]
    programs = [program_for(model, recipe, kind) for kind in kinds]
    needed = max(program.header.frame_size for program in programs) * recipe.dtype.itemsize
    if needed > (room := nvrtc.most_shared_bytes(device)):
        raise TooLargeError(
            f"a sample needs {needed:,} bytes of shared memory, and {device} has {room:,}"
        )

    def build(program: Any, kind: str) -> DeviceKernel:
        return DeviceKernel(program, kind, recipe.dtype, device)

    with ThreadPoolExecutor(len(kinds)) as pool:
        kernels = dict(zip(kinds, pool.map(build, programs, kinds), strict=True))
    nvrtc.synchronize(device)  # Their tensors were copied on those threads' streams.
    return kernels


class TooLargeError(EngineError):
    """No worker has room for one of the model's samples."""


class DeviceProblem(KernelProblem):
    @torch.no_grad()
    def _copy(
        self,
        problem: Problem,
        trace: Trace,
        settings: Any,
        tensors: list[Tensor],
        impulses: "array[int]",
    ) -> None:
        device, span, count = self.device, problem.span, len(trace.row_data)
        self.kernels = self.model.build_once(kernels_for, self.recipe, device)
        y0 = in_plain_memory(problem.y0).detach().clone()
        rows = [x.detach().reshape(self.batch, x.shape[1:].numel()) for x in tensors[:count]]
        shared = [x.detach().to(device, non_blocking=True).reshape(-1) for x in tensors[count:]]
        numbers = upload(trace.numbers + self.model.literals, self.dtype, device)
        self.row_data = torch.cat([y0[:, :0], *rows], 1)
        self.shared = torch.cat([y0.new_zeros(1), *shared, numbers])
        self.devices, self.row_tensors = [x.device for x in tensors], count
        atol = y0.new_zeros(self.recipe.atol_count) + self.settings.atol
        self.direction = span.direction.detach()[:, None]
        jumps, in_order = self.sort(compact(problem.jump_t))
        arrays = {
            "y0": y0,
            "atol": atol.clamp(min=torch.finfo(self.dtype).tiny),
            "shared": self.shared,
            "row_data": self.row_data,
            "t0": span.t0.detach().clone(memory_format=torch.contiguous_format),
            "t1": span.t1.detach().clone(memory_format=torch.contiguous_format),
            "impulses": upload(impulses, torch.int64, device),
        }
        if problem.grid is not None:
            arrays["grid"] = problem.grid.clone(memory_format=torch.contiguous_format)
        self._kept = arrays, in_order
        self.fields = {name: address(x) for name, x in arrays.items()}
        self.fields |= {"settings": settings, "jumps": jumps}

    def sort(self, times: TimeTable | None) -> tuple[Any, object]:
        """Their `SortedTimes`, and the tensors that it points to."""
        if times is None:
            return interface.SortedTimes(), None
        keys, columns = (x.contiguous() for x in (times * self.direction).sort(stable=True))
        count = times.shape[1]
        return interface.SortedTimes(address(keys), address(columns), count, count), (keys, columns)

    def passes(self, t_eval: TimeTable | None, tangents: Tensors | None = None) -> KernelPasses:
        return _DevicePasses(self, t_eval, tangents)


class _DevicePasses(KernelPasses):
    problem: DeviceProblem

    def _forward(self, request: Any, results: Any) -> tuple[bool, int]:
        problem, counts = self.problem, self.counts
        if problem.batch == 0:
            return False, 0
        saved, self._in_order = problem.sort(self._t_eval)
        self._paths = counts.new_empty(problem.batch, ctypes.sizeof(interface.Path) // 8)
        self._solve = interface.Solve(
            request=request, saved=saved, paths=address(self._paths), **problem.fields
        )
        struct = interface.Pass(self._solve, results=results, counts=address(counts))
        self._tape, _ = problem.kernels["forward"].run(struct, problem.shared)
        # Rows of like length then share a warp, and the longest are not left to the end.
        self._order = (
            counts[_STEPS].argsort(descending=True, stable=True) if request.record else None
        )
        most = counts.amax(1).tolist()
        return most[_STATUS] > Status.EVENT, most[_RESETS]

    def _write_resets(self, times: Tensor, events: Tensor) -> None:
        self.problem.kernels["forward"].write_resets(self._paths, times, events)

    def _backward(self, upstream: Any, gradients: Gradients, counts: Tensor) -> bool:
        problem = self.problem
        for x in (counts, *gradients):
            if x is not None:
                x.zero_()
        if problem.batch == 0:
            return False
        of_rows = torch.zeros_like(problem.row_data)
        integrals = counts.new_zeros(problem.batch, ctypes.sizeof(interface.RowIntegral) // 8)
        struct = interface.Pass(
            self._solve,
            results=upstream,
            inputs=as_inputs(gradients),
            counts=address(counts),
            integrals=address(integrals),
            row_gradients=address(of_rows),
        )
        _, of_shared = problem.kernels["backward"].run(struct, problem.shared, self._order)
        row_sizes = [shape[1:].numel() for shape in problem.shapes[: problem.row_tensors]]
        sizes = [shape.numel() for shape in problem.shapes[problem.row_tensors :]]
        parts = [*of_rows.split(row_sizes, 1), *of_shared[1 : 1 + sum(sizes)].split(sizes)]
        for i, (part, device) in enumerate(zip(parts, problem.devices, strict=True), 5):
            if (gradient := gradients[i]) is not None:
                gradients[i] = gradient.copy_(part.reshape(gradient.shape)).to(device)
        return bool(counts[_STATUS].any())

    def _tangent(self, results: Any, tangents: Any, status: Tensor) -> bool:
        if self.problem.batch:
            struct = interface.Pass(
                self._solve, results=results, inputs=tangents, counts=address(status)
            )
            self.problem.kernels["tangent"].run(struct, self.problem.shared)
        return bool(status.any())
