"""Time a loss and its gradient beside the fastest specialised solver, on one thread.

On an ODE each side gets its fastest settings, at the loosest tolerance that reaches the problem's
error. The peers' times leave out compiling, and haltode's include tracing.
"""

import os

# The libraries read these as they load.
os.environ.update(OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from types import ModuleType
from typing import NamedTuple

import equal_error
import heat
import numpy as np
import sdes
import with_diffsol
import with_heyoka
from hard_problems import Brusselator, Hires, Kepler, Lorenz, Problem
from timing import Verdict, describe_machine, take_turns

ROUNDS, SECONDS = 7, 0.1


class Case(NamedTuple):
    make: Callable[[np.random.Generator], Problem]
    error: float  # That the gradient must reach.
    peer: ModuleType


ODES = {
    "lorenz": Case(partial(Lorenz, dtype="float32"), 3e-4, with_heyoka),
    "lorenz-tight": Case(partial(Lorenz, dtype="float64"), 1e-8, with_heyoka),
    "kepler": Case(Kepler, 1e-9, with_heyoka),
    "hires": Case(partial(Hires, batch=64), 1e-4, with_diffsol),
    "hires-alone": Case(partial(Hires, batch=1), 1e-4, with_diffsol),
    "brusselator-128": Case(partial(Brusselator, n=64, diffusion=0.2), 1e-4, with_diffsol),
    "brusselator-200": Case(partial(Brusselator, n=100, diffusion=0.02), 1e-4, with_diffsol),
}
# How many times as fast as its peer each is meant to be.
TARGETS = {
    "lorenz": 3,
    "lorenz-tight": 1.5,
    "kepler": 1,
    "hires": 6,
    "hires-alone": 1,
    "brusselator-128": 2,
    "brusselator-200": 2,
    "sde-lorenz": 4,
    "sde-neural": 1.5,
}
HEAT_ERROR, HEAT_SECONDS = 1e-4, 1


class Side(NamedTuple):
    run: Callable[[], object]
    settings: str
    accuracy: str


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def race(name: str, ours: Side, peer: str, theirs: Side, verdict: Verdict) -> None:
    ms = take_turns({"haltode": ours.run, peer: theirs.run}, ROUNDS, SECONDS)
    ratio = ms[peer] / ms["haltode"]
    our_cells = f"{ms['haltode']:.1f}", ours.settings, ours.accuracy
    their_cells = f"{ms[peer]:.1f}", theirs.settings, theirs.accuracy
    print_row(name, *our_cells, peer, *their_cells, f"{ratio:.2f}")
    if ratio < TARGETS[name]:
        verdict.below_target.append(f"{name}: {ratio:.2f}× {peer}, not {TARGETS[name]}×")


def compare_ode(name: str, compile: bool, verdict: Verdict) -> None:
    make, error, peer = ODES[name]
    problem = make(np.random.default_rng(0))
    exact = peer.exact(problem)
    searches = {
        "haltode": (equal_error.our_contenders(problem, compile), equal_error.TOLERANCES),
        peer.NAME: (peer.contenders(problem), peer.TOLERANCES),
    }
    sides = {}
    for who, (contenders, tolerances) in searches.items():
        choice = equal_error.fastest(contenders, tolerances, exact, error)
        if choice is None:
            verdict.faults.append(f"{name}: {who} reaches an error of {error:.0e} at no tolerance")
            return
        sides[who] = Side(choice.run, choice.settings, f"{choice.error:.0e}")
    race(name, sides["haltode"], peer.NAME, sides[peer.NAME], verdict)


def compare_sde(name: str, compile: bool, verdict: Verdict) -> None:
    sde = sdes.make(name)
    runs = sdes.in_haltode(sde, compile), sdes.in_scan(sde)
    losses = [run() for run in runs]
    if not abs(losses[0] / losses[1] - 1) < 0.1:
        verdict.faults.append(f"{name}: the loss is {losses[0]:.3g}, and JAX's {losses[1]:.3g}")
    ours, theirs = (
        Side(run, f"euler, {sdes.STEPS} steps", f"loss {loss:.3g}")
        for run, loss in zip(runs, losses, strict=True)
    )
    race(name, ours, "JAX scan", theirs, verdict)


def time_heat(name: str, compile: bool, verdict: Verdict) -> None:
    """It has no peer. The first call shows what finding the Jacobian's pattern costs."""
    run = partial(heat.gradient, partial(heat.by_radau5, compile=compile))
    start = time.perf_counter()
    gradient = run()
    ms = {"first call": 1e3 * (time.perf_counter() - start)}
    ms |= take_turns({"later calls": run}, ROUNDS, SECONDS)
    error = equal_error.worst_error(gradient, heat.gradient(heat.by_sines))
    if not error <= HEAT_ERROR:
        verdict.faults.append(f"{name}: the gradient is off by {error:.0e}")
    settings = f"radau5, gauss, {heat.TOLERANCE:.0e}"
    for call, took in ms.items():
        print_row(f"{name}, {call}", f"{took:.1f}", settings, f"{error:.0e}", "", "", "", "", "")
        if took > 1e3 * HEAT_SECONDS:
            verdict.below_target.append(f"{name}, {call}: over {HEAT_SECONDS} s")


ROWS = dict.fromkeys(ODES, compare_ode)
ROWS |= {"sde-lorenz": compare_sde, "sde-neural": compare_sde, "heat": time_heat}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ROWS))
    parser.add_argument("--compile", action="store_true", help="pass compile=True to haltode")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in ROWS]:
        parser.error(f"there is no {unknown[0]}. The problems are {', '.join(ROWS)}.")
    if hasattr(os, "sched_setaffinity"):  # JAX takes a thread for every core that it may use.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

    peers = ", ".join(f"{name} {version(name)}" for name in ("heyoka", "pydiffsol"))
    print(f"{describe_machine()}, {peers}\n")
    print("| problem | ms | settings | error | peer | ms | settings | error | × peer |")
    print("|---|--:|---|--:|---|--:|---|--:|--:|")
    verdict = Verdict([], [])
    for name in options.names or ROWS:
        ROWS[name](name, options.compile, verdict)
    return verdict.report()


if __name__ == "__main__":
    sys.exit(main())
