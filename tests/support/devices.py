"""The CUDA platform of the kernel: on the host, and with an interpreter that serves every model."""

import ctypes
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from haltode.solvers.fused import building, engine
from haltode.solvers.fused.gpu import device, emitted, nvrtc, workers

HEADER = Path(__file__).with_name("cuda_on_host.h")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def run_under_sanitizers(module, *arguments):
    """Run a module of `support` in a process that can load sanitized code. Returns its output."""
    # ASan must be loaded first, and must find the C++ runtime whose exceptions it intercepts.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Python frees little at exit; test_adjoints.py looks for leaks. Local variables must be on the
    # real stack, which cuda_on_host.h poisons.
    options = "detect_leaks=0:detect_stack_use_after_return=0"
    env = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}
    command = [sys.executable, "-m", f"support.{module}", *arguments]
    done = subprocess.run(command, cwd=HEADER.parents[1], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:6000]
    return done.stdout.strip()


@cache
def _host_library(text, flags):
    ending = "".join(f"ON_HOST({name}, {name.title()}Launch)\n" for name in nvrtc.KERNELS)
    text = f"{HEADER.read_text()}{text}#if HALTODE_HELPERS\nTAKE_TURNS\n#endif\n{ending}"

    def build(target):
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", "-pthread", *flags]
        command += [f"-I{building.SOURCES}", "-x", "c++", "-", "-o", target]
        # A process under the sanitizers would pass their runtime on, which slows the compiler.
        environment = os.environ | {"LD_PRELOAD": ""}
        subprocess.run(command, input=text, text=True, check=True, env=environment)

    return ctypes.CDLL(building.cached([text, *flags], ".so", build))


class HostModule:
    """Stands in for `CudaModule`, and counts the launches."""

    processors, launches = 2, []

    def __init__(self, text, device, helpers, flags):
        self._library, self._helpers = _host_library(text, flags), helpers
        self.most_shared_bytes = 100_000 if helpers else 0

    def launch(self, name, workers, shared_bytes, argument):
        self.launches.append(name)
        aligned, size = ctypes.create_string_buffer(argument), ctypes.c_size_t
        grid = (workers, 32 + self._helpers) if self._helpers else (-(-workers // 5), 5)
        launch = getattr(self._library, f"launch_{name}")
        launch(aligned, size(len(argument)), *grid, size(shared_bytes))


def on_host(monkeypatch, flags=("-O1", "-DHELPERS_TAKE_TURNS")):
    """Tensors on the CPU then take the path of those on a GPU, of six threads or two blocks."""
    monkeypatch.setattr(engine, "_is_native", lambda y0: False)
    monkeypatch.setattr(nvrtc, "why_not", lambda device: None)
    monkeypatch.setattr(nvrtc, "CudaModule", partial(HostModule, flags=flags))
    monkeypatch.setattr(workers, "_THREADS_FOR_A_PROCESSOR", 3)
    monkeypatch.setattr(workers, "_BLOCKS_FOR_A_PROCESSOR", 1)
    monkeypatch.setattr(workers, "_HELPERS", 3)
    monkeypatch.setattr(emitted, "_kernels", WeakKeyDictionary())
    monkeypatch.setattr(emitted, "_verdicts", WeakKeyDictionary())
    HostModule.launches.clear()


def interpret(monkeypatch):
    """One build for all models of a type. Emitted code would take seconds for each of hundreds.

    In float64 a worker is a thread, and in float32 a block.
    """

    def worker(model, encoded, dtype, method, adjoint):
        helpers, tile = (workers._HELPERS, 3) if dtype == torch.float32 else (0, 1)
        return workers.Worker(helpers, tile, 2048 * tile**2, 4096 * tile**2, True)

    def text(model, encoded, dtype, method, adjoint, worker):
        real = "float" if dtype == torch.float32 else "double"
        return f'{worker.macros()}#define HALTODE_REAL {real}\n#include "cuda/kernels.h"\n'

    monkeypatch.setattr(device, "worker_for", worker)
    monkeypatch.setattr(device, "cuda_text", text)
