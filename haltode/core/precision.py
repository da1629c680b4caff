"""Keeping TF32 out of a solve on a GPU, and out of its backward pass.

TF32 rounds the inputs of convolutions, RNNs and matrix products to 11 bits, and is cuDNN's default.
The step controller takes that noise for truncation error, which no smaller step removes.
"""

import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, backends

from haltode._torch import call_after_backward, next_node_number, node_number, tangent_of
from haltode.core.problem import Problem

T = TypeVar("T")

DEVICES = ("cuda",)
LOOSE_RTOL = 1e-2  # Twenty times TF32's rounding error, 2⁻¹¹.
# Most of the nodes that `backprop` makes. Neither they nor their derivatives multiply matrices.
_HAS_NO_PRODUCT = re.compile(
    r"(Add|Addcmul|Sub|Mul|Div|Neg|Sum|Tanh|Sigmoid|Relu|Silu|Gelu|Softplus"
    r"|T|View|Squeeze|Unsqueeze|Select|Slice|Index|Cat|Stack|ToCopy)Backward\d"
)


def in_full_precision(problem: Problem, function: Callable[..., T], *arguments: Any) -> T:
    """Call it without TF32, and have autograd differentiate the tensors that it returns so too."""
    if problem.span.device.type not in DEVICES:
        return function(*arguments)
    if min(problem.settings.rtol, problem.settings.adjoint_rtol) >= LOOSE_RTOL:
        return function(*arguments)
    first = next_node_number()
    # A field may call autograd itself. In the GPU's own thread, that would number its nodes apart.
    with _NO_TF32, torch.autograd.set_multithreading_enabled(False):
        result = function(*arguments)
    _guard_new_nodes(result, first)
    return result


# Torch's settings. It has two sets of switches, and reading an older one, as `cudnn.flags` does,
# raises if the newer `fp32_precision` disagrees with it. So both are changed.


class _NoTF32:
    """The settings are the whole process's, so the last thread to leave restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entered = 0
        self._restore = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entered:
                _turn_off_in_cudnn(self._restore)
                _turn_off_in_matmul(self._restore)
            self._entered += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entered -= 1
            if not self._entered:
                self._restore.close()


_NO_TF32 = _NoTF32()


def _turn_off_in_cudnn(restore: ExitStack) -> None:
    cudnn: Any = backends.cudnn
    operations = cudnn.conv, cudnn.rnn
    if all(operation.fp32_precision != "tf32" for operation in operations):
        return
    for operation in operations:
        restore.callback(_put_back, operation, operation.fp32_precision)
        operation.fp32_precision = "tf32"
    try:
        allowed = cudnn.allow_tf32
    except RuntimeError:  # It disagrees with "tf32".
        allowed = False
    restore.callback(setattr, cudnn, "allow_tf32", allowed)
    cudnn.allow_tf32 = False
    for operation in operations:
        operation.fp32_precision = "ieee"


def _turn_off_in_matmul(restore: ExitStack) -> None:
    if backends.cuda.matmul.fp32_precision != "tf32":
        return
    on_the_cpu: Any = backends.mkldnn  # The older switch is one for the GPU and the CPU.
    for operation in (backends.cuda.matmul, on_the_cpu.matmul):
        restore.callback(_put_back, operation, operation.fp32_precision)
        operation.fp32_precision = "ieee"  # Then the older switch can be read, whatever it is.
    restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _put_back(operation: Any, precision: str) -> None:
    """What it can inherit from `torch.backends.fp32_precision`, it goes on inheriting."""
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision


# The backward pass. It also runs the rest of the user's model, which keeps the user's settings.


class _NodeGuard:
    """Hooks that turn TF32 off while one node of the autograd graph runs."""

    def __init__(self) -> None:
        self._in_thread: dict[int, tuple[Callable[[], object], int]] = {}

    def before(self, upstream: object) -> None:
        # If the node raises, `after` is not called. But autograd then drops this callback.
        def callback() -> None: ...

        _NO_TF32.__enter__()
        leave = weakref.finalize(callback, _NO_TF32.__exit__)
        call_after_backward(callback)
        self._in_thread[threading.get_ident()] = leave, next_node_number()

    def after(self, gradients: object, upstream: object) -> None:
        leave, first = self._in_thread.pop(threading.get_ident())
        leave()
        if torch.is_grad_enabled():  # With `create_graph`, for second derivatives.
            _guard_new_nodes(gradients, first)


def _guard_new_nodes(results: object, first: int) -> None:
    """Guard the nodes behind the results that this thread has made, from number `first` on."""
    new = range(first, next_node_number())
    waiting, seen = [x.grad_fn for x in _tensors_in(results)], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or node_number(node) not in new:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if not _HAS_NO_PRODUCT.fullmatch(node.name()):
            guard = _NodeGuard()
            node.register_prehook(guard.before)
            node.register_hook(guard.after)


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
        if (tangent := tangent_of(value)) is not None:
            yield tangent
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _tensors_in(part)
    elif is_dataclass(value):
        yield from _tensors_in(list(vars(value).values()))
