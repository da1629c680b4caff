"""The fixed costs of the fused engine: of a call on one row, and of a large net's first call."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import models
import torch
from torch import nn

import haltode
from haltode.sensitivity.fused import FusedAdjoint
from haltode.solvers.fused.native import NativeLibrary

CALLS, WIDTH, LAYERS = 500, 1024, 4
MOST_MS, MOST_SECONDS = 0.4, 1
spent: Counter[str] = Counter()


def time_calls(owner: Any, name: str, part: str) -> None:
    function = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        spent[part] += time.perf_counter() - start
        return result

    setattr(owner, name, timed)


def beyond_the_kernel(run: Callable[[], object]) -> tuple[float, float]:
    """The median milliseconds in the kernel, and in the rest of haltode."""
    samples = []
    for _ in range(CALLS):
        spent.clear()
        run()
        samples.append((1e3 * spent["kernel"], 1e3 * (spent["haltode"] - spent["kernel"])))
    kernel, rest = map(statistics.median, zip(*samples, strict=True))
    return kernel, rest


def large_net() -> list[float]:
    """The seconds of a first solve with its gradient, and of a second."""
    layers = [m for _ in range(LAYERS) for m in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
    net, times = nn.Sequential(*layers[:-1]), [time.perf_counter()]
    for _ in range(2):
        options = {"t1": 1.0, "method": "euler", "dt": 1.0, "engine": "fused"}
        haltode.solve(lambda t, y: net(y), torch.ones(2, WIDTH), **options).y.sum().backward()
        times.append(time.perf_counter())
    return [end - start for start, end in pairwise(times)]


def main() -> None:
    time_calls(NativeLibrary, "complete", "kernel")
    for owner, name in (
        (haltode, "solve"),
        (haltode.HaltingODE, "forward"),
        (FusedAdjoint, "backward"),
    ):
        time_calls(owner, name, "haltode")
    print("| model | without a gradient: kernel, ms | the rest | with it: kernel | the rest |")
    print("|---|--:|--:|--:|--:|")
    above = []
    for name in models.MODELS:
        model = models.make(name, batch=1)
        cells = (
            *beyond_the_kernel(torch.no_grad()(model)),
            *beyond_the_kernel(models.gradients_of(model)),
        )
        print(f"| {name} | {' | '.join(f'{ms:.2f}' for ms in cells)} |", flush=True)
        above += [f"{name} takes over {MOST_MS} ms beyond the kernel"] * (cells[-1] > MOST_MS)
    first, second = large_net()
    print(f"\n{LAYERS} layers, {WIDTH} wide: {first:.2f} s at first, and then {second:.2f} s.")
    above += [f"the net takes over {MOST_SECONDS} s to trace"] * (first - second > MOST_SECONDS)
    for line in above:
        print(f"Below its target: {line}")


if __name__ == "__main__":
    main()
