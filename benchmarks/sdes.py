"""A loss and its gradient through 200 Euler–Maruyama steps, in haltode and in `jax.lax.scan`.

The scheme and the step are the same on both sides, and both draw their noise inside the call. The
noise differs, so the losses agree only as two samples do.
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

import haltode

STEPS = 200
VOLATILITY = 0.2


class Sde(NamedTuple):
    """dy = drift dt + σ y dW, until t = 1. The last of the weights is σ."""

    drift: Callable[[ModuleType, Sequence[Any], Any], Any]
    y0: np.ndarray
    weights: list[np.ndarray]


def lorenz(xp: ModuleType, w: Sequence[Any], u: Any) -> Any:
    x, y, z = u[..., 0], u[..., 1], u[..., 2]
    return xp.stack([w[0][0] * (y - x), x * (w[0][1] - z) - y, x * y - w[0][2] * z], -1)


def neural(xp: ModuleType, w: Sequence[Any], u: Any) -> Any:
    return xp.tanh(u @ w[0]) @ w[1] - u


def make(name: str) -> Sde:
    random = np.random.default_rng(0)
    layers = [random.normal(size=(8, 64)) / 3, random.normal(size=(64, 8)) / 8]
    drift, shape, weights = {
        "sde-lorenz": (lorenz, (4096, 3), [[10, 14, 8 / 3]]),
        "sde-neural": (neural, (256, 8), layers),
    }[name]
    y0 = random.uniform(0.5, 1.5, shape).astype(np.float32)
    return Sde(drift, y0, [np.asarray(x, np.float32) for x in (*weights, VOLATILITY)])


def in_haltode(sde: Sde, compile: bool) -> Callable[[], float]:
    w = [torch.tensor(x, requires_grad=True) for x in sde.weights]

    def run() -> float:
        sol = haltode.solve(
            lambda t, y: sde.drift(torch, w, y),
            torch.tensor(sde.y0),
            t1=1.0,
            dt=1 / STEPS,
            diffusion=lambda t, y: w[-1] * y,
            seed=0,
            compile=compile,
        )
        loss = sol.y.square().mean()
        torch.autograd.grad(loss, w)
        return loss.item()

    return run


def in_scan(sde: Sde) -> Callable[[], float]:
    @jax.jit
    @jax.value_and_grad
    def loss_and_gradient(w: Sequence[jax.Array], key: jax.Array) -> jax.Array:
        @jax.checkpoint
        def step(y: jax.Array, dw: jax.Array) -> tuple[jax.Array, None]:
            return y + sde.drift(jnp, w, y) / STEPS + w[-1] * y * dw, None

        noise = jax.random.normal(key, (STEPS, sde.y0.size)).reshape(STEPS, *sde.y0.shape)
        y, _ = jax.lax.scan(step, sde.y0, noise / STEPS**0.5)
        return jnp.square(y).mean()

    def run() -> float:
        loss, _ = jax.block_until_ready(loss_and_gradient(sde.weights, jax.random.key(0)))
        return float(loss)

    return run
