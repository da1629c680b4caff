"""Recognising a module as a stack of linear layers and activations.

A wrong match would be a silently wrong model, so anything unknown is refused. The module's own
`forward` is run on placeholders while we watch the operations it asks for. That is cheap enough to
do at every call, which a `torch.fx` trace is not, so there is no cache to go stale when a layer, a
flag or a weight is replaced. A stack of torch's own modules is read without being run.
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

    def __call__(self, t: Tensor, x: Tensor) -> Tensor:
        """In PyTorch. `t` has the shape of `x` without its last axis."""
        x = torch.cat([x if name == "x" else t[..., None] for name in self.inputs], -1)
        for weight, bias, activation in self.layers:
            x = F.linear(x, weight, bias)
            x = x if activation == "identity" else getattr(F, activation)(x)
        return x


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
_ACTIVATION_MODULES = {
    nn.Tanh: F.tanh,
    nn.Sigmoid: F.sigmoid,
    nn.ReLU: F.relu,
    nn.SiLU: F.silu,
    nn.Softplus: F.softplus,
    nn.GELU: F.gelu,
    nn.ELU: F.elu,
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks_of, _global_hooks_of = attrgetter(*_HOOKS), attrgetter(*("_global" + h for h in _HOOKS))
_ROWS = 3


class _Unknown(BaseException):
    """Not an `Exception`, so that the module's own `except` cannot swallow it."""


def is_plain(x: Tensor, device: torch.device) -> bool:
    """Whether a kernel on `device` can read it."""
    ordinary = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided
    return ordinary and x.dtype is torch.float32 and x.device == device


def recognise(
    name: str, module: object, x: Tensor, outputs: int, time_dependent: bool
) -> tuple[Net, list[Tensor]]:
    """The net that `module` computes from states like `x`, and all its parameters, used or not.

    Raises `EngineError` if there is no such net.
    """
    try:
        if not isinstance(module, nn.Module):
            raise _Unknown("is not an nn.Module")
        parameters, dim, device = _inspect(module), x.shape[1], x.device
        net = None if time_dependent else _read(module, Net(("x",)), dim, device)
        if net is None or not net.layers or net.layers[-1].weight.shape[0] != outputs:
            net = _trace(module, dim, outputs, time_dependent, device, name == "halting")
        return net, parameters
    except _Unknown as reason:
        raise EngineError(f"`{name}` {reason}") from None


def _inspect(module: nn.Module) -> list[Tensor]:
    """Refuses what a trace would not show, and returns the parameters met on the way."""
    if any(_global_hooks_of(torch_module)):
        raise _Unknown("would miss the global module hooks that are installed")
    parts, seen, parameters = [module], {id(module), id(None)}, []
    for part in parts:
        if any(_hooks_of(part)):
            raise _Unknown(f"has a hook on a {type(part).__name__}")
        if isinstance(part, torch.jit.ScriptModule):
            raise _Unknown("contains TorchScript")
        parameters += part._parameters.values()
        for child in part._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                parts.append(child)  # type: ignore[arg-type]
    return [p for p in parameters if p is not None]


def _read(module: Any, net: Net, dim: int, device: torch.device) -> Net | None:
    """`net` followed by `module`, or None unless that is one of torch's own, as torch made it."""
    kind = type(module)
    if kind is not nn.Linear and kind is not nn.Sequential and kind not in _ACTIVATION_MODULES:
        return None
    # A function that replaces torch's has the globals of another file, even under `wraps`.
    if getattr(module.forward, "__globals__", {}).get("__name__") != kind.__module__:
        return None
    if "forward" in vars(module):
        return None
    if kind is nn.Linear:
        width = net.layers[-1].weight.shape[0] if net.layers else dim
        return _then_linear(net, width, module.weight, module.bias, device)
    if kind is nn.Sequential:
        for child in module:
            if (longer := _read(child, net, dim, device)) is None:
                return None
            net = longer
        return net
    name, required = _ACTIVATIONS[_ACTIVATION_MODULES[kind]]
    usual = all(getattr(module, key) == value for key, value in required.items())
    return _then_activation(net, name) if usual else None


def _then_linear(
    net: Net, width: int | None, weight: Tensor, bias: Tensor | None, device: torch.device
) -> Net:
    if not is_plain(weight, device) or not (bias is None or is_plain(bias, device)):
        raise _Unknown(f"has a weight that is not a plain float32 tensor on {device}")
    shape = weight.shape
    fits = len(shape) == 2 and shape[0] > 0 and shape[1] == width and "x" in net.inputs
    if not fits or not (bias is None or bias.shape == (shape[0],)):
        raise _Unknown(f"has a layer of shape {tuple(shape)} that does not fit its input")
    return Net(net.inputs, (*net.layers, Layer(weight, bias)))


def _then_activation(net: Net, name: str) -> Net:
    inputs, layers = net
    if not layers or layers[-1].activation != "identity":
        raise _Unknown(f"applies {name} to something other than a linear layer's output")
    return Net(inputs, (*layers[:-1], Layer(layers[-1].weight, layers[-1].bias, name)))


def _trace(
    module: nn.Module, dim: int, outputs: int, timed: bool, device: torch.device, flat_is_fine: bool
) -> Net:
    tracer = _Tracer(device)
    x = tracer.placeholder(Net(("x",)), _ROWS, dim)
    inputs = (tracer.placeholder(Net(("t",)), _ROWS), x) if timed else (x,)
    try:
        with torch.enable_grad(), run_eagerly(), tracer:
            out = module(*inputs)
    except Exception as error:  # It may do better on real states. If not, they show the error.
        raise _Unknown(f"raised {error!r} when run on {_ROWS} placeholder rows") from None
    net = tracer.meaning(out)
    if not net.layers:
        raise _Unknown("has no linear layer")
    if out.shape != (_ROWS, outputs) and not (flat_is_fine and out.shape == (_ROWS,)):
        raise _Unknown(f"returns {tuple(out.shape[1:])} for each sample, not {(outputs,)}")
    return net


class _Tracer(TorchFunctionMode):
    """Answers each known operation with a new placeholder, and notes what that one stands for."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._placeholders: dict[int, Tensor] = {}  # Held, so that their ids stay unique.
        self._meanings: dict[int, Net] = {}

    def placeholder(self, net: Net, *shape: int) -> Tensor:
        return self._note(torch.empty(shape, dtype=torch.float32, device=self._device), net)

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
        if id(weight) in self._placeholders or id(bias) in self._placeholders:
            raise _Unknown("has a weight that depends on its input")
        net, shape = self.meaning(x), x.shape
        net = _then_linear(net, shape[1] if len(shape) == 2 else None, weight, bias, self._device)
        return self.placeholder(net, _ROWS, weight.shape[0])

    def _activate(
        self, name: str, required: dict[str, object], x: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        net, in_place = self.meaning(x), kwargs.pop("inplace", False)
        given = dict(zip(required, args, strict=False)) | kwargs
        if len(args) > len(required) or required | given != required:
            raise _Unknown(f"uses {name} with settings other than the defaults")
        after = _then_activation(net, name)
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
        if not view or out.numel() != x.numel() or out.ndim not in (1, 2) or out.shape[0] != _ROWS:
            raise _Unknown("slices or rearranges a tensor")
        return self._note(out, net)
