"""Compile each benchmark model for a GPU, which needs none, and print what its kernels use.

The step is the routine that attempts one, with the field inside it, in the loop of the kernel. Its
loads and stores are counted in the PTX, whose registers the assembler may then spill.
"""

import argparse
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import with_haltode
from support import benchmark_models
from workloads import WORKLOADS

from haltode.solvers.fused import interface
from haltode.solvers.fused.gpu import nvrtc

MAIN_MODEL = "latent-rk4"


def sources_of(name: str) -> dict[str, Any]:
    if name == MAIN_MODEL:
        return benchmark_models.cuda_sources(with_haltode.build(WORKLOADS[name], "fused"))
    return benchmark_models.for_a_gpu(name)


def usage(log: str, shared_bytes: int) -> list[int]:
    """The assembler reports on each kernel, and on each function that it calls."""
    registers, local = (
        max(map(int, re.findall(rf"(\d+) {x}", log))) for x in ("registers", "bytes stack")
    )
    return [
        registers,
        sum(map(int, re.findall(r"(\d+) bytes spill stores", log))),
        local,
        shared_bytes,
    ]


def accesses(source: str, architecture: str) -> str:
    """A thread's loads and stores in the step, and its arithmetic there."""
    number = interface.constant("attempt")
    call = f"case {number}: return routine_{number}(*this, 0, lanes);"
    marked = (
        call.replace("return ", 'asm volatile("// begin"); ') + 'asm volatile("// end"); return;'
    )
    assert call in source
    ptx = nvrtc.compile_text(source.replace(call, marked), architecture.replace("sm", "compute"))[
        0
    ].decode()
    step = ptx[ptx.index("// begin") : ptx.rindex("// end")]
    moves, arithmetic = r"\b(?:ld|st)\.(?!param)", r"\b(?:fma|mul|add|sub|div)\.(?:\w+\.)*f\d\d"
    return f"{len(re.findall(moves, step))} / {len(re.findall(arithmetic, step))}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*benchmark_models.NAMES, MAIN_MODEL])
    parser.add_argument("--architecture", default="sm_90")
    options = parser.parse_args()
    print(
        "| model | pass | worker | build, s | registers | spills, bytes | local | shared |", end=" "
    )
    print("in the step: loads and stores / operations |\n|---|---|---|" + "--:|" * 6)

    def build(source: str) -> tuple[str, float]:
        start = time.perf_counter()
        _, log = nvrtc.compile_text(source, options.architecture, "--ptxas-options=-v")
        return log, time.perf_counter() - start

    for name in options.names:
        sources = dict(sorted(sources_of(name).items(), reverse=True))
        with ThreadPoolExecutor(len(sources)) as pool:
            builds = list(pool.map(build, [source for source, _ in sources.values()]))
        for (kind, (source, shared)), (log, seconds) in zip(sources.items(), builds, strict=True):
            cells = [name, kind, "warp" if shared else "thread", f"{seconds:.1f}"]
            cells += [f"{count:,}" for count in usage(log, shared)]
            cells += ["" if shared else accesses(source, options.architecture)]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
