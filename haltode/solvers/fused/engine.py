"""The `fused` engine: the traced functions in the native kernel, interpreted or as emitted code."""

import warnings
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from haltode import _torch
from haltode.core.problem import Problem, TimeTable, changed
from haltode.core.solution import Resets, Stats
from haltode.errors import EngineError, TracingError
from haltode.sensitivity.first_order import with_tangents
from haltode.sensitivity.fused import SolveAgain, run_kernel
from haltode.solvers.engine import Engine, EngineResult
from haltode.solvers.fused import native
from haltode.solvers.fused.comparison import check_when_due
from haltode.solvers.fused.gpu import nvrtc
from haltode.solvers.fused.gpu.first_use import device_problem
from haltode.solvers.fused.in_torch import solve_in_torch
from haltode.solvers.fused.one_system import (
    as_rows,
    joined,
    with_gradients_only_for,
    with_steps_for_rows_at_rest,
)
from haltode.solvers.fused.passes import KernelPasses, KernelProblem
from haltode.solvers.fused.steps.jacobian import MOST_PIVOTED_CONSTRAINTS
from haltode.solvers.fused.threads import safe_threads
from haltode.solvers.fused.tracing.branches import GuardError
from haltode.solvers.fused.tracing.kept import call_at
from haltode.solvers.fused.tracing.session import history_of
from haltode.solvers.fused.tracing.trace import Trace, trace

_NOT_BUILT = (
    "haltode's native kernel was not built. Install a C++ compiler (g++ or clang++), then "
    "reinstall haltode with `pip install --no-cache-dir --force-reinstall --no-deps`"
)


def solve_fused(problem: Problem) -> tuple[Engine, EngineResult]:
    """Raises `EngineError`, with the reason, if there is no result that can be trusted.

    Of one system that has rows, only the saved states are the system's, as `join_state` gives them.
    The rest is each row's.
    """
    library = _kernel_for(problem)
    _check_settings(problem)
    with safe_threads():
        traced = trace(problem)
        try:
            engine, result = _solve_traced(library, problem, traced)
        except BaseException:
            traced.effects.undo()
            raise
    if traced.effects.any_found:
        evaluations = max(result.stats.evaluations.tolist(), default=0)
        # torchdiffeq's fixed steps have no closing stage.
        spare = problem.system.field.one_system and not problem.settings.adaptive
        traced.effects.count(evaluations - spare)
    traced.effects.forget_the_start()
    return engine, result


def _solve_traced(
    library: native.NativeLibrary, problem: Problem, traced: Trace
) -> tuple[Engine, EngineResult]:
    one_system, settings = problem.system.field.one_system, problem.settings
    given = with_gradients_only_for(problem.params, traced) if problem.only_params else traced
    engine = KernelEngine(as_rows(problem, traced) if one_system else problem, given)
    result = engine.solve()
    if one_system and (limited := with_steps_for_rows_at_rest(engine.problem, result)):
        engine = KernelEngine(limited, given)
        result = engine.solve()
    if result.h_at_failure is not None and len(settings.algebraic) > MOST_PIVOTED_CONSTRAINTS:
        engine = KernelEngine(changed(problem, pivots_all=True), given)
        result = engine.solve()
    may_differ = traced.model.has_requirements and settings.engine == "auto"
    if result.h_at_failure is not None and (one_system or may_differ):
        raise _why_it_failed(problem, traced)
    check_when_due(library, problem, traced, result)
    if traced.recorded.recorder.keeps_tensors:
        t, y = result.t, torch.cat([result.y, *result.quadratures], 1)
        if one_system:
            t, y = t[:1], joined(y[:, None], problem, traced.rows).flatten(1)
        call_at(problem, t, y)
    if one_system and result.ys is not None:
        result = result._replace(ys=joined(result.ys, problem, traced.rows))
    return engine, result


def _why_it_failed(problem: Problem, traced: Trace) -> EngineError:
    """The next solver shows whether it was the program's fault, and words the error if not."""
    if sites := traced.recorded.sites:
        history = history_of(problem)
        history.watch = None  # The other side of a branch may change other variables.
        return GuardError(history.branches, sites)
    if traced.model.has_requirements:
        return TracingError("a row may have met a number that is out of the program's range")
    return EngineError("the solve failed")


def _kernel_for(problem: Problem) -> native.NativeLibrary:
    """The CPU's, which checks a program that is to run on a GPU too."""
    if (library := native.kernel(problem.y0.dtype)) is None:
        if problem.settings.engine == "auto":
            _warn_once_that_the_kernel_is_missing()
        raise EngineError(_NOT_BUILT)
    return library


