"""The legs of a solve, each joined to autograd, and the states between their ends."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from haltode.sensitivity.adjoints import ADJOINTS, Solved
from haltode.sensitivity.backprop import backprop
from haltode.sensitivity.weights import Weights
from haltode.solvers.eager import never_traced
from haltode.solvers.forward import retrace
from haltode.solvers.layout import Layout
from haltode.solvers.legs import Run, Saves
from haltode.solvers.results import Status
from haltode.solvers.system import States, Times
from haltode.solving.arguments import Span, is_one_time
from haltode.solving.schedules import SavedStates


@contextmanager
def solver_mode(device: torch.device) -> Iterator[None]:
    """Without autocast, whose half precision would drown the error estimate.

    Inference mode becomes `no_grad`, so that a field or an event can still be differentiated.
    """
    tracking = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    with (
        torch.autocast(device.type, enabled=False),
        torch.inference_mode(False),
        torch.set_grad_enabled(tracking),
    ):
        yield


def without_failed(x: Tensor, status: Tensor) -> Tensor:
    """The same values, but no gradient reaches a row that failed, not even in an earlier leg."""
    failed = status > Status.EVENT
    if not (x.requires_grad and failed.any()):
        return x
    return torch.where(failed.view(-1, *[1] * (x.ndim - 1)), x.detach(), x)


@dataclass
class Piece:
    """A leg that has been solved, and the tensors that it is a function of."""

    run: Run
    ends: tuple[States, Times, Times]  # y0, t0 and t1, with their gradients
    inputs: Sequence[Tensor] | None  # the tensors in `args`, then the parameters; None in `no_grad`
    versions: list[int]  # of the inputs, when it was solved
    used: set[int]  # as in `Solved`
    slack: Times  # as in `SavedStates.read`


def versions(tensors: Sequence[Tensor] | None) -> list[int]:
    return [x._version for x in tensors or ()]


class _Outdated(torch.autograd.Function):
    """States that are right, but whose weights have since been changed, as by an optimiser."""

    @staticmethod
    def forward(ctx: Any, states: States, *inputs: Tensor) -> States:
        return states.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        raise RuntimeError(
            "A weight was changed in place between the solve and `evaluate`, so its result has no "
            "gradient. Call `evaluate` before the optimiser's step, or solve again."
        )


@dataclass
class Path:
    layout: Layout
    span: Span
    y0: States
    weights: Weights
    detach_time: bool
    pieces: list[Piece] = field(default_factory=list)

    def attach(self, piece: Piece, run: Run, saved: SavedStates | None) -> tuple[States, Times]:
        """The piece's end, with gradients. The saved times in it are read from `run`'s tape."""
        if saved is None:
            saves, times = Saves(run.event[:0], run.t[:0], run.y[:0]), run.t[:0]
        else:
            saves, times = saved.read(run, piece.slack)
        y, t, states = run.y, run.t, saves.y
        if piece.inputs is not None and torch.is_grad_enabled():
            inputs = (*piece.ends, times, *piece.inputs)
            if versions(piece.inputs) != piece.versions:
                states = _Outdated.apply(states, *inputs)
            elif any(x.requires_grad for x in inputs):
                name = run.leg.settings.adjoint.name
                solved = Solved(piece.run, saves, self.weights, self.detach_time, piece.used)
                join = backprop if name == "backprop" else ADJOINTS[name].apply
                y, t, states = join(solved, *inputs)
        if saved is not None:
            saved.add(states)
        return y, t

    def states(self, saved: SavedStates, y: States, status: Tensor) -> Tensor:
        return without_failed(saved.gather(self.y0, self.span.t0, y), status)

    @never_traced
    def evaluate(self, y: States, status: Tensor, t: Any) -> Any:
        """`Solution.evaluate`, for a solve that ended at `y`."""
        with solver_mode(y.device), self.weights.restored():
            saved = SavedStates(self.span.read_saved_times("t", t), self.span.direction)
            for piece in self.pieces:
                run = piece.run
                if run.tape is None:
                    run = retrace(run)
                    adjoint = run.leg.settings.adjoint
                    if adjoint.name != "backsolve" and adjoint.checkpoint_every is None:
                        piece.run = run  # Nobody asked to save memory, so the next call is cheap.
                self.attach(piece, run, saved)
            states = self.states(saved, y, status)
        return self.layout.unflatten(states[:, 0] if is_one_time(t) else states)
