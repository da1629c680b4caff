"""Timing contenders fairly on a noisy machine."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version

import torch

from haltode.solvers.fused import native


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


def describe_machine() -> str:
    versions = ", ".join(f"{p} {version(p)}" for p in ("torch", "torchdiffeq", "jax", "diffrax"))
    kernel = next(iter(native.usable_builds()), "no")
    return (
        f"{platform.machine()}, {os.cpu_count()} cores, {torch.get_num_threads()} torch threads, "
        f"{kernel} kernel; {versions}"
    )
