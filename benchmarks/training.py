"""Profile a training step, then time `haltode train` against the same job through a server."""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

from haltode.errors import HaltodeError
from haltode.models.halting import HaltingODE, HaltingOutput
from haltode.service.store.database import Database
from haltode.service.store.jobs import Store, new_job
from haltode.training.config.documents import read
from haltode.training.config.limits import Limits
from haltode.training.config.schema import Config
from haltode.training.records import Record
from haltode.training.run import loop
from haltode.training.run.optimizers import Optimizer
from haltode.training.run.outcome import run_to_the_end

HALTODE = [sys.executable, "-m", "haltode"]
TARGET = 1.05


class Laps:
    """Gives each part the time since the part before it ended."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self._last = time.perf_counter()

    def end(self, part: str, *_: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.seconds[part].append(now - self._last)
        self._last = now


def profile(config: Config, out: Path) -> tuple[dict[str, list[float]], list[Record]]:
    """Run the real loop, with a lap at each border between its parts."""
    laps, solve, step, update = Laps(), HaltingODE.forward, loop.Run._take_step, Optimizer.step

    def timed_step(*arguments: Any) -> Record:
        laps.end("data" if "start-up" in laps.seconds else "start-up")
        return step(*arguments)

    def timed_solve(block: HaltingODE, x: torch.Tensor, seed: int) -> HaltingOutput:
        if not torch.is_grad_enabled():
            return solve(block, x, seed)
        laps.end("stem, forward")
        x.requires_grad_()  # Without a stem it has no gradient, and so would take no hook.
        result = solve(block, x, seed)
        laps.end("solve, forward")
        result.readout.register_hook(partial(laps.end, "head and loss, both ways"))
        x.register_hook(partial(laps.end, "solve, backward"))
        return result

    def timed_backward(loss: torch.Tensor) -> None:
        torch.autograd.backward(loss)
        laps.end("stem, backward")

    def timed_update(optimizer: Optimizer, lr: float) -> None:
        laps.end("checks and checkpoints")
        update(optimizer, lr)
        laps.end("optimiser")

    records = []
    with (
        mock.patch.object(loop.Run, "_take_step", timed_step),
        mock.patch.object(HaltingODE, "forward", timed_solve),
        mock.patch.object(Optimizer, "step", timed_update),
        mock.patch.object(torch.Tensor, "backward", timed_backward),
    ):
        for record in run_to_the_end(config, out):
            if record["type"] == "state":
                if "error" in record:
                    raise HaltodeError(record["error"])
                break
            laps.end("metrics" if record["type"] == "step" else "evaluation")
            records.append(record)
    return laps.seconds, records


def time_the_store(config: Config, records: list[Record], folder: Path) -> list[float]:
    """A transaction for each record, which is the most that a worker makes."""
    laps = Laps()
    with closing(Database(folder)) as database:
        store = Store(database)
        job = store.claim(store.create(new_job(config, Limits())).id, 1, "benchmark")
        laps.end("opening")
        for earlier, record in enumerate(records):
            store.report(job, earlier, [record])
            laps.end("store")
    return laps.seconds["store"]


def print_profile(config: Config, folder: Path) -> None:
    parts, records = profile(config, folder)
    parts = {"data": parts.pop("data", [0.0]), **parts}  # The first batch counts as start-up.
    once = {name: sum(parts.pop(name)) for name in ("start-up", "evaluation")}
    steps, total = len(parts["metrics"]), sum(map(sum, parts.values()))
    print(f"{steps} steps of {records[0]['engine']} on {records[0]['run']['device']}\n")
    print("| part of a step | median ms | mean ms | share |")
    print("|---|--:|--:|--:|")
    for part, seconds in parts.items():
        median, mean = 1e3 * statistics.median(seconds), 1e3 * statistics.mean(seconds)
        print(f"| {part} | {median:.2f} | {mean:.2f} | {sum(seconds) / total:.0%} |")
    print(f"| whole step | | {1e3 * total / steps:.2f} | |")
    store = 1e3 * statistics.median(time_the_store(config, records, folder))
    print(
        f"\nLoading the data and making the model takes {once['start-up']:.2f} s, and evaluation "
        f"{once['evaluation']:.2f} s. A write to the store takes {store:.2f} ms, in the worker's "
        "process and at most twenty times a second.\n",
        flush=True,
    )


def haltode(*arguments: str) -> str:
    result = subprocess.run([*HALTODE, *arguments], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"haltode {arguments[0]} failed:\n{result.stderr}")
    return result.stdout


@contextmanager
def serving(folder: Path, config: Config) -> Iterator[tuple[str, psutil.Process]]:
    command = [*HALTODE, "serve", "--port", "0", "--data-dir", str(folder), "--log-level=warning"]
    command += [f"--allow-path={path}" for path in config.data.paths.values()]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (line := server.stdout.readline()):
                sys.exit("haltode serve did not start; the cause is above.")
            yield line.split()[2].rstrip(","), server
        finally:
            server.terminate()


def wait_until_idle(server: psutil.Process) -> None:
    """A worker loads torch for its next job, which must not slow the run that is timed next."""

    def used() -> float:
        try:
            return sum(sum(p.cpu_times()[:2]) for p in (server, *server.children(recursive=True)))
        except psutil.NoSuchProcess:
            return used()

    for _ in range(60):
        before = used()
        time.sleep(0.5)
        if abs(used() - before) < 0.05:
            return
    sys.exit("The server did not become idle in 30 seconds.")


def compare(job: list[str], config: Config, folder: Path, rounds: int) -> float:
    """Print the wall time of each way to train, and return the ratio of their medians."""
    with serving(folder / "server", config) as (url, server):
        ways: dict[str, Callable[[], str]] = {
            "train": lambda: haltode("train", *job, "--out", tempfile.mkdtemp(dir=folder)),
            "submit and watch": lambda: haltode(
                "watch", haltode("submit", *job, "--server", url).strip(), "--server", url
            ),
        }
        times = defaultdict(list)
        for _ in range(rounds):
            for way, run in ways.items():
                wait_until_idle(server)
                start = time.perf_counter()
                run()
                times[way].append(time.perf_counter() - start)

    print("| commands | median s | each run |")
    print("|---|--:|---|")
    for way, seconds in times.items():
        each = ", ".join(f"{s:.2f}" for s in seconds)
        print(f"| {way} | {statistics.median(seconds):.2f} | {each} |")
    return statistics.median(times["submit and watch"]) / statistics.median(times["train"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", default="ait_fashion_mnist", help="a path or a name")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each; 0 only profiles")
    options = parser.parse_args()

    threads = f"{os.cpu_count()} cores, {torch.get_num_threads()} torch threads"
    print(f"{platform.machine()}, {threads}; torch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as folder:
        try:
            config = Config.check(read(options.config, options.set))
            if config.model.kind != "halting":
                parser.error("The profile is of a halting model.")
            print_profile(config, Path(folder))
        except HaltodeError as error:
            parser.error(str(error))
        if options.rounds < 1:
            return 0
        job = [options.config, *(f"--set={override}" for override in options.set)]
        ratio = compare(job, config, Path(folder), options.rounds)
    print(f"\nThrough the server it takes {ratio:.3f}× as long; its target is {TARGET}×.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
