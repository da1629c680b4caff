"""A sequence or a grid being worked out: its inputs, its answer over time, and the truth."""

from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, to_rgba
from matplotlib.figure import FigureBase

from haltode.figures.text import shortened
from haltode.training.records import Record

_TITLES = {"median": "A typical sample", "last": "The sample that stops last"}
_WRONG, _DARKEST = to_rgba("#f0a066"), 0.4


class _Layer(NamedTuple):
    label: str
    values: np.ndarray
    colours: np.ndarray


def height_of(sample: Record) -> float:
    """In inches, at a width of 10."""
    return 0.8 + 0.22 * len(_layers(sample)) if len(sample["places"]) == 1 else 1.8


def worked_out(figure: FigureBase, samples: dict[str, Record]) -> None:
    heights = list(map(height_of, samples.values()))
    parts = figure.subfigures(len(samples), height_ratios=heights, squeeze=False)[:, 0]
    for part, (which, sample) in zip(parts, samples.items(), strict=True):
        key = "; orange is wrong" * bool(sample["answers"][0]["wrong"])
        part.suptitle(f"{_TITLES[which]}, worked out: it stops at {sample['stop']:.3g}{key}")
        if len(sample["places"]) == 1:
            sequence(part.subplots(), sample)
            continue
        layers = _layers(sample)
        for axes, layer in zip(part.subplots(1, len(layers)), layers, strict=True):
            axes.imshow(layer.colours)
            axes.set_title(layer.label, size=8)
            axes.set_axis_off()


def sequence(axes: Axes, sample: Record) -> None:
    """A row for each layer. A place shows its value if that is one digit."""
    labels, values, colours = zip(*_layers(sample), strict=True)
    axes.imshow(np.vstack(colours), aspect="auto")
    for (row, place), value in np.ndenumerate(np.vstack(values)):
        if value in range(10):
            axes.text(place, row, f"{value:g}", ha="center", va="center", size=7)
    axes.set_yticks(range(len(labels)), labels, size=8)
    axes.set_xticks([])
    axes.grid(False)


def _layers(sample: Record) -> list[_Layer]:
    truth, answers = sample["truth"], sample["answers"]

    def layer(label: str, own: Record, scaled_with: list[Record], shades: str) -> _Layer:
        values, every = np.array(own["values"]), np.array([x["values"] for x in scaled_with])
        colours = colormaps[shades](_DARKEST * Normalize(every.min(), every.max())(values))
        if own.get("wrong"):
            colours[np.array(own["wrong"], bool)] = _WRONG
        return _Layer(shortened(label), values, colours)

    return [
        *(layer(given["name"], given, [given], "Greys") for given in sample["inputs"]),
        *(layer(f"t = {x['time']:.3g}", x, [truth, *answers], "Blues") for x in answers),
        layer(f"true {truth['name']}", truth, [truth, *answers], "Greys"),
    ]
