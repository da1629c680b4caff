"""Predictions beside the truth: a confusion matrix, predicted against true, and forecasts."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import FigureBase

from haltode.figures.curves import BASELINE
from haltode.figures.text import against_baseline, shortened
from haltode.training.records import Record, counted


def _title(what: str, snapshot: Record, result: Record, noun: str = "sample") -> str:
    title = f"{what}: {counted(snapshot['samples'], noun)} at step {snapshot['step']:,}"
    title += f", leaving out {snapshot['failed']:,} that failed" * bool(snapshot["failed"])
    return title + against_baseline(result) * (result.get("step") == snapshot["step"])


def _error(target: Record) -> str:
    if target["rmse"] is None:
        return target["name"]
    relative = target["relative_error"]
    spread = "" if relative is None else f", {relative:.1%} of its spread"
    return f"{target['name']}: RMSE {target['rmse']:.3g}{spread}"


def confusion(figure: FigureBase, snapshot: Record, result: Record) -> None:
    axes, matrix = figure.subplots(), snapshot["confusion"]
    counts = np.array(matrix["counts"])
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    image = axes.imshow(shares, "Blues", aspect="auto", vmin=0, vmax=1)
    for (row, column), count in np.ndenumerate(counts):
        color = "w" if shares[row, column] > 0.6 else "k"
        axes.text(column, row, f"{count or ''}", ha="center", va="center", size=8, color=color)
    slanted: Record = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(counts.shape[1]), map(shortened, matrix["columns"]), **slanted)
    axes.set_yticks(range(len(counts)), map(shortened, matrix["rows"]))
    if matrix["rows"] == matrix["columns"]:
        axes.set(xlabel="Predicted", ylabel="True")
    figure.suptitle(_title("Confusion matrix", snapshot, result))
    axes.grid(False)
    figure.colorbar(image, label="Share of the row")


def against_true(figure: FigureBase, snapshot: Record, result: Record) -> None:
    targets = snapshot["targets"]
    grid = figure.subplots((len(targets) + 2) // 3, min(len(targets), 3), squeeze=False).ravel()
    for axes, target in zip(grid, targets, strict=False):
        true, predicted = (np.array(target[key], dtype=float) for key in ("true", "predicted"))
        axes.plot(true, predicted, ".", ms=4, alpha=0.6)
        axes.axline((true[0], true[0]), slope=1, color="k", lw=0.8)
        axes.set(title=_error(target), xlabel="True", ylabel="Predicted")
    for axes in grid[len(targets) :]:
        axes.remove()
    figure.suptitle(_title("Predicted against true", snapshot, result))


def on_time_axis(axes: Axes, times: list[float], are_dates: bool) -> np.ndarray:
    """The times to plot on these axes. Dates are given as seconds."""
    if not are_dates:
        return np.array(times)
    axes.xaxis.set_major_locator(locator := AutoDateLocator())
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    return (1e3 * np.array(times)).astype("datetime64[ms]")


def forecasts(figure: FigureBase, snapshot: Record, result: Record) -> None:
    """A row for each series, from the best to the worst, and a column for each target."""
    series, targets = snapshot["series"], snapshot["targets"]
    styles: dict[str, Record] = {
        "given": {"marker": "o", "ls": "", "color": "C1", "mfc": "none", "ms": 4},
        "measured": {"marker": ".", "ls": "", "color": "k", "ms": 4},
        "baseline": BASELINE,
        "forecast": {"color": "C0"},
    }
    grid, lines = figure.subplots(len(series), len(targets), squeeze=False), {}
    for row, one in zip(grid, series, strict=True):
        for column, axes in enumerate(row):
            for key in (key for key in styles if one.get(key)):
                times = on_time_axis(axes, one[key]["times"], snapshot["dates"])
                values = one[key]["values"][column]
                (lines[key],) = axes.plot(times, np.array(values, dtype=float), **styles[key])
            if not one["forecast"]:
                axes.text(0.02, 0.85, "The forecast failed.", color="C3", transform=axes.transAxes)
        row[0].set_ylabel(shortened(one["name"] or ""))
    for top, bottom, target in zip(grid[0], grid[-1], targets, strict=True):
        top.set_title(_error(target))
        bottom.set_xlabel(snapshot["time"])
    fitted = ", ".join(
        f"{name} = {' '.join(f'{x:.4g}' for x in np.ravel(values))}"
        for name, values in result.get("field_parameters", {}).items()
    )
    title = _title("Forecasts", snapshot, result, "series")
    figure.suptitle(title + f"\nFitted {fitted}" * bool(fitted))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4)
