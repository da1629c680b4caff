"""A neural ODE without events whose trajectories converge: dx/dt = net(x) − 4x, to t = 2.5.

The net and x0 are those of the `latent` workload. The loss is mean(x²) at the end, and the gradient
is in the net's weights and in x0. Every library can solve it for the whole batch at once.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from with_torchdiffeq import modules
from workloads import Workload

import haltode

DAMPING = 4.0


class Damped(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, t: Tensor, x: Tensor) -> Tensor:
        return self.net(x) - DAMPING * x


def _in_torch(w: Workload, solve: Callable, dtype: torch.dtype) -> Callable[[], dict]:
    net, _, x0 = modules(w)
    field, x0 = Damped(net).to(dtype), x0.detach().to(dtype).requires_grad_()

    def run() -> dict:
        grads = torch.autograd.grad(solve(field, x0).square().mean(), [*field.parameters(), x0])
        return {"grad": np.concatenate([g.numpy().ravel() for g in grads])}

    return run


def with_solve(w: Workload, engine: str, adjoint: str | haltode.Adjoint) -> Callable[[], dict]:
    steps = {"dt": w.dt} if w.dt else {"rtol": w.tol, "atol": w.tol}
    options = {"t1": w.t_max, "method": w.method, "engine": engine, "adjoint": adjoint, **steps}
    return _in_torch(w, lambda field, x0: haltode.solve(field, x0, **options).y, torch.float32)


def with_odeint(
    w: Workload, odeint: Callable, dtype: torch.dtype = torch.float32
) -> Callable[[], dict]:
    """`odeint` is one of torchdiffeq's functions, or haltode's of the same name."""
    t = torch.tensor([0.0, w.t_max], dtype=dtype)
    fixed = {"method": "rk4", "options": {"step_size": w.dt}}
    options = fixed if w.dt else {"method": "dopri5", "rtol": w.tol, "atol": w.tol}
    return _in_torch(w, lambda field, x0: odeint(field, x0, t, **options)[-1], dtype)


def with_diffrax(w: Workload, max_steps: int, backsolve: bool) -> Callable[[], dict]:
    """Under jit and vmap, tuned as in the speed comparison."""
    # Imported here so that the memory benchmark's processes do not load JAX.
    import diffrax
    import jax
    import jax.numpy as jnp
    from with_diffrax import mlp

    def end(layers, x0):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, x, layers: mlp(layers, x, w.activation) - DAMPING * x),
            *(diffrax.Tsit5(), 0.0, w.t_max, None, x0, layers),
            stepsize_controller=diffrax.PIDController(w.tol, w.tol),
            adjoint=(
                diffrax.BacksolveAdjoint()
                if backsolve
                else diffrax.RecursiveCheckpointAdjoint(max_steps)
            ),
            max_steps=4096 if backsolve else max_steps,
        ).ys[-1]

    step = jax.jit(jax.grad(lambda inputs: jnp.mean(jax.vmap(end, (None, 0))(*inputs) ** 2)))
    layers, _, x0 = jax.device_put(w.arrays(), jax.devices("cpu")[0])

    def run() -> dict:
        grads = jax.tree.leaves(jax.block_until_ready(step((layers, x0))))
        return {"grad": np.concatenate([np.ravel(g) for g in grads])}

    return run
