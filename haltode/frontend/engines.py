"""Choosing the engine for a problem, and solving on it."""

import warnings
from dataclasses import replace

from haltode.core.functions import innermost
from haltode.core.problem import Problem
from haltode.core.scalar_time import SCALAR_TIME_HINT
from haltode.errors import EngineError, SlowEngineWarning, TracingError
from haltode.solvers.batched.engine import BatchedEngine
from haltode.solvers.engine import Engine, EngineResult
from haltode.solvers.fused.engine import solve_fused
from haltode.solvers.fused.tracing.record import ROWS
from haltode.solvers.sde import SdeEngine
from haltode.source import Line, current_line, first_line

_OTHER_ENGINES = "Pass engine='auto' or 'batched', which take any module."
_warned_of: set[str] = set()


def solve_on_best_engine(problem: Problem, what: str) -> tuple[Engine, EngineResult]:
    """`what` is the word for the problem in a message."""
    settings, reason, line = problem.settings, None, None
    if settings.engine in ("auto", "fused"):
        try:
            return solve_fused(problem)
        except EngineError as error:
            if problem.only_fused:
                raise
            line = _line_of(error, problem) if isinstance(error, TracingError) else None
            reason = str(error) if line is None else f"{error} ({line})"
        if settings.engine == "fused":
            advice = SCALAR_TIME_HINT if _expects_scalar_time(problem) else _OTHER_ENGINES
            raise EngineError(f"The fused engine cannot run this {what}: {reason}. {advice}")
    engine = _engine_in_torch(problem)
    result = engine.solve()
    if reason is None:
        return engine, result
    # If a row fails here too, that was the trouble. One system has no `engine` to name.
    if line is not None and result.h_at_failure is None and not problem.system.field.one_system:
        _warn_once(what, reason, line)
    return engine, result._replace(stats=replace(result.stats, reason=reason))


def _line_of(error: TracingError, problem: Problem) -> Line:
    """The line that is at fault; or else the field's first, or that of the call."""
    line = error.line or first_line(innermost(problem.system.field.function)) or current_line()
    return Line(*line or ("<unknown>", 0))


def _warn_once(what: str, reason: str, line: Line) -> None:
    if reason in _warned_of:
        return
    warnings.warn_explicit(
        f"This {what} runs on the batched engine, which may be many times slower than the fused "
        f"one: {reason}. Change that, or pass engine='batched' to silence this.",
        SlowEngineWarning,
        *line,
    )
    _warned_of.add(reason)


def _expects_scalar_time(problem: Problem) -> bool:
    """The tracer calls the functions without the system, which is what finds that out."""
    try:
        system, t, y = problem.on_rows(ROWS)
        system.call_each(t, y)
    except Exception as error:
        return SCALAR_TIME_HINT in str(error)
    return False


def _engine_in_torch(problem: Problem) -> BatchedEngine:
    # These two are imported late because they load SciPy, which takes half a second.
    if problem.settings.engine == "torchsde":
        from haltode.solvers.torchsde import TorchsdeEngine

        return TorchsdeEngine(problem)
    if problem.settings.engine == "torchdiffeq":
        from haltode.solvers.torchdiffeq import TorchdiffeqEngine

        return TorchdiffeqEngine(problem)
    return SdeEngine(problem) if problem.settings.noisy else BatchedEngine(problem)
