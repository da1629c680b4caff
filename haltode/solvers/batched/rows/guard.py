"""The one way in which the engines that run in PyTorch call the user's functions.

The solver would like to call a function on whichever rows are still going, at many times at once.
That is done if the function is proved to be row-wise. Any other is given just what the user gave,
the whole batch at one time, if the rows keep in step, as one row always does. If they do not, its
calls are spot-checked, and it is refused as soon as one shows that it mixes rows.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from haltode.core.functions import UserFunction
from haltode.core.scalar_time import SCALAR_TIME_HINT
from haltode.core.system import Flatten, States, System, Times
from haltode.errors import UnsuitableLayerError
from haltode.solvers.batched.rows.call import FunctionCall
from haltode.solvers.batched.rows.spot_check import SpotCheck, choose_places
from haltode.solvers.batched.rows.verdict import Verdict, judge, takes_time_for_a_scalar
from haltode.solvers.batched.rows.watch import ScalarReads, Watch

# Where a function singles out a row, as `y[0]` does, any one of the others may be the one that it
# wrongs. A sum or a maximum wrongs nearly all of them at once.
_CHECKED_IF_IT_PICKS, _CHECKED_OTHERWISE = 16, 1
_CALLS_FOR_A_GRADIENT_CHECK = 8  # in the forward pass
_TF32_EPS = 2**-10


class Observer(Protocol):
    """Finds the tensors that the functions use."""

    params: list[Tensor]

    def inspect(self, call: Callable[[], Tensor]) -> Tensor: ...


@dataclass
class _Known:
    """What the guard knows of one function."""

    first: Watch
    example: FunctionCall  # the first call
    verdict: Verdict | None = None  # It is reached when a call needs it.
    unchecked: FunctionCall | None = None  # the latest call in step, which was free to mix rows
    checks: int = 0


class RowGuard:
    """The guard of one solve, in both passes.

    Args:
        batch: How many rows the user gave. Under `vmap`, a solve has several such batches.
        rtol: The solve's.
        one_system: As in `UserFunction`. Those functions take their rows one at a time already.
    """

    def __init__(self, batch: int, rtol: float, one_system: bool) -> None:
        self._batch, self._rtol, self._one_system = batch, rtol, one_system
        self.observer: Observer | None = None
        self.needs_gradients = False  # whether the solve is known to be differentiated
        self._known: dict[UserFunction, _Known] = {}
        # For each function, the most rows on which it can be called without the guard.
        self.free_up_to: dict[UserFunction, float] = {}

    def call(
        self,
        system: System,
        function: UserFunction,
        flatten: Flatten,
        t: Times,
        y: States,
        values: tuple[Any, ...],
    ) -> Tensor:
        """The function's result, from as many calls of it as that takes."""
        data, observed, size = system.data, system.observed, len(y)
        select_args = partial(system.args.select, data)
        call = FunctionCall(
            function, flatten, t, y, values, system.selected_args, system.rows, select_args
        )
        in_step = system.in_step or self._batch == 1
        free = self._one_system or (size == system.batch and system.is_whole_and_in_step)
        if (known := self._known.get(call.function)) is None:
            batches = self._batches(call) if in_step and not free else None
            example = call if batches is None else call.take(batches[0])
            out = self._first_call(example)
            known = self._known[call.function]
            self._refuse_scalar_time(known, in_step, out)
            if free:
                known.unchecked = call.detached()
                return out
            verdict = self._verdict(known)
            if example is call and verdict.row_wise and verdict.scalars is None:
                return out
        run = partial(self._observed, observed and known.first.reads_values)
        if free:
            known.unchecked = call.detached()
            return run(call, FunctionCall.run)

        verdict = self._verdict(known)
        if verdict.row_wise and (proved := self._try_joined(call, verdict, run)) is not None:
            if not known.first.reads_values:
                self.free_up_to[call.function] = verdict.most_rows
            return proved
        run = partial(self._observed, observed)
        if in_step and (batches := self._batches(call)) is not None:
            known.unchecked = call.take(batches[0]).detached() if self._batch > 1 else None
            return run(call, partial(FunctionCall.run_in_groups, groups=batches))

        out = run(call, FunctionCall.run_and_copy)
        if (earlier := known.unchecked) is not None:
            known.unchecked = None
            self._check(earlier, earlier.run_and_copy(), known, self.needs_gradients, data)
        if size > 1:
            due = self.needs_gradients and known.checks % _CALLS_FOR_A_GRADIENT_CHECK <= 1
            self._check(call, out, known, out.requires_grad or due, data)
        return out

    def _first_call(self, call: FunctionCall) -> Tensor:
        watch = Watch(call)
        out = watch.run(call)
        self._known[call.function] = _Known(watch, call.detached())
        # A branch that has yet to be taken may change the state in place.
        call.function.changes_its_input |= watch.reads_values
        if self._one_system and not watch.reads_values:
            self.free_up_to[call.function] = torch.inf
        return out.clone()

    def _refuse_scalar_time(self, known: _Known, in_step: bool, out: Tensor) -> None:
        """`out` is the first call's result. With one row, `t` may be used as a scalar."""
        if self._batch == 1 or self._one_system or not known.first.uses_time:
            return
        # Rows in step may need no verdict, which costs several calls.
        suspect = known.first.has_square if in_step else not self._verdict(known).row_wise
        if suspect and takes_time_for_a_scalar(known.example, known.first, out.shape[1]):
            raise UnsuitableLayerError(
                f"`{known.example.function.name}` mixes the rows of the batch: it spreads their "
                "times along another axis, as `y * t` does when there are as many rows as columns. "
                f"{SCALAR_TIME_HINT}"
            )

    def _verdict(self, known: _Known) -> Verdict:
        if known.verdict is None:
            known.verdict = judge(known.example, known.first)
        return known.verdict

    def _observed(
        self, wanted: bool, call: FunctionCall, how: Callable[[FunctionCall], Tensor]
    ) -> Tensor:
        if not wanted or self.observer is None:
            return how(call)
        out = self.observer.inspect(partial(how, call.detached()))
        return how(call) if torch.is_grad_enabled() else out.detach()

    def _try_joined(
        self, call: FunctionCall, verdict: Verdict, run: Callable[..., Tensor]
    ) -> Tensor | None:
        """The call's result, unless it turns out that the proof does not cover this call."""
        watch, reads = None, ScalarReads()

        def how(call: FunctionCall) -> Tensor:
            nonlocal watch
            if verdict.scalars is None and len(call.y) <= verdict.most_rows:
                return call.run()
            reads.scalars.clear()
            with reads:
                watch = Watch(call) if len(call.y) > verdict.most_rows else None
                return call.run() if watch is None else watch.run(call).clone()

        try:
            out = run(call, how)
        except Exception:
            if verdict.scalars in (None, reads.scalars):
                raise
            return None  # The other branch may take only one row.
        if verdict.scalars not in (None, reads.scalars):
            return None
        if watch is not None:
            verdict.extend_to(call, watch)
        if not verdict.row_wise:
            self.free_up_to.pop(call.function, None)
        return out if verdict.row_wise else None

    def _batches(self, call: FunctionCall) -> list[list[int]] | None:
        """The call's places as whole batches of the user's, each at one time, if they are that."""
        if self._batch == 1:
            return [[place] for place in range(len(call.y))]
        seen: Counter[int] = Counter()
        batches: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        for place, row in enumerate(call.rows.tolist()):
            batches[row // self._batch, seen[row]][row] = place
            seen[row] += 1
        groups = [[places[row] for row in sorted(places)] for places in batches.values()]
        times = call.t.tolist()
        whole = all(len(g) == self._batch and len({times[i] for i in g}) == 1 for g in groups)
        return groups if whole else None

    def _check(
        self,
        call: FunctionCall,
        out: Tensor,
        known: _Known,
        gradients: bool,
        data: Sequence[Tensor],
    ) -> None:
        verdict = self._verdict(known)
        count = _CHECKED_IF_IT_PICKS if verdict.picks_rows else _CHECKED_OTHERWISE
        eps = max(torch.finfo(x).eps for x in known.first.types if x.is_floating_point)
        if not call.y.is_cpu and torch.float32 in known.first.types:
            eps = max(eps, _TF32_EPS)
        places = choose_places(call, known.checks, count)
        known.checks += 1
        check = SpotCheck(call, places, eps, self._rtol, verdict.uses_size)
        params = () if self.observer is None else self.observer.params
        if check.values_agree(out) and (not gradients or check.gradients_agree([*params, *data])):
            return
        if not check.repeats(out):
            return  # A reset may be random, and then nothing can be learnt from comparing calls.
        raise UnsuitableLayerError(
            f"`{call.function.name}` mixes the rows of the batch or uses their number, as "
            "`y - y.mean(0)`, `t[0]` and `y / len(y)` do. But the rows must be independent, "
            "because each is solved on its own clock. Use each row's own state and time: `t` has "
            "shape (B,), as in `torch.where(t[:, None] > 1, ...)`. If the rows are meant to "
            "interact, make them one row, as `y0[None]`, or use `haltode.odeint`, where the whole "
            "state is one system."
        )
