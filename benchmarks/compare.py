"""Time loss plus gradient beside diffrax: on seven models, and on halting blocks in each engine.

Exits with 1 if a gradient is not accurate enough for its timing to count.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import compare_models
import numpy as np
import products
import torch
import with_diffrax
import with_haltode
import with_torchdiffeq
from timing import Verdict, describe_machine, sgemm_rate, share_of_sgemm, take_turns
from workloads import WORKLOADS, Workload

LOOP, NO_EVENTS = "torchdiffeq loop", "torchdiffeq, no events"
OWN_STEP = "diffrax, its own first step"
# The fastest that we found for diffrax at no loss of accuracy. haltode gets no such hint.
FIRST_STEPS = {"latent": 0.3, "annuli": 0.5}
ENGINES = ("fused", "batched", "torchdiffeq")
# How many times as fast as diffrax `fused` is meant to be: on a CPU, and for each batch on a GPU.
CPU_TARGETS, CUDA_TARGETS = {"latent-rk4": 12, "latent": 12, "annuli": 8}, {128: 10, 8192: 3}


def exact_gradient(name: str, w: Workload, device: str) -> np.ndarray:
    """At another batch size it is our own float64 answer, which diffrax's error then checks."""
    if w == WORKLOADS[name]:
        return np.load(Path(__file__).with_name("exact.npz"))[name.removesuffix("-rk4") + ".grad"]
    tight = replace(w, method="tsit5", dt=None, tol=1e-10)
    return with_haltode.build(tight, "batched", device=device, dtype=torch.float64)()["grad"]


def compare(
    name: str, w: Workload, target: float, options: argparse.Namespace, verdict: Verdict
) -> None:
    """Print one workload's rows of the table."""
    device, label = options.device, name if w == WORKLOADS[name] else f"{name}, batch {w.batch}"
    contenders: dict[str, Callable[[], dict]] = {
        "diffrax": with_diffrax.build(w, device=device, first_step=FIRST_STEPS.get(name)),
        OWN_STEP: with_diffrax.build(w, device=device),
        **{engine: with_haltode.build(w, engine, device=device) for engine in ENGINES},
        NO_EVENTS: with_torchdiffeq.build(w, events=False, device=device),
    }
    if name not in FIRST_STEPS:
        del contenders[OWN_STEP]
    if device == "cpu" and w == WORKLOADS[name]:
        contenders[LOOP] = with_torchdiffeq.build(w, events=True)
    contenders = {who: run for who, run in contenders.items() if who not in options.skip}
    exact = exact_gradient(name, w, device)
    first, results, programs = {}, {}, {}
    for who, run in contenders.items():
        start = time.perf_counter()
        results[who], programs[who] = products.with_programs(run)
        first[who] = time.perf_counter() - start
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
        flops = (
            products.flops(programs[who], results[who]["stats"])
            if "backward" in programs[who] and device == "cpu"
            else 0
        )
        cells = [
            f"{ms[who]:,.1f}",
            f"{ms['diffrax'] / ms[who]:.3g}",
            share_of_sgemm(flops, ms[who]),
        ]
        print("|", " | ".join([label, who, *cells, error, f"{first[who]:.2f}"]), "|", flush=True)
        if who in ENGINES and not errors[who] <= max(2 * errors["diffrax"], 1e-4):
            verdict.faults.append(f"{label}: the gradient of {who} is off by {errors[who]:.1e}")
    if "fused" in ms and (ratio := ms["diffrax"] / ms["fused"]) < target:
        verdict.below_target.append(f"{label}: {ratio:.1f}× diffrax, not {target}×")


def print_table(names: list[str], options: argparse.Namespace, verdict: Verdict) -> None:
    """Of halting blocks."""
    print("| workload | contender | ms | × diffrax | of sgemm | gradient error | first call, s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in names:
        cases = (
            {WORKLOADS[name].batch: CPU_TARGETS[name]} if options.device == "cpu" else CUDA_TARGETS
        )
        for batch in [options.batch] if options.batch else cases:
            compare(
                name, replace(WORKLOADS[name], batch=batch), cases.get(batch, 0), options, verdict
            )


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
        choices=[*ENGINES, OWN_STEP, LOOP, NO_EVENTS, compare_models.COMPILED],
    )
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    parser.add_argument("--seconds", type=float, default=0.7, help="least length of a turn")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"unknown names {sorted(unknown)}; choose from {', '.join(known)}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device")
    # haltode's solves leave TF32 out, and so must its peers. with_diffrax.py does that for JAX.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")

    print(describe_machine(options.device), end="\n\n")
    verdict = Verdict([], [])
    usual = [x for x in known if options.device == "cuda" or x != "convolutional"]
    for group, table in (
        (compare_models.NAMES, compare_models.print_table),
        (WORKLOADS, print_table),
    ):
        if names := [name for name in options.names or usual if name in group]:
            table(names, options, verdict)
    if options.device == "cpu":
        print(f"\nLarge float32 matrix products (sgemm) run at {sgemm_rate():.0f} GFLOP/s.")
    return verdict.report()


if __name__ == "__main__":
    sys.exit(main())
