"""NVRTC, in a process of its own: an older one, and what it does to the interpreter."""

import os
import subprocess
import sys

import pytest
from support import ROOT
from support.servers import require

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs NVRTC on Linux")

# `run_path` compiles the module here, as a first import does. Only then is a constant of one byte
# the object that the whole interpreter shares.
COMPILE_AND_SPLIT = """
import runpy
from haltode.solvers.fused.gpu import nvrtc

_, log = runpy.run_path(nvrtc.__file__)["compile_text"]("", "sm_80")
print(repr(log), b"a b".split(b"a b"[1:2]))
"""


def python(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT / "tests", capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_an_empty_log_leaves_the_interpreters_own_bytes_alone():
    assert python("-c", COMPILE_AND_SPLIT) == "'' [b'a', b'b']"


@pytest.mark.slow
def test_the_oldest_nvrtc_that_torch_comes_with_compiles_both_kinds_of_worker():
    folder = require(os.environ.get("HALTODE_TEST_CUDA_12"), "NVRTC 12.6")
    assert python("-m", "support.cuda_12", folder) == "12.6"
