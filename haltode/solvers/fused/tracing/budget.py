"""How long `auto` waits for a program to be built: about as long as batched has taken, or would.

Work is in the units of `Graph.spend`, of about 0.1 ms. It is counted and not timed, so a busy
machine changes no choice of engine.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from haltode.core.problem import Problem
from haltode.errors import EngineError
from haltode.solvers.fused.tracing.record import ROWS, Call
from haltode.solvers.fused.tracing.rules import RULES, RuleKind
from haltode.solvers.fused.tracing.symbolic import WORK_OF_A_WEIGHT
from haltode.solvers.fused.tracing.traits import traits_of

# So much is built at once. Beyond the most, torch's own kernels hide the cost of calling them.
WORK_AT_ONCE, MOST_WORK = 4_000, 32_000
# A short solve on batched with its gradient: for itself, for each call of torch that the functions
# make, and in each row for each number that they compute and for each weight.
_WORK_OF_A_SOLVE, _WORK_OF_A_CALL = 200, 4
_WORK_OF_A_NUMBER_IN_A_ROW, _WORK_OF_A_WEIGHT_IN_A_ROW = 3e-3, 3e-5

_many_solves = ContextVar("many_solves", default=False)


@contextmanager
def expecting_many_solves() -> Iterator[None]:
    """Within this, `auto` builds at the first solve whatever it would build in the end."""
    token = _many_solves.set(True)
    try:
        yield
    finally:
        _many_solves.reset(token)


class NotYetError(EngineError):
    """The program will be built once the solves without it have cost as much."""


class Budget:
    """That of one recording."""

    def __init__(self, calls: Sequence[Call], shared: Sequence[Tensor]) -> None:
        # These are of all the rows that were recorded.
        self._numbers = sum(call.results[0][1].numel() for call in calls if _is_elementwise(call))
        self._weights = sum(x.numel() for x in shared)
        self._of_a_solve = _WORK_OF_A_SOLVE + _WORK_OF_A_CALL * len(calls)
        self._saved = float(WORK_AT_ONCE)

    def least_work(self, rows: int) -> float:
        """This much shows before the calls are expanded, so most large models are refused at once."""
        return self._numbers / rows + WORK_OF_A_WEIGHT * self._weights

    def after_a_solve(self, problem: Problem) -> float:
        """The work that is now allowed. It only doubles, so that few builds are given up."""
        recorded = 1 if problem.system.field.one_system else ROWS
        of_a_row = _WORK_OF_A_NUMBER_IN_A_ROW * self._numbers / recorded
        of_a_row += _WORK_OF_A_WEIGHT_IN_A_ROW * self._weights
        self._saved += self._of_a_solve + len(problem.y0) * of_a_row
        allowed = WORK_AT_ONCE * 2 ** math.floor(math.log2(self._saved / WORK_AT_ONCE))
        return MOST_WORK if _many_solves.get() else min(allowed, MOST_WORK)

    def exceeded(self, most_work: float) -> EngineError:
        kind = NotYetError if most_work < MOST_WORK else EngineError
        return kind("its functions would take too long to build")


def _is_elementwise(call: Call) -> bool:
    rule = RULES.get(traits_of(call.function).name)
    return rule is not None and rule.kind is RuleKind.ELEMENTWISE
