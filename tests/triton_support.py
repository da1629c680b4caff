"""Three ways to take the Triton kernels: interpreted, on a GPU, or only compiled.

Each lasts for one test and sets no environment variable, so one process can use them all.
"""

from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from haltode.solvers.fused import gpu
from haltode.solvers.fused.gpu import launch

interpreted = cache(interpreter.InterpretedFunction)


def interpret(monkeypatch):
    """Launches run on the CPU, in NumPy."""

    def run(kernel, programs, device, *arguments):
        with monkeypatch.context() as patch, np.errstate(all="ignore"):
            # Under TRITON_INTERPRET each inner call patches the language again, which is slow.
            patch.setattr(triton.JITFunction, "__call__", call)
            patch.setattr(interpreter, "_patch_lang", patch_language)
            interpreted(kernel.fn)[(programs,)](*arguments)

    def patch_language(_, original=interpreter._patch_lang):
        # It patches the modules that it finds among a function's globals.
        scope = original(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        # Triton 3.6 calls `int` on an array, which NumPy 2.4 refuses.
        scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        return scope

    def call(function, *args, **kwargs):
        return interpreted(function.fn).rewrite()(*args, **kwargs)

    monkeypatch.setattr(launch, "_launch", run)
