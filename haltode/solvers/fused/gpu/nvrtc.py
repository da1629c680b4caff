"""Compiling emitted code with NVRTC, which needs no GPU, and launching it on torch's stream.

NVRTC and `cuda.bindings` both come with torch's CUDA builds for Linux.
"""

import ctypes
import weakref
from functools import cache
from pathlib import Path
from typing import Any

import torch

from haltode.errors import EngineError
from haltode.solvers.fused.building import cached
from haltode.solvers.fused.interface import SOURCES

_FLAGS = ["--std=c++17", "--device-as-default-execution-space"]
_FLAGS += ["--diag-suppress=111,128,161,177,550"]  # dead code, unknown pragmas and unused names


@cache
def why_not(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return f"emitted code needs an NVIDIA GPU, and {device} is not one"
    if torch.cuda.get_device_capability(device)[0] < 7:  # Before that, there is no `__syncwarp`.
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
    if int(code) == 0:
        return values[0] if len(values) == 1 else values
    if "OUT_OF_MEMORY" in code.name:
        raise torch.OutOfMemoryError(f"CUDA reported {code.name}. Free some of the GPU's memory.")
    raise RuntimeError(f"CUDA reported {code.name}.")


def compile_text(text: str, architecture: str, *options: str) -> tuple[bytes, str]:
    """The machine code for an architecture such as "sm_80", or the PTX for "compute_80"; and the
    compiler's log."""
    from cuda.bindings import nvrtc

    flags = [f"--gpu-architecture={architecture}", f"--include-path={SOURCES}", *_FLAGS, *options]
    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"model.cu", 0, [], []))

    def fetch(what: str) -> bytes:
        # The bindings would write into `bytes` too, but Python shares those between variables.
        buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    try:
        (code,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = fetch("ProgramLog").rstrip(b"\0").decode()
        if int(code) != 0:
            raise EngineError(f"NVRTC failed: {log.strip()[:500]}")
        return fetch("CUBIN" if architecture.startswith("sm") else "PTX"), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _compiler_version() -> str:
    """With its patch level, which only the heading of its output has."""
    return compile_text("", "compute_80")[0].decode()


def _cached_cubin(text: str, architecture: str) -> bytes:
    def build(target: Path) -> None:
        target.write_bytes(compile_text(text, architecture)[0])

    return cached([text, architecture, *_FLAGS, _compiler_version()], ".cubin", build).read_bytes()


def most_shared_bytes(device: torch.device) -> int:
    from cuda.bindings import driver

    limit = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    return _checked(driver.cuDeviceGetAttribute(limit, _checked(driver.cuDeviceGet(device.index))))


def synchronize(device: torch.device) -> None:
    torch.cuda.synchronize(device)


class CudaModule:
    """The kernels of `csrc/cuda/kernels.h` for one pass, loaded on one GPU.

    Args:
        threads, shared_bytes: Those of a full block of the pass's kernel.
    """

    def __init__(self, text: str, device: torch.device, threads: int, shared_bytes: int) -> None:
        from cuda.bindings import driver

        properties = torch.cuda.get_device_properties(device)
        self.processors = properties.multi_processor_count
        self._driver, self._device, self._shared_bytes = driver, device, shared_bytes
        cubin = _cached_cubin(text, f"sm_{properties.major}{properties.minor}")
        with torch.cuda.device(device):
            module = self._call(driver.cuModuleLoadData, cubin)
            weakref.finalize(self, driver.cuModuleUnload, module).atexit = False
            self._kernels = {
                name: self._call(driver.cuModuleGetFunction, module, f"haltode_{name}".encode())
                for name in ("pass", "resets")
            }
            kernel = self._kernels["pass"]
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call(driver.cuFuncSetAttribute, kernel, limit, shared_bytes)
            occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
            self.most_blocks = self.processors * max(
                self._call(occupancy, kernel, threads, shared_bytes), 1
            )

    def launch(self, name: str, blocks: int, threads: int, argument: ctypes.Structure) -> None:
        driver, pointers = self._driver, (ctypes.c_void_p * 1)(ctypes.addressof(argument))
        shape = blocks, 1, 1, threads, 1, 1, self._shared_bytes if name == "pass" else 0
        with torch.cuda.device(self._device):
            stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
            self._call(
                driver.cuLaunchKernel,
                self._kernels[name],
                *shape,
                stream,
                ctypes.addressof(pointers),
                0,
            )

    @staticmethod
    def _call(function: Any, *arguments: Any) -> Any:
        """The driver takes memory outside torch's allocator, which may be holding all of it."""
        torch.cuda.current_stream().query()  # This gives the thread the device's context.
        try:
            return _checked(function(*arguments))
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
            return _checked(function(*arguments))
