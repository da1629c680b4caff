"""Which figures a run, several runs or a sweep have, and saving them."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure, FigureBase

from haltode.figures import curves, equations, fit, halting, working
from haltode.figures.text import printable, shortened
from haltode.training.artifacts.history import History
from haltode.training.files import write_atomically
from haltode.training.records import Record, result_of

_LETTER, _CELL = 0.08, 0.33  # inches, of a label and of a confusion matrix
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A $ in a user's text must not start a formula.
    "axes.formatter.use_mathtext": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}


class Panel(NamedTuple):
    name: str
    draw: Callable[[FigureBase], None]
    width: float
    height: float


def of_runs(runs: Sequence[History]) -> list[Panel]:
    runs = [run._replace(name=printable(run.name), config=printable(run.config)) for run in runs]
    panels = [Panel("curves", partial(curves.curves, runs=runs), 11, 5.5 + 0.2 * len(runs))]
    if len(runs) > 1:
        return panels
    result, snapshot = printable(result_of(runs[0].records)), printable(runs[0].halting)
    panels += _of_fit(printable(runs[0].fit or {}), result)
    steps = [record for record in runs[0].records if "halt_histogram" in record]
    if steps:
        panels.append(Panel("halting-over-training", partial(halting.history, steps=steps), 7, 4))
    for name, needs, draw, width, height in (
        ("halting-by-class", "classes", halting.by_class, 7, 4.5),
        ("first-and-last", "images", halting.extremes, 10, 3.8),
        ("halting-map", "map", halting.halting_map, 7, 5.6),
    ):
        if snapshot and snapshot[needs]:
            panels.append(Panel(name, partial(draw, snapshot=snapshot), width, height))
    if samples := (snapshot or {}).get("working"):
        height = sum(map(working.height_of, samples.values()))
        panels.append(Panel("worked-out", partial(working.worked_out, samples=samples), 10, height))
    if "by_difficulty" in result:
        draw_levels = partial(halting.by_difficulty, evaluation=result)
        panels.append(Panel("against-difficulty", draw_levels, 10, 3.8))
    return panels


def _of_fit(snapshot: Record, result: Record) -> list[Panel]:
    count = len(snapshot.get("targets", ()))
    if "equations" in snapshot:
        return _of_equations(snapshot, result)
    if "series" in snapshot:
        draw = partial(fit.forecasts, snapshot=snapshot, result=result)
        return [Panel("forecasts", draw, 3 + 4 * count, 1.5 + 1.6 * len(snapshot["series"]))]
    if "confusion" in snapshot:
        draw = partial(fit.confusion, snapshot=snapshot, result=result)
        matrix = snapshot["confusion"]
        margin = _LETTER * max(len(shortened(label)) for label in matrix["rows"])
        width, height = (max(4.5, _CELL * len(matrix[key])) for key in ("columns", "rows"))
        return [Panel("confusion-matrix", draw, 2 + margin + width, 1.3 + margin + height)]
    if count:
        draw = partial(fit.against_true, snapshot=snapshot, result=result)
        width, height = 2 + 3.6 * min(count, 3), 4.4 if count <= 3 else 8
        return [Panel("predicted-against-true", draw, width, height)]
    return []


def _of_equations(snapshot: Record, result: Record) -> list[Panel]:
    panels, own = [], snapshot["equations"]
    if count := len(result.get("field_parameters", ())):
        draw = partial(equations.estimates, result=result)
        panels.append(Panel("estimates", draw, 10, max(2.5, 0.6 + 0.75 * count)))
    fits = partial(equations.fits, snapshot=snapshot, result=result)
    for name, draw, count in (
        ("fits", fits, len(own["series"]) * len(own["targets"])),
        ("hidden-states", partial(equations.hidden_states, fit=own), len(own["hidden"])),
        ("learned-functions", partial(equations.learned, fit=own), len(own["nets"])),
    ):
        if count:
            rows, columns = equations.grid_of(count)
            size = 3.4 if count <= 6 else 2.2
            panels.append(Panel(name, draw, max(7, 1.3 * size * columns), 1 + 0.85 * size * rows))
    draw = partial(equations.residuals, fit=own)
    return [*panels, Panel("residuals", draw, 10, 0.6 + 2.8 * len(own["targets"]))]


def of_sweep(table: list[Record]) -> list[Panel]:
    height = max(4.5, 0.2 * len(table))
    draw = partial(curves.trade_off, table=printable(table))
    return [Panel("accuracy-against-compute", draw, 10, height)]


def save(panels: Sequence[Panel], path: Path) -> None:
    """Save the panels one above the other, in the format of the path's suffix."""
    heights = [panel.height for panel in panels]
    with matplotlib.rc_context(_STYLE):
        figure = Figure((max(panel.width for panel in panels), sum(heights)), layout="constrained")
        parts = figure.subfigures(len(panels), height_ratios=heights, squeeze=False)[:, 0]
        for panel, part in zip(panels, parts, strict=True):
            panel.draw(part)
        figure.savefig(content := io.BytesIO(), format=path.suffix[1:].lower(), dpi=130)
    write_atomically(path, content.getvalue())
