"""The figures of `./run study depth`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from haltode.figures.working import sequence
from haltode.training.records import Record

_LEAST_ERROR = 0.05  # in percent. A mean of none is drawn there.


def gain(result: Record, sample: Record, path: Path) -> None:
    """A sum being worked out, and the work against the longest carry."""
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    worked, work = figure.subplots(1, 2, width_ratios=(5, 3))
    sequence(worked, sample)
    worked.set_title("The hardest sum: its carry runs left, and orange is still wrong", size=10)
    levels = result["by_difficulty"]
    work.axhline(result["fixed"], color="0.4", ls="--", label="A fixed time, as accurate")
    label = f"Halting: {result['evaluations_mean']:.1f} on average"
    work.plot(levels["difficulty"], levels["evaluations_mean"], "o-", label=label)
    work.set(xlabel="Longest carry, in places", ylabel="Field evaluations")
    work.set_ylim(0, 1.1 * result["fixed"])
    work.set_title(f"Sums of 32 bits, {result['exact_match']:.1%} exactly right", size=10)
    work.spines[["top", "right"]].set_visible(False)
    work.legend(loc="upper left", bbox_to_anchor=(0, 0.9), frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


def trade_offs(tasks: dict[str, dict[str, list[Record]]], path: Path) -> None:
    """Each family's mistakes against its work as its dial turns, as means over the seeds."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, (task, families) in zip(figure.subplots(1, 2), tasks.items(), strict=True):
        for name, curves in families.items():
            points = [[(x["evaluations"], x["exact_match"]) for x in c["test"]] for c in curves]
            work, exact = np.mean(points, 0).T
            errors = np.maximum(100 * (1 - exact), _LEAST_ERROR)
            axes.loglog(work, errors, ".-" if len(work) < 20 else "-", lw=1.2, label=name)
        axes.axhline(1, color="0.4", ls=":", lw=1)
        axes.set(title=task, xlabel="Field evaluations for each sample", xlim=(4, 100))
        axes.set_ylabel("Test samples with a mistake, %")
        axes.set_xticks([4, 8, 16, 32, 64])
        axes.minorticks_off()
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)
