"""Whether a recording on eleven rows holds for another batch. A second size settles it.

The functions really run on both. They must make the same calls, with the same Python numbers, but
for sizes that grow in proportion to the batch.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from haltode import _torch
from haltode.core.nested import map_tensors, numbers_in, tensors_in
from haltode.core.problem import Problem
from haltode.errors import TracingError
from haltode.solvers.fused.tracing.functions import each_function
from haltode.solvers.fused.tracing.record import ROWS, Call
from haltode.solvers.fused.tracing.traits import traits_of

# A function, the shape of a result of it, and the axis of that which grows with the batch.
BatchAxes = frozenset[tuple[Any, torch.Size, int]]

_DEPENDS = "its functions depend on the size of the batch, or change between calls"
# These may be told a size that grows, if what they work on grows too.
_RESHAPING = {"view", "reshape", "unflatten", "getitem", "setitem", "narrow", "split"}
_FILL_VALUE_AT = {"full": 1, "new_full": 2}


class _Entry(NamedTuple):
    function: Any
    values: list[Any]  # the Python numbers that it computes with
    sizes: list[Any]  # and those that may be sizes
    operand: list[int]  # the shape of its first argument
    results: list[torch.Size]


class _Log(TorchFunctionMode):
    def __init__(self) -> None:
        self.entries: list[_Entry] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, traits_of(func)
        out = func(*args, **kwargs)
        if traits.is_question:
            return out
        values, sizes, results = [*args, *kwargs.values()], [], out
        if traits.name == "setitem":
            # How much a mask selects depends on the samples, and says nothing of the batch.
            index = map_tensors(lambda x: x | True if x.dtype == torch.bool else x, args[1])
            values, sizes, results = [args[2]], [index], args[0].detach()[index]
        elif (place := _FILL_VALUE_AT.get(traits.name)) is not None:
            values, sizes = (
                [*args[place:], kwargs.get("fill_value")],
                [*args[:place], kwargs.get("size")],
            )
        elif traits.may_be_for_the_batch or traits.name in _RESHAPING:
            values, sizes = [], values
        operand = list(args[0].shape) if args and isinstance(args[0], Tensor) else []
        shapes = [x.shape for x in tensors_in(results)]
        self.entries.append(_Entry(func, numbers_in(values), numbers_in(sizes), operand, shapes))
        return out

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function, (), ())
        def logged(*args: Any) -> Any:
            with self:
                return function(*args)

        return logged


def find_batch_axes(problem: Problem, calls: Sequence[Call], hides_calls: bool) -> BatchAxes:
    """Raises `TracingError` if the functions depend on the size of the batch."""
    rows = max(len(problem.y0), ROWS + 1)
    differentiates = hides_calls or any(call.function is torch.autograd.grad for call in calls)
    few, many = (_entries(problem, count, differentiates) for count in (ROWS, rows))
    if len(few) != len(many):
        raise TracingError(_DEPENDS)

    def growing(small: Sequence[Any], large: Sequence[Any]) -> list[int]:
        """The places at which the two differ."""
        pairs = list(zip(small, large, strict=False))
        if len(small) != len(large) or any(a != b and a * rows != b * ROWS for a, b in pairs):
            raise TracingError(_DEPENDS)
        return [i for i, (a, b) in enumerate(pairs) if a != b]

    found: set[tuple[Any, torch.Size, int]] = set()
    for a, b in zip(few, many, strict=True):
        if (a.function, a.values, len(a.results)) != (b.function, b.values, len(b.results)):
            raise TracingError(_DEPENDS)
        axes = [growing(*shapes) for shapes in zip(a.results, b.results, strict=True)]
        may_grow = traits_of(a.function).may_be_for_the_batch or a.operand != b.operand
        if growing(a.sizes, b.sizes) and not (may_grow and any(axes)):
            raise TracingError(_DEPENDS)
        for shape, grown in zip(a.results, axes, strict=True):
            if len(grown) > 1:
                raise TracingError(
                    "its functions make a tensor with an entry for each pair of rows"
                )
            found.update((a.function, shape, axis) for axis in grown)
    return frozenset(found)


def _entries(problem: Problem, count: int, differentiates: bool) -> list[_Entry]:
    """Of one call of each function, on so many rows."""
    log = _Log()

    def detached(x: Tensor, has_rows: bool) -> Tensor:
        """An empty batch has no rows to take, so zeros stand in."""
        return x.new_zeros(1, *x.shape[1:]) if has_rows and not len(x) else x.detach()

    plain = problem.map_tensors(detached)
    system, t, y = replace(plain, system=plain.system.wrapped_in(log.around)).on_rows(count)
    with ExitStack() as stack:
        stack.enter_context(_torch.run_eagerly())
        if not differentiates:
            stack.enter_context(_torch.nothing_saved_for_backward())
        try:
            for function in each_function(system):
                function.call(t.to(y.dtype), y.requires_grad_(differentiates).clone())
        except Exception as error:  # If it fails in the solve too, that will show the error.
            raise TracingError(f"its functions raised {error!r} on {count} rows") from None
    return log.entries
