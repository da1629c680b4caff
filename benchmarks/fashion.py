"""Accuracy against solver steps on Fashion-MNIST, over λ and beside the fixed-time model.

Exits with 1 if the shipped config's mean test accuracy is below 89%.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

import study
from study import Row, show, spread

from haltode.training.records import Record

CONFIG, TARGET = "fashion_mnist_long", 0.89
SHIPPED = Row("λ = 0.01", CONFIG)
GROUPS = {
    "Halting": [
        *(Row(f"λ = {w:g}", CONFIG, (f"loss.ponder_weight={w}",)) for w in (0, 1e-4, 1e-3)),
        SHIPPED,
        *(Row(f"λ = {w:g}", CONFIG, (f"loss.ponder_weight={w}",)) for w in (0.1, 1)),
    ],
    "Halting, kinetic": [
        Row("λ = 0.001, κ = 0.001", CONFIG, ("loss.ponder_weight=1e-3", "loss.kinetic_weight=1e-3"))
    ],
    "Fixed time": [
        Row(f"T = {t:g}", CONFIG, ("model.kind=fixed_time", f"model.t_max={t}"))
        for t in (2.5, 0.25)
    ],
    "No ODE": [Row("stem and head", CONFIG, ("model.kind=mlp", "model.hidden=[]"))],
}


def plot(results: dict[Row, Sequence[Record]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (group, rows), marker in zip(GROUPS.items(), "osD^", strict=True):
        steps, across = zip(*(spread(results[r], "solver_steps_mean") for r in rows), strict=True)
        scores = [[100 * x for x in spread(results[r], "accuracy")] for r in rows]
        accuracy, up = zip(*scores, strict=True)
        line = axes.errorbar(steps, accuracy, up, across, marker, elinewidth=0.6, label=group)[0]
        place = {"Halting": (6, -10), "Halting, kinetic": (-90, 5)}.get(group, (6, 5))
        style = {"textcoords": "offset points", "fontsize": 8, "color": line.get_color()}
        for row, *point in zip(rows, steps, accuracy, strict=True):
            axes.annotate(row.title, point, place, **style)
    axes.set(xlabel="Accepted solver steps for each test image", ylabel="Test accuracy, %")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=130)


def main() -> int:
    parser = study.parser(__doc__, "fashion", seeds=3)
    parser.add_argument("--plot", type=Path, help="default: accuracy.png in --out")
    options = parser.parse_args()
    rows = [row for group in GROUPS.values() for row in group]
    results = dict(zip(rows, study.run(rows, options), strict=True))
    print("| Model | Setting | Test accuracy, % | Mean T* | Solver steps | Field evaluations |")
    print("|---|---|--:|--:|--:|--:|")
    for group, members in GROUPS.items():
        for row in members:
            mean, deviation = spread(runs := results[row], "accuracy")
            cells = [group, row.title, show((100 * mean, 100 * deviation), 2)]
            for key, digits in (("halt_time", 3), ("solver_steps", 2), ("evaluations", 1)):
                cells.append(f"{spread(runs, f'{key}_mean')[0]:.{digits}f}")
            print(f"| {' | '.join(cells)} |")
    plot(results, picture := options.plot or options.out / "accuracy.png")
    reached = spread(results[SHIPPED], "accuracy")[0]
    verdict = "Met" if reached >= TARGET else "MISSED"
    print(f"\n{verdict}: {CONFIG} reaches {reached:.2%}; at least {TARGET:.0%}. Plot: {picture}")
    return int(reached < TARGET)


if __name__ == "__main__":
    sys.exit(main())
