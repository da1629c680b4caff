"""The CUDA platform of the kernel, run on the host."""

import ctypes
import os
import re
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import torch

from haltode.solvers.fused import building, engine, interface
from haltode.solvers.fused.gpu import kernel, nvrtc, text
from haltode.solvers.fused.tracing import session, trace

HEADER = Path(__file__).with_name("cuda_on_host.h")
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def run_under_sanitizers(module, *arguments):
    """Run a module of `support` in a process that can load sanitized code. Returns its output."""
    # ASan must be loaded first, and must find the C++ runtime whose exceptions it intercepts.
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    # Python frees little at exit; test_adjoints.py looks for leaks.
    options = "detect_leaks=0"
    env = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": options}
    command = [sys.executable, "-m", f"support.{module}", *arguments]
    done = subprocess.run(command, cwd=HEADER.parents[1], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:6000]
    return done.stdout.strip()


@cache
def _host_library(source, flags):
    macros, first_line, rest = source.partition("#define HALTODE_FRAME_SIZE")
    source = f"{macros}{HEADER.read_text()}{first_line}{rest}ON_HOST(pass)\nON_HOST(resets)\n"

    def build(target):
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-w", "-fvisibility-inlines-hidden"]
        command += [*flags, "-Wl,-Bsymbolic", f"-I{interface.SOURCES}", "-x", "c++", "-"]
        # A process under the sanitizers would pass their runtime on, which slows the compiler.
        environment = os.environ | {"LD_PRELOAD": ""}
        subprocess.run(
            [*command, "-o", target], input=source, text=True, check=True, env=environment
        )

    return ctypes.CDLL(building.cached([source, *flags], ".so", build))


class HostModule:
    """Stands in for `CudaModule`, and lists the passes that it launches."""

    processors, launches = 2, []

    def __init__(self, source, device, threads, shared_bytes, flags):
        self._library, self._shared_bytes = _host_library(source, flags), shared_bytes
        self.kind = re.search(r"HALTODE_TILE (\w+)", source)[1]
        self.most_blocks = 2

    def launch(self, name, blocks, threads, argument):
        self.launches.append(self.kind if name == "pass" else name)
        sizes = map(
            ctypes.c_size_t, (ctypes.sizeof(argument), self._shared_bytes * (name == "pass"))
        )
        launch = getattr(self._library, f"launch_{name}")
        launch(ctypes.byref(argument), next(sizes), blocks, threads, next(sizes))


def forget_models():
    session._histories.of.clear()
    trace._replay.cache_clear()


def on_host(monkeypatch, flags=("-O0",)):
    """Tensors on the CPU then take the path of those on a GPU, of six threads or two warps."""
    monkeypatch.setattr(engine, "_is_native", lambda y0: False)
    monkeypatch.setattr(nvrtc, "why_not", lambda device: None)
    monkeypatch.setattr(nvrtc, "most_shared_bytes", lambda device: 99 * 1024)
    monkeypatch.setattr(nvrtc, "synchronize", lambda device: None)
    monkeypatch.setattr(nvrtc, "CudaModule", partial(HostModule, flags=flags))
    monkeypatch.setattr(text, "_THREADS_IN_A_BLOCK", 3)
    forget_models()
    HostModule.launches.clear()


def interpret_on_host(monkeypatch, flags=("-O1",)):
    """The same, with one build of a pass for all models. Their own would take seconds each.

    In float64 a worker is a thread, and in float32 a warp of two. Launches are short.
    """

    def source(program, kind, dtype, threads):
        return (
            f"{text.macros(program, kind, dtype, threads)}#define HALTODE_FRAME_SIZE 20000\n"
            '#include "interpreter.h"\n'
            "void Frame::run(int routine, Lanes lanes) const {\n"
            "  interpret<1>(*this, routine, lanes);\n}\n"
            '#include "cuda/kernels.h"\n'
        )

    def threads(program, dtype):
        return 1 if dtype == torch.float64 and program.header.frame_size <= 20000 else 2

    on_host(monkeypatch, flags)
    monkeypatch.setattr(text, "cuda_text", source)
    monkeypatch.setattr(text, "worker_threads", threads)
    monkeypatch.setattr(nvrtc, "most_shared_bytes", lambda device: 2**30)
    monkeypatch.setattr(kernel, "_MOST_OPERATIONS", {torch.float32: 2**14, torch.float64: 2**15})
