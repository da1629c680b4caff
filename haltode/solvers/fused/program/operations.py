"""The kernel's operations on single numbers, each with its derivative.

To add one, give its expression in `csrc/operations.h` and its derivative here. If torch has a
function of the same name and meaning, that is all: the tracer and the tests read this table.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from haltode.solvers.fused.program.graph import Graph


def _operator(operation: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    if reflected:
        return lambda self, other: self.apply(operation, other, self)
    return lambda self, other: self.apply(operation, self, other)


class Arithmetic(ABC):
    """Python's operators, for a class that can apply the operations to itself and to numbers."""

    @abstractmethod
    def apply(self, operation: str, *operands: Any) -> Self: ...

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)

    def __neg__(self) -> Self:
        return self.apply("neg", self)

    def choose(self, if_true: Any, if_false: Any) -> Self:
        return self.apply("where", self, if_true, if_false)


class Scalar(Arithmetic):
    """One scalar of a graph. Any operation is a method: `a.sigmoid()`, `a.eq(0)`."""

    def __init__(self, graph: Graph, scalar: int) -> None:
        self.graph, self.scalar = graph, scalar

    def apply(self, operation: str, *operands: Any) -> Self:
        graph = self.graph
        scalars = (x.scalar if isinstance(x, Scalar) else graph.literal(x) for x in operands)
        return type(self)(graph, graph.apply(operation, *scalars))

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        return lambda *others: self.apply(operation, self, *others)


def _bell(a: Scalar) -> Scalar:
    return (a * a * -0.5).exp() * (1 / math.sqrt(2 * math.pi))


def _share(g: Scalar, wins: Scalar, ties: Scalar) -> Scalar:
    """As in torch, the two operands of a maximum or a minimum share the gradient of a tie."""
    return wins.choose(g, ties.choose(g * 0.5, 0))


def _over_squared_length(x: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """x / (a² + b²), without squares that may underflow. As in torch it is 0 at the origin."""
    length = a.hypot(b)
    return length.eq(0).choose(0, x / length / length)


# The slope of these can be infinite.
STEEP = {"div", "sqrt", "pow", "hypot", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"}
STEEP |= {"sinh", "cosh", "asin", "acos", "acosh"}

# For each operand, its gradient as a function of the result's gradient g, the result y, and the
# operands. None means zero. A gradient that torch selects rather than multiplies is selected here
# too, so that an infinity on the side that is not taken does no harm.
Derivative = Callable[..., Scalar] | None
OPERATIONS: dict[str, tuple[Derivative, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g * (y / b))),
    "neg": (lambda g, y, a: -g,),
    "add_product": (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, lambda g, *_: g),
    "sub_product": (lambda g, y, a, b, c: -g * b, lambda g, y, a, b, c: -g * a, lambda g, *_: g),
    "lt": (None, None),
    "le": (None, None),
    "eq": (None, None),
    "ne": (None, None),
    "where": (None, lambda g, y, a, b, c: a.choose(g, 0), lambda g, y, a, b, c: a.choose(0, g)),
    "maximum": (
        lambda g, y, a, b: _share(g, a > b, a.eq(b)),
        lambda g, y, a, b: _share(g, b > a, a.eq(b)),
    ),
    "minimum": (
        lambda g, y, a, b: _share(g, a < b, a.eq(b)),
        lambda g, y, a, b: _share(g, b < a, a.eq(b)),
    ),
    "abs": (lambda g, y, a: g * a.sign(),),
    "sign": (None,),
    "floor": (None,),
    "trunc": (None,),
    "round": (None,),
    "to_float32": (lambda g, y, a: g,),
    "fmod": (lambda g, y, a, b: g, lambda g, y, a, b: -(g * (a / b).trunc())),
    "copysign": (lambda g, y, a, b: g * (a.sign() * y.sign()), None),
    "sqrt": (lambda g, y, a: g * (0.5 / y),),
    "sqrt_cubed": (lambda g, y, a: g * (1.5 * a.sqrt()),),
    "hypot": (lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y)),
    "pow": (
        lambda g, y, a, b: b.eq(0).choose(0, g * (b * a.pow(b - 1))),
        lambda g, y, a, b: g * (a.eq(0) * (b >= 0)).choose(0, y * a.log()),
    ),
    "exp": (lambda g, y, a: g * y,),
    "exp2": (lambda g, y, a: g * (y * math.log(2)),),
    "expm1": (lambda g, y, a: g * (y + 1),),
    "log": (lambda g, y, a: g / a,),
    "log2": (lambda g, y, a: g / (a * math.log(2)),),
    "log10": (lambda g, y, a: g / (a * math.log(10)),),
    "log1p": (lambda g, y, a: g / (a + 1),),
    "sin": (lambda g, y, a: g * a.cos(),),
    "cos": (lambda g, y, a: -(g * a.sin()),),
    "sinh": (lambda g, y, a: g * a.cosh(),),
    "cosh": (lambda g, y, a: g * a.sinh(),),
    "tanh": (lambda g, y, a: g.through_tanh(y),),
    "through_tanh": (lambda g, y, a, b: g.through_tanh(b), lambda g, y, a, b: g * (a * (b * -2))),
    "asin": (lambda g, y, a: g / (1 - a * a).sqrt(),),
    "acos": (lambda g, y, a: -(g / (1 - a * a).sqrt()),),
    "atan2": (
        lambda g, y, a, b: g * _over_squared_length(b, a, b),
        lambda g, y, a, b: -(g * _over_squared_length(a, a, b)),
    ),
    "asinh": (lambda g, y, a: g / (a * a + 1).sqrt(),),
    "acosh": (lambda g, y, a: g / (a * a - 1).sqrt(),),
    "erf": (lambda g, y, a: g * ((-(a * a)).exp() * (2 / math.sqrt(math.pi))),),
    "erfc": (lambda g, y, a: g * ((-(a * a)).exp() * (-2 / math.sqrt(math.pi))),),
    "relu": (lambda g, y, a: y.choose(g, 0),),
    "elu": (lambda g, y, a: g * (a > 0).choose(1, y + 1),),
    "sigmoid": (lambda g, y, a: g * (y - y * y),),
    "softplus": (lambda g, y, a: g * a.sigmoid(),),
    "silu": (lambda g, y, a, b: g * a.silu_slope(b), None),  # given b = sigmoid(a)
    "silu_slope": (
        lambda g, y, a, b: g * (b - b * b),
        lambda g, y, a, b: g * (1 + a * (1 - 2 * b)),
    ),
    "gelu": (lambda g, y, a: g * a.gelu_slope(),),
    "gelu_slope": (lambda g, y, a: g * (_bell(a) * (2 - a * a)),),
    "alias": (lambda g, y, a: g,),
    "detach": (None,),
    "with_slope": (lambda g, y, a, b, c: g, lambda g, y, a, b, c: g * c, None),  # a, with c in b
}
