"""Choosing the engine for a problem, and solving on it."""

from haltode.core.problem import Problem
from haltode.errors import EngineError
from haltode.frontend.diagnosis import check_rows_are_independent
from haltode.solvers.batched.engine import BatchedEngine
from haltode.solvers.engine import Engine, EngineResult
from haltode.solvers.fused.engine import fused_engine


def solve_on_best_engine(problem: Problem, what: str) -> tuple[Engine, EngineResult]:
    """`what` is the word for the problem in a message."""
    engine = _choose_engine(problem, what)
    result = engine.solve()
    if isinstance(engine, BatchedEngine):
        check_rows_are_independent(problem, result)
    return engine, result


def _choose_engine(problem: Problem, what: str) -> Engine:
    # These two are imported late because they load SciPy, which takes half a second.
    if problem.settings.noisy:
        from haltode.solvers.torchsde import TorchsdeEngine

        return TorchsdeEngine(problem)
    if (name := problem.settings.engine) == "torchdiffeq":
        from haltode.solvers.torchdiffeq import TorchdiffeqEngine

        return TorchdiffeqEngine(problem)
    if name != "batched":
        try:
            return fused_engine(problem)
        except EngineError as reason:
            if name == "fused":
                raise EngineError(
                    f"The fused engine cannot run this {what}: {reason}. Pass engine='auto' or "
                    "'batched', which take any module."
                ) from None
    return BatchedEngine(problem)
