"""What a solve returns, and how its failures are worded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from jaxtyping import Float, Int64
from torch import Tensor

from haltode.errors import SolveError


class Status(IntEnum):
    """Why a sample stopped. The values are stable, and shared with the native kernel."""

    REACHED_END = 0
    EVENT = 1
    MAX_STEPS = 2
    MAX_EVENTS = 3
    NONFINITE = 4
    STEP_TOO_SMALL = 5
    GRAZING = 6
    INCONSISTENT = 7


@dataclass(frozen=True)
class Stats:
    """The work of the forward pass: accepted steps, rejected steps and calls of the field.

    `reason` is why `auto` passed over the fused engine, if it did.
    """

    steps: Int64[Tensor, " batch"]
    rejected: Int64[Tensor, " batch"]
    evaluations: Int64[Tensor, " batch"]
    engine: str
    reason: str | None = None


@dataclass(frozen=True)
class Resets:
    """The events that each sample carried on from, in order. NaN and −1 pad the shorter rows."""

    t: Float[Tensor, "batch most"]
    event: Int64[Tensor, "batch most"]
    count: Int64[Tensor, " batch"]


@dataclass(frozen=True)
class Solution:
    """Where and when each sample stopped, which event stopped it (or −1), and its `Status`.

    `y` and `ys` have the structure of `y0`: a tensor, or a tuple or dict of them.
    """

    y: Any
    t: Float[Tensor, " batch"]
    event: Int64[Tensor, " batch"]
    status: Int64[Tensor, " batch"]
    stats: Stats
    ys: Any  # (batch, times, ...) at `t_eval`, or None
    resets: Resets
    _evaluate: Callable[[object], Any] | None = field(repr=False, compare=False)

    def evaluate(self, t: float | Sequence[float] | Tensor) -> Any:
        """The state at times chosen after the solve, as `t_eval` would have given it.

        Times of shape (N,) or (B, N) give (B, N, ...), and a single time gives (B, ...).
        """
        if self._evaluate is None:
            raise RuntimeError(
                "A saved or copied solution has no field to evaluate. Pass `t_eval` to the solve."
            )
        return self._evaluate(t)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_evaluate": None}


_CAUSES = {
    Status.MAX_STEPS: (
        "used all {max_steps} steps",
        "Raise `max_steps`, or allow longer steps (`rtol`, `dt`, `dt_max`).",
    ),
    Status.MAX_EVENTS: (
        "had too many events",
        "Raise `max_events`. If they come ever faster, as a ball's last bounces do, add an event "
        "that stops the sample first.",
    ),
    Status.NONFINITE: (
        "became NaN or infinite",
        "Check the inputs, the weights and the field's domain; with a fixed step, lower `dt`.",
    ),
    Status.STEP_TOO_SMALL: (
        "needed a step too small for the clock",
        "The solution may blow up there. Stop it earlier, or loosen `rtol`.",
    ),
    Status.GRAZING: (
        "only grazed an event",
        "Its slope there is zero within the tolerances, so the stop time has no derivative. "
        "Tighten `rtol` and `atol`, or use an event that crosses zero.",
    ),
    Status.INCONSISTENT: (
        "could not solve their algebraic equations",
        "Give the algebraic entries a better guess, in `y0` or in the reset. If those equations "
        "do not determine them, the index is higher than 1: differentiate the constraints until "
        "they do.",
    ),
}


def name_rows(rows: list[int]) -> str:
    more = f" and {len(rows) - 10} more" if len(rows) > 10 else ""
    return f"Rows {rows[:10]}{more}"


def raise_for_failures(
    status: Tensor,
    t: Tensor | None,
    max_steps: int,
    names: Tensor | None = None,
    note: str = "",
    where: str = "in the backward pass",
) -> None:
    """Raise a `SolveError` if any row failed.

    `t` is where they stopped. A derivative has none, and says `where`. `names` are their indices in
    the user's batch.
    """
    failed = status > Status.EVENT
    if not failed.any():
        return

    def named(which: Tensor) -> list[int]:
        return (which.nonzero()[:, 0] if names is None else names[which].unique()).tolist()

    sentences = []
    for code, (cause, advice) in _CAUSES.items():
        if rows := named(status == code):
            if t is not None:
                where = f"(row {rows[0]} at t = {t[status == code][0].item():.6g})"
            cause = cause.format(max_steps=max_steps)
            sentences.append(f"{name_rows(rows)} {cause} {where}. {advice}")
    summary = " ".join([*sentences, note]).strip()
    message = f"{summary} With `throw=False` the other rows carry on."
    raise SolveError(message, named(failed), summary)
