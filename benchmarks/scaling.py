"""The first result's time, and time and memory at ten times the batch and ten times the steps.

Each case has a fresh process. Memory is the growth of its peak resident memory over one loss and
gradient, after a tiny solve. Exits with 1 if a first result takes 2 seconds, or if time or memory
grows a quarter faster than the work, which leaves room for a noisy machine.
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import with_haltode
from memory import peak_megabytes
from workloads import WORKLOADS

import haltode

BASE = replace(WORKLOADS["latent-rk4"], batch=256)
CASES = {
    "base": (BASE, 10_000),
    "10× the batch": (replace(BASE, batch=10 * BASE.batch), 10_000),
    "10× the steps": (replace(BASE, dt=BASE.dt / 10), 10_000),
    "`max_steps` 10⁹": (BASE, 10**9),
}
FIRST_RESULT_SECONDS, SLACK = 2.0, 1.25


def measure(engine: str, case: str, what: str) -> list[float]:
    (w, max_steps), _ = CASES[case], haltode.HaltingODE  # Its import is not part of the time.
    if what == "memory":
        with_haltode.build(replace(w, batch=2, dt=0.5), engine)()
        run, before = with_haltode.build(w, engine, max_steps=max_steps), peak_megabytes()
        steps = run()["stats"].steps.sum().item()
        return [steps, peak_megabytes() - before]
    seconds: list[float] = []
    start, run = time.perf_counter(), with_haltode.build(w, engine, max_steps=max_steps)
    while len(seconds) < 4 or sum(seconds) < 3:
        run()
        seconds.append(time.perf_counter() - start)
        start = time.perf_counter()
    return [seconds[0], 1e3 * min(seconds)]


def in_a_new_process(*arguments: str, **environment: str) -> list[float]:
    command = [sys.executable, __file__, *arguments]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def main() -> int:
    print("| engine | case | work | ms | time | MB | memory |\n|---|---|--:|--:|--:|--:|--:|")
    notes, missed = [], []
    for engine in ("fused", "batched"):
        base: list[float] = []
        for case in CASES:
            first, ms = in_a_new_process(engine, case, "time")
            # glibc then returns each freed tensor at once, so resident memory is memory in use.
            steps, mb = in_a_new_process(engine, case, "memory", MALLOC_MMAP_THRESHOLD_="65536")
            if not base:
                base = [steps, ms, mb]
                notes.append(f"{engine}: the first result took {first:.2f} s.")
                if first > FIRST_RESULT_SECONDS:
                    missed.append(f"MISSED {notes[-1]}")
            work, slower, larger = (x / y for x, y in zip((steps, ms, mb), base, strict=True))
            cells = f"{work:.1f}×", f"{ms:,.0f}", f"{slower:.1f}×", f"{mb:,.0f}", f"{larger:.1f}×"
            print("|", " | ".join([engine, case, *cells]), "|", flush=True)
            if max(slower, larger) > SLACK * work:
                missed.append(f"MISSED {engine} grows faster than its work at {case}")
    print("", *notes, "", *missed or ["Every target is met."], sep="\n")
    return bool(missed)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        print(json.dumps(measure(*sys.argv[1:])))
    else:
        sys.exit(main())
