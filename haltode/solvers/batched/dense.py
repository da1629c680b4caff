"""Dense output: each step as a polynomial, and the tape that holds every row's steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from haltode._torch import is_tracked


class TensorRecord:
    """A base for dataclasses of tensors, such as the tape, that are transformed as a whole."""

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """A copy with the function applied to each tensor, in nested records too."""

        def visit(value: object) -> object:
            if isinstance(value, TensorRecord):
                return value.map(function)
            return function(value) if isinstance(value, Tensor) else value

        return type(self)(**{name: visit(value) for name, value in vars(self).items()})


@dataclass(frozen=True)
class DenseSteps(TensorRecord):
    """Steps from `start` to `end`, on which y = Σⱼ θʲ coefficients[j] for θ from 0 to 1."""

    start: Float[Tensor, "*steps"]
    end: Float[Tensor, "*steps"]
    coefficients: Float[Tensor, "powers *steps state"]

    @staticmethod
    def join(parts: Sequence["DenseSteps"]) -> "DenseSteps":
        if len(parts) == 1:
            return parts[0]
        return DenseSteps(
            torch.cat([part.start for part in parts]),
            torch.cat([part.end for part in parts]),
            torch.cat([part.coefficients for part in parts], dim=1),
        )

    def take(self, index: Int64[Tensor, "..."]) -> "DenseSteps":
        if index.ndim > 1:
            flat = self.take(index.flatten())
            start, end = flat.start.view_as(index), flat.end.view_as(index)
            return DenseSteps(start, end, flat.coefficients.unflatten(1, index.shape))
        start, end = self.start.index_select(0, index), self.end.index_select(0, index)
        return DenseSteps(start, end, self.coefficients.index_select(1, index))

    def first_entries(self, count: int) -> "DenseSteps":
        if count == self.coefficients.shape[-1]:
            return self
        return DenseSteps(self.start, self.end, self.coefficients[..., :count])

    def time(self, theta: Float[Tensor, "*steps"]) -> Float[Tensor, "*steps"]:
        return torch.lerp(self.start, self.end, theta)

    def state(self, theta: Float[Tensor, "*steps"]) -> Float[Tensor, "*steps state"]:
        """Evaluate each step at its own fraction θ, without calling the field."""
        theta = theta.to(self.coefficients.dtype)[..., None]
        *lower, y = self.coefficients.unbind()
        reuse = not (is_tracked(theta) or is_tracked(y))
        for i, coefficient in enumerate(reversed(lower)):
            y = torch.addcmul(coefficient, y, theta, out=y if i and reuse else None)
        return y

    def at(self, t: Float[Tensor, "*steps"]) -> Float[Tensor, "*steps state"]:
        return self.state((t - self.start) / (self.end - self.start))

    def derivative(self, t: Float[Tensor, "*steps"]) -> Float[Tensor, "*steps state"]:
        """The polynomials' derivative in time."""
        terms = torch.stack([j * c for j, c in enumerate(self.coefficients.unbind()) if j])
        h = (self.end - self.start).to(terms.dtype)[..., None]
        return DenseSteps(self.start, self.end, terms).at(t) / h


@dataclass(frozen=True)
class Switches(TensorRecord):
    """How many of a field's units, such as ReLUs, switch in each step of a tape."""

    in_step: Float[Tensor, " steps"]
    in_row: Float[Tensor, " steps"]  # in all the steps of the same row
    pace: Float[Tensor, " steps"]  # of the fastest argument of a nonlinear function, in that row
    units: int  # in a row


@dataclass(frozen=True)
class Tape(TensorRecord):
    """The accepted steps of a batch. Row r took `order[first[r] : first[r] + count[r]]`."""

    steps: DenseSteps
    order: Int64[Tensor, " accepted"]
    first: Int64[Tensor, " batch"]
    count: Int64[Tensor, " batch"]
    switches: Switches | None = None  # if an adjoint has counted them

    @staticmethod
    def sort(steps: DenseSteps, rows: Tensor, accepted: Tensor, batch: int) -> "Tape":
        """Index attempts that are in the order they were made. The polynomials are not moved."""
        kept = accepted.nonzero()[:, 0]
        count = torch.bincount(rows[kept], minlength=batch)
        return Tape(steps, kept[rows[kept].argsort(stable=True)], count.cumsum(0) - count, count)

    def find(self, rows: Tensor, t: Tensor) -> Tensor:
        """The place in `order` of the step that holds each time. The rows must have steps."""
        first = self.first[rows]
        start, end = self.steps.start[self.order], self.steps.end[self.order]
        return find_steps(start, end, first, first + self.count[rows] - 1, t)

    def around(self, rows: Tensor, t: Tensor) -> DenseSteps:
        return self.steps.take(self.order[self.find(rows, t)])


class TapeRecorder:
    """Makes the tape: of every step, or only of those that hold one of the `wanted` times.

    Args:
        wanted: Each row's times, multiplied by its direction and sorted.
    """

    def __init__(self, wanted: Tensor | None = None) -> None:
        self._wanted = wanted
        self._parts: list[tuple[DenseSteps, Tensor, Tensor]] = []

    def add(self, steps: DenseSteps, rows: Tensor, accepted: Tensor) -> None:
        if self._wanted is None:
            self._parts.append((steps, rows, accepted))
            return
        ends = torch.stack([steps.start, steps.end], 1) * (steps.end - steps.start).sign()[:, None]
        passed = torch.searchsorted(self._wanted[rows], ends, right=True)
        if len(useful := (accepted & (passed[:, 1] > passed[:, 0])).nonzero()[:, 0]):
            self._parts.append((steps.take(useful), rows[useful], accepted[useful]))

    def tape(self, batch: int) -> Tape | None:
        if not self._parts:
            return None
        steps, rows, accepted = zip(*self._parts, strict=True)
        self._parts.clear()
        return Tape.sort(DenseSteps.join(steps), torch.cat(rows), torch.cat(accepted), batch)


def find_steps(start: Tensor, end: Tensor, low: Tensor, high: Tensor, t: Tensor) -> Tensor:
    """The first of the steps `low` to `high` that reaches each time, by bisection.

    If every range is one step, the result has the shape of `low` and not that of `t`.
    """
    direction = (end.take(high) - start.take(low)).sign()
    for _ in range(int((high - low).max()).bit_length() if low.numel() else 0):
        middle = (low + high) >> 1
        beyond = ((t - end.take(middle)) * direction > 0) & (middle < high)
        low, high = torch.where(beyond, middle + 1, low), torch.where(beyond, high, middle)
    return low
