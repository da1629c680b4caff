"""Exact matches against field evaluations, for halting and for four other ways to set the depth.

Every family has the same net, data and number of steps. It tries three learning rates by two
settings of its own, on a seed apart. The choice among those, and each model's dial, are made on a
validation set that is as hard as the test set: the least work that gets 99% exactly right.
"""

import argparse
import copy
import json
import statistics
import timeit
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import depth_figures
import reachability  # noqa: F401  (It registers the dataset, in each process that trains.)
import stops
import study
import torch
from study import Row, show, spread

import haltode
from haltode.training.config.schema import Config
from haltode.training.data.datasets import load_dataset
from haltode.training.data.splits import Split
from haltode.training.records import HALTING_FILE, MODEL_FILE, Record
from haltode.training.run.fine_tuning import in_units_of

GOAL, RATES, TUNING_SEED, VALIDATION_SEED = 0.99, (0.003, 0.01, 0.03), 100, 1000
COMMON = "train.eval_every=100 solver.engine=fused"
GRIDS = "data.name=reachability data.targets=reached data.difficulty=distance data.task=multilabel"
GRIDS += " train.epochs=6"
TASKS = {"Addition": ("", 12), "Reachability": (GRIDS, 16)}  # with the time to settle in
MOST_SEEDS = {"Reachability": 3}  # Its runs take four times as long.


class Family(NamedTuple):
    trainings: Sequence[str]
    stop: stops.Stop


