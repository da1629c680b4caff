"""Compiles the benchmark's models as a CUDA 12 build of torch would. test_nvrtc.py runs this.

The argument is a folder with that NVRTC and its `cuda-bindings`. It prints NVRTC's version.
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

    for name in benchmark_models.NAMES:
        text, worker = benchmark_models.for_a_gpu(name)
        # The smallest kernel is enough to have all of the text parsed and instantiated.
        nvrtc.compile_kernel(text, "resets", "sm_80", *nvrtc.options_for(worker.helpers))
        if name == "robertson":
            nvrtc.compile_kernel(text, "backward", "sm_80", "--Ofast-compile=max")
    print(*version, sep=".")
