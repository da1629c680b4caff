"""The table from torch's core operators to the rules that apply them to symbolic tensors.

A rule has the name and the arguments of its operator in `torch.ops.aten`, and serves `name_` too.
One that is named `name.overload` comes first.
The modules that `expansion.py` imports for that purpose fill the table in.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from haltode.solvers.fused.tracing.symbolic import Symbolic

RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Any])


class RuleKind(Enum):
    """It says what becomes of the types of the operands and the result. See `number_types.py`."""

    ELEMENTWISE = auto()  # The operands are first converted to the type that torch computes in.
    SELECTING = auto()  # Each result is one of the operands' numbers, a place or a truth value.
    SUMMING = auto()  # Each result is a sum of the first operand's numbers.
    PROBING = (
        auto()
    )  # As OTHER. It gets the first operand, and torch's kernel as a function of that.
    OTHER = auto()  # It is for floating-point numbers only.


class Rule(NamedTuple):
    function: Callable[..., Any]
    kind: RuleKind


RULES: dict[str, Rule] = {}


def add_rule(names: str, function: Callable[..., Any], kind: RuleKind = RuleKind.OTHER) -> None:
    """Enter a rule under each of the space-separated `names`."""
    for name in names.split():
        RULES[name] = Rule(function, kind)
        if kind is RuleKind.ELEMENTWISE:
            Symbolic.methods[name] = function


def rule(names: str, kind: RuleKind = RuleKind.OTHER) -> Callable[[RuleFunction], RuleFunction]:
    def register(function: RuleFunction) -> RuleFunction:
        add_rule(names, function, kind)
        return function

    return register


def first_symbolic(*values: Any) -> Symbolic:
    return next(x for x in values if isinstance(x, Symbolic))


def is_number(value: Any, number: float) -> bool:
    """Whether an argument is this very number, as opposed to one that may change between calls."""
    return not isinstance(value, Symbolic) and value == number
