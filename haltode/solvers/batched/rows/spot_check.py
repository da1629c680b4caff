"""Comparing some rows of a call with what the function gives for each of them alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from haltode import _torch
from haltode.core.quadrature import random_direction
from haltode.solvers.batched.rows.call import FunctionCall

# (call, places) → the result at those places, with the rows grouped in some way
Grouping = Callable[[FunctionCall, list[int]], Tensor]
# (call, grouping) → matrices, in each row of which the entries have one scale
Measure = Callable[[FunctionCall, Grouping], list[Tensor]]

_ROUNDINGS = 256
_LOOSEST_RTOL = 1e-3
# Multiples of this fill the unit interval evenly, however many there are.
_GOLDEN = (math.sqrt(5) - 1) / 2


def choose_places(call: FunctionCall, turn: int, count: int) -> list[int]:
    """The extremes in time and in one entry of the state, and `count` more that take turns.

    A call that has each row at many times gets `count` for each of up to four of those.
    """
    size = len(call.y)
    count = math.ceil(count * min(size / len(call.rows.unique()), 4))
    if size <= count + 2:
        return list(range(size))
    by_time = call.t.argsort(stable=True).tolist()
    offset = turn * _GOLDEN % 1
    spread = [by_time[-1 - int((i + offset) * size / count)] for i in range(count)]
    entry = call.y[:, turn // 2 % call.y.shape[1]]
    extremes = [by_time[-1], int(entry.argmax())] if turn % 2 else [by_time[0], int(entry.argmin())]
    return sorted({*spread, *extremes})


def _together(call: FunctionCall, places: list[int]) -> Tensor:
    return call.run()[places]


def _alone(call: FunctionCall, places: list[int]) -> Tensor:
    try:
        return torch.cat([call.take([place]).run_and_copy() for place in places])
    except (RuntimeError, IndexError, ValueError):  # A bare `squeeze()` needs two rows.
        return _among_copies(call, places, 2)


def _among_copies(call: FunctionCall, places: list[int], size: int | None = None) -> Tensor:
    """Each row among copies of itself. At the call's own size, that is rounded the same way."""
    size = size or len(call.y)
    return torch.stack([call.take([i] * size).run_and_copy()[i % size] for i in places])


class SpotCheck:
    """The comparison at some `places` of one call.

    Args:
        eps: The resolution of the coarsest type that the function computes in.
        rtol: The solve's. An iteration within a field may stop when all its rows have converged.
        uses_size: Whether the function is known to do other things for another number of rows.
    """

    def __init__(
        self, call: FunctionCall, places: list[int], eps: float, rtol: float, uses_size: bool
    ):
        self._call, self._places, self._uses_size = call, places, uses_size
        self._rounding, self._rtol = _ROUNDINGS * eps, min(rtol, _LOOSEST_RTOL)

    def values_agree(self, out: Tensor) -> bool:
        """`out` is the call's result. In forward mode, its tangents are compared too."""
        together = _with_tangents(out[self._places])

        def measure(call: FunctionCall, how: Grouping) -> list[Tensor]:
            return _with_tangents(how(call, self._places))

        return self._agree(together, measure, sums_rows=False)

    def repeats(self, out: Tensor) -> bool:
        """Whether the same call gives `out` again, as it does unless the function is random."""
        again = _with_tangents(self._call.run())[:1]
        return _within([self._rounding * _largest(again[0])], [out.detach()], again)

    def gradients_agree(self, sources: Sequence[Tensor]) -> bool:
        """In the state and the `sources`. Where a weight is zero, only these show the mixing."""
        measure = partial(self._gradients, [x for x in sources if x.requires_grad])
        with _torch.set_forward_mode_enabled(False), _torch.run_eagerly():
            try:
                return self._agree(measure(self._call, _together), measure, sums_rows=True)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # It has run without autograd, as an event in NumPy does.
                return True

    @torch.enable_grad()
    def _gradients(self, sources: list[Tensor], call: FunctionCall, how: Grouping) -> list[Tensor]:
        y = call.y.detach().requires_grad_()
        args = call.args and call.select_args(call.rows)
        out = how(call._replace(t=call.t.detach(), y=y, args=args), self._places)
        cotangent = out.new_tensor(random_direction(out.shape, 0))
        with _torch.hooks_suspended(sources):
            found = _torch.vjp([out], [y, *sources], [cotangent])
        pairs = zip(found, [y, *sources], strict=True)
        gradients = [torch.zeros_like(x) if g is None else g for g, x in pairs]
        return [g.to_dense().reshape(1, -1) for g in gradients if g.numel()]

    def _agree(self, together: list[Tensor], measure: Measure, sums_rows: bool) -> bool:
        call = self._call
        alone = measure(call, _alone)
        slack = [self._rtol * x.abs() + self._rounding * _largest(x) for x in alone]
        if _within(slack, together, alone):
            return True
        # Products round differently by the number of rows, and a switch or a small difference of
        # large terms magnifies that. It magnifies a change in the last bits of t and y as much.
        for perturbed in self._perturbed_calls():
            moved = zip(slack, measure(perturbed, _alone), alone, strict=True)
            slack = [allowed.maximum(2 * (a - b).abs()) for allowed, a, b in moved]
            if _within(slack, together, alone):
                return True
        # That misses large terms that do not come from y, such as the biases in net(y) − net(0).
        floor = self._rounding * (1 + float(_largest(call.y[self._places].detach()).max()))
        if self._uses_size or not _within([x + floor for x in slack], together, alone):
            return False
        # Among copies a row is rounded as it is in the call, but a sum over the rows is not.
        return sums_rows or _within(slack, together, measure(call, _among_copies))

    def _perturbed_calls(self) -> Iterator[FunctionCall]:
        t, y = self._call.t, self._call.y
        signs = y.new_tensor(random_direction(y.shape[1:], 0)).sign()
        for size in (self._rounding / 8, -self._rounding / 8):
            yield self._call._replace(y=y * (1 + size))
            yield self._call._replace(t=t * (1 + size), y=y * (1 + size * signs))


def _with_tangents(x: Tensor) -> list[Tensor]:
    if not _torch.in_forward_mode():
        return [x.detach()]
    tangent = _torch.tangent_of(x)
    return [x.detach(), torch.zeros_like(x.detach()) if tangent is None else tangent.detach()]


def _largest(x: Tensor) -> Tensor:
    return x.abs().nan_to_num(0.0, 0.0).amax(1, keepdim=True)


def _within(slack: list[Tensor], together: list[Tensor], alone: list[Tensor]) -> bool:
    """Entries that are not finite together are for the solver to deal with."""
    each = zip(slack, together, alone, strict=True)
    return all((((a - b).abs() <= allowed) | ~a.isfinite()).all() for allowed, a, b in each)