def families(time: int) -> dict[str, Family]:
    """A halting unit gives its field no gradient, so three of them choose among the same runs."""
    settling = [f"model.settle_time={own}" for own in (time, 3 * time // 2)]
    residual = [f"model.kind=residual model.t_max={depth}" for depth in (time, 2 * time)]
    pondering = f"model.kind=pondernet model.t_max={time} loss.ponder_prior="
    return {
        "Halting": Family(settling, stops.UNIT),
        "Steady state": Family(settling, stops.STEADY),
        "PonderNet": Family([f"{pondering}{prior}" for prior in (0.1, 0.3)], stops.UNIT),
        "Fixed time": Family(settling, stops.TIME),
        "Residual": Family(residual, stops.DEPTH),
    }


def loaded(folder: Path, data_seed: int | None = None) -> tuple[torch.nn.Module, Split]:
    """A run's model, and its test set or another draw of that in the model's units."""
    model = haltode.load(folder)
    config = Config.check(model.config)
    data = load_dataset(config.with_keys("data", seed=data_seed))
    return model.module, in_units_of(data, model._signature).test


@torch.no_grad()
def _curves(folder: Path, stop: stops.Stop, resume: bool) -> dict[str, list[Record]]:
    """On each split, the exact matches and the work at each setting of the dial."""
    file = folder / f"{stop.run.__name__}.json"
    if resume and file.is_file() and file.stat().st_mtime > (folder / MODEL_FILE).stat().st_mtime:
        return json.loads(file.read_text())
    found: dict[str, list[Record]] = {}
    for name, seed in (("validation", VALIDATION_SEED), ("test", None)):
        model, split = loaded(folder, seed)
        sweep = stop.sweep(model.block, model.encode(split.inputs))
        found[name] = [
            {
                "setting": setting,
                "exact_match": stops.exact_matches(model, state, split.targets)
                .double()
                .mean()
                .item(),
                "evaluations": evaluations.double().mean().item(),
            }
            for setting, (state, evaluations) in zip(stop.settings, sweep, strict=True)
        ]
    file.write_text(json.dumps(found))
    return found


def curves(jobs: Sequence[tuple[Path, stops.Stop]], options: argparse.Namespace) -> list[Record]:
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        futures = [pool.submit(_curves, *job, options.resume) for job in jobs]
        return [future.result() for future in futures]


def cost(point: Record, goal: float = GOAL) -> tuple[float, float]:
    return max(goal - point["exact_match"], 0), point["evaluations"]


def chosen(curve: Record) -> Record:
    """The test's figures at the setting that validation chooses."""
    pairs = zip(curve["validation"], curve["test"], strict=True)
    return min(pairs, key=lambda pair: cost(pair[0]))[1]


@torch.no_grad()
def seconds(folder: Path, stop: stops.Stop, setting: float) -> float:
    """For the whole test set on one thread: the least of five, after one to warm up."""
    model, test = loaded(folder)
    x = model.encode(test.inputs)
    return min(timeit.repeat(lambda: stop.run(model.block, x, setting), number=1, repeat=6)[1:])


def within(options: argparse.Namespace, *names: str) -> argparse.Namespace:
    inner = copy.copy(options)
    inner.out = options.out.joinpath(*names)
    return inner


def tune(task: str, options: argparse.Namespace) -> dict[str, Row]:
    """Each family's best way to train."""
    data, time = TASKS[task]
    tries = [
        (name, family.stop, f"{own} optimizer.lr={rate}")
        for name, family in families(time).items()
        for own in family.trainings
        for rate in RATES
    ]
    rows = {x: Row(x, "addition", tuple(f"{COMMON} {data} {x}".split())) for *_, x in tries}
    inner = within(options, task.lower(), "tuning")
    runs = study.run(list(rows.values()), inner, [TUNING_SEED], may_fail=True)
    folders = {x: study.folder(inner, i + 1, TUNING_SEED) for i, x in enumerate(rows) if runs[i][0]}
    tries = [(name, stop, title) for name, stop, title in tries if title in folders]
    found = curves([(folders[title], stop) for _, stop, title in tries], options)
    costs: dict[str, dict[str, tuple[float, float]]] = {}
    for (name, _, title), curve in zip(tries, found, strict=True):
        costs.setdefault(name, {})[title] = min(map(cost, curve["validation"]))
    return {name: rows[min(own, key=own.__getitem__)] for name, own in costs.items()}


def compare(task: str, options: argparse.Namespace) -> dict[str, list[Record]]:
    """Print a task's rows of the table, and return each family's curves."""
    best, inner, found = tune(task, options), within(options, task.lower()), {}
    rows = list(dict.fromkeys(best.values()))
    seeds = range(min(options.seeds, MOST_SEEDS.get(task, options.seeds)))
    study.run(rows, inner, seeds)
    for name, family in families(TASKS[task][1]).items():
        number = rows.index(best[name]) + 1
        folders = [study.folder(inner, number, seed) for seed in seeds]
        found[name] = curves([(folder, family.stop) for folder in folders], options)
        points = list(map(chosen, found[name]))
        for folder, point in zip(folders, points, strict=True):
            point["percent"] = 100 * point["exact_match"]
            point["ms"] = 1000 * seconds(folder, family.stop, point["setting"])
        settings = [point["setting"] for point in points]
        cells = [
            task,
            name,
            show(spread(points, "percent"), 1),
            f"{min(point['percent'] for point in points):.1f}",
            show(spread(points, "evaluations"), 1),
            f"{statistics.mean(point['ms'] for point in points):.0f}",
            f"{family.stop.dial} {min(settings):g} to {max(settings):g}",
            best[name].title,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return found


def as_shipped(options: argparse.Namespace) -> None:
    """Print the table of `addition` untuned, beside its own field at the best fixed time."""
    inner = within(options, "shipped")
    (results,) = study.run([Row("addition", "addition")], inner)
    folders = [study.folder(inner, 1, seed) for seed in range(options.seeds)]
    fixed = curves([(folder, stops.TIME) for folder in folders], options)
    print(
        "| Seed | Exact match, % | Evaluations | At a fixed time | Share | ms | At a fixed time |"
    )
    print("|--:" * 7 + "|")
    for seed, (result, folder, curve) in enumerate(zip(results, folders, fixed, strict=True)):
        least = result["exact_match"] - 1e-6  # An evaluation sums in float32.
        rival = min(curve["test"], key=lambda point: cost(point, least))
        result["fixed"], work = rival["evaluations"], result["evaluations_mean"]
        own_time = seconds(folder, stops.UNIT, 1)
        rival_time = seconds(folder, stops.TIME, rival["setting"])
        print(
            f"| {seed} | {100 * result['exact_match']:.2f} | {work:.1f} | {result['fixed']:.0f} | "
            f"{work / result['fixed']:.2f} | {1000 * own_time:.0f} | {1000 * rival_time:.0f} |",
            flush=True,
        )
    snapshot = json.loads((folders[0] / HALTING_FILE).read_text())
    depth_figures.gain(results[0], snapshot["working"]["last"], options.out / "gain.png")


def main() -> None:
    parser = study.parser(__doc__, "depth", seeds=5)
    parser.add_argument("--shipped", action="store_true", help="only the first table")
    options = parser.parse_args()
    torch.set_num_threads(1)
    as_shipped(options)
    if not options.shipped:
        print(
            "\n| Task | Stop | Exact match, % | Worst seed | Evaluations | ms | Dial | Training |"
        )
        print("|---|---|--:|--:|--:|--:|---|---|")
        found = {task: compare(task, options) for task in TASKS}
        depth_figures.trade_offs(found, options.out / "depth.png")
    print(f"\nThe figures are in {options.out}.")


if __name__ == "__main__":
    main()
