"""Time loss plus gradient beside diffrax: on seven models, and on halting blocks in each engine.

Exits with 1 if a gradient is not accurate enough for its timing to count, or a target is missed.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import compare_models
import numpy as np
import torch
import with_diffrax
import with_haltode
import with_torchdiffeq
from timing import describe_machine, sgemm_rate, take_turns
from torch._dynamo.utils import counters
from workloads import WORKLOADS, Workload

from haltode.core.solution import Stats
from haltode.core.tableaus import TABLEAUS

COMPILED, LOOP, NO_EVENTS = "batched, compiled", "torchdiffeq loop", "torchdiffeq, no events"
OWN_STEP = "diffrax, its own first step"
# The fastest that we found for diffrax at no loss of accuracy. haltode gets no such hint.
FIRST_STEPS = {"latent": 0.3, "annuli": 0.5}
# Each engine, the peer that it is held to, and how many times as fast as that it must be.
Targets = dict[str, tuple[str, float]]
CPU_TARGETS: Targets = {
    "fused": ("diffrax", 10),
    "batched": ("diffrax", 1),
    COMPILED: ("diffrax", 2),
    "torchdiffeq": (NO_EVENTS, 0.5),
}
CUDA_TARGETS: dict[int, Targets] = {
    128: {"fused": ("diffrax", 10)},
    8192: {"fused": ("diffrax", 3)},
}


def exact_gradient(name: str, w: Workload, device: str) -> np.ndarray:
    """At another batch size it is our own float64 answer, which diffrax's error then checks."""
    if w == WORKLOADS[name]:
        return np.load(Path(__file__).with_name("exact.npz"))[name.removesuffix("-rk4") + ".grad"]
    tight = replace(w, method="tsit5", dt=None, tol=1e-10)
    return with_haltode.build(tight, "batched", device=device, dtype=torch.float64)()["grad"]


def flops(w: Workload, stats: Stats) -> int:
    """In the linear layers, if each backward step were a forward step and no panel were split.

    A backward step evaluates the nets at its distinct times and its Gauss nodes, short of the
    field's last layer, and differentiates them at each stage. At a node it also differentiates
    them, short of the first layers, and adds to the weights' gradient.
    """
    tableau, (field, halting, _) = TABLEAUS[w.method], w.arrays()
    every = sum(weight.size for weight, _ in field + halting)
    first, last = field[0][0].size + halting[0][0].size, field[-1][0].size
    times, nodes = len(tableau.distinct_nodes[0]), (tableau.order + 1) // 2
    step = (times + nodes) * (every - last) + len(tableau.c) * every + nodes * (2 * every - first)
    return 2 * int(((stats.evaluations + 2) * every + stats.steps * step).sum())


