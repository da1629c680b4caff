"""The `fused` engine on a GPU: a traced stack of linear layers, in the Triton kernels' terms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from haltode._torch import Gradients, in_forward_mode
from haltode.core.problem import Problem, TimeTable
from haltode.core.solution import Resets, Stats, Status
from haltode.errors import EngineError
from haltode.sensitivity.fused import run_kernel
from haltode.solvers.batched.engine import BatchedEngine
from haltode.solvers.engine import EngineResult
from haltode.solvers.fused import gpu
from haltode.solvers.fused.gpu import self_test
from haltode.solvers.fused.gpu.stack_problem import Counts, Halting, Kernel, StackProblem, Stops
from haltode.solvers.fused.gpu.stacks import Layer, find_stacks
from haltode.solvers.fused.tracing.trace import trace


class TritonEngine:
    def __init__(self, problem: Problem) -> None:
        if obstacle := _obstacle(problem):
            raise EngineError(f"on a GPU {obstacle}")
        system, span, halting = problem.system, problem.span, None
        self.trace = trace(problem, keep_matrices=True)
        field, rate, offset = find_stacks(self.trace)
        threshold = system.events.threshold if system.events else None
        self.problem, self.x0 = problem, problem.y0
        if (rate is None) != (threshold is None):
            raise EngineError("on a GPU it takes quadrature variables only with a threshold")
        if rate is not None and threshold is not None:
            halting = Halting(rate, threshold.value, offset, problem.detach_time)
        self.task = StackProblem(field, halting, span.t0, span.t1, None, problem.settings)
        if reason := gpu.why_not(self.task, self.x0):
            raise EngineError(reason)
        if not self._is_trusted(problem.t_eval):
            raise EngineError("its kernel failed the first-use check")
        self.parameters = problem.declared_parameters if torch.is_grad_enabled() else []

    def solve(self) -> EngineResult:
        stops, counts = self._run(self.problem.t_eval)
        status, steps, rejected, evaluations = counts.unbind()
        if self.task.halting is None:
            self._copy_inputs()
        batch, event = len(status), (status == Status.EVENT).long() - 1
        resets = Resets(stops.y.new_empty(batch, 0), event.new_empty(batch, 0), 0 * event)
        h = (stops.time.detach() - self.problem.span.t0).abs() / steps
        h = h if self.task.settings.adaptive else torch.full_like(h, self.task.settings.dt or 0)
        sizes = [self.x0.shape[1], *self.problem.quadrature_sizes]
        y, *quadratures = (part.clone() for part in stops.y.split_with_sizes(sizes, 1))
        stats = Stats(steps, rejected, evaluations, "fused")
        return EngineResult(
            *(y, quadratures, stops.time, event, status, stats),
            *(stops.saved, resets, h if (status > Status.EVENT).any() else None),
        )

    def evaluate(self, times: TimeTable) -> Tensor:
        if not self._is_trusted(times):
            problem = self_test.as_problem(self.task._replace(saved_times=times), self.x0)
            states = BatchedEngine(problem).solve().ys
        else:
            states = self._run(times)[0].saved
        assert states is not None
        return states

    def _copy_inputs(self) -> None:
        """`evaluate` takes the steps again, by when the user may have changed the originals."""
        field = self.task.field
        layers = [Layer(w.clone(), b if b is None else b.clone(), f) for w, b, f in field.layers]
        self.task = self.task._replace(field=field._replace(layers=tuple(layers)))
        self.x0 = self.x0.clone()

    def _is_trusted(self, saved_times: Tensor | None) -> bool:
        """The kernel has yet to pass its tests on a GPU, so `auto` tries it out first."""
        if self.task.settings.engine != "auto":
            return True
        return self_test.passes(gpu.forward, self.task._replace(saved_times=saved_times), self.x0)

    def _run(self, t: TimeTable | None) -> tuple[Stops, Counts]:
        """Solve, and save the states at times `t`, which may be unordered or outside the span."""
        if t is None:
            return solve_stack(gpu.forward, self.task, self.x0, self.parameters)
        span = self.problem.span
        direction = span.direction[:, None]
        keys = (t.detach() * direction).clamp(
            *(end[:, None] * direction for end in (span.t0, span.t1))
        )
        in_order, order = keys.sort()
        task = self.task._replace(saved_times=(in_order * direction).contiguous())
        stops, counts = solve_stack(gpu.forward, task, self.x0, self.parameters)
        assert stops.saved is not None
        saved = stops.saved.take_along_dim(order.argsort()[..., None], 1)
        if t.requires_grad:  # Within the span, a state moves with its time at the field's velocity.
            moves = (t == keys * direction) & (counts[0] <= Status.EVENT)[:, None]
            t = t.where(moves, 0).to(saved.dtype)
            with torch.no_grad():
                velocity = task.field.evaluate(t, saved).where(moves[..., None], 0)
            saved = saved + velocity * (t - t.detach())[..., None]
        return stops._replace(saved=saved), counts


class _StackSolve:
    """A `KernelSolve`, whose inputs are x0 and each layer's weight and bias."""

    def __init__(self, kernel: Kernel, task: StackProblem, x0: Tensor) -> None:
        self.kernel, self.task, self.x0, self.throw = kernel, task, x0.detach(), task.settings.throw

    def forward(self, needed: Sequence[bool] | None) -> tuple[Tensor | None, ...]:
        stops, self.counts, self.tape = self.kernel(self.task, self.x0, needed is not None)
        self.status = self.counts[0].clone()  # By the backward pass, the user may have changed it.
        self.outlines = [None if x is None else x.shape for x in stops]
        return tuple(stops)

    def backward(self, needed: Sequence[bool], *upstream: Tensor | None) -> Gradients:
        assert self.tape is not None
        y, t, saved = (
            self.x0.new_zeros(shape) if g is None and shape is not None else g
            for g, shape in zip(upstream, self.outlines, strict=True)
        )
        assert y is not None and t is not None
        return self.tape.backward(Stops(y, t, saved))


def solve_stack(
    kernel: Kernel, task: StackProblem, x0: Tensor, parameters: Sequence[Tensor] = ()
) -> tuple[Stops, Counts]:
    solve = _StackSolve(kernel, task, x0)
    return Stops(*run_kernel(solve, [x0, *task.weights], parameters)), solve.counts


def _obstacle(problem: Problem) -> str | None:
    system, span = problem.system, problem.span
    if system.impulses or (system.events is not None and system.events.threshold is None):
        return "it takes no `event`"
    if system.integrand is not None and problem.t_eval is not None:
        return "it saves no states of a halting block"
    if in_forward_mode():
        return "it has no forward mode"
    if problem.jump_t is not None or system.data:
        return f"it takes no `{'args' if system.data else 'jump_t'}`"
    if not system.field.layout.flat or problem.y0.dtype != torch.float32:
        return "it takes one float32 tensor of shape (batch, features) as the state"
    if span.t0.requires_grad or span.t1.requires_grad:
        return "it has no gradient in `t0` or `t1`"
    return "it takes one number as `atol`" if isinstance(problem.settings.atol, Tensor) else None
