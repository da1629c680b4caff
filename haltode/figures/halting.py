"""When the samples stop: over training, by class, by difficulty, as images, and over the plane."""

import base64

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import FigureBase

from haltode.figures.text import shortened
from haltode.training.records import Record

_BINS, _TIME = 48, "Halting time"


def _edges(histogram: Record) -> np.ndarray:
    return np.linspace(histogram["low"], histogram["high"], len(histogram["counts"]) + 1)


def history(figure: FigureBase, steps: list[Record]) -> None:
    """Plot the steps' histograms, resampled through their cumulative sums onto common bins."""
    found = [step["halt_histogram"] for step in steps]
    edges = np.linspace(min(h["low"] for h in found), max(h["high"] for h in found), _BINS + 1)
    sums = [
        np.interp(edges, _edges(h), np.cumsum([0, *h["counts"]]) / sum(h["counts"])) for h in found
    ]
    shares, axes = np.diff(sums).T, figure.subplots()
    numbers = [step["step"] for step in steps]
    mesh = axes.pcolormesh(
        [0, *numbers], edges, shares / shares.max(0), cmap="Blues", rasterized=True
    )
    axes.plot(numbers, [step["halt_time_mean"] for step in steps], "C1", lw=1, label="mean")
    axes.set(title="Halting times over training", xlabel="Step", ylabel=_TIME)
    axes.grid(False)
    axes.legend(loc="upper right")
    figure.colorbar(mesh, label="Samples, as a share of the step's fullest bin")


def by_class(figure: FigureBase, snapshot: Record) -> None:
    axes, classes = figure.subplots(), snapshot["classes"]
    for place, own in enumerate(classes):
        heights = 0.9 * np.array(own["counts"]) / max(own["counts"])
        axes.stairs(place + heights, _edges(own), baseline=place, fill=True, color=f"C{place}")
        axes.plot([own["mean"]] * 2, [place, place + 0.9], "k", lw=1)
    axes.set_yticks(np.arange(len(classes)) + 0.45, [shortened(own["label"]) for own in classes])
    axes.set(
        title=f"Halting times by class, with their means, at step {snapshot['step']:,}",
        xlabel=_TIME,
    )
    axes.grid(False, axis="y")


def extremes(figure: FigureBase, snapshot: Record) -> None:
    for part, (end, images) in zip(
        figure.subfigures(2, squeeze=False)[:, 0], snapshot["images"].items(), strict=True
    ):
        part.suptitle(f"The images that stop {end}")
        for axes, image in zip(
            part.subplots(1, len(images), squeeze=False)[0], images, strict=True
        ):
            pixels = np.frombuffer(base64.b64decode(image["pixels"]), np.uint8)
            axes.imshow(pixels.reshape(image["shape"]), cmap="gray", vmin=0, vmax=255)
            wrong = image["predicted"] not in (None, image["label"])
            label = image["label"] + f", taken for {image['predicted']}" * wrong
            axes.set_title(f"T* {image['time']:.3g}\n{label}", size=8, color="C3" if wrong else "k")
            axes.set_axis_off()


def halting_map(figure: FigureBase, snapshot: Record) -> None:
    axes, plane = figure.subplots(), snapshot["map"]
    times = np.array(plane["time"], dtype=float)
    shades = LinearSegmentedColormap.from_list("shades", ["#fbfbfc", "#7b8492"])
    extent = (plane["x"][0], plane["x"][-1], plane["y"][0], plane["y"][-1])
    mesh = axes.imshow(
        times, shades, aspect="auto", interpolation="bilinear", origin="lower", extent=extent
    )
    axes.autoscale(False)
    names = [own["label"] for own in snapshot["classes"]]
    points, labels = np.array(plane["points"]), np.array(plane["labels"])
    style: Record = {"s": 10, "edgecolors": "w", "linewidths": 0.3}
    dots = [
        axes.scatter(*points[labels == name].T, color=f"C{i}", **style)
        for i, name in enumerate(names)
    ]
    for path, label in zip(map(np.array, plane["paths"]), plane["path_labels"], strict=True):
        if label in names:
            axes.plot(*path.T, "-x", color=f"C{names.index(label)}", lw=0.9, ms=5, markevery=[-1])
    title = "Halting map" + ", with paths to their stops (×)" * bool(plane["paths"])
    axes.set(title=title, xlabel=plane["axes"][0], ylabel=plane["axes"][1])
    axes.grid(False)
    axes.legend(dots, map(shortened, names), loc="upper right")
    figure.colorbar(mesh, label=f"{_TIME} of a sample that starts here")


def by_difficulty(figure: FigureBase, evaluation: Record) -> None:
    levels = evaluation["by_difficulty"]
    titles = {"halt_time": _TIME, "evaluations": "Field evaluations"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        axes.plot(levels["difficulty"], levels[f"{key}_mean"], "o-")
        correlation = evaluation[f"{key}_correlation"]
        note = "" if correlation is None else f", rank correlation {correlation:+.2f}"
        axes.set(title=f"{title} against difficulty{note}", xlabel="Difficulty", ylabel=title)
