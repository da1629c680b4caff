"""The user's field and event, as functions of flat states on a subset of the rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int64
from torch import Tensor

Times = Float[Tensor, " rows"]
States = Float[Tensor, "rows state"]
Rows = Int64[Tensor, " rows"]
Rhs = Callable[[Times, States], States]

_SUBSET_HINT = (
    "haltode calls the field and the event on any subset of the rows, in any order. "
    "Pass per-sample data through `args` instead of closing over it."
)


def clock_dtype(device: torch.device) -> torch.dtype:
    """Time is kept in float64 whatever the state's type, on every device that has it."""
    return torch.float32 if device.type == "mps" else torch.float64


@dataclass(frozen=True)
class System:
    field: Callable[..., Tensor]
    event: Callable[..., Tensor] | None
    shape: tuple[int, ...]  # of one sample's state
    args: tuple[Tensor, ...] = ()
    args_are_tuple: bool = False

    def take(self, rows: Rows) -> "System":
        return replace(self, args=tuple(arg[rows] for arg in self.args)) if self.args else self

    def velocity(self, t: Times, y: States) -> States:
        out = self._call("field", self.field, t, y)
        if out.shape != (len(y), *self.shape):
            raise ValueError(
                f"`field` returned shape {tuple(out.shape)} for a state of shape "
                f"{(len(y), *self.shape)}; they must be equal. {_SUBSET_HINT}"
            )
        return out if out.shape == y.shape else out.reshape(y.shape)

    def gap(self, t: Times, y: States) -> Float[Tensor, "rows events"]:
        """The event functions, whose first change of sign stops a row."""
        assert self.event is not None
        out = self._call("event", self.event, t, y)
        if out.ndim not in (1, 2) or len(out) != len(y) or out.shape[1:] == (0,):
            raise ValueError(
                f"`event` returned shape {tuple(out.shape)} for {len(y)} rows; it must be "
                f"({len(y)},), or ({len(y)}, K) for K events. {_SUBSET_HINT}"
            )
        return out[:, None] if out.ndim == 1 else out

    def _call(self, name: str, function: Callable[..., Tensor], t: Times, y: States) -> Tensor:
        state = y if len(self.shape) == 1 else y.reshape(len(y), *self.shape)
        extra = (self.args,) if self.args_are_tuple else self.args
        try:
            out = function(t.to(y.dtype), state, *extra)
        except RuntimeError as error:
            if "size" in str(error):
                error.add_note(_SUBSET_HINT)
            raise
        if not isinstance(out, Tensor):
            raise TypeError(f"`{name}` must return a tensor, not {type(out).__name__}.")
        if out.dtype == y.dtype:
            return out
        if out.dtype == torch.bool:
            raise TypeError(
                f"`{name}` returned booleans. Return numbers: `y - 1` in place of `y > 1`."
            )
        return out.to(y.dtype)
