"""Finding the independent rows of one system, as code that is written for torchdiffeq has them.

Nothing says which axis of its state is a batch, or which of the tensors that it closes over have
that axis too. So the likeliest is tried first, and the replay, which knows the row of each element,
shows whether it was right. A system with no such axis is a single row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

from haltode.core.interpolant import Interpolant
from haltode.solvers.fused.tracing.record import Call, references_in
from haltode.solvers.fused.tracing.symbolic import MOST_ROWS
from haltode.solvers.fused.tracing.traits import traits_of

Shape = tuple[int, ...]


@dataclass(frozen=True)
class RowLayout:
    """A tensor with rows is seen as (outer, `count`, inner), and is described by its outer size."""

    count: int
    state: tuple[int, ...]  # for each tensor of the state
    shared: tuple[int, ...]  # for each tensor that the functions close over, or 0 if it has no rows

    def split(self, x: Tensor, outer: int) -> Tensor:
        """As (count, all the rest)."""
        if outer > 1:
            x = x.reshape(outer, self.count, -1).transpose(0, 1)
        return x.reshape(self.count, -1)

    def split_state(self, y: Tensor, sizes: Sequence[int]) -> Tensor:
        """From the system's flat state, whose tensors have these sizes, to that of the rows."""
        if len(sizes) == 1:
            return self.split(y, self.state[0])
        return torch.cat(list(map(self.split, y.split(list(sizes), -1), self.state)), 1)

    def join_state(self, y: Tensor, sizes: Sequence[int]) -> Tensor:
        """The other way, from (count, times, state) to the system's states, with the times first.

        They are contiguous, and their other axes are left as they come.
        """
        count, times, _ = y.shape
        if self.state == (1,):
            return torch.transpose_copy(y, 0, 1)
        parts = zip(y.split([size // count for size in sizes], -1), self.state, strict=True)
        moved = (part.unflatten(2, (outer, -1)).permute(1, 2, 0, 3) for part, outer in parts)
        return torch.cat([part.reshape(times, -1) for part in moved], 1)

    def split_shared(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Those that all the rows share, and the others with a row each."""
        pairs = list(zip(tensors, self.shared, strict=True))
        return [x for x, outer in pairs if not outer], [self.split(*x) for x in pairs if x[1]]


def _outer_sizes(shape: Shape, count: int) -> list[int]:
    """For each run of axes that has so many entries."""
    ends = list(dict.fromkeys(accumulate(shape, mul, initial=1)))
    return [outer for outer in ends if outer and outer * count in ends]


def layouts_of_state(shapes: Sequence[Shape]) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The counts of rows that the state could have, most first, each with its outer sizes."""
    shape = [size for size in shapes[0] if size > 1]
    # The last axis holds a sample's own numbers, unless it is the only one.
    leading = [(count, 1) for count in accumulate(shape[:-1] or shape, mul)]
    single = list(zip(shape, accumulate(shape, mul, initial=1), strict=False))
    for count, outer in sorted({*leading, *single}, key=lambda x: (x[1] > 1, -x[0], x[1])):
        each = [_outer_sizes(own, count) for own in shapes]
        if all(each) and count <= MOST_ROWS:
            yield count, tuple(outer if outer in own else own[0] for own in each)
    yield 1, (1,) * len(shapes)


class SharedRows:
    """A guess at which closed-over tensors have the rows: all that could, until one is blamed."""

    def __init__(self, calls: Sequence[Call], shapes: Sequence[Shape], count: int) -> None:
        self._calls = calls
        self._choices = [_outer_sizes(shape, count) if count > 1 else [] for shape in shapes]
        for call in calls:
            if call.function is Interpolant._sample or traits_of(call.function).is_layer:
                for reference in references_in((call.args[1:], call.kwargs)):
                    if reference.source == "shared":
                        self._choices[reference.number] = []

    @property
    def outer_sizes(self) -> tuple[int, ...]:
        return tuple(own[0] if own else 0 for own in self._choices)

    def blame(self, failed: int) -> bool:
        """Change the guess after this call has mixed rows. False if only the state is to blame."""
        # The guessed tensors that each result is made from, and whether the state is in it too.
        sources: dict[int, tuple[list[int], bool]] = {}
        for call in self._calls[: failed + 1]:
            references = references_in(call[1:3])
            earlier = [sources[x.number] for x in references if x.source == "traced"]
            own = [x.number for x in references if x.source == "shared" and self._choices[x.number]]
            # What meets the state only here is likelier to be wrong, and so comes last.
            earlier.sort(key=lambda source: not source[1])
            suspects = [*dict.fromkeys(n for numbers, _ in earlier for n in numbers), *own]
            has_state = call.args[:1] == ("y",) or any(has_state for _, has_state in earlier)
            sources |= {number: (suspects, has_state) for number, *_ in call.results}
        if suspects:
            del self._choices[suspects[-1]][0]
        return bool(suspects)
