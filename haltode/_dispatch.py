"""The private names of torch's dispatcher, to be checked at each release as `_torch` is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.utils import _python_dispatch


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation would load the compiler, which takes seconds.


@contextmanager
def without_modes() -> Iterator[None]:
    """Within this, no mode that is active now sees a call."""
    with torch._C.DisableTorchFunction(), _python_dispatch._disable_current_modes():
        yield


class OperationMode(DispatchMode):
    """Calls `note(operation, args, kwargs, result)` after each ATen operation."""

    supports_higher_order_operators = True

    def __init__(self, note: Callable[[Any, Any, dict[str, Any], Any], None]) -> None:
        super().__init__()
        self._note = note

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise `torch.cond`, which always compiles, would fail from then on.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self.run(func, args, kwargs or {})

    def run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        out = operation(*args, **kwargs)
        self._note(operation, args, kwargs, out)
        return out


class HandlingMode(OperationMode):
    """Has `handle(operation, args, kwargs)` give the result of each ATen operation."""

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        DispatchMode.__init__(self)
        self._handle = handle

    def run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._handle(operation, args, kwargs)


# This is `torch.compiler.disable` without loading the compiler, which `torch.cond` may do midway.
_SKIP = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(
    OperationMode.__torch_dispatch__.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
)


@cache
def operation_name(operation: Any) -> str:
    """Such as "add", for any overload of it, in place or not."""
    return str(operation.__name__).partition(".")[0].removesuffix("_")


def is_aten(function: Any) -> bool:
    """Whether it is one overload of one of torch's own operators."""
    return isinstance(function, torch._ops.OpOverload) and function.namespace == "aten"


@cache
def out_of_place_view(operation: Any) -> Any:
    """For one that changes a tensor's shape in place, as `squeeze_` does; and otherwise None."""
    name, _, overload = operation.__name__.partition(".")
    if name not in ("squeeze_", "unsqueeze_", "transpose_", "t_"):
        return None
    return getattr(getattr(torch.ops.aten, name[:-1]), overload)


class Argument(NamedTuple):
    default: Any
    by_name: bool  # It cannot be given by position.
    is_out: bool


@cache
def signature_of(operation: Any) -> dict[str, Argument]:
    """Its arguments in order. One that takes functions, as `torch.cond` does, declares none."""
    declared = operation._schema.arguments if hasattr(operation, "_schema") else ()
    return {x.name: Argument(x.default_value, x.kwarg_only, x.is_out) for x in declared}


def named_arguments(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of an operation's arguments, in order."""
    if not (signature := signature_of(operation)):
        return {"operands": args}
    defaults = {name: argument.default for name, argument in signature.items()}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@cache
def writes_in_place(operation: Any) -> bool:
    return hasattr(operation, "_schema") and operation._schema.is_mutable


@cache
def is_composite(operation: Any) -> bool:
    """Whether torch itself runs the operation as a sequence of others."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key)


def run_composite(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """As torch itself does. `decompose` would prefer a version in Python, which imports SymPy."""
    return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decomposition_of(operation: Any) -> Callable[..., Any] | None:
    """The operation in terms of others, if torch has it so."""
    return import_module("torch._decomp").decomposition_table.get(operation)


def view_key(x: Tensor) -> object:
    """The same for tensors that are the same entries of memory, or None if that cannot be told."""
    with torch._C.DisableTorchFunction():
        if x.is_nested or torch._C._functorch.is_functorch_wrapped_tensor(x):
            return None
        if x.layout != torch.strided or not torch._C._has_storage(x):
            return id(x), x.shape
        return x.data_ptr(), x.shape, x.stride()
