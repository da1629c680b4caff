"""How long `auto` waits for a program to be built: about as long as batched has taken, or would.

Work is in the units of `Graph.spend`, of under 0.1 ms. It is counted and not timed, so a busy
machine changes no choice of engine.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from haltode.core.problem import Problem
from haltode.errors import EngineError
from haltode.solvers.fused.program.model import TracedModel
from haltode.solvers.fused.tracing.record import ROWS, Call
from haltode.solvers.fused.tracing.rules import RULES, RuleKind
from haltode.solvers.fused.tracing.symbolic import WORK_OF_A_WEIGHT
from haltode.solvers.fused.tracing.traits import traits_of

# So much is built at once. Beyond the most, torch's own kernels hide the cost of calling them.
WORK_AT_ONCE, MOST_WORK = 4_000, 32_000
# Code for torchdiffeq has no `engine` by which to ask for more.
_WORK_AT_ONCE_FOR_A_SYSTEM = 16_000
# With more products in a row's evaluation, torch's own kernels are as fast. torchdiffeq's adjoint
# loses for longer, since it has every weight in its state.
_MOST_PRODUCTS, _MOST_PRODUCTS_AGAINST_AN_ADJOINT = 380_000, 4_000_000
# A short solve on batched with its gradient: for itself, for each call of torch that the functions
# make, and in each row for each number that they compute and for each weight.
_WORK_OF_A_SOLVE, _WORK_OF_A_CALL = 200, 4
_WORK_OF_A_NUMBER_IN_A_ROW, _WORK_OF_A_WEIGHT_IN_A_ROW = 3e-3, 3e-5
_WORK_OF_DENSE_FACTORS = 5e-4  # in a stiff solve there, for each row and the cube of its size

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

    def __init__(self, calls: Sequence[Call], shared: Sequence[Tensor], one_system: bool) -> None:
        # These are of all the rows that were recorded.
        self._numbers = sum(call.results[0][1].numel() for call in calls if _is_elementwise(call))
        self._patches = sum(map(_numbers_in_patches, calls))
        self._weights = sum(x.numel() for x in shared)
        self._of_a_solve = _WORK_OF_A_SOLVE + _WORK_OF_A_CALL * len(calls)
        self._saved = float(_WORK_AT_ONCE_FOR_A_SYSTEM if one_system else WORK_AT_ONCE)

    def least_work(self, rows: int, shared: Sequence[Tensor]) -> float:
        """This shows before the calls are expanded, so most large models are refused at once."""
        weights = sum(x.numel() for x in shared)
        return self._numbers / rows + self._patches + WORK_OF_A_WEIGHT * weights

    def after_a_solve(self, problem: Problem) -> float:
        """The work that is now allowed. It only doubles, so that few builds are given up."""
        recorded = 1 if problem.system.field.one_system else ROWS
        of_a_row = _WORK_OF_A_NUMBER_IN_A_ROW * self._numbers / recorded
        of_a_row += _WORK_OF_A_WEIGHT_IN_A_ROW * self._weights
        self._saved += self._of_a_solve + len(problem.y0) * of_a_row
        # No kernel of torch's hides the cost of a dense Jacobian.
        batch, size = problem.y0.shape
        of_factors = _WORK_OF_DENSE_FACTORS * batch * size**3 * problem.settings.implicit
        saved = MOST_WORK if _many_solves.get() else min(self._saved, MOST_WORK)
        return WORK_AT_ONCE * 2 ** math.floor(math.log2((saved + of_factors) / WORK_AT_ONCE))


def too_large(work: float, allowed: float) -> EngineError:
    """For a program that takes at least this much work."""
    kind = NotYetError if max(work, allowed + 1) <= MOST_WORK else EngineError
    return kind("its functions would take too long to build")


def check_gain(problem: Problem, model: TracedModel) -> None:
    """Raises `EngineError` if torchdiffeq would be as fast."""
    has_adjoint = problem.settings.adjoint.name != "backprop" and torch.is_grad_enabled()
    most = _MOST_PRODUCTS_AGAINST_AN_ADJOINT if has_adjoint else _MOST_PRODUCTS
    if model.build_once(_products) > most:
        raise EngineError("its time goes on large products, in which torch is as fast")


def _products(model: TracedModel) -> int:
    nodes = map(model.graph.node, model.graph.ancestors(model.functions[0]))
    return sum(
        model.graph.matrices[x.detail].weights.size for x in nodes if x.operation == "linear"
    )


def _numbers_in_patches(call: Call) -> int:
    """Those that a convolution gathers for one image."""
    if call.function not in (torch.conv1d, torch.conv2d, torch.conv3d) or len(call.args) < 2:
        return 0
    weight = call.args[1]
    if weight.source != "shared":
        return 0
    _, channels, *window = weight.shape_and_type[0]
    return channels * math.prod(window) * call.results[0][1][-len(window) :].numel()


def _is_elementwise(call: Call) -> bool:
    rule = RULES.get(traits_of(call.function).name)
    return rule is not None and rule.kind is RuleKind.ELEMENTWISE
