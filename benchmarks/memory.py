"""Peak memory of a loss and its gradient for each adjoint, and at ten times the steps.

Each figure is the growth of a fresh process's peak resident memory, after a tiny warm-up solve.
Exits with 1 if checkpointed Gauss grows more than 4×, or backsolve more than 1.1×.
"""

import os
import resource
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import damped
import torchdiffeq
from workloads import WORKLOADS, Workload

import haltode

BATCH, STEPS = 1024, (50, 500)
CHECKPOINTED = "gauss, checkpoint every 16"
MOST_GROWTH = {CHECKPOINTED: 4.0, "backsolve": 1.1}


def ours(adjoint: str | haltode.Adjoint) -> Callable[[Workload], Callable[[], dict]]:
    return partial(damped.with_solve, engine="batched", adjoint=adjoint)


CONTENDERS = {
    "gauss": ours("gauss"),
    CHECKPOINTED: ours(haltode.Adjoint("gauss", checkpoint_every=16)),
    "quadrature": ours("quadrature"),
    "backsolve": ours("backsolve"),
    "backprop": ours("backprop"),
    "`torchdiffeq.odeint`": partial(damped.with_odeint, odeint=torchdiffeq.odeint),
    "`torchdiffeq.odeint_adjoint`": partial(damped.with_odeint, odeint=torchdiffeq.odeint_adjoint),
}


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def measure(who: str, steps: int) -> float:
    # A short span, over which backsolve is still stable.
    w = replace(WORKLOADS["latent-rk4"], t_max=0.5)
    CONTENDERS[who](replace(w, batch=2, dt=0.125))()
    run = CONTENDERS[who](replace(w, batch=BATCH, dt=w.t_max / steps))
    before = peak_megabytes()
    run()
    return peak_megabytes() - before


def main() -> int:
    # glibc then returns each freed tensor at once, so that resident memory is memory in use.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    print(f"| adjoint | MB at {STEPS[0]} steps | MB at {STEPS[1]} steps | growth |")
    print("|---|--:|--:|--:|")
    missed = []
    for who in CONTENDERS:
        few, many = (
            float(subprocess.check_output([sys.executable, __file__, who, str(n)], env=environment))
            for n in STEPS
        )
        print(f"| {who} | {few:,.0f} | {many:,.0f} | {many / few:.2f}× |", flush=True)
        if many / few > MOST_GROWTH.get(who, float("inf")):
            missed.append(f"MISSED {who} grows {many / few:.2f}×, above {MOST_GROWTH[who]}×")
    print("", *missed or ["Both targets are met."], sep="\n")
    return bool(missed)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(measure(sys.argv[1], int(sys.argv[2])))
    else:
        sys.exit(main())
