"""The kernel under AddressSanitizer and UBSan."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import devices

from haltode.solvers.fused import native

SOURCE = Path(native.__file__).parent / "csrc/cpu/api.cpp"
FLAGS = ["-std=c++17", "-O0", "-g1", "-fPIC", "-shared", "-pthread"]
FLAGS += [*devices.SANITIZERS, "-Wno-psabi"]
FLAGS += ["-D_GLIBCXX_ASSERTIONS"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux")
# Without AVX flags, vectors of any size run on any CPU.
@pytest.mark.parametrize(
    ("real", "size"), [("float", 32), pytest.param("double", 64, marks=pytest.mark.exhaustive)]
)
def test_the_kernel_stays_within_its_memory_and_the_language(tmp_path, real, size):
    library = tmp_path / "kernel.so"
    kind = [f"-DHALTODE_REAL={real}", f"-DHALTODE_VECTOR_BYTES={size}"]
    subprocess.run(["g++", *FLAGS, *kind, SOURCE, "-o", library], check=True)
    assert devices.run_under_sanitizers("kernel_exercise", library, real) == "27 cases ran"
