"""Recognising a module as a stack of linear layers and activations.

A wrong match would be a silently wrong model, so anything unknown is refused. The module's own
`forward` is run on placeholders while we watch the operations it asks for. That is cheap enough to
do at every call, which a `torch.fx` trace is not, so there is no cache to go stale when a layer, a
flag or a weight is replaced.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.overrides import TorchFunctionMode

from haltode.errors import EngineError
from haltode.solvers.eager import run_eagerly


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    activation: str = "identity"


class Net(NamedTuple):
    """Layers applied to `inputs`, which names the parts of the first layer's input in order."""

    inputs: tuple[str, ...]
    layers: tuple[Layer, ...] = ()


# Each activation, with the only settings that the kernel implements.
_ACTIVATIONS: dict[Any, tuple[str, dict[str, object]]] = {
    **{f: ("tanh", {}) for f in (torch.tanh, Tensor.tanh, F.tanh)},
    **{f: ("sigmoid", {}) for f in (torch.sigmoid, Tensor.sigmoid, F.sigmoid)},
    **{f: ("relu", {}) for f in (torch.relu, Tensor.relu, F.relu)},
    F.silu: ("silu", {}),
    F.softplus: ("softplus", {"beta": 1, "threshold": 20}),
    F.gelu: ("gelu", {"approximate": "none"}),
    F.elu: ("elu", {"alpha": 1}),
}
_JOINS = {torch.cat, torch.concat, torch.concatenate}
_RESHAPES = {
    *(torch.squeeze, torch.unsqueeze, torch.reshape, torch.flatten, Tensor.contiguous),
    *(Tensor.squeeze, Tensor.unsqueeze, Tensor.reshape, Tensor.flatten, Tensor.view, Tensor.expand),
    Tensor.__getitem__,
}
_QUESTIONS = {
    *(Tensor.size, Tensor.dim, Tensor.__len__),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks_of = attrgetter(*_HOOKS)
_ROWS = 3


class _Unknown(BaseException):
    """Not an `Exception`, so that the module's own `except` cannot swallow it."""


def recognise(name: str, module: object, dim: int, outputs: int, time_dependent: bool) -> Net:
    """The net that `module` computes from `dim` numbers. Raises `EngineError` if there is none."""
    try:
        return _trace(module, dim, outputs, time_dependent, flat_is_fine=name == "halting")
    except _Unknown as reason:
        raise EngineError(f"`{name}` {reason}") from None


def _trace(module: object, dim: int, outputs: int, timed: bool, flat_is_fine: bool) -> Net:
    if not isinstance(module, nn.Module):
        raise _Unknown("is not an nn.Module")
    if any(getattr(torch_module, "_global" + hooks) for hooks in _HOOKS):
        raise _Unknown("would miss the global module hooks that are installed")
    for part in module.modules():
        if any(_hooks_of(part)):
            raise _Unknown(f"has a hook on a {type(part).__name__}")
        if isinstance(part, torch.jit.ScriptModule):
            raise _Unknown("contains TorchScript")

    tracer = _Tracer()
    x = tracer.placeholder(Net(("x",)), _ROWS, dim)
    inputs = (tracer.placeholder(Net(("t",)), _ROWS), x) if timed else (x,)
    with torch.enable_grad(), run_eagerly(), tracer:
        out = module(*inputs)
    net = tracer.meaning(out)
    if not net.layers:
        raise _Unknown("has no linear layer")
    if out.shape != (_ROWS, outputs) and not (flat_is_fine and out.shape == (_ROWS,)):
        raise _Unknown(f"returns {tuple(out.shape[1:])} for each sample, not {(outputs,)}")
    return net


class _Tracer(TorchFunctionMode):
    """Answers each known operation with a new placeholder, and notes what that one stands for."""

    def __init__(self) -> None:
        super().__init__()
        self._placeholders: dict[int, Tensor] = {}  # Held, so that their ids stay unique.
        self._meanings: dict[int, Net] = {}

    def placeholder(self, net: Net, *shape: int) -> Tensor:
        return self._note(torch.empty(shape, dtype=torch.float32, device="cpu"), net)

    def meaning(self, x: object) -> Net:
        if id(x) not in self._meanings:
            raise _Unknown("uses a value that no supported operation produced")
        return self._meanings[id(x)]

    def _note(self, x: Tensor, net: Net) -> Tensor:
        self._placeholders[id(x)], self._meanings[id(x)] = x, net
        return x

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _QUESTIONS:
            return func(*args, **kwargs)
        if not torch.is_grad_enabled():  # Also how a custom autograd Function shows itself.
            raise _Unknown("has a part with its own gradient, or with none")
        if args and "out" not in kwargs:
            if func is F.linear:
                return self._linear(*args, **kwargs)
            if func in _ACTIVATIONS:
                return self._activate(*_ACTIVATIONS[func], *args, **kwargs)
            if func in _JOINS:
                return self._join(*args, **kwargs)
            if func in _RESHAPES:
                return self._reshape(func, *args, **kwargs)
            if func is F.dropout and not (kwargs.get("training", True) and kwargs.get("p", 0.5)):
                return args[0]
        raise _Unknown(f"uses the operation {getattr(func, '__name__', func)!r}")

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        net = self.meaning(x)
        for p in (weight,) if bias is None else (weight, bias):
            plain = type(p) in (Tensor, nn.Parameter) and p.layout == torch.strided
            if not plain or id(p) in self._placeholders or p.dtype != torch.float32 or not p.is_cpu:
                raise _Unknown("has a weight that is not a plain float32 tensor on the CPU")
        fits = x.ndim == weight.ndim == 2 and x.shape[1] == weight.shape[1] and weight.numel() > 0
        if (
            not fits
            or "x" not in net.inputs
            or not (bias is None or bias.shape == weight.shape[:1])
        ):
            raise _Unknown(
                f"has a layer of shape {tuple(weight.shape)} that does not fit its input"
            )
        layers = (*net.layers, Layer(weight, bias))
        return self.placeholder(Net(net.inputs, layers), _ROWS, weight.shape[0])

    def _activate(
        self, name: str, required: dict[str, object], x: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        net, in_place = self.meaning(x), kwargs.pop("inplace", False)
        given = dict(zip(required, args, strict=False)) | kwargs
        if len(args) > len(required) or required | given != required:
            raise _Unknown(f"uses {name} with settings other than the defaults")
        if not net.layers or net.layers[-1].activation != "identity":
            raise _Unknown(f"applies {name} to something other than a linear layer's output")
        after = Net(net.inputs, (*net.layers[:-1], net.layers[-1]._replace(activation=name)))
        if in_place:
            # This changes x and every view of it, so none of them may be used again.
            self._meanings = {i: other for i, other in self._meanings.items() if other is not net}
        return self.placeholder(after, *x.shape)

    def _join(self, parts: list[Tensor], dim: int = 0, axis: int = 0) -> Tensor:
        nets = [self.meaning(part) for part in parts]
        inputs = tuple(name for net in nets for name in net.inputs)
        plain = all(part.ndim == 2 for part in parts) and not any(net.layers for net in nets)
        if not plain or sorted(inputs) != ["t", "x"] or (dim or axis) not in (1, -1):
            raise _Unknown("concatenates something other than the state and the time")
        return self.placeholder(Net(inputs), _ROWS, sum(part.shape[1] for part in parts))

    def _reshape(self, func: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Allowed only where it gives a view with the same numbers in the same places."""
        net, out = self.meaning(x), func(x, *args, **kwargs)
        view = out.data_ptr() == x.data_ptr() and out.is_contiguous() and out.dtype == x.dtype
        if not view or out.numel() != x.numel() or out.ndim not in (1, 2) or len(out) != _ROWS:
            raise _Unknown("slices or rearranges a tensor")
        return self._note(out, net)
