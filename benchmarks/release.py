"""Time this checkout beside another version of haltode, on the models and the halting workloads.

Each version has a process of its own, and they take turns. Exits with 1 if this checkout is the
slower by more than the machine's noise.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

import models
import with_haltode
from workloads import WORKLOADS

NOISE = 1.05


def serve(engine: str) -> None:
    """For each name that comes in, answer with the median of a short turn at that workload."""
    runs = {name: with_haltode.build(w, engine) for name, w in WORKLOADS.items()}
    for name in models.MODELS:
        runs[name] = models.gradients_of(models.make(name), engine=engine)
    for line in sys.stdin:
        run, seconds = runs[line.strip()], []
        while len(seconds) < 3 or sum(seconds) < 0.15:
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        time.sleep(0.02)  # torch's threads spin for a while, which would slow the other process.
        print(json.dumps(1e3 * statistics.median(seconds)), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has the other version installed")
    parser.add_argument("--engine", default="fused")
    parser.add_argument("--rounds", type=int, default=25, help="turns for each version")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.engine)
        return 0

    arguments = [__file__, options.python, "--serve", "--engine", options.engine]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    print("| workload | ms | ms in the other | ratio |\n|---|--:|--:|--:|")
    with (
        subprocess.Popen([sys.executable, *arguments], **pipes) as ours,
        subprocess.Popen([options.python, *arguments], **pipes) as other,
    ):

        def turn(process: subprocess.Popen, name: str) -> float:
            print(name, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        ratios = []
        for name in (*models.MODELS, *WORKLOADS):
            pairs = [(turn(ours, name), turn(other, name)) for _ in range(options.rounds)]
            ratios.append(statistics.median(a / b for a, b in pairs))
            ms = [f"{statistics.median(column):.2f}" for column in zip(*pairs, strict=True)]
            print("|", " | ".join([name, *ms, f"{ratios[-1]:.2f}"]), "|", flush=True)
    return max(ratios) > NOISE


if __name__ == "__main__":
    sys.exit(main())
