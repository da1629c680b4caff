"""Deciding, from a few watched calls, whether a function may be given any rows together."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from haltode import _torch
from haltode.core.scalar_time import expects_scalar_time
from haltode.solvers.batched.rows.call import FunctionCall
from haltode.solvers.batched.rows.flow import RowFlow, unmistakable_rows
from haltode.solvers.batched.rows.watch import Watch


@dataclass
class Verdict:
    """What is known of a function. If it is not `row_wise`, it may or may not mix rows."""

    row_wise: bool
    # If set, it is row-wise in those calls that read these scalars, as when an assertion holds.
    scalars: list[object] | None = None
    picks_rows: bool = True  # as in `RowFlow`
    uses_size: bool = False  # It does other things for another number of rows.
    watch: Watch | None = None  # of a call that is like all those with up to `most_rows`
    most_rows: int = 0

    def extend_to(self, call: FunctionCall, watch: Watch) -> None:
        """Take account of a call with more rows, of which `watch` may have seen the modes too."""
        assert self.watch is not None
        self.most_rows = max(self.most_rows, len(call.y))
        if not (watch.does_the_same_as(self.watch) or _is_like(call, self.watch)):
            self.row_wise, self.uses_size = False, True


def judge(call: FunctionCall, first: Watch) -> Verdict:
    """`first` has watched the function's first `call`, which is known to suit it."""
    call = call.detached()
    with _unnoticed(call, first):
        probe = _probe(call, first)
        flow = RowFlow(probe)
        try:
            out = flow.run(probe).clone()
        except Exception:  # It may take just that many rows, as `t.item()` takes one.
            return Verdict(row_wise=False)
        verdict = Verdict(
            row_wise=not (flow.mixes or flow.reads_rows),
            scalars=flow.scalars if flow.tests_all_rows else None,
            picks_rows=flow.picks_rows,
            watch=flow,
            most_rows=flow.rows,
        )
        if verdict.row_wise:
            verdict.extend_to(call, first)
        if verdict.row_wise and not flow.is_random:
            verdict.row_wise = _same_alone(probe, out)
    return verdict


def takes_time_for_a_scalar(call: FunctionCall, first: Watch, columns: int) -> bool:
    """Whether the first `call` ran only because `t` had the length of another axis.

    That is so for `y * t` when there are as many rows as `columns`.
    """
    with _unnoticed(call, first):
        probe = _probe(call, first)
        args = probe.values + probe.args
        return expects_scalar_time(probe.function, probe.flatten, probe.t, probe.y, args, columns)


def _probe(call: FunctionCall, first: Watch) -> FunctionCall:
    """The call on a number of rows that no other axis has."""
    return call.take([i % len(call.y) for i in range(unmistakable_rows(first.sizes))])


def _same_alone(call: FunctionCall, out: Tensor) -> bool:
    """A last resort for what no watch can see, such as a C extension."""
    with suppress(RuntimeError, IndexError, ValueError):  # A bare `squeeze()` needs two rows.
        alone = call.take([len(out) - 1]).run()[0]
        # The floor is for large terms that cancel, such as the biases in net(y) − net(0).
        eps = torch.finfo(out.dtype).eps
        rounding = eps**0.5 * (alone.norm() + call.y[-1].norm()) + 256 * eps
        return not (alone - out[-1]).norm() > rounding
    return True


def _is_like(call: FunctionCall, other: Watch) -> bool:
    """Judged without what is peculiar to a first call, or to a mode of autograd."""
    watch = Watch(call)
    with _unnoticed(call, other):
        watch.run(call.detached())
    return watch.does_the_same_as(other)


@contextmanager
def _unnoticed(call: FunctionCall, seen: Watch) -> Iterator[None]:
    """A reset may draw random numbers, and a call of ours must not use them up."""
    forked = torch.random.fork_rng([call.y.device] if call.y.is_cuda else [], seen.is_random)
    with torch.no_grad(), _torch.set_forward_mode_enabled(False), forked:
        yield
