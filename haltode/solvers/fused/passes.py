"""A problem and its passes as the kernel sees them, on either platform. See `csrc/interface.h`."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from haltode._torch import Gradients
from haltode.core.problem import Problem, TimeTable
from haltode.core.solution import Status, raise_for_failures
from haltode.errors import EngineError
from haltode.sensitivity.failures import no_slope, report_failures, zero_rows
from haltode.solvers.fused import interface
from haltode.solvers.fused.steps.frame import Recipe
from haltode.solvers.fused.tracing.trace import Trace

_RESOLUTIONS = {dtype: torch.finfo(dtype).eps for dtype in (torch.float32, torch.float64)}
_COUNTS, _STATUS, _EVALUATIONS = map(interface.constant, ("counts", "status", "evaluations"))
_SAVES_TO_SPREAD, _POWERS = map(interface.constant, ("saves_to_spread", "powers"))
Tensors = Sequence[Tensor | None]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def as_results(tensors: Tensors, most_resets: int = 0) -> Any:
    t, saved, reset_times, *parts = map(address, tensors)
    return interface.Results(t, saved, reset_times, tuple(parts), most_resets)


def as_inputs(tensors: Tensors) -> Any:
    return interface.Inputs(*map(address, tensors[:5]))


def in_plain_memory(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and not x.is_neg() else x.resolve_neg().contiguous()


def compact(times: TimeTable | None) -> TimeTable | None:
    """With contiguous rows, of which there is only one if they are all the same."""
    if times is None or (times.is_contiguous() and not times.requires_grad):
        return times
    return (times.detach()[:1] if times.stride(0) == 0 else times.detach()).contiguous()


@cache
def _examples(device: torch.device) -> dict[torch.dtype, Tensor]:
    """`new_empty` of one of these is the quickest way to a tensor, and heeds no default device."""
    return {t: torch.empty(0, dtype=t, device=device) for t in (*_RESOLUTIONS, torch.int64)}


class KernelProblem(ABC):
    """The kernel's own copy of a problem's values."""

    def __init__(self, problem: Problem, trace: Trace) -> None:
        self.settings, self.model, y0 = problem.settings, trace.model, problem.y0
        self.dtype, self.device, self.examples = y0.dtype, y0.device, _examples(y0.device)
        self.batch, self.part_sizes = y0.shape[0], (y0.shape[1], *problem.quadrature_sizes)
        self.jumps = 0 if problem.jump_t is None else problem.jump_t.shape[1]
        self.recipe = recipe_for(problem)
        tensors = list(map(self._as_kernel_reads, (*trace.row_data, *trace.shared)))
        self.shapes = [x.shape for x in tensors]
        impulses, first = array("q"), len(self.model.functions) - self.model.impulses
        for function, table in enumerate(problem.system.impulses, first):
            impulses.extend(x for item in range(table.length) for x in (function, item))
        settings, events, resolution = self.settings, problem.system.events, _RESOLUTIONS[y0.dtype]
        packed = interface.Settings(
            batch=self.batch,
            max_steps=min(settings.max_steps, 2**60),
            max_events=min(settings.max_events, 2**60),
            detach_time=problem.detach_time,
            impulse_count=len(impulses) // 2,
            grid_count=0 if problem.grid is None else len(problem.grid),
            in_step=_keep_in_step(problem),
            seed=problem.seed,
            threshold=events.threshold.value if events and events.threshold else 0,
            rtol=settings.rtol,
            adjoint_rtol=settings.adjoint_rtol,
            adjoint_floor=settings.adjoint_floor(resolution),
            integral_tolerance=settings.integral_tolerance(resolution),
            dt=settings.dt or 0,
            dt_max=settings.longest_step,
        )
        self._copy(problem, trace, packed, tensors, impulses)

    def _as_kernel_reads(self, x: Tensor) -> Tensor:
        # As in torch, a single number may stay on the CPU.
        if x.device != self.device and not (x.is_cpu and x.ndim == 0):
            raise EngineError(
                f"its functions use a tensor on {x.device}, and the state is not there"
            )
        if x.dtype is self.dtype:
            return in_plain_memory(x)
        converted = x.detach().to(self.dtype).contiguous()
        if not (
            x.is_floating_point() or x.dtype is torch.bool or torch.equal(converted.to(x.dtype), x)
        ):
            raise EngineError(f"its functions use an integer that {self.dtype} cannot hold")
        return converted

    @abstractmethod
    def _copy(
        self,
        problem: Problem,
        trace: Trace,
        settings: Any,
        tensors: list[Tensor],
        impulses: "array[int]",
    ) -> None:
        """`tensors` are the trace's, with the rows' first."""

    @abstractmethod
    def passes(
        self, t_eval: TimeTable | None, tangents: Tensors | None = None
    ) -> "KernelPasses": ...


def _keep_in_step(problem: Problem) -> bool:
    settings = problem.settings
    if settings.adaptive or settings.adjoint.name != "backprop":
        return False
    return all(problem.span.shared) and problem.system.events is None and problem.jump_t is None


def recipe_for(problem: Problem) -> Recipe:
    settings, events = problem.settings, problem.system.events
    recipe = Recipe(
        None if settings.implicit else settings.tableau,
        settings.adjoint.name,
        problem.y0.dtype,
        atol_count=settings.atol.numel() if isinstance(settings.atol, Tensor) else 1,
        threshold_column=events.threshold.column if events and events.threshold else -1,
        algebraic=settings.algebraic,
        pivots_all=problem.pivots_all,
        noisy=settings.noisy,
        milstein=settings.method == "milstein",
    )
    return with_saved_times(recipe, problem.t_eval)


def with_saved_times(recipe: Recipe, t_eval: TimeTable | None) -> Recipe:
    """A program has the routines that spread an adjoint's jumps only if a row may need them."""
    has_many = t_eval is not None and t_eval.shape[1] >= _SAVES_TO_SPREAD
    spreads = has_many and not recipe.implicit and not recipe.discrete
    spreads = spreads and recipe.dense_terms <= _POWERS
    return recipe if spreads == recipe.spreads else recipe._replace(spreads=spreads)


