"""Fitted equations: their estimates, each series' fit, hidden states, residuals and nets."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from haltode.figures.fit import on_time_axis
from haltode.figures.text import against_baseline, shortened
from haltode.training.records import Record, counted

_STYLES: dict[str, Record] = {
    "fit": {"color": "C0"},
    "measured": {"marker": ".", "ls": "", "color": "k", "ms": 4},
    "held_out": {"marker": "o", "ls": "", "color": "C1", "mfc": "none", "ms": 4},
}
_MOST_IN_A_LEGEND = 10


def grid_of(count: int) -> tuple[int, int]:
    """Rows and columns for so many small plots."""
    columns = min(count, max(3, math.ceil(math.sqrt(count))))
    return math.ceil(count / columns), columns


def _small_plots(figure: FigureBase, count: int) -> list[Axes]:
    grid = figure.subplots(*grid_of(count), squeeze=False).ravel()
    for axes in grid[count:]:
        axes.remove()
    return list(grid[:count])


def _times(axes: Axes, points: Record, fit: Record) -> np.ndarray:
    times = on_time_axis(axes, points["times"], fit["dates"])
    if fit["log_time"]:
        axes.set_xscale("log", nonpositive="mask")
        axes.xaxis.set_major_formatter("{x:g}")
    return times


def _numbers(values: list[float | None]) -> np.ndarray:
    return np.array(values, dtype=float)


def estimates(figure: FigureBase, result: Record) -> None:
    """Each parameter has an axis of its own. Beside them are the shared ones' correlations."""
    correlations = result.get("correlations", {})
    left, *right = figure.subfigures(1, 1 + (len(correlations) > 1), squeeze=False)[0]
    values = result["field_parameters"]
    for axes, name in zip(left.subplots(len(values), squeeze=False)[:, 0], values, strict=True):
        own = _numbers(list(result.get("series_parameters", {}).get(name, {}).values()))
        axes.plot(own, 0 * own, "|", color="C1", ms=12, alpha=0.6)
        axes.plot(result.get("intervals", {}).get(name) or [np.nan] * 2, [0, 0], "C0", lw=3)
        axes.plot(values[name], 0, "ko")
        error = result.get("standard_errors", {}).get(name)
        spread = ", with no standard error" if error is None else f" ± {error:.2g}"
        axes.set_title(f"{shortened(name)} = {values[name]:.4g}{spread}", loc="left")
        axes.set_yticks([])
        axes.spines["left"].set_visible(False)
    each = ", and each series' own (|)" * ("series_parameters" in result)
    left.suptitle(f"Estimates ± standard errors, with 95% intervals{each}")
    for part in right:
        axes, names = part.subplots(), list(map(shortened, correlations))
        matrix = np.array([_numbers(list(row.values())) for row in correlations.values()])
        axes.imshow(matrix, "RdBu_r", aspect="auto", vmin=-1, vmax=1)
        for (row, column), r in np.ndenumerate(matrix if len(matrix) <= 12 else []):
            text, color = "–" if np.isnan(r) else f"{r:.2f}", "w" if abs(r) > 0.6 else "k"
            axes.text(column, row, text, ha="center", va="center", size=8, color=color)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        axes.grid(False)
        part.suptitle("Correlations")


def fits(figure: FigureBase, snapshot: Record, result: Record) -> None:
    """A plot for each series and target."""
    fit, lines = snapshot["equations"], {}
    pairs = [(one, target) for one in fit["series"] for target in range(len(fit["targets"]))]
    for axes, (one, target) in zip(_small_plots(figure, len(pairs)), pairs, strict=True):
        for key in (key for key in _STYLES if one[key]["times"]):
            points = _times(axes, one[key], fit), _numbers(one[key]["values"][target])
            (lines[key.replace("_", " ")],) = axes.plot(*points, **_STYLES[key])
        if one["failed"]:
            axes.text(0.02, 0.85, "The solve failed.", color="C3", transform=axes.transAxes)
        names = filter(None, [one["name"], fit["targets"][target]])
        axes.set_title(": ".join(map(shortened, names)), size=9)
    shown, count = len(fit["series"]), snapshot["samples"]
    title = f"{shown} of " * (shown < count) + counted(count, "series")
    title += f" against {shortened(fit['time'])}, at step {snapshot['step']:,}"
    figure.suptitle(title + against_baseline(result) * (result.get("step") == snapshot["step"]))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3)


def hidden_states(figure: FigureBase, fit: Record) -> None:
    series, lines = fit["series"], []
    for place, axes in enumerate(_small_plots(figure, len(fit["hidden"]))):
        curves = (
            (_times(axes, one["hidden"], fit), _numbers(one["hidden"]["values"][place]))
            for one in series
        )
        lines = [axes.plot(*curve, lw=1)[0] for curve in curves]
        axes.set(title=shortened(fit["hidden"][place]), xlabel=shortened(fit["time"]))
    if 1 < len(series) <= _MOST_IN_A_LEGEND:
        figure.legend(lines, [shortened(one["name"]) for one in series], loc="outside right upper")
    figure.suptitle("Hidden states")


def residuals(figure: FigureBase, fit: Record) -> None:
    """A pattern in time shows a missing term, and a fan the other kind of errors."""
    grid, count = figure.subplots(len(fit["targets"]), 2, squeeze=False), len(fit["targets"])
    for target, (in_time, in_size) in enumerate(grid):
        for points in (one["residuals"] for one in fit["series"]):
            found, predicted = map(_numbers, points["values"][target::count])
            in_time.plot(_times(in_time, points, fit), found, ".", ms=4)
            in_size.plot(predicted, found, ".", ms=4)
        name = shortened(fit["targets"][target])
        what = "log(measured / fitted)" if fit["proportional"][target] else "measured − fitted"
        in_time.set(title=name, xlabel=shortened(fit["time"]), ylabel=what)
        in_size.set(xlabel=f"Fitted {name}")
        for axes in (in_time, in_size):
            axes.axhline(0, color="k", lw=0.8)
    figure.suptitle("Residuals")


def learned(figure: FigureBase, fit: Record) -> None:
    for axes, net in zip(_small_plots(figure, len(fit["nets"])), fit["nets"], strict=True):
        values, (first, *others) = np.array(net["values"], dtype=float), net["arguments"]
        if others:
            mesh = axes.pcolormesh(*net["axes"], values, shading="gouraud", rasterized=True)
            figure.colorbar(mesh, ax=axes)
            axes.set_ylabel(shortened(others[0]))
        else:
            axes.plot(net["axes"][0], values[0])
        axes.plot(*map(_numbers, net["visited"][:2]), ".", color="w" if others else "k", ms=3)
        held = "\nwith its other arguments at their medians" * (len(others) > 1)
        axes.set(title=net["name"] + held, xlabel=shortened(first))
    figure.suptitle("What the nets have learned. Dots show where the data are")
