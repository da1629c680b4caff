"""What a solve returns, and how its failures are worded."""

from dataclasses import dataclass
from enum import IntEnum

from jaxtyping import Float, Int64
from torch import Tensor

from haltode.errors import SolveError


class Status(IntEnum):
    """Why a sample stopped. The values are stable, and shared with the native kernel."""

    REACHED_END = 0
    EVENT = 1
    MAX_STEPS = 2
    NONFINITE = 4
    STEP_TOO_SMALL = 5


@dataclass(frozen=True)
class Stats:
    """The work of the forward pass: accepted steps, rejected steps and calls of the field."""

    steps: Int64[Tensor, " batch"]
    rejected: Int64[Tensor, " batch"]
    evaluations: Int64[Tensor, " batch"]
    engine: str


@dataclass(frozen=True)
class Solution:
    """Where and when each sample stopped, which event stopped it (or −1), and its `Status`."""

    y: Float[Tensor, "batch ..."]
    t: Float[Tensor, " batch"]
    event: Int64[Tensor, " batch"]
    status: Int64[Tensor, " batch"]
    stats: Stats


_CAUSES = {
    Status.MAX_STEPS: (
        "used all {max_steps} steps",
        "Raise `max_steps`, or allow longer steps (`rtol`, `dt`, `dt_max`).",
    ),
    Status.NONFINITE: (
        "became NaN or infinite",
        "Check the inputs, the weights and the field's domain; with a fixed step, lower `dt`.",
    ),
    Status.STEP_TOO_SMALL: (
        "needed a step too small for the clock",
        "The solution may blow up there. Stop it earlier, or loosen `rtol`.",
    ),
}


def name_rows(rows: list[int]) -> str:
    more = f" and {len(rows) - 10} more" if len(rows) > 10 else ""
    return f"Rows {rows[:10]}{more}"


def raise_for_failures(status: Tensor, t: Tensor | None, max_steps: int) -> None:
    """Raise a `SolveError` if any row failed. `t` is where they stopped; the adjoint has none."""
    failed = status > Status.EVENT
    if not failed.any():
        return
    sentences = []
    for code, (cause, advice) in _CAUSES.items():
        if rows := (status == code).nonzero()[:, 0].tolist():
            where = "in the backward pass"
            if t is not None:
                where = f"(row {rows[0]} at t = {t[rows[0]].item():.6g})"
            cause = cause.format(max_steps=max_steps)
            sentences.append(f"{name_rows(rows)} {cause} {where}. {advice}")
    summary = " ".join(sentences)
    message = f"{summary} With `throw=False` the other rows carry on."
    raise SolveError(message, failed.nonzero()[:, 0].tolist(), summary)
