"""The time series that come with haltode, by their columns, so that a config can be checked."""

from typing import NamedTuple

from haltode.training.config.sections import DataConfig


class NamedSeries(NamedTuple):
    time: str
    targets: list[str]
    series: str | None = None
    inputs: tuple[str, ...] = ()
    others: tuple[str, ...] = ()  # for equations' constants and doses

    @property
    def columns(self) -> list[str]:
        return [*filter(None, [self.series]), self.time, *self.inputs, *self.others, *self.targets]


NAMED_SERIES = {
    "cosine": NamedSeries("t", ["y"]),
    "pendulum": NamedSeries("t", ["angle", "velocity"], "run", ("torque",)),
    "1978_influenza": NamedSeries("day", ["in_bed"]),
    "24_patients": NamedSeries("hour", ["conc"], "patient", others=("weight", "dose")),
    "2_species": NamedSeries("year", ["prey", "predators"]),
}


def with_columns(data: DataConfig) -> DataConfig:
    """The section as if it named the columns of its dataset."""
    if (named := NAMED_SERIES.get(data.name)) is None:
        return data
    keys = {"time": named.time, "series": named.series, "targets": named.targets}
    return data.model_copy(update=keys | {"inputs": list(named.inputs)})
