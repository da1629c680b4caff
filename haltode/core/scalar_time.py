"""Recognising a function that was written for a scalar `t`, as torchdiffeq gives it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from haltode import _torch
from haltode.core.functions import SUBSET_HINT, States, Times, UserFunction
from haltode.core.interpolant import Interpolant, listening
from haltode.errors import HaltodeError

# (function, what it returned, the states that it got) → one tensor, with a row for each state
Flatten = Callable[[UserFunction, Any, States], Tensor]

SCALAR_TIME_HINT = (
    "The function works with a scalar `t`, but here `t` has shape (B,), because each row is on its "
    "own clock. Use `t[:, None]` beside a state of shape (B, D), and torch's functions in place of "
    "`math`, `float` and `if`, as in `torch.where(t[:, None] < 1, ...)`. Or use `haltode.odeint`, "
    "where `t` is a scalar."
)


def expects_scalar_time(
    function: UserFunction,
    flatten: Flatten,
    t: Times,
    y: States,
    args: Sequence[Any],
    columns: int | None = None,
) -> bool:
    """Whether the call fails with a time for each row, and works with one time for all.

    Both trials are at the first row's time, so that they differ in the shape of `t` alone.

    Args:
        columns: If given, a result with another number of them counts as a failure.
    """

    def for_signal(signal: Interpolant, time: Tensor, derivative: bool) -> Tensor:
        """A signal for each row takes no scalar, which is no fault of the function's."""
        return time.expand(len(t)) if signal.times.ndim > 1 and not time.ndim else time

    def result_shape(time: Tensor) -> tuple[int, ...] | None:
        with suppress(Exception), _torch.run_eagerly(), listening(for_signal):
            out = function(time.detach().clone(), y.detach().clone(), args)
            if isinstance(out, Tensor) and out.numel() == 1:  # as torchdiffeq's events return
                return ()
            return flatten(function, out, y).shape
        return None

    if not len(t):
        return False
    with_vector = result_shape(t[0].expand(len(t)))
    if with_vector is not None and (columns is None or with_vector[1:] == (columns,)):
        return False
    return result_shape(t[0]) not in (None, with_vector)


def may_come_from_shapes(error: Exception) -> bool:
    """False for the errors that the solver recovers from, which are then spared the trials."""
    recoverable = isinstance(error, (HaltodeError, torch.OutOfMemoryError))
    return not recoverable and "requires grad" not in str(error)


def with_scalar_time_hint(name: str, error: Exception) -> Exception:
    """A new error, of the nearest type to this one's that can be made from a message."""
    cause = str(error).replace(SUBSET_HINT, "").strip() or type(error).__name__
    message = f"{cause}\n`{name}` fails on the shape of `t`. {SCALAR_TIME_HINT}"
    for kind in type(error).__mro__:
        with suppress(Exception):
            if isinstance(new := kind(message), Exception) and SCALAR_TIME_HINT in str(new):
                return new
    return Exception(message)
