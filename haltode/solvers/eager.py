"""Keeping `torch.compile` away from where it would do harm, without loading it.

Loading the compiler takes seconds, and until something has, nothing is compiled.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def run_eagerly() -> AbstractContextManager[Any]:
    """Within this, compiled functions run as written: traceable, and twice differentiable."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def never_traced(function: Callable[P, T]) -> Callable[P, T]:
    """A compiled model calls this function as it is. A solve's control flow is all data."""
    opaque: Callable[P, T] | None = None

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        nonlocal opaque
        if opaque is None and "torch._dynamo" in sys.modules:
            opaque = torch.compiler.disable(function)
        return (function if opaque is None else opaque)(*args, **kwargs)

    return call
