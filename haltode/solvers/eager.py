"""Suspending `torch.compile`, for the moments when a function's own operations matter."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


def run_eagerly() -> AbstractContextManager[Any]:
    """Within this, compiled functions run as written: traceable, and twice differentiable."""
    # If the compiler was never loaded then nothing is compiled, and loading it takes seconds.
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return torch.compiler.set_stance("force_eager")
