"""Accuracy against field evaluations on `twist`, for halting and for its baselines.

Every family has the same effort: four learning rates, tried at its first setting on a seed of
their own and judged on the validation split, and then three settings that trade accuracy for work.
"""

import argparse
import copy
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import depth_tasks  # noqa: F401  (It registers them, in each process that trains.)
import study
from study import Row, show, spread

from haltode.training.records import Record

CONFIG, RATES, TUNING_SEED = "twist", (0.005, 0.01, 0.02, 0.04), 100
# A row whose steps explode is dropped and counted as wrong, so that it cannot stall the study.
GUARD = ("train.skip_failed=true", "solver.max_steps=60", "train.eval_every=2")

Results = dict[Row, list[Record]]


def family(common: str, name: str, key: str, values: Sequence[object]) -> list[Row]:
    changes = (*GUARD, *common.split())
    return [Row(f"{name} = {value}", CONFIG, (*changes, f"{key}={value}")) for value in values]


def mlp(layers: int, width: int) -> Row:
    return Row(
        f"{layers} × {width}",
        CONFIG,
        (*GUARD, "model.kind=mlp", f"model.hidden={[width] * layers}"),
    )


WORK = "ω", "loss.work_weight"
HALTING = {
    "Halting, by λ": family("", "λ", "loss.ponder_weight", (0, 0.01, 0.1)),
    "Halting, by ω": family("", *WORK, (0.003, 0.03, 0.3)),
    "Halting, T* detached": family(
        "model.readout=endpoint model.detach_time=true", *WORK, (0.003, 0.03, 0.3)
    ),
}
FAMILIES = HALTING | {
    "Fixed time": family("model.kind=fixed_time", *WORK, (0, 0.03, 0.3)),
    "Residual": family("model.kind=residual", "depth", "model.depth", (8, 4, 2)),
    "PonderNet": family(
        "model.kind=pondernet loss.ponder_weight=0.1", "prior", "loss.ponder_prior", (0.1, 0.2, 0.4)
    ),
    "MLP": [mlp(4, 22), mlp(6, 17), mlp(2, 37)],
}
OTHER_MODELS = {
    "MLP": ("model.kind=mlp", "model.hidden=[32, 32, 32]"),
    "Residual": ("model.kind=residual",),
    "Fixed time": ("model.kind=fixed_time",),
    "Halting": (),
}


def within(options: argparse.Namespace, name: str) -> argparse.Namespace:
    inner = copy.copy(options)
    inner.out = options.out / name
    return inner


def at_rate(row: Row, rate: float) -> Row:
    return row._replace(changes=(*row.changes, f"optimizer.lr={rate}"))


def tune(options: argparse.Namespace) -> dict[str, float]:
    """Each family's learning rate."""
    rows = [at_rate(rows[0], rate) for rows in FAMILIES.values() for rate in RATES]
    runs = study.run(rows, within(options, "tuning"), [TUNING_SEED], may_fail=True)
    scores = iter(run["validation"]["accuracy"] if run else 0 for (run,) in runs)
    return {name: max([(next(scores), rate) for rate in RATES])[1] for name in FAMILIES}


def mean(runs: Sequence[Record], key: str) -> float:
    """Over the seeds that have the figure. A correlation with a constant has none."""
    values = [run[key] for run in runs if run[key] is not None]
    return statistics.mean(values) if values else math.nan


def correlations(runs: Sequence[Record]) -> list[str]:
    means = (mean(runs, f"{name}_correlation") for name in ("halt_time", "evaluations"))
    return ["" if math.isnan(x) else f"{x:+.2f}" for x in means]


def print_table(results: Results, rates: dict[str, float]) -> None:
    figures = "Test accuracy, % | Hardest, % | Evaluations | ρ, T* | ρ, work"
    print(f"| Family | Rate | Weights | Setting | {figures} |")
    print("|---|--:|--:|---|--:|--:|--:|--:|--:|")
    for name, rows in FAMILIES.items():
        for row in rows:
            accuracy, deviation = spread(runs := results[row], "accuracy")
            cells = [name, f"{rates[name]:g}", f"{runs[0]['parameters']:,}", row.title]
            cells.append(show((100 * accuracy, 100 * deviation), 1))
            hardest = statistics.mean(run["by_difficulty"]["accuracy"][-1] for run in runs)
            cells.append(f"{100 * hardest:.0f}")
            cells += [show(spread(runs, "evaluations_mean"), 1), *correlations(runs)]
            print(f"| {' | '.join(cells)} |")


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    trade_off, profile = figure.subplots(1, 2)
    for (name, rows), marker in zip(FAMILIES.items(), "osDv^Px", strict=True):
        work, across = zip(*(spread(results[r], "evaluations_mean") for r in rows), strict=True)
        scores = [[100 * x for x in spread(results[r], "accuracy")] for r in rows]
        accuracy, up = zip(*scores, strict=True)
        style = {"linewidth": 0.8, "elinewidth": 0.5, "label": name}
        line = trade_off.errorbar(work, accuracy, up, across, f"-{marker}", **style)[0]
        levels = results[best_of(rows, results)][0]["by_difficulty"]
        style = {"linewidth": 0.8, "markersize": 4, "color": line.get_color()}
        profile.plot(levels["difficulty"], levels["evaluations_mean"], f"-{marker}", **style)
    trade_off.set(xlabel="Field evaluations for each test sample", ylabel="Test accuracy, %")
    trade_off.set_title("Three settings of each family", size=10)
    profile.set(xlabel="Iterations of the map", ylabel="Field evaluations")
    profile.set_title("Each family's most accurate setting, with seed 0", size=10)
    for axes in (trade_off, profile):
        axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(FAMILIES), fontsize=8)
    figure.savefig(path, dpi=110)


def best_of(rows: Sequence[Row], results: Results) -> Row:
    def validation_accuracy(row: Row) -> float:
        return mean([run["validation"] for run in results[row]], "accuracy")

    return max(rows, key=validation_accuracy)


def other_tasks(options: argparse.Namespace) -> None:
    """One untuned run of four models on each of the tasks that were not chosen."""
    print(f"| Task | {' | '.join(OTHER_MODELS)} | Halting: ρ, T* | ρ, work |")
    print("|---" + "|--:" * (len(OTHER_MODELS) + 2) + "|")
    tasks = ("parity", "pointers", "basins")
    data = (*GUARD, "data.difficulty=n", "data.task=classification", "data.normalize=false")
    rows = [
        Row(f"{task}, {name}", CONFIG, (*data, f"data.name={task}", *changes))
        for task in tasks
        for name, changes in OTHER_MODELS.items()
    ]
    results = iter(study.run(rows, within(options, "others"), [0]))
    for task in tasks:
        runs = [next(results)[0] for _ in OTHER_MODELS]
        cells = [f"{run['accuracy']:.1%}" for run in runs] + correlations(runs[-1:])
        print(f"| `{task}` | {' | '.join(cells)} |")


def main() -> None:
    parser = study.parser(__doc__, "depth", seeds=3)
    parser.add_argument("--plot", type=Path, help="default: depth.png in --out")
    parser.add_argument("--others", action="store_true", help="try three other tasks instead")
    options = parser.parse_args()
    if options.others:
        other_tasks(options)
        return
    rates = tune(options)
    tuned = {row: at_rate(row, rates[name]) for name, rows in FAMILIES.items() for row in rows}
    results = dict(zip(tuned, study.run(list(tuned.values()), options), strict=True))
    print_table(results, rates)
    plot(results, picture := options.plot or options.out / "depth.png")
    print(f"\nPlot: {picture}")


if __name__ == "__main__":
    main()
