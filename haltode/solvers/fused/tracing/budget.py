"""How long `auto` waits for a program to be built: about as long as batched has taken, or would.

Work is in the units of `Graph.spend`, of about 0.1 ms. It is counted and not timed, so a busy
machine changes no choice of engine.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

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


class Budget:
    """That of one recording."""

    def __init__(self, calls: Sequence[Call], shared: Sequence[Tensor]) -> None:
        numbers = sum(call.results[0][1].numel() for call in calls if _is_elementwise(call)) / ROWS
        weights = sum(x.numel() for x in shared)
        # This much shows before the calls are expanded, so most large models are refused at once.
        self.least_work = numbers + WORK_OF_A_WEIGHT * weights
        self._of_a_solve = _WORK_OF_A_SOLVE + _WORK_OF_A_CALL * len(calls)
        self._of_a_row = _WORK_OF_A_NUMBER_IN_A_ROW * numbers + _WORK_OF_A_WEIGHT_IN_A_ROW * weights
        self._saved = float(WORK_AT_ONCE)

    def after_a_solve_of(self, batch: int) -> float:
        """The work that is now allowed. It only doubles, so that few builds are given up."""
        self._saved += self._of_a_solve + batch * self._of_a_row
        allowed = WORK_AT_ONCE * 2 ** math.floor(math.log2(self._saved / WORK_AT_ONCE))
        return MOST_WORK if _many_solves.get() else min(allowed, MOST_WORK)


def _is_elementwise(call: Call) -> bool:
    rule = RULES.get(traits_of(call.function).name)
    return rule is not None and rule.kind is RuleKind.ELEMENTWISE
