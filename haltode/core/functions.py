"""Calling one of the user's functions: the structure of its state, and what it must not do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from haltode import _torch
from haltode.errors import UnsuitableLayerError, VaryingLayerError

Times = Float[Tensor, " rows"]
States = Float[Tensor, "rows state"]
EventValues = Float[Tensor, "rows events"]
Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]

SUBSET_HINT = (
    "haltode calls the field and the event on any subset of the rows, in any order. "
    "Pass per-sample data through `args` instead of closing over it."
)
FIELD_CHANGED = (
    "The field gives other values now than it did in the forward pass, so the result would be "
    "wrong. It must be deterministic, and what it uses (weights, a loop variable, a mode) must "
    "stay as it is until `backward` or `evaluate` has run."
)


@dataclass(frozen=True)
class StateLayout:
    """How a user's state, which may be a tuple or dict of tensors, maps to a flat one."""

    shapes: tuple[tuple[int, ...], ...]  # of each tensor, for one sample
    tree: _torch.TreeSpec | None = None  # None for a single tensor

    @property
    def flat(self) -> bool:
        """Whether the user's state is already (batch, state)."""
        return self.tree is None and len(self.shapes[0]) == 1

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    def unflatten(self, flat: Tensor) -> Any:
        """The user's structure from (..., state), keeping the leading axes."""
        if self.tree is None:
            (shape,) = self.shapes
            return flat if len(shape) == 1 else flat.reshape(flat.shape[:-1] + shape)
        # These are copies, so that a module can `view` them, or change them in place.
        parts = zip(flat.split(self.sizes, -1), self.shapes, strict=True)
        tensors = [
            part.clone(memory_format=torch.contiguous_format).view(flat.shape[:-1] + shape)
            for part, shape in parts
        ]
        return _torch.tree_unflatten(tensors, self.tree)

    def parts(self, name: str, value: Any) -> list[Any]:
        """What `value` has in the place of each of the state's tensors."""
        if self.tree is None:
            return [value]
        if self.tree.type in (tuple, list) and isinstance(value, tuple | list):
            value = self.tree.type(value)
        try:
            return self.tree.flatten_up_to(value)
        except ValueError as error:
            raise ValueError(f"`{name}` must have the structure of `y0`. {error}") from None

    def flatten(self, name: str, value: Any, rows: int, dtype: torch.dtype) -> States:
        """What the function `name` returned for `rows` rows, as (rows, state)."""
        flat = []
        for part, shape in zip(self.parts(name, value), self.shapes, strict=True):
            part = as_numbers(name, part, dtype)
            if part.shape != (rows, *shape):
                raise ValueError(
                    f"`{name}` returned shape {tuple(part.shape)} for a state of shape "
                    f"{(rows, *shape)}; they must be equal. {SUBSET_HINT}"
                )
            flat.append(part if len(shape) == 1 else part.reshape(rows, math.prod(shape)))
        return flat[0] if len(flat) == 1 else torch.cat(flat, 1)


def as_numbers(name: str, out: object, dtype: torch.dtype) -> Tensor:
    if not isinstance(out, Tensor):
        raise TypeError(f"`{name}` must return a tensor, not {type(out).__name__}.")
    if out.dtype == dtype:
        return out
    if out.dtype == torch.bool:
        raise TypeError(f"`{name}` returned booleans. Return numbers: `y - 1` in place of `y > 1`.")
    if out.is_complex():
        way_out = "" if name == "event" else ", or make that tensor of `y0` complex"
        raise TypeError(
            f"`{name}` returned complex numbers in the place of real ones. Take `.real` or "
            f"`.abs()`{way_out}."
        )
    return out.to(dtype)


