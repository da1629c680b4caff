"""A config of equations for a user's file, which runs as it is and is meant to be rewritten."""

import textwrap
from typing import Any

import numpy as np

from haltode.errors import DataError
from haltode.models.equations.expressions import as_name
from haltode.models.equations.specification import TIME
from haltode.training.config.schema import Config
from haltode.training.config.sections import DataConfig
from haltode.training.data.named_files import target_names
from haltode.training.data.preview import preview
from haltode.training.data.series import SeriesReader
from haltode.training.data.table import Table
from haltode.training.data.times import seconds_in_a_unit, training_times

_LONGEST_NAME, _MOST_LISTED = 40, 30
_GUIDE = """\
# Replace these equations, a simple decay, with yours.
#   parameters   a start, or {start: 1, min: 0, max: 9, each_series: true}
#   states       each one's initial value, whether it is measured or not
#   derivatives  each one's rate of change, such as -k * x / (K + x); net(x) is learned
#   observe      what a target measures, if not the state of its name
# You may add `t0: 0`, `errors: proportional`, and `definitions` for named parts.
"""


def first_equations(table: Table, data: DataConfig, doses: str | None = None) -> Config:
    """Each target decays, and the first gets the `doses` of that column."""
    if data.time is None:
        raise DataError("Equations are fitted to time series. Name their column in data.time.")
    times, targets = training_times(table, data), target_names(data, table)
    reader = SeriesReader(table, data, times, seconds_in_a_unit(data, times.form))
    series = [rows for _, rows in reader.groups()]
    span = float(np.median([np.ptp(reader.times[rows]) for rows in series])) or 1.0
    model: dict[str, Any] = {"kind": "equations"}
    model |= {key: {} for key in ("parameters", "states", "derivatives", "observe")}
    for place, target in enumerate(targets):
        state = as_name(target)[:_LONGEST_NAME]
        state = "amount" if doses and place == 0 else "x" if state == TIME else state
        rate = "k" if len(targets) == 1 and state != "k" else f"k_{state}"
        model["parameters"][rate] = _rounded(1 / span)
        model["derivatives"][state] = f"-{rate} * {state}"
        model["observe"][target] = state
        if doses and place == 0:
            model["doses"], model["states"][state] = {state: table.find(doses, "The doses")}, 0
            model["parameters"]["volume"] = {"start": 1, "min": 0}
            model["observe"][target] = f"{state} / volume"
        else:
            values = reader.columns("data.targets", [target])[series[0], 0]
            start = _rounded(next(iter(values[np.isfinite(values) & (values != 0)]), 1))
            model["parameters"][f"{state}0"], model["states"][state] = start, f"{state}0"
    return Config.check({"data": data.model_dump(exclude_unset=True), "model": model})


def with_guide(config: Config, table: Table) -> str:
    """The config's text, under a comment on how to write equations and what they may name."""
    data = config.data
    taken = [data.time, data.series, *data.targets, *config.model.doses.values()]
    others = set(table.columns).difference(*(table.matching(name or "") for name in taken))
    columns = preview(table, data).columns
    numeric = (name for name, x in zip(table.columns, columns, strict=True) if x.type == "number")
    names = [as_name(name)[:_LONGEST_NAME] for name in numeric if name in others]
    listed = ", ".join([TIME, *names[:_MOST_LISTED]]) + ", …" * (len(names) > _MOST_LISTED)
    lines = textwrap.wrap(f"Beside your own names, expressions may use: {listed}", 90)
    return _GUIDE + "".join(f"# {line}\n" for line in lines) + config.as_yaml()


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")
