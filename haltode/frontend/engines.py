"""Choosing the engine for a problem, and solving on it."""

from haltode.core.problem import Problem
from haltode.errors import EngineError
from haltode.solvers.batched.engine import BatchedEngine
from haltode.solvers.engine import Engine, EngineResult
from haltode.solvers.fused.engine import solve_fused


def solve_on_best_engine(problem: Problem, what: str) -> tuple[Engine, EngineResult]:
    """`what` is the word for the problem in a message."""
    settings = problem.settings
    if settings.engine in ("auto", "fused") and not settings.noisy:
        try:
            return solve_fused(problem)
        except EngineError as reason:
            if settings.engine == "fused":
                raise EngineError(
                    f"The fused engine cannot run this {what}: {reason}. Pass engine='auto' or "
                    "'batched', which take any module."
                ) from None
    engine = _engine_in_torch(problem)
    return engine, engine.solve()


def _engine_in_torch(problem: Problem) -> BatchedEngine:
    # These two are imported late because they load SciPy, which takes half a second.
    if problem.settings.noisy:
        from haltode.solvers.torchsde import TorchsdeEngine

        return TorchsdeEngine(problem)
    if problem.settings.engine == "torchdiffeq":
        from haltode.solvers.torchdiffeq import TorchdiffeqEngine

        return TorchdiffeqEngine(problem)
    return BatchedEngine(problem)