def as_event_values(out: object, rows: int, dtype: torch.dtype) -> EventValues:
    """What an event function returned for `rows` rows, with a column for each event."""
    g = as_numbers("event", out, dtype)
    shape = g.shape
    if len(shape) not in (1, 2) or shape[0] != rows or shape[1:] == (0,):
        raise ValueError(
            f"`event` returned shape {tuple(shape)} for {rows} rows; it must be "
            f"({rows},), or ({rows}, K) for K events. {SUBSET_HINT}"
        )
    return g[:, None] if len(shape) == 1 else g


def innermost(function: Any) -> Any:
    """The function or the module inside any wrappers."""
    while not isinstance(function, nn.Module) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def _for_the_user(x: Tensor) -> Tensor:
    """A function may turn on `requires_grad`, which must not reach the solver's tensors."""
    if x.requires_grad and torch.is_grad_enabled():
        return x
    return x.detach() if _torch.tangent_of(x) is None else x.clone()


class UserFunction:
    """A field, event, reset, impulse or diffusion. Its first call shows how it has to be called.

    Args:
        one_system: Each row is a whole batch of the user's, within which batch norm is fine.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], layout: StateLayout, one_system: bool = False
    ) -> None:
        if not callable(function):
            raise TypeError(f"`{name}` must be a function or a module, not {function!r}.")
        self.name, self.function, self.layout = name, function, layout
        self.changes_its_input = self._differentiates = False
        self.one_system, self._vetted, self._needs_autograd = one_system, False, False

    @property
    def module(self) -> nn.Module | None:
        """The module that the function is, wraps, or is a method of."""
        function = innermost(self.function)
        owner = function if isinstance(function, nn.Module) else getattr(function, "__self__", None)
        return owner if isinstance(owner, nn.Module) else None

    def wrapped_in(self, wrap: Wrapper) -> "UserFunction":
        return UserFunction(self.name, wrap(self.function), self.layout, self.one_system)

    def trust(self) -> None:
        """Spare it the checks of a first call, since it has been traced."""
        self._vetted = self.changes_its_input = True

    def __call__(self, t: Times, y: States, args: Sequence[Any]) -> Any:
        if not self._vetted:
            return self._first_call(t, y, args)
        t, y = _for_the_user(t), _for_the_user(y)
        y = y.clone() if self.changes_its_input else y
        # Given a state that does not require grad, it may detach that, and with it the tangent.
        if self._needs_autograd or (self._differentiates and _torch.in_forward_mode()):
            with torch.enable_grad():
                state = self.layout.unflatten(y.requires_grad_())
                return self.function(t.requires_grad_(), state, *args)
        try:
            return self.function(t, self.layout.unflatten(y), *args)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                if "size" in str(error) and not self.one_system:
                    error.add_note(SUBSET_HINT)
                raise
        # It differentiates in its inputs, as a normalising flow does, and expects autograd on.
        self._needs_autograd = True
        return self(t, y, args)

    def _first_call(self, t: Times, y: States, args: Sequence[Any]) -> Any:
        if isinstance(inner := innermost(self.function), nn.Module) and not self.one_system:
            _check_layers(inner)
        self._vetted, copy = True, y.clone()
        with _torch.run_eagerly(), _Vetting(self.name, self.one_system) as vetting:
            out = self(t, copy, args)
        self._differentiates = vetting.saw_autograd
        self.changes_its_input = _torch.version(copy) > 0
        return out


_RANDOM = "draws a new mask at every call, so there is no one ODE to solve"
_MIXING = "mixes the rows, and each is solved on its own"
_WAY_OUT = "Put it in eval mode, or remove it; LayerNorm and GroupNorm are fine."
ALPHA_DROPOUTS = {
    *(F.alpha_dropout, torch.alpha_dropout, torch.alpha_dropout_),
    *(F.feature_alpha_dropout, torch.feature_alpha_dropout, torch.feature_alpha_dropout_),
}
_DROPOUTS = {
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout, torch.dropout_),
    *(torch.feature_dropout, torch.feature_dropout_, *ALPHA_DROPOUTS),
}
_RRELUS = {F.rrelu, torch.rrelu, torch.rrelu_}
_BATCH_NORMS = {F.batch_norm, torch.batch_norm, torch.native_batch_norm}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}


def dropout_rate(func: Any, args: Any, kwargs: dict[str, Any]) -> float:
    """Of a call of torch's. It is zero unless that is a dropout in training mode."""
    if func not in _DROPOUTS:
        return 0
    named = dict(zip(("input", "p", "train"), args, strict=False)) | kwargs
    return named["p"] if named.get("training", named.get("train")) else 0


