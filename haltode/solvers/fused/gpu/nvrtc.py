"""Compiling emitted code with NVRTC, which needs no GPU, and launching it on torch's stream.

NVRTC and `cuda.bindings` both come with torch's CUDA builds for Linux.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from haltode.errors import EngineError
from haltode.solvers.fused.building import SOURCES, cached

T = TypeVar("T")

KERNELS = ("backward", "forward", "tangent", "load", "prepare", "resets")
_BLOCK_THREADS, _FIRST_HELPER = 64, 32  # as in csrc/cuda/resources.h and block.h
_STATIC_SHARED_BYTES = 1024  # more than a block with helpers has


@cache
def why_not(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"emitted code needs an NVIDIA GPU, and {device} is not one"
    if (
        torch.cuda.get_device_capability(device)[0] < 7
    ):  # Before that, a warp meets a barrier as one.
        return "emitted code needs a GPU of compute capability 7.0 or more"
    try:
        from cuda.bindings import nvrtc

        _checked(nvrtc.nvrtcVersion())
    except (ImportError, RuntimeError):
        return "emitted code needs the packages `cuda-bindings` and `nvidia-cuda-nvrtc`"
    return None


def _checked(result: tuple[Any, ...]) -> Any:
    """The bindings return an error code, and then any values."""
    code, *values = result
    if int(code) != 0:
        raise RuntimeError(f"CUDA reported {code.name}.")
    return values[0] if len(values) == 1 else values


def for_each_kernel(build: Callable[[str], T]) -> dict[str, T]:
    """Call it with each kernel's name, all at once."""
    with ThreadPoolExecutor(len(KERNELS)) as pool:
        return dict(zip(KERNELS, pool.map(build, KERNELS), strict=True))


def options_for(helpers: int) -> list[str]:
    """At its full effort, the assembler takes five times as long over the many loops of a block."""
    from cuda.bindings import nvrtc

    return ["--Ofast-compile=min"] if helpers and _checked(nvrtc.nvrtcVersion()) >= [12, 9] else []


def compile_kernel(text: str, name: str, architecture: str, *options: str) -> tuple[bytes, str]:
    """The machine code for an architecture such as "sm_80", and the compiler's log."""
    from cuda.bindings import nvrtc

    text += f"HALTODE_KERNEL({name}, {name.title()}Launch)\n"
    flags = [f"--gpu-architecture={architecture}", f"--include-path={SOURCES}", *options]
    flags += ["--std=c++17", "--device-as-default-execution-space"]
    flags += ["--diag-suppress=128,161,177,550"]  # dead code, unknown pragmas and unused names
    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"model.cu", 0, [], []))
    try:
        (code,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        # The bindings would write into `bytes` too, but Python shares those between variables.
        buffer = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, buffer))
        log = buffer.rstrip(b"\0").decode()
        if int(code) != 0:
            raise EngineError(f"NVRTC failed: {log.strip()[:500]}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _cached_cubin(text: str, architecture: str, options: list[str], name: str) -> bytes:
    from cuda.bindings import nvrtc

    def build(target: Path) -> None:
        target.write_bytes(compile_kernel(text, name, architecture, *options)[0])

    inputs = [text, name, architecture, *options, str(nvrtc.nvrtcVersion())]
    return cached(inputs, ".cubin", build).read_bytes()


class CudaModule:
    """The kernels of `csrc/cuda/kernels.h` for one model, loaded on one GPU."""

    def __init__(self, text: str, device: torch.device, helpers: int) -> None:
        from cuda.bindings import driver

        properties = torch.cuda.get_device_properties(device)
        architecture = f"sm_{properties.major}{properties.minor}"
        self.device, self.processors = device, properties.multi_processor_count
        self._driver, self._helpers = driver, helpers
        cubins = for_each_kernel(partial(_cached_cubin, text, architecture, options_for(helpers)))
        with torch.cuda.device(device):
            torch.zeros(1, device=device)  # This gives the thread the device's context.
            limit = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            most = _checked(driver.cuDeviceGetAttribute(limit, _checked(driver.cuCtxGetDevice())))
            self.most_shared_bytes = most - _STATIC_SHARED_BYTES if helpers else 0
            self._kernels = {name: self._load(name, cubin) for name, cubin in cubins.items()}

    def launch(self, name: str, workers: int, shared_bytes: int, argument: bytes) -> None:
        if self._helpers:
            blocks, threads = workers, _FIRST_HELPER + self._helpers
        else:  # A small batch is spread over the processors, in small blocks.
            threads = min(-(-workers // self.processors), _BLOCK_THREADS)
            blocks = -(-workers // threads)
        driver, buffer = self._driver, ctypes.create_string_buffer(argument)
        pointers = (ctypes.c_void_p * 1)(ctypes.addressof(buffer))
        with torch.cuda.device(self.device):
            stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
            shape = blocks, 1, 1, threads, 1, 1, shared_bytes
            kernel = self._kernels[name]
            _checked(driver.cuLaunchKernel(kernel, *shape, stream, ctypes.addressof(pointers), 0))

    def _load(self, name: str, cubin: bytes) -> Any:
        driver = self._driver
        module = _checked(driver.cuModuleLoadData(cubin))
        kernel = _checked(driver.cuModuleGetFunction(module, f"haltode_{name}".encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(kernel, limit, self.most_shared_bytes))
        return kernel