def compare(name: str, w: Workload, targets: Targets, options: argparse.Namespace) -> list[str]:
    """Print one workload's rows of the table, and return what it missed."""
    device, label = options.device, name if w == WORKLOADS[name] else f"{name}, batch {w.batch}"
    contenders: dict[str, Callable[[], dict]] = {
        "diffrax": with_diffrax.build(w, device=device, first_step=FIRST_STEPS.get(name)),
        OWN_STEP: with_diffrax.build(w, device=device),
        "fused": with_haltode.build(w, "fused", device=device),
        "batched": with_haltode.build(w, "batched", device=device),
        COMPILED: with_haltode.build(w, "batched", compile=True, device=device),
        "torchdiffeq": with_haltode.build(w, "torchdiffeq", device=device),
        NO_EVENTS: with_torchdiffeq.build(w, events=False, device=device),
    }
    if name not in FIRST_STEPS:
        del contenders[OWN_STEP]
    if device == "cpu" and w == WORKLOADS[name]:
        contenders[LOOP] = with_torchdiffeq.build(w, events=True)
    contenders = {who: run for who, run in contenders.items() if who not in options.skip}
    exact, graphs = exact_gradient(name, w, device), counters["stats"]["unique_graphs"]
    first, results = {}, {}
    for who, run in contenders.items():
        start = time.perf_counter()
        results[who], first[who] = run(), time.perf_counter() - start
    errors = {
        k: np.linalg.norm(v["grad"] - exact) / np.linalg.norm(exact) for k, v in results.items()
    }
    # The loop takes seconds, and has nothing to warm up.
    timed = {who: run for who, run in contenders.items() if who != LOOP}
    ms = {who: 1e3 * s for who, s in first.items()} | take_turns(
        timed, options.rounds, options.seconds
    )

    for who in contenders:
        # Without events it is another problem, timed only as a yardstick.
        error = "" if who == NO_EVENTS else f"{errors[who]:.1e}"
        cells = f"{ms[who]:,.1f}", f"{ms['diffrax'] / ms[who]:.3g}", error, f"{first[who]:.2f}"
        print("|", " | ".join([label, who, *cells]), "|", flush=True)
    if device == "cpu" and "fused" in contenders:
        work, best = flops(w, results["fused"]["stats"]) / 1e9, sgemm_rate()
        rate = 1e3 * work / ms["fused"]
        options.notes.append(
            f"{label}: fused does {work:.2f} GFLOP at {rate:.0f} GFLOP/s, which is "
            f"{rate / best:.0%} of sgemm's {best:.0f}."
        )

    missed = [
        f"{label}: the gradient of {who} is off by {errors[who]:.1e}"
        for who in CPU_TARGETS
        if who in errors and not errors[who] <= max(2 * errors["diffrax"], 1e-4)
    ]
    for who, (peer, factor) in targets.items():
        if who in ms and peer in ms and ms[peer] / ms[who] < factor:
            missed.append(f"{label}: {who} is {ms[peer] / ms[who]:.2f}× {peer}, not {factor}×")
    if (made := counters["stats"]["unique_graphs"] - graphs) > 2:
        missed.append(f"{label}: {made} graphs were compiled, not one each way")
    return missed


def print_table(names: list[str], options: argparse.Namespace) -> list[str]:
    """Of halting blocks. Returns what was missed."""
    print("| workload | contender | ms | × diffrax | gradient error | first call, s |")
    print("|---|---|--:|--:|--:|--:|")
    cases = {None: CPU_TARGETS} if options.device == "cpu" else CUDA_TARGETS
    if options.batch:
        cases = {options.batch: cases.get(options.batch, {})}
    missed = []
    for name in names:
        for batch, targets in cases.items():
            w = replace(WORKLOADS[name], batch=batch or WORKLOADS[name].batch)
            missed += compare(name, w, targets, options)
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    known = [*compare_models.NAMES, *WORKLOADS]
    parser.add_argument("names", nargs="*", help=f"from {', '.join(known)}; default all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, help="by default the workload's; 128 and 8192 on CUDA")
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        choices=[*CPU_TARGETS, OWN_STEP, LOOP, NO_EVENTS, compare_models.COMPILED],
    )
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    parser.add_argument("--seconds", type=float, default=0.7, help="least length of a turn")
    options = parser.parse_args(namespace=argparse.Namespace(notes=[]))
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown names {sorted(unknown)}; choose from {', '.join(known)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device")
    # haltode's solves leave TF32 out, and so must its peers. with_diffrax.py does that for JAX.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")

    print(describe_machine(options.device), end="\n\n")
    missed, usual = [], [x for x in known if options.device == "cuda" or x != "convolutional"]
    for group, table in (
        (compare_models.NAMES, compare_models.print_table),
        (WORKLOADS, print_table),
    ):
        if names := [name for name in options.names or usual if name in group]:
            missed += table(names, options)
    verdict = [f"MISSED {line}" for line in missed] or [
        "Every gradient agrees, and no target is missed."
    ]
    print("", *options.notes, "", *verdict, sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
