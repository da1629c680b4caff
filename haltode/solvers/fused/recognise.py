"""Recognising a module as a stack of linear layers and activations.

A wrong match would be a silently wrong model, so anything unknown is refused. A stack of torch's
own modules is read, and any other module is run on placeholders. Both are cheap enough to do at
every call, which a `torch.fx` trace is not, so there is no cache to go stale when a layer, a flag
or a weight is replaced.
"""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from haltode.errors import EngineError
from haltode.solvers.fused.nets import SETTINGS, Draft, Layer, Net, Unknown, activated, outputs_of
from haltode.solvers.fused.tracing import trace

_ACTIVATIONS = (nn.Tanh, nn.Sigmoid, nn.ReLU, nn.SiLU, nn.Softplus, nn.GELU, nn.ELU)
# The name and the `forward` of each module that can be read. A function that has already replaced
# torch's has the globals of another file, even under `functools.wraps`.
_STOCK: dict[type, tuple[str, object]] = {
    kind: (kind.__name__.lower(), kind.forward)
    for kind in (nn.Sequential, nn.Linear, *_ACTIVATIONS)
    if getattr(kind.forward, "__globals__", {}).get("__name__") == kind.__module__
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks_in, _global_hooks_in = itemgetter(*_HOOKS), itemgetter(*("_global" + h for h in _HOOKS))


def recognise(
    name: str, module: object, x: Tensor, outputs: int, time_dependent: bool
) -> tuple[Net, list[Tensor]]:
    """The net that `module` computes from states like `x`, and all its parameters, used or not.

    Raises `EngineError` if there is no such net.
    """
    try:
        if not isinstance(module, nn.Module):
            raise Unknown("is not an nn.Module")
        parameters, dim, device = _inspect(module), x.shape[1], x.device
        inputs: tuple[str, ...] = ("x",)
        shape: tuple[int, ...]
        if not time_dependent and (found := _read([module], (), dim, device)):
            layers, shape = found[0], found[1:]
        else:
            (inputs, layers), shape = trace(module, dim, time_dependent, device)
        if not layers:
            raise Unknown("has no linear layer")
        if shape != (outputs,) and (shape or name != "halting"):
            raise Unknown(f"returns {shape} for each sample, not {(outputs,)}")
        return Net(inputs, tuple(map(Layer._make, layers))), parameters
    except Unknown as reason:
        raise EngineError(f"`{name}` {reason}") from None


def _inspect(module: nn.Module) -> list[Tensor]:
    """Refuses what a trace would not show, and returns the parameters met on the way."""
    if any(_global_hooks_in(vars(torch_module))):
        raise Unknown("would miss the global module hooks that are installed")
    parts, seen, parameters = [module], {id(module), id(None)}, []
    for part in parts:
        if type(part) not in _STOCK and isinstance(part, torch.jit.ScriptModule):
            raise Unknown("contains TorchScript")
        own = part.__dict__
        if any(_hooks_in(own)):
            raise Unknown(f"has a hook on a {type(part).__name__}")
        parameters += own["_parameters"].values()
        for child in own["_modules"].values():
            if id(child) not in seen:
                seen.add(id(child))
                parts.append(child)
    return [p for p in parameters if p is not None]


def _read(
    modules: Iterable[Any], layers: tuple[Draft, ...], width: int, device: torch.device
) -> tuple[tuple[Draft, ...], int] | None:
    """The layers and the width after `modules`, or None unless all are as torch made them."""
    for module in modules:
        name, forward = _STOCK.get(kind := type(module), ("", None))
        if not name or kind.forward is not forward or "forward" in (own := module.__dict__):
            return None
        if name == "sequential":
            if (found := _read(module, layers, width, device)) is None:
                return None
            layers, width = found
        elif name == "linear":
            weight, bias = module.weight, module.bias
            width = outputs_of(weight, bias, width, device)
            layers += ((weight, bias, "identity"),)
        elif name in SETTINGS and not SETTINGS[name].items() <= own.items():
            return None
        else:
            layers = activated(layers, name)
    return layers, width
