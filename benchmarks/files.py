"""Time and memory of reading a user's file, and of predicting from one, as the file grows.

Each case has a fresh process, which first does the same with a tiny file. Time is CPU time on one
thread, for reading and `predict` the least of three. Memory is the growth of the peak resident
memory in the first. Exits with 1 if a target is missed.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

ROWS, WIDE, SERIES = 500_000, 3000, 5000
TINY, REPEATS = 50, 3
SERIES_MODEL = {"kind": "trajectory", "segment": None, "augment": 0}
SERIES_MODEL |= {"field_hidden": [64], "activation": "silu"}


def write(path: Path, names: list[str], values: np.ndarray, form: str | list[str] = "%.6f") -> None:
    np.savetxt(path, values, form, ",", header=",".join(names), comments="")


def write_files(folder: Path) -> None:
    random = np.random.default_rng(0)
    for name, rows, width in (("long", ROWS, 9), ("wide", 200, WIDE)):
        x = random.normal(size=(rows, width))
        names = [*(f"x{i}" for i in range(width)), "y"]
        values = np.column_stack([x, x[:, 0] * x[:, 1]])
        write(folder / f"{name}.csv", names, values)
        write(folder / f"tiny_{name}.csv", names, values[:TINY])
    write(folder / "upper.csv", [name.upper() for name in names], values)
    # Both files of series have as many rows, and only the first has a long series.
    for name, lengths in (
        ("uneven", [20] * SERIES + [20_000]),
        ("even", [20] * (SERIES + 1000)),
        ("tiny_series", [20] * 5),
    ):
        t = np.concatenate([np.arange(length) / 10 for length in lengths])
        run = np.repeat(np.arange(len(lengths)), lengths)
        values = np.column_stack([run, t, np.cos(t + run)])
        write(folder / f"{name}.csv", ["run", "t", "y"], values, ["%d", "%.1f", "%.6f"])


def prepare(action: str, tiny: Path) -> Callable[[Path], object]:
    import haltode
    from haltode.cli import main
    from haltode.training.config.schema import Config
    from haltode.training.data.datasets import load_dataset
    from haltode.training.run.outcome import run_to_the_end

    def config(path: Path) -> Config:
        data, model = {"path": str(path)}, {}
        train = {"max_steps": 1, "batch_size": 128, "device": "cpu"}
        if "series" in tiny.name:  # The long series is then both trained on and forecast.
            data |= {"time": "t", "series": "run", "test_fraction": 0}
            model = SERIES_MODEL
        return Config.check({"data": data, "model": model, "train": train})

    def train(path: Path) -> Path:
        out = Path(tempfile.mkdtemp(dir=path.parent))
        *_, outcome = run_to_the_end(config(path), out)
        assert outcome["state"] == "succeeded", outcome
        return out

    def command(path: Path) -> None:
        assert not main(["predict", str(run), str(path), "--out", str(run / path.name)])

    if action == "read":
        return lambda path: load_dataset(config(path))
    if action == "train":
        return train
    run = train(tiny)
    return command if action == "command" else haltode.load(run).predict


def peak_megabytes() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # Linux's `ru_maxrss` starts at the peak of the parent, which wrote the files.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def measure(action: str, path: Path, tiny: Path) -> tuple[float, float]:
    warnings.simplefilter("ignore")  # A model of 50 rows finds some of many more far outside.
    act = prepare(action, tiny)
    act(tiny)
    before, figures = peak_megabytes(), []
    for _ in range(REPEATS if action in ("read", "predict") else 1):
        start = time.process_time()
        act(path)
        figures.append((time.process_time() - start, peak_megabytes() - before))
    return min(seconds for seconds, _ in figures), figures[0][1]


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        write_files(folder := Path(name))
        print("| Case | File, MB | CPU, s | Memory, MB |\n|---|--:|--:|--:|")

        def case(title: str, action: str, file: str, tiny: str) -> tuple[float, float, float]:
            path = folder / f"{file}.csv"
            command = [sys.executable, __file__, action, path, folder / f"tiny_{tiny}.csv"]
            printed = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
            (seconds, memory), size = json.loads(printed), path.stat().st_size / 1e6
            print(f"| {title} | {size:.0f} | {seconds:.2f} | {memory:,.0f} |", flush=True)
            return seconds, memory, size

        read, memory, size = case(f"From {ROWS:,} × 10 cells to a dataset", "read", "long", "long")
        predict, *_ = case("Predicting those rows", "predict", "long", "long")
        case("The same by `haltode predict`, to CSV", "command", "long", "long")
        title = f"A step and an evaluation on {SERIES:,} series of 20 rows and one of 20,000"
        _, uneven, _ = case(title, "train", "uneven", "series")
        _, even, _ = case(f"The same on {SERIES + 1000:,} of 20", "train", "even", "series")
        same, *_ = case(f"Predicting 200 rows of {WIDE:,} columns", "predict", "wide", "wide")
        upper, *_ = case("The same, with the header in capitals", "predict", "upper", "wide")
    targets = {
        "reading takes at most 2 s": read <= 2,
        "reading takes at most 3 times the file's size": memory <= 3 * size,
        "predicting takes at most 5 s": predict <= 5,
        "a long series at most doubles the memory": uneven <= 2 * even,
        "a header's case costs no more than a quarter, which is noise": upper <= 1.25 * same,
    }
    missed = [f"MISSED: {target}" for target, met in targets.items() if not met]
    print("", *missed or ["Every target is met."], sep="\n")
    return bool(missed)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        print(json.dumps(measure(sys.argv[1], *map(Path, sys.argv[2:]))))
    else:
        sys.exit(main())
