"""Calling a user's function: with autograd if it needs that, and never with dropout."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from haltode.errors import UnsuitableLayerError
from haltode.solvers.eager import run_eagerly
from haltode.solvers.layout import SUBSET_HINT, Layout

_RANDOM = "draws a new mask at every call, so there is no one ODE to solve"
_MIXING = "mixes the rows, and each is solved on its own"
_WAY_OUT = "Put it in eval mode, or remove it; LayerNorm and GroupNorm are fine."
_DROPOUTS = (
    *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d),
    *(F.alpha_dropout, F.feature_alpha_dropout),
)


class Callback:
    """A field, event, reset or diffusion, as a function of flat states.

    Args:
        one_system: Each row is a whole batch of the user's, within which batch norm is fine.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], layout: Layout, one_system: bool = False
    ) -> None:
        if not callable(function):
            raise TypeError(f"`{name}` must be a function or a module, not {function!r}.")
        self.name, self.function, self.layout = name, function, layout
        self._one_system, self._vetted, self._uses_autograd = one_system, False, False

    def __call__(self, t: Tensor, y: Tensor, extra: Sequence[Any]) -> Any:
        if self._vetted:
            return self._call(self.function, t, y, extra)
        if isinstance(self.function, nn.Module) and not self._one_system:
            _check_layers(self.function)
        with run_eagerly(), _Vetting(self.name, self._one_system):
            out = self._call(self.function, t, y, extra)
        self._vetted = True
        return out

    def call_part(self, method: str, t: Tensor, x: Tensor) -> Tensor:
        """A method of the function, which has been called whole before."""
        function = getattr(self.function, method)
        if self._uses_autograd:
            return self._call(function, t, x, ())
        return function(t, x if x.requires_grad else x.detach())

    def _call(
        self, function: Callable[..., Any], t: Tensor, y: Tensor, extra: Sequence[Any]
    ) -> Any:
        # The function may turn on `requires_grad`, which must not reach the solver's tensors.
        tracking = torch.is_grad_enabled()
        t = t if tracking and t.requires_grad else t.detach()
        y = y if tracking and y.requires_grad else y.detach()
        if self._uses_autograd:
            with torch.enable_grad():
                state = self.layout.unflatten(y.requires_grad_())
                return function(t.requires_grad_(), state, *extra)
        try:
            return function(t, self.layout.unflatten(y), *extra)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                if "size" in str(error) and not self._one_system:
                    error.add_note(SUBSET_HINT)
                raise
        # It differentiates in its inputs, as a normalising flow does, and expects autograd on.
        self._uses_autograd = True
        return self._call(function, t, y, extra)


def _check_layers(module: nn.Module) -> None:
    """What `_Vetting` finds too, but with the layer's name."""
    for name, part in module.named_modules():
        if isinstance(part, nn.modules.dropout._DropoutNd) and part.training and part.p > 0:
            problem = _RANDOM
        elif isinstance(part, nn.modules.batchnorm._BatchNorm) and (
            part.training or not part.track_running_stats
        ):
            problem = _MIXING
        else:
            continue
        raise UnsuitableLayerError(
            f"The layer {name!r} ({type(part).__name__}) {problem}. {_WAY_OUT}"
        )


class _Vetting(TorchFunctionMode):
    """Refuses dropout and batch statistics, in whatever module or function they hide."""

    def __init__(self, name: str, one_system: bool) -> None:
        self.name, self.one_system = name, one_system

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("training"):
            attention = func is F.multi_head_attention_forward
            if (func in _DROPOUTS and kwargs["p"] > 0) or (attention and args[10] > 0):
                raise UnsuitableLayerError(f"Dropout in `{self.name}` {_RANDOM}. {_WAY_OUT}")
            if func is F.batch_norm and not self.one_system:
                raise UnsuitableLayerError(f"Batch norm in `{self.name}` {_MIXING}. {_WAY_OUT}")
        return func(*args, **kwargs)
