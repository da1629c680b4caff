"""A dataset as the loop takes it, and dividing rows among its splits."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltode.errors import DataError
from haltode.training.data.signature import Signature

RowIndices = NDArray[np.intp]

_FREE_PADDING = 1 << 16  # rows


@dataclass(frozen=True)
class Split:
    """A split's samples. Only time series have `links`, as segments, or `known`, as forecasts."""

    inputs: Tensor
    targets: Tensor
    links: Tensor | None = None
    known: Tensor | None = None
    difficulty: Tensor | None = None  # NaN where it is not known

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, rows: Tensor | RowIndices | slice) -> Self:
        return replace(self, **{name: x[rows] for name, x in self._tensors()})

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: x.to(device) for name, x in self._tensors()})

    def parts(self, size: int) -> Iterator["Split"]:
        """Yield batches of at most `size` samples, as a model takes them."""
        if len(self) <= size:
            yield self
        else:
            yield from (self.take(slice(i, i + size)) for i in range(0, len(self), size))

    def _tensors(self) -> list[tuple[str, Tensor]]:
        return [(name, x) for name, x in vars(self).items() if x is not None]


@dataclass(frozen=True)
class SeriesSplit(Split):
    """Time series, whose rows lie end to end in `inputs`, `targets` and `known`.

    Only a batch is padded to one length, so that a long series does not lengthen all the others.
    """

    lengths: Tensor = field(kw_only=True)
    naive: Tensor | None = None  # of forecasts: each row's naive ones, as (rows, 2, targets)

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, rows: Tensor | RowIndices | slice) -> Self:
        return self._first_rows(rows, self.lengths[rows])

    def beginnings(self, share: float) -> Self:
        """Each series up to this share of its measured rows, and at least two if it has them."""
        counts = self.targets.isfinite().any(1).cumsum(0)
        totals = counts[(ends := self.lengths.cumsum(0)) - 1]
        own = totals.diff(prepend=totals.new_zeros(1))
        wanted = (share * own).ceil().long().clamp(min=2).minimum(own)
        stops = torch.searchsorted(counts, totals - own + wanted) + 1
        return self._first_rows(slice(None), (stops - ends + self.lengths).clamp(min=1))

    def _first_rows(self, rows: Tensor | RowIndices | slice, lengths: Tensor) -> Self:
        shifts = (self.lengths.cumsum(0) - self.lengths)[rows] - (lengths.cumsum(0) - lengths)
        places = shifts.repeat_interleave(lengths)
        places += torch.arange(len(places), device=places.device)
        own = {"lengths": rows, "links": rows}
        taken = {name: x[own.get(name, places)] for name, x in self._tensors()}
        return replace(self, **taken | {"lengths": lengths})

    def parts(self, size: int) -> Iterator[Split]:
        return map(self.padded, self.batches(size))

    def batches(self, size: int) -> Iterator[Tensor]:
        """Yield the series of each batch. One that would be mostly padding is split by length."""
        for series in torch.arange(len(self), device=self.lengths.device).split(size):
            lengths = self.lengths[series]
            if len(series) * lengths.max() <= 2 * lengths.sum() + _FREE_PADDING:
                yield series
            else:
                octaves = lengths.log2().floor()
                yield from (series[octaves == octave] for octave in octaves.unique())

    def better_naive(self, signature: Signature) -> int:
        """Which of the naive forecasts has the lower squared error, in the data's units."""
        assert self.naive is not None and signature.target_scale is not None
        deviations = signature.target_scale.std
        weights = self.targets.new_tensor([std / max(deviations) for std in deviations])
        errors = (self.naive - self.targets[:, None]) * weights
        return int(errors.square().nansum((0, 2)).argmin())

    def padded(self, series: Tensor) -> Split:
        """Some series as (series, rows, columns). A short one repeats its last time, unmeasured."""
        lengths, ends = self.lengths[series, None], self.lengths.cumsum(0)[series, None]
        steps = torch.arange(int(lengths.max()), device=lengths.device)
        places, real = (ends - lengths + steps).minimum(ends - 1), (steps < lengths)[..., None]
        known = None
        if self.known is not None:
            known = self.known[places].where(real, torch.nan)
            given = known.isfinite().any(2).any(0)
            known = known[:, : int((steps * given).max()) + 1]
        links = None if self.links is None else self.links[series]
        return Split(self.inputs[places], self.targets[places].where(real, torch.nan), links, known)


@dataclass(frozen=True)
class Dataset:
    name: str
    source: str
    signature: Signature
    train: Split
    test: Split
    validation: Split | None = None
    tests_on_train: bool = False  # Nothing was held out, so `test` has the training rows.
    starts: Tensor | None = None  # (segments, delays, targets): measurements at and before each
    test_names: tuple[str, ...] = ()  # of the series in `test`, if a column names them
    notices: tuple[str, ...] = ()  # what was assumed or left out, to tell the user

    def noting(self, *notices: str) -> Self:
        return replace(self, notices=(*self.notices, *notices))

    def describe(self) -> dict[str, Any]:
        shape, by_place = self.signature.shape, self.signature.place_axes
        return {
            "name": self.name,
            "source": self.source,
            "task": self.signature.task,
            "train_samples": len(self.train),
            "validation_samples": len(self.validation or ()),
            "test_samples": 0 if self.tests_on_train else len(self.test),
            "shape": [*self.train.inputs.shape[1:-1], *shape] if by_place else shape,
            "classes": self.signature.classes,
            "notice": " ".join(self.notices) or None,
        }


def held_out(count: int, fraction: float, key: str, least: int = 1) -> int:
    """How many of `count` rows to hold out, leaving `least` rows or more in each part."""
    if fraction and count < 2 * least:
        raise DataError(f"There are too few rows ({count}) for {key}. Add some, or set it to 0.")
    return min(max(round(count * fraction), least), count - least) if fraction else 0


def hold_out(
    rows: RowIndices, fraction: float, key: str, random: np.random.Generator, labels: Any = None
) -> tuple[RowIndices, RowIndices]:
    """Shuffle and divide `rows` into (kept, held out), stratified by `labels` if there are any."""
    count, rows = held_out(len(rows), fraction, key), random.permutation(rows)
    if labels is not None:
        # Spread each class evenly along the order, so that any stretch of it is a fair sample.
        classes, place = np.asarray(labels)[rows], np.empty(len(rows))
        for label in np.unique(classes):
            members = np.flatnonzero(classes == label)
            place[members] = (np.arange(len(members)) + 0.5) / len(members)
        rows = rows[place.argsort(kind="stable")]
    return rows[count:], rows[:count]
