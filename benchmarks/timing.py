"""Timing contenders fairly on a noisy machine."""

import math
import operator
import os
import platform
import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

import torch

from haltode.solvers.fused import native


class Verdict(NamedTuple):
    """What a comparison has found. Only a fault makes it fail."""

    faults: list[str]
    below_target: list[str]

    def report(self) -> int:
        """Print it, and return the exit code."""
        print("", *(f"Below its target: {line}" for line in self.below_target), sep="\n")
        print(*self.faults or ["Every result agrees."], sep="\n")
        return bool(self.faults)


def take_turns(
    contenders: Mapping[str, Callable[[], object]], rounds: int, seconds: float
) -> dict[str, float]:
    """The median call in milliseconds. Taking turns spreads the slow spells over all of them."""
    times: dict[str, list[float]] = {who: [] for who in contenders}
    for _ in range(rounds):
        for who, run in contenders.items():
            deadline, now = time.perf_counter() + seconds, 0.0
            while now < deadline:
                start = time.perf_counter()
                run()
                now = time.perf_counter()
                times[who].append(1e3 * (now - start))
    return {who: statistics.median(samples) for who, samples in times.items()}


def sgemm_rate() -> float:
    """The best GFLOP/s of torch's and NumPy's float32 matrix products, on large square matrices."""
    size = 1536
    matrix, best = torch.randn(size, size), math.inf
    for x in (matrix, matrix.numpy()):
        best = min(best, *timeit.repeat(partial(operator.matmul, x, x), number=1, repeat=10))
    return 2 * size**3 / best / 1e9


def share_of_sgemm(flops: int, ms: float) -> str:
    """A table's cell. The machine's rate is measured afresh, since it drifts."""
    return f"{flops / ms / 1e6 / sgemm_rate():.0%}" if flops else ""


def describe_machine(device: str = "cpu") -> str:
    versions = ", ".join(f"{p} {version(p)}" for p in ("torch", "torchdiffeq", "jax", "diffrax"))
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}; {versions}"
    kernel = next(iter(native.usable_builds()), "no")
    return (
        f"{platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} torch threads, "
        f"{kernel} kernel; {versions}"
    )
