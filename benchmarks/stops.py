"""The ways to stop a trained block. Each has a dial that trades accuracy for work."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

import haltode

MOST_STEPS = 96
_EULER = {"method": "euler", "dt": 1.0, "engine": "fused"}

Stopped = tuple[Tensor, Tensor]  # each sample's state, and its field evaluations


class Stop(NamedTuple):
    dial: str
    settings: Sequence[float]  # from the least work to the most
    run: Callable[[nn.Module, Tensor, float], Stopped]

    def sweep(self, block: nn.Module, x: Tensor) -> Iterator[Stopped]:
        if self.run is at_a_steady_state:
            yield from _steady_states(block, x, self.settings)
        elif self.run is by_its_unit:
            yield from (by_its_unit(block, x, factor) for factor in self.settings)
        else:
            for steps in self.settings:  # Each goes on from the one before.
                x, of_one_step = self.run(block, x, 1)
                yield x, of_one_step + (steps - 1)


class _Scaled(nn.Module):
    def __init__(self, halting: nn.Module, factor: float) -> None:
        super().__init__()
        self.halting, self.factor = halting, factor

    def forward(self, x: Tensor) -> Tensor:
        return self.factor * self.halting(x)


def by_its_unit(block: nn.Module, x: Tensor, factor: float) -> Stopped:
    """A halting block or a PonderNet, with its rate multiplied."""
    changed = copy.copy(block)
    changed._modules = block._modules | {"halting": _Scaled(block.halting, factor)}
    changed.t_max, changed.depth, changed.engine = MOST_STEPS, MOST_STEPS, "fused"
    out = changed(x)
    return out.readout, out.stats.evaluations


def at_a_time(block: nn.Module, x: Tensor, time: float) -> Stopped:
    sol = haltode.solve(haltode.as_field(block.field), x, t1=time, **_EULER)
    return sol.y, sol.stats.evaluations


def at_a_depth(block: nn.Module, x: Tensor, depth: float) -> Stopped:
    """Euler's steps are a residual net's, which needs no slope at its end."""
    state, evaluations = at_a_time(block, x, depth)
    return state, evaluations - 1


def at_a_steady_state(block: nn.Module, x: Tensor, tolerance: float) -> Stopped:
    return next(_steady_states(block, x, [tolerance]))


def _steady_states(block: nn.Module, x: Tensor, tolerances: Sequence[float]) -> Iterator[Stopped]:
    """A row stops after a step whose slope is below the tolerance in every entry.

    Each tolerance goes on from the one before. An event would spend more on finding the exact time.
    """
    x, slope = x.clone(), torch.full((len(x),), torch.inf)
    steps = torch.zeros(len(x), dtype=torch.int64)
    for tolerance in tolerances:
        while len(rows := ((slope >= tolerance) & (steps < MOST_STEPS)).nonzero()[:, 0]):
            change = block.field(x[rows])
            x.index_add_(0, rows, change)
            slope[rows] = change.flatten(1).abs().amax(1)
            steps[rows] += 1
        yield x, steps


_STEPS = range(1, MOST_STEPS + 1)
_FACTORS = (10_000, 1000, 100, 10, 3, 1, 0.5, 0.3)

UNIT = Stop("rate ×", _FACTORS, by_its_unit)
TIME = Stop("time", _STEPS, at_a_time)
DEPTH = Stop("depth", _STEPS, at_a_depth)
STEADY = Stop(
    "tolerance", (2, 1.5, 1, 0.7, 0.5, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01), at_a_steady_state
)


def exact_matches(model: nn.Module, state: Tensor, targets: Tensor) -> Tensor:
    return torch.eq(model.read(state) > 0, targets > 0.5).flatten(1).all(1)
