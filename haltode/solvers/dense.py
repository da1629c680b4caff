"""Dense output: each step as a polynomial, and the tape that holds every row's steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from haltode.solvers.records import Record


@dataclass(frozen=True)
class Steps(Record):
    """Steps from `start` to `end`, on which y = Σⱼ θʲ coefficients[j] for θ from 0 to 1."""

    start: Float[Tensor, "*steps"]
    end: Float[Tensor, "*steps"]
    coefficients: Float[Tensor, "powers *steps state"]

    @staticmethod
    def join(parts: Sequence["Steps"]) -> "Steps":
        if len(parts) == 1:
            return parts[0]
        return Steps(
            torch.cat([part.start for part in parts]),
            torch.cat([part.end for part in parts]),
            torch.cat([part.coefficients for part in parts], dim=1),
        )

    def take(self, index: Int64[Tensor, "..."]) -> "Steps":
        if index.ndim > 1:
            flat = self.take(index.flatten())
            start, end = flat.start.view_as(index), flat.end.view_as(index)
            return Steps(start, end, flat.coefficients.unflatten(1, index.shape))
        start, end = self.start.index_select(0, index), self.end.index_select(0, index)
        return Steps(start, end, self.coefficients.index_select(1, index))

    def first_entries(self, count: int) -> "Steps":
        if count == self.coefficients.shape[-1]:
            return self
        return Steps(self.start, self.end, self.coefficients[..., :count])

    def time(self, theta: Float[Tensor, "*steps"]) -> Float[Tensor, "*steps"]:
        return torch.lerp(self.start, self.end, theta)

    def state(self, theta: Float[Tensor, "*steps"]) -> Float[Tensor, "*steps state"]:
        """Evaluate each step at its own fraction θ, without calling the field."""
        theta = theta.to(self.coefficients.dtype)[..., None]
        *lower, y = self.coefficients.unbind()
        reuse = not (theta.requires_grad or y.requires_grad or torch.compiler.is_compiling())
        for i, coefficient in enumerate(reversed(lower)):
            y = torch.addcmul(coefficient, y, theta, out=y if i and reuse else None)
        return y

    def at(self, t: Float[Tensor, "*steps"]) -> Float[Tensor, "*steps state"]:
        return self.state((t - self.start) / (self.end - self.start))

    def slope(self, t: Float[Tensor, "*steps"]) -> Float[Tensor, "*steps state"]:
        """The polynomials' derivative in time."""
        terms = torch.stack([j * c for j, c in enumerate(self.coefficients.unbind()) if j])
        h = (self.end - self.start).to(terms.dtype)[..., None]
        return Steps(self.start, self.end, terms).at(t) / h


@dataclass(frozen=True)
class Tape(Record):
    """The accepted steps of a batch. Row r took `order[first[r] : first[r] + count[r]]`."""

    steps: Steps
    order: Int64[Tensor, " accepted"]
    first: Int64[Tensor, " batch"]
    count: Int64[Tensor, " batch"]

    @staticmethod
    def sort(steps: Steps, rows: Tensor, accepted: Tensor, batch: int) -> "Tape":
        """Index attempts that are in the order they were made. The polynomials are not moved."""
        kept = accepted.nonzero()[:, 0]
        count = torch.bincount(rows[kept], minlength=batch)
        return Tape(steps, kept[rows[kept].argsort(stable=True)], count.cumsum(0) - count, count)

    def find(self, rows: Tensor, t: Tensor) -> Tensor:
        """The place in `order` of the step that holds each time. The rows must have steps."""
        first = self.first[rows]
        start, end = self.steps.start[self.order], self.steps.end[self.order]
        return find_steps(start, end, first, first + self.count[rows] - 1, t)

    def around(self, rows: Tensor, t: Tensor) -> Steps:
        return self.steps.take(self.order[self.find(rows, t)])


class Recorder:
    """Makes the tape: of every step, or only of those that hold one of the `wanted` times.

    Args:
        wanted: Each row's times, multiplied by its direction and sorted.
    """

    def __init__(self, wanted: Tensor | None = None) -> None:
        self._wanted, self._sifted = wanted, 0
        self._parts: list[tuple[Steps, Tensor, Tensor]] = []

    def add(self, steps: Steps, rows: Tensor, accepted: Tensor) -> None:
        self._parts.append((steps, rows, accepted))

    def sift(self) -> None:
        """Let go of the new steps that are not wanted. This makes the host wait."""
        if self._wanted is None:
            return
        steps, rows, accepted = self._pop(self._sifted)
        ends = torch.stack([steps.start, steps.end], 1) * (steps.end - steps.start).sign()[:, None]
        passed = torch.searchsorted(self._wanted[rows], ends, right=True)
        if len(useful := (accepted & (passed[:, 1] > passed[:, 0])).nonzero()[:, 0]):
            self.add(steps.take(useful), rows[useful], accepted[useful])
        self._sifted = len(self._parts)

    def tape(self, batch: int) -> Tape | None:
        return Tape.sort(*self._pop(0), batch) if self._parts else None

    def _pop(self, first: int) -> tuple[Steps, Tensor, Tensor]:
        steps, rows, accepted = zip(*self._parts[first:], strict=True)
        del self._parts[first:]
        return Steps.join(steps), torch.cat(rows), torch.cat(accepted)


def find_steps(start: Tensor, end: Tensor, low: Tensor, high: Tensor, t: Tensor) -> Tensor:
    """The first of the steps `low` to `high` that reaches each time, by bisection.

    If every range is one step, the result has the shape of `low` and not that of `t`.
    """
    direction = (end[high] - start[low]).sign()
    for _ in range(int((high - low).max()).bit_length() if low.numel() else 0):
        middle = (low + high) // 2
        beyond = ((t - end[middle]) * direction > 0) & (middle < high)
        low, high = torch.where(beyond, middle + 1, low), torch.where(beyond, high, middle)
    return low
