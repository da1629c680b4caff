"""Compiles some of the benchmark's models as a CUDA 12 build of torch would.

test_nvrtc.py runs this, on a folder with that NVRTC and its `cuda-bindings`. It prints the version.
"""

import ctypes
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    # The bindings take a library that is loaded already, before any newer one that is installed.
    ctypes.CDLL(str(Path(sys.argv[1], "nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))

    from cuda.bindings.nvrtc import nvrtcVersion

    version = nvrtcVersion()[1:]  # This binds the library, before torch can load its own.

    from haltode.solvers.fused.gpu import nvrtc
    from support import benchmark_models

    # A thread and a warp, with events, a stiff solve, matrices and an interpolant among them.
    for name in ("ball", "robertson", "controlled"):
        for source, _ in benchmark_models.for_a_gpu(name).values():
            nvrtc.compile_text(source, "sm_80", "--Ofast-compile=max")
    print(*version, sep=".")
