"""The derivative of the algebraic entries z, which no engine gives.

0 = g(t, x, z) makes z a function of t, x and the parameters, with dz = −J⁻¹ dg for J = ∂g/∂z and dg
taken at a fixed z. A Newton step z − J⁻¹ g, with z and J detached, has just that derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from haltode.core.functions import States
from haltode.core.nested import tensors_in
from haltode.solvers.fused.tracing.traits import traits_of

# No result of these depends on a NaN without being one, whatever the other numbers are.
_PASS_NAN_ON = {"getitem", "setitem", "clone", "contiguous", "view", "reshape", "flatten", "T"}
_PASS_NAN_ON |= {"unbind", "split", "chunk", "cat", "stack", "squeeze", "unsqueeze", "zeros_like"}
_PASS_NAN_ON |= {"add", "sub", "rsub", "mul", "div", "neg", "complex", "real", "imag"}


def jacobian_rows(
    values: Float[Tensor, "rows values"], variable: Float[Tensor, "rows entries"]
) -> Float[Tensor, "rows values entries"]:
    """Each row's Jacobian, detached. Call this with autograd on."""
    gradients = [
        torch.autograd.grad(value.sum(), variable, retain_graph=True, materialize_grads=True)[0]
        for value in values.unbind(1)
    ]
    return torch.stack(gradients, 1).detach()


class Projection:
    """For states of so many entries, of which these are `algebraic`."""

    def __init__(self, algebraic: Sequence[int], size: int, device: torch.device) -> None:
        self._algebraic = torch.tensor(algebraic, dtype=torch.int64, device=device)
        self._sources = torch.arange(size, device=device)  # in a state that z has been appended to
        self._sources[self._algebraic] = size + torch.arange(len(algebraic), device=device)

    def __call__(self, field: Callable[[States], States], state: States, improves: bool) -> States:
        """`field` gives g in the places of z. Unless it `improves` z, the values stay."""
        z = state[:, self._algebraic].detach()
        with torch.enable_grad():
            variable = z.clone().requires_grad_()
            g = field(self._with(state, variable))[:, self._algebraic]
            jacobian = jacobian_rows(g, variable)
        if len(self._algebraic) == 1:
            step = g / jacobian[:, 0]
        else:
            step = torch.linalg.solve_ex(jacobian, g[:, :, None])[0][:, :, 0]
        return self._with(state, z - (step if improves else step - step.detach()))

    def with_nan(self, state: States) -> States:
        return state.index_fill(1, self._algebraic, torch.nan)

    def _with(self, state: States, z: Tensor) -> States:
        return torch.cat([state, z], 1)[:, self._sources]


class NanWatch(TorchFunctionMode):
    """Unless it is `in_doubt`, a result that is no NaN never depends on the entries that were."""

    in_doubt = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, traits_of(func)
        out = func(*args, **kwargs)
        if traits.is_question:
            return out
        if traits.name in ("getitem", "setitem"):
            is_known = not tensors_in(args[1])
        else:
            is_known = traits.name in _PASS_NAN_ON
        # What reads a value into Python may branch on it.
        if not is_known:
            has_nan = any(x.isnan().any() for x in tensors_in((args, kwargs)))
            self.in_doubt |= has_nan or not tensors_in(out)
        return out
