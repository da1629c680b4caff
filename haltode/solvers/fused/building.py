"""Building a program's emitted code, once, in a cache that many processes share."""

import ctypes
import hashlib
import os
import subprocess
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs
import torch
from filelock import FileLock

from haltode.errors import EngineError
from haltode.solvers.fused.interface import SOURCES
from haltode.solvers.fused.program.emission import emit
from haltode.solvers.fused.program.encoding import EncodedProgram

C_TYPES = {torch.float32: "float", torch.float64: "double"}
# These follow setup.py, which cannot be imported here.
_FLAGS = ["-std=c++17", "-O2", "-ftree-vectorize", "-ffp-contract=fast", "-fno-math-errno"]
_FLAGS += ["-fno-trapping-math", "-fvisibility=hidden", "-fPIC", "-shared", "-w"]
_INSTRUCTIONS = {
    "portable": ["-DHALTODE_VECTOR_BYTES=16"],
    "avx2": ["-DHALTODE_VECTOR_BYTES=32", "-mavx2", "-mfma"],
    "avx512": ["-DHALTODE_VECTOR_BYTES=64", "-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"],
}


def build_for_cpu(
    program: EncodedProgram, dtype: torch.dtype, vectors: int, instructions: str
) -> ctypes.CDLL:
    """A library whose `haltode_routines` are the program's, for so wide a tile."""
    compiler = os.environ.get("CXX", "c++")
    version = _run([compiler, "--version"])
    command = [compiler, *_FLAGS, *_INSTRUCTIONS[instructions]]
    names = ", ".join(f"routine_{number}" for number in range(len(program.routines)))
    text = (
        f"#define HALTODE_REAL {C_TYPES[dtype]}\n"
        f"constexpr int kVectors = {vectors};\n"
        f'#include "cpu/emitted.h"\n{emit(program)}'
        f"const RunRoutine haltode_routines[] = {{{names}}};\n"
    )

    def build(target: Path) -> None:
        _run([*command, f"-I{SOURCES}", "-x", "c++", "-", "-o", str(target)], text)

    try:
        return ctypes.CDLL(str(cached([text, version, *command], ".so", build)))
    except OSError as error:
        raise EngineError(f"it cannot load what it built ({error}). Delete that file") from None


def _run(command: Sequence[str], text: str = "") -> str:
    try:
        return subprocess.run(
            command, input=text, capture_output=True, text=True, check=True
        ).stdout
    except OSError as error:
        raise EngineError(
            f"it found no C++ compiler ({error}). Install g++, or name one in CXX"
        ) from None
    except subprocess.CalledProcessError as error:
        raise EngineError(f"the compiler failed: {error.stderr.strip()[:500]}") from None


def cached(inputs: Sequence[str], suffix: str, build: Callable[[Path], None]) -> Path:
    """The file that `build` writes from these inputs and the kernel's sources.

    One process builds it while the others wait, and it gets its name only once it is whole.
    """
    key = hashlib.sha256("\0".join([_digest_of_sources(), *inputs]).encode()).hexdigest()[:32]
    folder = (
        Path(os.environ.get("HALTODE_CACHE") or platformdirs.user_cache_dir("haltode")) / "kernels"
    )
    path = folder / f"{key}{suffix}"
    try:
        if path.exists():
            return path
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")), TemporaryDirectory(dir=folder) as scratch:
            if not path.exists():
                build(unfinished := Path(scratch) / path.name)
                with unfinished.open("rb") as file:
                    os.fsync(file.fileno())
                unfinished.replace(path)
    except OSError as error:
        raise EngineError(f"it cannot write to its cache ({error}). Set HALTODE_CACHE") from None
    return path


@cache
def _digest_of_sources() -> str:
    files = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cpp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
