"""The table of `models.py`: haltode's default call beside diffrax. `compare.py` runs it."""

import argparse
import copy
import os
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

import models
import models_in_diffrax
import numpy as np
import products
import torch
from timing import Verdict, share_of_sgemm, take_turns

MEAN = "geometric mean"
# How many times as fast as diffrax each model is meant to be on a CPU, and their geometric mean.
TARGETS = dict.fromkeys(models.MODELS, 4) | {"lorenz": 25, MEAN: 12}
COMPILED_TARGETS = TARGETS | {"lorenz": 45, MEAN: 15}
# On a GPU: the batch, if not the model's own, and the target there.
ON_CUDA = {
    "lorenz": (65_536, 20),
    "ball": (65_536, 20),
    "robertson": (4096, 20),
    "convolutional": (None, 1),
}
NAMES = [*models.MODELS, "convolutional"]
COMPILED, MOST_BUILD_SECONDS = "compile=True", 3


def exact_gradient(model: models.Model) -> dict:
    """On the batched engine, in float64 at tight tolerances. diffrax's small error checks it."""
    options = {"rtol": 1e-9, "atol": 1e-9 * model.atol / model.rtol, "engine": "batched"}
    return models.gradients_of(copy.deepcopy(model).double(), **options)()


def worst_error(gradient: Mapping[str, Any], exact: Mapping[str, Any]) -> float:
    """The relative error of the worst tensor, so that small gradients count too."""

    def array(x: Any) -> np.ndarray:
        return np.asarray(x.cpu() if isinstance(x, torch.Tensor) else x, dtype=float)

    pairs = [(array(gradient[name]), array(x)) for name, x in exact.items()]
    return max(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-9) for a, b in pairs)


def compare(name: str, options: argparse.Namespace, verdict: Verdict) -> dict[str, float]:
    """Print one row, and return how many times as fast as diffrax each way to run haltode is."""
    on_cpu = options.device == "cpu"
    batch = options.batch or (None if on_cpu or name not in ON_CUDA else ON_CUDA[name][0])
    model = models.make(name, batch, device=options.device)
    runs = {
        "haltode": models.gradients_of(model),
        "diffrax": models_in_diffrax.build(name, model, options.device),
    }
    if on_cpu and COMPILED not in options.skip:
        runs[COMPILED] = models.gradients_of(model, compile=True)
    first, gradients, programs = {}, {}, {}
    for who, run in runs.items():
        start = time.perf_counter()
        gradients[who], programs[who] = products.with_programs(run)
        first[who] = time.perf_counter() - start
    stats, exact = model.stats, exact_gradient(model)
    errors = {who: worst_error(gradient, exact) for who, gradient in gradients.items()}
    ms = take_turns(runs, options.rounds, options.seconds)
    ratios = {who: ms["diffrax"] / ms[who] for who in runs if who != "diffrax"}

    # Under jax.grad, a solve that passes its step bound gives a wrong gradient and no error.
    if not errors["diffrax"] < 0.1:
        verdict.faults.append(
            f"{name}: diffrax is off by {errors['diffrax']:.0e}; raise its step bound"
        )
    for who in ratios:
        if not errors[who] <= max(2 * errors["diffrax"], 1e-4):
            verdict.faults.append(f"{name}, {who}: the gradient is off by {errors[who]:.0e}")
        if on_cpu and first[who] > MOST_BUILD_SECONDS:
            verdict.below_target.append(f"{name}, {who}: the first call took {first[who]:.1f} s")
    flops = products.flops(programs["haltode"], stats) if on_cpu and stats.engine == "fused" else 0

    cells = [
        name,
        stats.engine,
        f"{ms['haltode']:.1f}",
        f"{ms['diffrax']:.0f}",
        f"{ratios['haltode']:.1f}",
        share_of_sgemm(flops, ms["haltode"]),
    ]
    cells += [
        f"{x[who]:{form}}"
        for x, form in ((errors, ".0e"), (first, ".2f"))
        for who in ("haltode", "diffrax")
    ]
    cells += [f"{ratios[COMPILED]:.1f}", f"{first[COMPILED]:.1f}"] if COMPILED in ms else ["", ""]
    print("|", " | ".join(cells), "|", flush=True)
    return ratios


def print_table(names: Sequence[str], options: argparse.Namespace, verdict: Verdict) -> None:
    print("| model | engine | ms | diffrax | × diffrax | of sgemm | gradient error |", end=" ")
    print("diffrax | first call, s | diffrax | compiled, × diffrax | its build, s |")
    print("|---|---|" + "--:|" * 10)
    with tempfile.TemporaryDirectory() as empty:
        os.environ["HALTODE_CACHE"] = empty
        rows = {name: compare(name, options, verdict) for name in names}
    if rows.keys() >= models.MODELS.keys():
        rows[MEAN] = means = {
            who: statistics.geometric_mean(rows[name][who] for name in models.MODELS)
            for who in rows["lorenz"]
        }
        compiled = f"{means[COMPILED]:.1f}" if COMPILED in means else ""
        print(f"| {MEAN} | | | | {means['haltode']:.1f} | | | | | | {compiled} | |")
    print()
    targets = {"haltode": TARGETS, COMPILED: COMPILED_TARGETS}
    if options.device == "cuda":
        targets = {"haltode": {name: target for name, (_, target) in ON_CUDA.items()}}
    for name, ratios in ({} if options.batch else rows).items():
        for who, ratio in ratios.items():
            if ratio < (target := targets[who].get(name, 0)):
                verdict.below_target.append(f"{name}, {who}: {ratio:.1f}× diffrax, not {target}×")
