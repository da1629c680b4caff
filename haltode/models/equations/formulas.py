"""Computing expressions with torch."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from haltode.models.equations.expressions import INEQUALITIES, Node
from haltode.models.equations.specification import PI, TIME, Specification

Value = Float[Tensor, " rows"] | float
NetFunction = Callable[[str, Tensor], Tensor]  # (a net's name, its arguments side by side) → output

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
}


class Formulas:
    """Some expressions as one function of their names' values, of which `t` is always one."""

    def __init__(
        self, specification: Specification, results: Iterable[Node], at_start: bool = False
    ) -> None:
        self._results = list(results)
        self._steps = specification.steps_to(self._results, at_start)

    def __call__(
        self,
        given: Mapping[str, Tensor],
        net: NetFunction,
        held: Mapping[Node, Tensor] | None = None,
    ) -> Float[Tensor, "rows results"]:
        """`held` has values that stand in for those of some inequalities."""
        values: dict[str | Node, Value] = {PI: math.pi}
        values |= [*given.items(), *(held or {}).items()]
        for name, node in self._steps.items():
            values[name] = _compute(node, values, net)
        return _side_by_side([_compute(node, values, net) for node in self._results], given[TIME])


def by_name(names: Sequence[str], side_by_side: Tensor) -> dict[str, Tensor]:
    return dict(zip(names, side_by_side.unbind(1), strict=True))


def _compute(node: Node, values: Mapping[str | Node, Any], net: NetFunction) -> Value:
    if node.operation == "number":
        return node.number
    if node.operation == "name":
        return values[node.name]
    if node.operation in INEQUALITIES and node in values:
        return values[node]
    operands = [_compute(operand, values, net) for operand in node.operands]
    if node.operation == "net":
        return net(node.name, _side_by_side(operands, values[TIME]))
    if any(isinstance(x, Tensor) for x in operands):
        return _apply(node.operation, operands, values[TIME])
    # Python's own numbers would raise for 1 / 0, and give a complex one for (-1) ** 0.5.
    numbers = torch.tensor(operands, dtype=torch.float64, device="cpu").unbind()
    return _apply(node.operation, numbers, numbers[0]).item()


def _side_by_side(parts: Iterable[Value], like: Tensor) -> Tensor:
    return torch.stack([_in_each_row(x, like) for x in parts], 1)


def _in_each_row(x: Value, like: Tensor) -> Tensor:
    return x if isinstance(x, Tensor) else torch.full_like(like, x)


def _apply(operation: str, operands: Sequence[Value], like: Tensor) -> Tensor:
    if operation in _ARITHMETIC:
        return _ARITHMETIC[operation](*operands)
    if operation in (*INEQUALITIES, "eq", "ne"):
        return getattr(operator, operation)(*operands).to(like.dtype)
    if operation in ("pow", "sqrt"):
        exponent = operands[1] if operation == "pow" else 0.5
        return _power(_in_each_row(operands[0], like), exponent)
    tensors = [_in_each_row(x, like) for x in operands]
    if operation in ("min", "max"):
        return reduce(torch.minimum if operation == "min" else torch.maximum, tensors)
    return getattr(torch, operation)(*tensors)


def _power(base: Tensor, exponent: Value) -> Tensor:
    """A fractional power is 0 from a base of 0 downwards, and so is its slope.

    A state that starts at 0 would otherwise make the gradient NaN, and one that ends there the
    solve, by overshooting within its tolerance.
    """
    if isinstance(exponent, Tensor):
        is_fraction = exponent != exponent.round()
        vanishes = ((base == 0) | (base < 0) & is_fraction) & (exponent > 0)
    elif exponent > 0 and exponent % 1:
        vanishes = base <= 0
    else:
        return base**exponent
    return torch.where(vanishes, 0.0, torch.where(vanishes, 1.0, base) ** exponent)
