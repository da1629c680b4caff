"""Watching what a call asks of torch. No tensor is kept.

Python's calls of torch show what is read into Python. The ATen operations beneath them have one
spelling each, and include those of TorchScript and of autograd within the function.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from haltode import _torch
from haltode._dispatch import OperationMode, named_arguments, operation_name, view_key
from haltode.core.nested import tensors_in
from haltode.solvers.batched.rows.call import FunctionCall

# The calls that hand a tensor's values to Python, which may then branch on them.
_SCALAR_READS = {"__bool__", "__int__", "__float__", "__complex__", "__index__", "item"}
_ARRAY_READS = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
# Which of these a call has depends on the mode of autograd.
_BOOKKEEPING = {"__get__", "detach", "clone", "requires_grad_"}
_SIZE_ARGUMENTS = {"size", "sizes", "shape", "stride", "input_sizes", "repeats", "N"}
REARRANGEMENTS = {"t", "transpose", "permute", "squeeze", "unsqueeze", "expand"}
# Within a product or a distance, torch chooses among these by the number of rows.
_TORCHS_CHOICE = {"_cdist_forward", *REARRANGEMENTS}


@cache
def _reads_values(operation: Any) -> bool:
    """Whether it gives a number, or a tensor whose shape depends on values."""
    if not hasattr(operation, "tags"):  # Such as `torch.cond`, whose insides are hidden.
        return True
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return not tags.isdisjoint(operation.tags)


class Watch:
    """Makes a call, and notes what would be the same in a call on any other number of rows."""

    def __init__(self, call: FunctionCall) -> None:
        self.rows = len(call.y)
        self.functions: list[str] = []
        self.numbers: list[tuple[str, str]] = []  # the operations' arguments, apart from sizes
        self.sizes: set[int] = set(call.y.shape)  # of every axis of every tensor
        self.types = {call.y.dtype}
        self.is_random = False
        # Unless it reads values, a function does the same at every time and state.
        self.reads_values = False
        self.uses_time = False
        # If some tensor has two axes as long as the rows, `t` may have been broadcast along either.
        self.has_square = False
        self._time = view_key(call.t)
        self._within_read = False

    def run(self, call: FunctionCall) -> Tensor:
        with _torch.run_eagerly(), OperationMode(self._operation), _Functions(self):
            return call.run()

    def does_the_same_as(self, other: "Watch") -> bool:
        return self.functions == other.functions and self.numbers == other.numbers

    def note_read(self, tensors: list[Tensor], scalar: object = None) -> None:
        """`scalar` is what Python got, if `ScalarReads` would see that."""
        self.reads_values = True
        self._note_operands(tensors)

    def note_operation(self, operation: Any, arguments: dict[str, Any], out: Any) -> None:
        for x in tensors_in([*arguments.values(), out]):
            shape = () if x.is_nested else x.shape
            self.sizes.update(shape)
            self.has_square |= shape.count(self.rows) > 1
            self.types.add(x.dtype)
        if operation_name(operation) != "detach":
            self._note_operands(tensors_in(arguments))

    def _note_operands(self, tensors: list[Tensor]) -> None:
        if not self.uses_time:
            like_time = (x for x in tensors if not x.is_nested and x.shape == (self.rows,))
            self.uses_time = self._time in map(view_key, like_time)

    def function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if name not in _BOOKKEEPING:
            self.functions.append(name)
        if name in _CONSTRUCTORS:
            lists = [x for x in (*args, *kwargs.values()) if isinstance(x, tuple | list)]
            if entries := tensors_in(lists):
                self.note_read(entries)
        if name not in _SCALAR_READS and name not in _ARRAY_READS:
            return func(*args, **kwargs)
        self._within_read = True
        try:
            out = func(*args, **kwargs)
        finally:
            self._within_read = False
        self.note_read([args[0]], out if name in _SCALAR_READS else None)
        return out

    def _operation(self, operation: Any, args: Any, kwargs: dict[str, Any], out: Any) -> None:
        name, arguments = operation_name(operation), named_arguments(operation, args, kwargs)
        self.is_random |= _is_random(operation, arguments)
        if name == "index":  # Only a mask makes its shape depend on values.
            reads = any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(args[1]))
        else:
            reads = _reads_values(operation)
        if reads and not self._within_read:
            self.note_read(tensors_in(args))
        if name == "lift_fresh":  # This is how `torch.tensor(number)` shows.
            self.numbers.append((name, repr(out.flatten()[:1].tolist())))
        elif name not in _TORCHS_CHOICE and not (name == "arange" and len(out) == self.rows):
            given = [x for key, x in arguments.items() if _is_number(key, x)]
            if given:
                self.numbers.append((name, repr(given)))
        self.note_operation(operation, arguments, out)


def _is_number(name: str, value: Any) -> bool:
    if name in ("alpha", "beta") and value == 1:  # A linear layer may add its bias either way.
        return False
    first = value[0] if isinstance(value, tuple | list) and value else value
    return isinstance(first, int | float | complex) and name not in _SIZE_ARGUMENTS


def _is_random(operation: Any, arguments: dict[str, Any]) -> bool:
    switched_on = arguments.get("training", True) and arguments.get("dropout_p", True)
    return torch.Tag.nondeterministic_seeded in getattr(operation, "tags", ()) and bool(switched_on)


class _Functions(TorchFunctionMode):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watch.function(func, args, kwargs or {})


class ScalarReads(TorchFunctionMode):
    """Collects in `scalars` what Python reads from tensors. It is far cheaper than a `Watch`."""

    def __init__(self) -> None:
        self.scalars: list[object] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **kwargs) if kwargs else func(*args)
        if getattr(func, "__name__", "") in _SCALAR_READS:
            self.scalars.append(out)
        return out
