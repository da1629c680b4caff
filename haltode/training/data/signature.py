"""What a model takes and gives. It is saved with the model, so that it predicts on its own."""

from collections.abc import Iterable
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from haltode.choices import Task

Numbers = NDArray[np.float64]
Label = int | float | str
Mark = Literal["point", "comma"]
# A "date" shows the order of its parts, as 2026-01-31 does. A "clock" has no date.
TimeForm = Literal["number", "clock", "date", "day_first", "month_first", "year_first"]


class Scale(BaseModel, frozen=True):
    """The mean and the standard deviation of each column, in the training split."""

    mean: list[float]
    std: list[float]

    @classmethod
    def fit(cls, values: Numbers, chosen: bool | NDArray[np.bool_] = True) -> Self:
        """Measure each column, ignoring NaN."""
        return cls.of(np.nanmean(values, 0), np.nanstd(values, 0), chosen)

    @classmethod
    def of(cls, mean: Numbers, std: Numbers, chosen: bool | NDArray[np.bool_]) -> Self:
        """A column that is not `chosen` is left unscaled."""
        varies = std > 1e-12 * np.abs(mean)  # A constant column's deviation is rounding error.
        return cls(
            mean=np.where(chosen, mean, 0).tolist(), std=np.where(chosen & varies, std, 1).tolist()
        )

    def part(self, columns: slice) -> Self:
        return type(self)(mean=self.mean[columns], std=self.std[columns])

    def apply(self, values: Numbers) -> Numbers:
        return (values - self.mean) / self.std

    def undo(self, values: Numbers) -> Numbers:
        return values * self.std + self.mean


class Extent(BaseModel, frozen=True):
    """The least and the greatest value of each column, in the training split."""

    low: list[float]
    high: list[float]

    @classmethod
    def fit(cls, columns: Iterable[Numbers]) -> Self:
        """Each must have a value."""
        ends = np.array([(np.nanmin(x), np.nanmax(x)) for x in columns]).reshape(-1, 2)
        return cls(low=ends[:, 0].tolist(), high=ends[:, 1].tolist())


class Feature(BaseModel, frozen=True):
    """An input column, which is `width` numbers. Text is one-hot in its `categories`."""

    name: str
    width: int = 1
    categories: list[str] | None = None


class Clock(BaseModel, frozen=True):
    """A time series' time and series columns. The model's time is (t − origin) / unit.

    A date's t is its seconds since 1970, over `seconds`.
    """

    time: str
    series: str | None
    origin: float
    unit: float
    segments: int = 0
    seconds: float = 1.0


class EquationData(BaseModel, frozen=True):
    """The columns that names in equations stand for, and the series that they were fitted to."""

    inputs: dict[str, str]
    constants: dict[str, str]
    doses: dict[str, str]  # by state
    t0: float | None  # as the clock counts
    series: list[str] = []
    starts: list[float] = []  # the t0 of each

    @property
    def columns(self) -> list[str]:
        return [*self.inputs.values(), *self.constants.values(), *self.doses.values()]


class Notation(BaseModel, frozen=True):
    """How the training file turned out to be written, for later files that are too short to tell.

    What the user set is in the model's config.
    """

    named: bool = True  # false if it had no header
    commas_between: str | None = None  # its separator, if its numbers had decimal commas
    times: TimeForm | None = None
    symbols: dict[str, str] = {}  # the currency or percent sign of each column that had one


class Signature(BaseModel, frozen=True):
    task: Task | Literal["trajectory"] = "classification"
    shape: list[int]  # of one sample's inputs, or of one place's
    place_axes: int = 0  # 1 for sequences and 2 for grids, if there is an answer at each place
    classes: int | None = None
    labels: list[Label] | None = None  # of the classes, unless they are just their numbers
    features: list[Feature] | None = None  # None for a dataset that has no columns
    scale: Scale | None = None  # of the features. Images are standardised by the model
    extent: Extent | None = None  # of the features, and then of a trajectory's targets
    fill: list[float] | None = None  # the values that replace missing features, if any do
    targets: list[str] = []
    target_scale: Scale | None = None
    clock: Clock | None = None
    equations: EquationData | None = None  # With these, `extent` is of their `columns`.
    notation: Notation | None = None  # None if it read no table, or was saved before this was kept

    @property
    def images(self) -> bool:
        return len(self.shape) == 3

    @property
    def columns(self) -> list[str]:
        """The columns that an input to predict from must have, if it has names."""
        names = [feature.name for feature in self.features or ()]
        if self.clock is None:
            return names
        return [self.clock.time, *names, *(() if self.equations else self.targets)]

    @property
    def class_names(self) -> list[str]:
        if self.task == "distribution":
            return self.targets
        return list(map(str, self.labels or range(self.classes or 0)))