def _check_settings(problem: Problem) -> None:
    adjoint = problem.settings.adjoint
    if adjoint.name == "backsolve":
        raise EngineError("it has the gauss, quadrature and backprop adjoints, not backsolve")
    if adjoint.name == "backprop" and _torch.in_forward_mode():
        raise EngineError(
            "it has forward mode with the gauss and quadrature adjoints, not backprop"
        )
    if adjoint.checkpoint_every is not None:
        raise EngineError("it has no checkpoints")
    if type(problem.y0) not in (Tensor, torch.nn.Parameter):
        raise EngineError("it takes plain tensors")
    if not _is_native(problem.y0) and (obstacle := nvrtc.why_not(problem.y0.device)):
        raise EngineError(obstacle)
    if problem.system.events and (problem.time_dtype or problem.y0.dtype) != problem.y0.dtype:
        raise EngineError("it gives the time of an event in the state's type")


def _is_native(y0: Tensor) -> bool:
    return y0.is_cpu


class KernelEngine:
    def __init__(self, problem: Problem, traced: Trace) -> None:
        library = _kernel_for(problem)
        self.problem, self.trace = problem, traced
        self.copy: KernelProblem
        if not _is_native(problem.y0):
            self.copy = device_problem(library, problem, self.trace)
        else:
            self.copy = native.NativeProblem(library, problem, self.trace)
        self.tracking = torch.is_grad_enabled()
        self.parameters = problem.declared_parameters if self.tracking else []

    def solve(self) -> EngineResult:
        run, (t, ys, reset_times, y, *quadratures) = self._run(self.problem.t_eval, self.trace)
        status, event, steps, rejected, evaluations, count, h = run.counts.unbind()
        if run.reset_events is None:
            resets = Resets(*_no_resets(self.copy.batch, y.dtype, self.copy.device), count)
        else:
            resets = Resets(reset_times, run.reset_events, count)
        stats = Stats(steps, rejected, evaluations, "fused")
        h_at_failure = h.view(torch.float64) if run.failed else None
        return EngineResult(y, quadratures, t, event, status, stats, ys, resets, h_at_failure)

    def evaluate(self, times: TimeTable) -> Tensor:
        """The kernel solves its copy of the problem again, and so need not keep the steps."""
        if _torch.tangent_of(times) is not None and not self.trace.model.forward_mode:
            if not self.copy.recipe.discrete:
                return KernelEngine(self.problem, trace(self.problem)).evaluate(times)
            states = solve_in_torch(self.problem, self.trace, self._inputs(times, self.trace))[1]
            assert states is not None
            return states
        with torch.set_grad_enabled(self.tracking and torch.is_grad_enabled()):
            return self._run(times, self._with_live_graph())[1][1]

    def _inputs(self, t_eval: TimeTable | None, traced: Trace) -> list[Tensor | None]:
        problem = self.problem
        ends = [end if isinstance(end, Tensor) else None for end in problem.span.ends]
        return [problem.y0, *ends, t_eval, problem.jump_t, *traced.row_data, *traced.shared]

    def _run(self, t_eval: TimeTable | None, traced: Trace) -> tuple[KernelPasses, Any]:
        problem, inputs = self.problem, self._inputs(t_eval, traced)
        if not _torch.in_forward_mode() or all(_torch.tangent_of(x) is None for x in inputs):
            run = self.copy.passes(t_eval)
            one_system, again = problem.system.field.one_system, None
            if self.copy.recipe.discrete:
                again = SolveAgain(partial(solve_in_torch, problem, traced), on_failure=one_system)
            effects = traced.effects
            if one_system and again is None and effects.any_found:
                run.after_backward = lambda each: effects.count(
                    int(each.max()), since_the_start=False
                )
            return run, run_kernel(run, inputs, self.parameters, again=again)
        run = self.copy.passes(t_eval, list(map(_torch.tangent_of, inputs[:5])))
        with _torch.set_forward_mode_enabled(False):
            results = run_kernel(run, inputs, self.parameters)
        if run.failed and run.throw:
            return run, results  # The front end is about to raise.
        return run, with_tangents(results, run.push_forward(results))

    def _with_live_graph(self) -> Trace:
        """The trace, with the tensors that the functions computed for it made afresh if possible.

        A backward pass since the solve may have freed the graph of the old ones.
        """
        old = self.trace
        if not torch.is_grad_enabled() or all(x.grad_fn is None for x in old.shared):
            return old
        try:
            new = trace(self.problem)
        except EngineError:
            return old
        pairs = zip(new.shared, old.shared, strict=False)
        same = (
            a is b or (a.grad_fn is not None and torch.equal(a, b))
            for a, b in pairs
            if a.requires_grad
        )
        return new if new.model is old.model and all(same) else old


@lru_cache(maxsize=16)
def _no_resets(batch: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """These have no entries, so all solves can share them."""
    times = torch.empty(batch, 0, dtype=dtype, device=device)
    return times, times.long()


@cache
def _warn_once_that_the_kernel_is_missing() -> None:
    warnings.warn(f"{_NOT_BUILT}. Until then the slower batched engine runs.", stacklevel=2)
