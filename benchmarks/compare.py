"""Time loss plus gradient on the CPU in haltode, diffrax and the torchdiffeq per-sample loop.

Exits with 1 if a gradient is not accurate enough for its timing to count, or a target is missed.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import with_diffrax
import with_haltode
import with_torchdiffeq
from timing import describe_machine, take_turns
from workloads import WORKLOADS

LOOP = "torchdiffeq loop"
# Each engine, the peer that it must beat, and by what factor.
TARGETS = {"fused": ("diffrax", 4), "batched": (LOOP, 15), "torchdiffeq": (LOOP, 15)}


def compare(name: str, rounds: int, seconds: float) -> list[str]:
    """Print one workload's rows of the table, and return what it missed."""
    w = WORKLOADS[name]
    contenders = {
        "diffrax": with_diffrax.build(w),
        **{engine: with_haltode.build(w, engine) for engine in TARGETS},
        LOOP: with_torchdiffeq.build(w, events=True),
        "torchdiffeq, no events": with_torchdiffeq.build(w, events=False),
    }
    exact = np.load(Path(__file__).with_name("exact.npz"))[name.removesuffix("-rk4") + ".grad"]
    # This first call also compiles, and warms up.
    errors = {
        who: np.linalg.norm(run()["grad"] - exact) / np.linalg.norm(exact)
        for who, run in contenders.items()
    }
    ms = take_turns(contenders, rounds, seconds)

    for who in contenders:
        # Without events it is another problem, timed only as a yardstick.
        error = "" if "no events" in who else f"{errors[who]:.1e}"
        speedups = f"{ms['diffrax'] / ms[who]:.3g} | {ms[LOOP] / ms[who]:.0f}"
        print(f"| {name} | {who} | {ms[who]:.1f} | {speedups} | {error} |", flush=True)

    missed = []
    for engine, (peer, factor) in TARGETS.items():
        if not errors[engine] <= max(2 * errors["diffrax"], 1e-4):
            missed.append(f"{name}: the gradient of {engine} is off by {errors[engine]:.1e}")
        if ms[peer] / ms[engine] < factor:
            missed.append(f"{name}: {engine} is {ms[peer] / ms[engine]:.1f}× {peer}, not {factor}×")
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    parser.add_argument("--seconds", type=float, default=1.5, help="least length of a turn")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {', '.join(WORKLOADS)}")

    print(describe_machine(), end="\n\n")
    print("| workload | contender | ms | × diffrax | × loop | gradient error |")
    print("|---|---|--:|--:|--:|--:|")
    missed = []
    for name in options.workloads or WORKLOADS:
        missed += compare(name, options.rounds, options.seconds)
    print("", *(f"MISSED {line}" for line in missed), sep="\n")
    if not missed:
        print("Every gradient agrees, and every target is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
