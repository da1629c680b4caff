"""Any module as a field."""

from typing import Any

import torch
from torch import Tensor, nn

from haltode.core.interpolant import Interpolant


class _Field(nn.Module):
    def __init__(self, net: nn.Module, time: bool) -> None:
        super().__init__()
        self.net, self.time = net, time

    @property
    def __wrapped__(self) -> nn.Module:
        """The fused engine knows a net by this, though it is made a field anew for each solve."""
        return self.net

    def extra_repr(self) -> str:
        return f"time={self.time}"

    def forward(self, t: Tensor, y: Any, args: Any = ()) -> Any:
        if isinstance(args, dict):
            args = tuple(args.values())
        given = args if isinstance(args, tuple | list) else (args,)
        extras = [x(t) if isinstance(x, Interpolant) else x for x in given] + [t] * self.time
        if not extras:
            return self.net(y)
        if not isinstance(y, Tensor) or y.ndim < 2:
            raise ValueError(
                "`as_field` joins the time and `args` to axis 1 of the state, which must "
                "therefore be one tensor of shape (B, features, ...)."
            )
        return self.net(torch.cat([y, *(_beside(y, x) for x in extras)], dim=1))


def _beside(y: Tensor, x: Tensor) -> Tensor:
    """`x` as features of a vector `y`, or as constant channels of an image."""
    x = x[:, None] if x.ndim == 1 else x
    if x.ndim >= y.ndim:
        return x
    return x.view(*x.shape, *[1] * (y.ndim - x.ndim)).expand(*x.shape, *y.shape[x.ndim :])


def as_field(module: nn.Module, *, time: bool = False) -> nn.Module:
    """The field `f(t, y) = module(y)`, for `solve`. It shares the module's parameters.

    A solve's `args` are joined to `y` on axis 1, an `Interpolant` by its value at `t`.

    Args:
        time: Join `t` as well, as the last feature or channel.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` must be an nn.Module, not {module!r}.")
    return _Field(module, bool(time))