def random_slopes(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[float, float] | None:
    """The range that a call of torch's draws from, if that is an `rrelu` in training mode."""
    if func not in _RRELUS:
        return None
    named = dict(zip(("input", "lower", "upper", "training"), args, strict=False)) | kwargs
    return (named.get("lower", 1 / 8), named.get("upper", 1 / 3)) if named.get("training") else None


def is_power_iteration(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call of torch's is how either `spectral_norm` updates a singular vector."""
    out = kwargs.get("out") if func is F.normalize else None
    return out is not None and out.ndim == 1 and not torch.is_grad_enabled()


def refuse_varying_layer(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """The front end answers this error by holding the layer fixed, where it can."""
    if dropout_rate(func, args, kwargs):
        raise VaryingLayerError(f"Dropout {_RANDOM}. {_WAY_OUT}")
    if random_slopes(func, args, kwargs):
        raise VaryingLayerError(f"RReLU {_RANDOM}. {_WAY_OUT}")
    if is_power_iteration(func, kwargs):
        raise VaryingLayerError(f"Spectral norm changes its weight at every call. {_WAY_OUT}")


def _check_layers(module: nn.Module) -> None:
    """Refuse batch statistics as `_Vetting` does, but with the layer's name."""
    for name, part in module.named_modules():
        is_norm = isinstance(part, _torch.BatchNormLayer)
        if is_norm and (part.training or not part.track_running_stats):
            raise UnsuitableLayerError(
                f"The layer {name!r} ({type(part).__name__}) {_MIXING}. {_WAY_OUT}"
            )


class _Vetting(TorchFunctionMode):
    """Refuses varying layers and batch statistics, in whatever module or function they hide."""

    def __init__(self, name: str, one_system: bool) -> None:
        self.name, self.one_system, self.saw_autograd = name, one_system, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.saw_autograd |= func is torch.autograd.grad
        refuse_varying_layer(func, args, kwargs)
        if _attention_dropout(func, args, kwargs):
            raise UnsuitableLayerError(
                f"Dropout of attention weights in `{self.name}` {_RANDOM}. Set the attention "
                "layer's `dropout` to 0, or put that layer in eval mode; other dropout is fine."
            )
        if _recurrent_dropout(func, args):
            raise UnsuitableLayerError(
                f"Dropout between recurrent layers in `{self.name}` {_RANDOM}. Set the layer's "
                "`dropout` to 0, or put it in eval mode; other dropout is fine."
            )
        if _uses_batch_statistics(func, args, kwargs) and not self.one_system:
            raise UnsuitableLayerError(f"Batch norm in `{self.name}` {_MIXING}. {_WAY_OUT}")
        return func(*args, **kwargs)


def _uses_batch_statistics(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return func in _BATCH_NORMS and bool(args[5] if len(args) > 5 else kwargs.get("training"))


def _recurrent_dropout(func: Any, args: Any) -> bool:
    if func not in _RECURRENT or len(args) != 9:
        return False
    is_packed = not isinstance(args[3], bool)  # Then the batch sizes come second.
    layers, rate, training = args[4 + is_packed : 7 + is_packed]
    return bool(layers > 1 and rate and training)


def _attention_dropout(func: Any, args: Any, kwargs: dict[str, Any]) -> float:
    if func is F.scaled_dot_product_attention:
        return args[4] if len(args) > 4 else kwargs.get("dropout_p", 0)
    return args[10] if func is F.multi_head_attention_forward and kwargs["training"] else 0
