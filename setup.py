"""Builds the fused CPU kernel. Everything else about the package is in pyproject.toml.

The kernel is a plain C library that ctypes loads, so the build needs no torch. It is compiled once
for each instruction set and type of number, and chosen at run time. If it cannot be compiled, the
install still succeeds and the PyTorch engines are used.
"""

import copy
import os
import platform
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("haltode/solvers/fused/csrc")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden"]
FLAGS += ["-fno-math-errno", "-fno-trapping-math"]  # Neither changes a result.
FLAGS += ["-fno-wrapv"]  # Python's own -fwrapv costs the loops about 4%.
TYPES = {"float32": "float", "float64": "double"}
BUILDS = {"portable": ["-DHALTODE_VECTOR_BYTES=16"]}
if platform.machine().lower() in ("x86_64", "amd64"):
    BUILDS["avx2"] = ["-DHALTODE_VECTOR_BYTES=32", "-mavx2", "-mfma"]
    BUILDS["avx512"] = [
        "-DHALTODE_VECTOR_BYTES=64",
        "-mavx512f",
        "-mavx512dq",
        "-mavx512vl",
        "-mfma",
    ]


class BuildKernel(build_ext):
    def build_extensions(self) -> None:
        self.parallel = os.cpu_count()
        # Only GCC's OpenMP runtime is the one that torch has loaded already. A second would clash.
        shares_openmp = sys.platform == "linux" and "clang" not in self.compiler_version()
        for extension in self.extensions:
            threads = "-fopenmp" if shares_openmp else "-pthread"
            extension.extra_compile_args.append(threads)
            extension.extra_link_args.append(threads)
        super().build_extensions()

    def compiler_version(self) -> str:
        """Its name says nothing: `c++` may be either GCC or clang."""
        try:
            return subprocess.check_output([*self.compiler.compiler_cxx, "--version"], text=True)
        except (OSError, subprocess.CalledProcessError):
            return ""  # The build then fails too, which leaves the kernel out.

    def build_extension(self, extension: Extension) -> None:
        """The builds share one source, so each needs a folder of its own for its object file."""
        own = copy.copy(self)
        own.build_temp = os.path.join(self.build_temp, extension.name)
        build_ext.build_extension(own, extension)


setup(
    ext_modules=[
        Extension(
            f"haltode.solvers.fused._{build}_{dtype}",
            sources=[str(SOURCE / "cpu/api.cpp")],
            depends=sorted(map(str, SOURCE.rglob("*.h"))),
            extra_compile_args=[*FLAGS, *flags, f"-DHALTODE_REAL={real}"],
            language="c++",
            optional=True,
            py_limited_api=True,
        )
        for build, flags in BUILDS.items()
        for dtype, real in TYPES.items()
    ],
    cmdclass={"build_ext": BuildKernel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
