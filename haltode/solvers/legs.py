"""A leg is the part of a solve over which the field is smooth and the state is continuous.

A solve is one leg, unless jumps, resets or checkpoints cut it into several.
"""

from dataclasses import dataclass

from torch import Tensor

from haltode.solvers.dense import Tape
from haltode.solvers.events import Sides
from haltode.solvers.records import Record
from haltode.solvers.settings import Settings
from haltode.solvers.system import Rows, States, System, Times

# The status of a row that stopped at a checkpoint. No user sees it.
PAUSED = -1


@dataclass(frozen=True)
class Momentum(Record):
    """What one leg hands to the next."""

    h: Times  # the step to try
    spent: Times  # of `max_steps`
    sides: Sides | None


@dataclass(frozen=True)
class Leg(Record):
    system: System
    settings: Settings
    y0: States
    t0: Times
    t1: Times
    momentum: Momentum | None = None
    noise: tuple[int, int, int] | None = None  # the seed, the leg's number and the whole batch size
    grid: Tensor | None = None  # where each fixed step ends, if not after `dt`


@dataclass(frozen=True)
class Run(Record):
    """How a leg went for each row."""

    leg: Leg
    y: States
    t: Times
    event: Rows
    status: Rows
    steps: Rows
    rejected: Rows
    evaluations: Rows
    momentum: Momentum
    first_slope: States | None
    tape: Tape | None


@dataclass(frozen=True)
class Saves(Record):
    """The states at the saved times that fall within a leg, each with its row of that leg."""

    rows: Rows
    t: Times
    y: States
