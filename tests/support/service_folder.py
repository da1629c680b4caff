"""A small folder of a real server, with its database as SQL and what the server answered.

To freeze that of a release, run this in its checkout, and keep the folders of earlier releases:

    python tests/support/service_folder.py tests/stored/service-VERSION
    python tests/support/service_folder.py tests/stored/postgres-VERSION --postgres --warned-only

It uses only the command line, the client and the routes, so it also runs against other releases.
"""

import argparse
import json
import math
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx
import psutil
from postgres import Postgres, find_postgres

import haltode

TINY = {
    "model": {"stem": "none", "field_hidden": [4], "halting_hidden": [2]},
    # These are tight so that a later solver, with other steps, has the same answers.
    "solver": {"rtol": 1e-6, "atol": 1e-6},
    "optimizer": {"lr": 0.05},
    "train": {"epochs": 2, "device": "cpu"},
}
# Its samples run to `t_max` at first, and halt in time before it ends.
WARNED = {
    "name": "warned",
    "data": {"name": "annuli", "dim": 3, "train_samples": 48, "test_samples": 8},
    "model.t_max": 1.5,
    "loss.ponder_weight": 1.0,
    "optimizer.lr": 0.1,
    "train.batch_size": 16,
    "train.save_every": 1,
}
POINTS = [[0.1, 0.2, 0.3], [1.0, -0.8, 0.4]]
PLANTS = {
    "height": [20 + 7 * (row % 3) + row / 4 for row in range(24)],
    "site": [("north", "south")[row % 2] for row in range(24)],
    "species": [("fern", "moss", "reed")[row % 3] for row in range(24)],
}
CUPS = {
    "cup": [f"cup {row // 6}" for row in range(24)],
    "minute": [row % 6 for row in range(24)],
    "celsius": [round(20 + (40 + row // 6) * math.exp(-(row % 6) / 5), 2) for row in range(24)],
}


@contextmanager
def serving(folder, *flags):
    command = [sys.executable, "-m", "haltode", "serve", "--port=0", "--data-dir", folder, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield haltode.Client(server.stdout.readline().split()[2].rstrip(","))
        finally:
            server.terminate()


def finished(client, overrides):
    return client.wait(client.submit(TINY, overrides))["id"]


def cancelled_after_two_steps(client, folder, overrides):
    """A job this small would end before a cancel arrived, so its process is stopped first."""
    job = client.submit(TINY, overrides)
    metrics = folder / "jobs" / job / "attempt-1" / "metrics.jsonl"
    while not metrics.exists():
        pass
    family = psutil.Process().children(recursive=True)
    trainers = [child for child in family if ".attempt" in " ".join(child.cmdline())]
    trainer = min(trainers, key=psutil.Process.create_time)  # A later one waits for the next job.
    while metrics.read_bytes().count(b"\n") < 2:
        pass
    trainer.suspend()
    next(client.stream(job))
    assert client.cancel(job)["state"] == "cancelled"
    trainer.wait(60)
    return job


def uploaded(client, file, columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    file.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return client.upload(file)


def jobs_on_uploads(client, scratch):
    """The ids of a search's classifier, a regression and a trajectory, each with inputs."""
    plants = uploaded(client, scratch / "plants.csv", PLANTS)
    cups = uploaded(client, scratch / "cups.csv", CUPS)
    species = {"data": {"path": plants, "targets": "species", "validation_fraction": 0.25}}
    ranges = {"optimizer.lr": {"low": 0.01, "high": 0.1}}
    search = client.wait(client.sweep(TINY, overrides=species, trials=1, ranges=ranges))["id"]
    regression = finished(client, {"data": {"path": plants, "targets": "height"}})
    series = {"path": cups, "targets": "celsius", "time": "minute", "series": "cup"}
    trajectory = finished(client, {"data": series, "model.kind": "trajectory"})
    two_plants = {name: cells[:2] for name, cells in PLANTS.items()}
    inputs = {job["id"]: two_plants for job in client.jobs(sweep=search)}
    return inputs | {regression: two_plants, trajectory: {k: x[:6] for k, x in CUPS.items()}}


def answers(client, inputs):
    """What the server says of all that it holds, and the predictions of each job in `inputs`."""
    with httpx.Client(base_url=f"{client.url}/v1", trust_env=False, timeout=60) as http:
        found = {name: http.get(name).json() for name in ("jobs", "sweeps", "datasets")}
        found["tables"] = {sweep["id"]: client.table(sweep["id"]) for sweep in found["sweeps"]}
        found["predictions"] = {
            job: {"inputs": rows} | http.post(f"jobs/{job}/predict", json={"inputs": rows}).json()
            for job, rows in inputs.items()
        }
    return found


def dump(folder, url):
    if url is None:
        with closing(sqlite3.connect(folder / "jobs.sqlite")) as database:
            return "".join(f"{statement}\n" for statement in database.iterdump())
    command = [find_postgres() / "pg_dump", "--no-owner", "--exclude-schema=dbos", url]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def freeze(out, scratch, url, warned_only):
    folder = scratch / "server"
    flags = ["--database", url] if url else []
    with serving(folder, *flags) as client:
        warned = finished(client, WARNED)
        cancelled_after_two_steps(client, folder, WARNED)
        inputs = {warned: POINTS} | ({} if warned_only else jobs_on_uploads(client, scratch))
    with serving(folder, *flags, "--workers=0") as client:
        if not warned_only:  # It stays queued.
            client.submit(TINY, WARNED | {"name": "tuned", "train.init_from": f"job:{warned}"})
        answered = answers(client, inputs)
    # The queue is rebuilt from the store, and the reserve and the lock have no content.
    left_out = shutil.ignore_patterns("*.sqlite*", "reserve", "*.lock", "*.partial")
    shutil.copytree(folder, out, ignore=left_out)
    (out / "jobs.sql").write_text(dump(folder, url))
    (out / "answers.json").write_text(json.dumps(answered) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--warned-only", action="store_true", help="keep just the first two jobs")
    options = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(Postgres()).create() if options.postgres else None
        freeze(options.out, scratch, url, options.warned_only)
