"""Curves over training, of one run or several, and a sweep's score against compute."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D

from haltode.registry import SERIES_KINDS
from haltode.training.artifacts.exports import flatten
from haltode.training.artifacts.history import History
from haltode.training.records import Record, result_of

_PANELS = {
    "loss": "Total loss",
    "task_loss": "Task loss",
    "ponder_loss": "Ponder loss",
    "haste_loss": "Haste loss",
    "delay_loss": "Delay loss",
    "work_loss": "Work loss",
    "accuracy": "Accuracy",
    "exact_match": "Exact match",
    "rmse": "RMSE",
    "halt_time_mean": "Mean halting time",
    "solver_steps_mean": "Solver steps",
}
BASELINE: Record = {"color": "0.4", "ls": ":", "lw": 1.4}
_ZERO_WITHOUT_A_BLOCK = ("ponder_loss", "work_loss", "halt_time_mean", "solver_steps_mean")
_MOST_POINTS, _MOST_DIFFERENCES = 2000, 4


def curves(figure: FigureBase, runs: Sequence[History]) -> None:
    """A line for the training batches, and dots for the evaluations."""
    keys = [key for key in _PANELS if any(_has_curve(run, key) for run in runs)]
    grid = figure.subplots(math.ceil(len(keys) / 3), 3, squeeze=False).ravel()
    lines, legend = {}, dict[str, Line2D]()
    for axes, key in zip(grid, keys, strict=False):
        for number, run in enumerate(runs):
            color, alone = f"C{number}", len(runs) == 1
            (lines[number],) = axes.plot(*_thinned(*_series(run, "step", key)), color=color, lw=0.9)
            steps, values = _series(run, "eval", key)
            (dots,) = axes.plot(steps, values, ".--", color="C1" if alone else color, lw=0.9)
            if alone:
                split = "training set" if result_of(run.records).get("split") == "train" else "test"
                legend |= {"training batch": lines[number], split: dots}
            if alone and any("validation" in record for record in run.records):
                steps, values = _series(run, "validation", key)
                (legend["validation"],) = axes.plot(steps, values, ".--", color="C2", lw=0.9)
        for base in (result_of(run.records).get("baseline", {}) for run in runs):
            if base.get(key) is not None:
                legend[f"baseline: {base['name']}"] = axes.axhline(base[key], **BASELINE)
        axes.set(title=_PANELS[key], xlabel="Step")
        _widen_if_need_be(axes, key)
    for axes in grid[len(keys) :]:
        axes.remove()
    if len(runs) == 1:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=4)
        figure.suptitle(runs[0].name)
    else:
        marks, names = [*lines.values(), *legend.values()], [*labels(runs), *legend]
        figure.legend(marks, names, loc="outside lower center")


def _has_curve(run: History, key: str) -> bool:
    kind = run.config.get("model", {}).get("kind")
    if key == "halt_time_mean" and kind in SERIES_KINDS:
        return False  # It is only the length of the data.
    nothing = (None, 0) if key in _ZERO_WITHOUT_A_BLOCK else (None,)
    return any(record.get(key) not in nothing for record in run.records)


def _series(run: History, kind: str, key: str) -> tuple[np.ndarray, np.ndarray]:
    if kind == "validation":
        figures = [(r, r[kind]) for r in run.records if kind in r]
    else:
        figures = [(r, r) for r in run.records if r["type"] == kind]
    pairs = [(r["step"], own[key]) for r, own in figures if own.get(key) is not None]
    steps, values = np.array(pairs, dtype=float).reshape(-1, 2).T
    return steps, values


def _thinned(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Downsample to the minimum and maximum of each stretch, so that no spike is lost."""
    if len(steps) <= _MOST_POINTS:
        return steps, values
    parts = np.array_split(np.arange(len(steps)), _MOST_POINTS // 2)
    kept = np.unique(
        [part[pick(values[part])] for part in parts for pick in (np.argmin, np.argmax)]
    )
    return steps[kept], values[kept]


def _widen_if_need_be(axes: Axes, key: str) -> None:
    low, high = axes.dataLim.intervaly
    if key.endswith("loss") and low > 0 and high > 30 * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")


def labels(runs: Sequence[History]) -> list[str]:
    """Each run's name, with the keys in which the configs differ."""
    configs = [flatten(run.config) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "name")
    varied = [key for key in keys if any(c.get(key) != configs[0].get(key) for c in configs)]
    more = f", and {len(varied) - _MOST_DIFFERENCES} more" * (len(varied) > _MOST_DIFFERENCES)
    settings = ({key: config.get(key) for key in varied[:_MOST_DIFFERENCES]} for config in configs)
    return [
        f"{run.name}  {_describe(own)}{more}".strip()
        for run, own in zip(runs, settings, strict=True)
    ]


def _describe(values: dict[str, Any]) -> str:
    def show(x: object) -> str:
        return x if isinstance(x, str) else f"{x:.6g}" if isinstance(x, float) else json.dumps(x)

    return ", ".join(f"{key} = {show(x)}" for key, x in values.items())


def trade_off(figure: FigureBase, table: list[Record]) -> None:
    """Plot each grid point's score against compute, with one standard deviation over seeds."""
    axes, marks = figure.subplots(), []
    score = "accuracy" if any("accuracy" in row["metrics"] for row in table) else "rmse"
    # A point whose rows failed has no figures that can be compared.
    rows = [row for row in table if {score, "evaluations_mean"} <= row["metrics"].keys()]
    for number, row in enumerate(rows):
        x, y = row["metrics"]["evaluations_mean"], row["metrics"][score]
        shape = "osD^v"[number // 10 % 5]
        marks.append(axes.errorbar(x["mean"], y["mean"], y["std"], x["std"], shape, capsize=3)[0])
    axes.set(xlabel="Field evaluations for each sample", ylabel=_PANELS[score])
    axes.set_title(f"{_PANELS[score]} against compute")
    names = [_describe(row["values"]) for row in rows]
    bases = (row["metrics"].get(f"baseline_{score}") for row in table)
    if levels := [axes.axhline(x, **BASELINE) for x in {base["mean"] for base in bases if base}]:
        marks, names = [*marks, levels[0]], [*names, "baseline"]
    if any(names):
        figure.legend(marks, names, loc="outside right upper")
