"""Whether a table has what a config's equations need, apart from its cells. No torch."""

from typing import NamedTuple, Self

from haltode.errors import ConfigError
from haltode.training.config.equation_names import Columns, find_columns
from haltode.training.config.equations import specify
from haltode.training.config.sections import DataConfig, ModelConfig
from haltode.training.data import dates
from haltode.training.data.signature import TimeForm
from haltode.training.data.table import Table
from haltode.training.data.times import training_times

_EXAMPLES = {"number": "a number", "clock": "a clock time in quotes, such as '08:00'"}


class Outline(NamedTuple):
    columns: list[str]
    times: TimeForm

    @classmethod
    def of(cls, table: Table, data: DataConfig) -> Self:
        return cls(list(table.columns), training_times(table, data).form)


def fit_to(outline: Outline, data: DataConfig, model: ModelConfig) -> tuple[Columns, float | None]:
    """The equations' columns, and `model.t0` in the numbers or seconds of the times.

    Raises `ConfigError`.
    """
    columns = find_columns(specify(model, data.targets or ["y"]), model, data, outline.columns)
    if outline.times != "number" and data.time_unit is None:
        text = (
            f"The times in {data.time!r} are not plain numbers, so say what the rates are per, as "
            f"in `data.time_unit: {'minutes' if outline.times == 'clock' else 'days'}`."
        )
        raise ConfigError([("data.time_unit", text)])
    if model.t0 is None:
        return columns, None
    if (t0 := _read(model.t0, outline.times)) is not None:
        return columns, t0
    wanted = _EXAMPLES.get(outline.times, "a date, such as 2026-01-31")
    raise ConfigError([("model.t0", f"Write it as the times in {data.time!r} are: {wanted}.")])


def _read(t0: float | str, form: TimeForm) -> float | None:
    if not isinstance(t0, str):
        return t0 if form == "number" else None
    if form == "number" or (form == "clock") != bool(dates.CLOCK.fullmatch(t0)):
        return None
    # Where the file does not show its order of day and month, this must not depend on it.
    orders = [form] if form in dates.ORDERS else dates.ORDERS[:2]
    first, *others = {dates.seconds(t0, order) for order in orders}
    return None if others else first