class KernelPasses(ABC):
    """One forward pass, and any number of backward ones. It is a `KernelSolve`.

    Its inputs are y0, t0, t1, the saved times, the jumps, the tensors of `args` that have rows, and
    the shared tensors. Its results are t, the saved states, the resets' times, and the parts of y.

    Args:
        tangents: In forward mode, those of the first five inputs.
    """

    # A continuous adjoint calls this after each backward pass, with `backward_evaluations`.
    after_backward: Callable[[Tensor], None] | None = None

    def __init__(
        self, problem: KernelProblem, t_eval: TimeTable | None, tangents: Tensors | None
    ) -> None:
        self.problem, self._t_eval, self._tangents = problem, compact(t_eval), tangents
        self.throw = problem.settings.throw

    @abstractmethod
    def _forward(self, request: Any, results: Any) -> tuple[bool, int]:
        """Fill in `counts` and the results. Returns whether a row failed, and the most resets."""

    @abstractmethod
    def _write_resets(self, times: Tensor, events: Tensor) -> None: ...

    @abstractmethod
    def _backward(self, upstream: Any, gradients: Gradients, counts: Tensor) -> bool:
        """Fill in the gradients that are not None, and `counts`. Returns whether a row failed."""

    @abstractmethod
    def _tangent(self, results: Any, tangents: Any, status: Tensor) -> bool: ...

    def forward(self, needed: Sequence[bool] | None) -> tuple[Tensor | None, ...]:
        """Also sets `counts`, as the enum `Count` orders them; `failed`; and `reset_events`."""
        problem, t_eval = self.problem, self._t_eval
        batch, empty = problem.batch, problem.examples[problem.dtype].new_empty
        t, parts = empty(batch), [empty(batch, size) for size in problem.part_sizes]
        saved = None if t_eval is None else empty(batch, t_eval.shape[1], sum(problem.part_sizes))
        self.counts = problem.examples[torch.int64].new_empty(_COUNTS, batch)
        results = as_results([t, saved, None, *parts])
        self.failed, most = self._forward(self._request(needed, saved), results)

        self._most_resets, reset_times, self.reset_events = most, None, None
        if most:
            reset_times, self.reset_events = empty(batch, most), self.counts.new_empty(batch, most)
            self._write_resets(reset_times, self.reset_events)
        # Without `throw` the status is read later, and by then the user may have changed it.
        self.status = self.counts[0].clone() if not self.throw else problem.examples[torch.int64]
        return t, saved, reset_times, *parts

    def _request(self, needed: Sequence[bool] | None, saved: Tensor | None) -> Any:
        problem, tangents = self.problem, self._tangents
        record = needed is not None or tangents is not None
        _, t0, t1, saved_times, jumps = (False,) * 5 if needed is None else needed[:5]
        time_gradients = t0 or t1 or jumps or tangents is not None
        wants_velocities = saved_times or (tangents is not None and tangents[3] is not None)
        # The discrete adjoint's steps move with the start of their segment, past the saved times.
        if record and problem.recipe.discrete:
            wants_velocities |= time_gradients or bool(problem.model.events)
        self._velocities = (
            torch.empty_like(saved) if saved is not None and wants_velocities else None
        )
        has_stops = problem.model.events or problem.recipe.threshold_column >= 0
        self._ends_only = problem.recipe.discrete and not (
            has_stops or time_gradients or saved is not None
        )
        return interface.Request(record, time_gradients, address(self._velocities))

    def backward(self, needed: Sequence[bool], *upstream: Tensor | None) -> Gradients:
        """Also sets `backward_evaluations`: how often each row's continuous adjoint evaluated the
        field, for its stages and for the parameters' integral."""
        problem, batch = self.problem, self.problem.batch
        given = [None if g is None else in_plain_memory(g) for g in upstream]
        shapes = [(batch, problem.part_sizes[0]), (batch,), (batch,), (0,), (batch, problem.jumps)]
        types = [problem.dtype, *[torch.float64] * 4, *[problem.dtype] * len(problem.shapes)]
        gradients = [
            problem.examples[dtype].new_empty(shape) if need else None
            for shape, dtype, need in zip(shapes + problem.shapes, types, needed, strict=False)
        ]
        counts = problem.examples[torch.int64].new_empty(_COUNTS, batch)
        failed = self._backward(as_results(given, self._most_resets), gradients, counts)
        if not problem.recipe.discrete:
            self.backward_evaluations = counts[_EVALUATIONS]
            if self.after_backward is not None:
                self.after_backward(self.backward_evaluations)
        if failed:
            status = counts[_STATUS]
            if flat := (status == Status.GRAZING).nonzero()[:, 0].tolist():
                raise no_slope(flat)
            raise_for_failures(status, None, problem.settings.max_steps)
        if needed[3]:
            gradients[3] = self._gradient_of_saved_times(given[1])
        return gradients

    def _gradient_of_saved_times(self, upstream: Tensor | None) -> Tensor:
        """A saved state moves with its time at the path's velocity."""
        assert self._velocities is not None
        upstream = torch.zeros_like(self._velocities) if upstream is None else upstream
        return (upstream * self._velocities).where(upstream != 0, 0).sum(2, dtype=torch.float64)

    def push_forward(self, results: Tensors) -> list[Tensor | None]:
        """The tangents of the results of `forward`."""
        assert self._tangents is not None
        # A clone has memory of its own, which a tangent of zeros or an expanded one may lack.
        given = [
            x if x is None else x.clone(memory_format=torch.contiguous_format)
            for x in self._tangents
        ]
        found = [x if x is None else torch.zeros_like(x) for x in results]
        status = torch.zeros_like(self.counts[0])
        if not self._tangent(as_results(found, self._most_resets), as_inputs(given), status):
            return found
        report_failures(status, self.problem.settings.max_steps, self.throw)
        return [x if x is None else zero_rows(x, status > 0) for x in found]
