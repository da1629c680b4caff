"""`solve`, the function that users call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from haltode.choices import AdjointName, Engine, Method
from haltode.solvers.eager import never_traced
from haltode.solvers.results import Solution
from haltode.solvers.settings import (
    DEFAULT_ADJOINT,
    DEFAULT_METHOD,
    Adjoint,
    Settings,
)
from haltode.solving import arguments
from haltode.solving.arguments import Event
from haltode.solving.fused_ode import solve_if_fused
from haltode.solving.posing import pose, solve_problem

EventLike = Callable[..., Tensor] | Event


@never_traced
def solve(
    field: Callable[..., Any],
    y0: Any,
    *,
    t0: float | Tensor = 0.0,
    t1: float | Tensor,
    event: EventLike | Sequence[EventLike] | None = None,
    method: Method = DEFAULT_METHOD,
    adjoint: AdjointName | Adjoint = DEFAULT_ADJOINT,
    engine: Engine = "auto",
    rtol: float = 1e-4,
    atol: Any = 1e-6,
    dt: float | None = None,
    dt_max: float | None = None,
    jump_t: Tensor | Sequence[float] | None = None,
    t_eval: Tensor | Sequence[float] | None = None,
    args: Any = None,
    params: Iterable[Tensor] | None = None,
    diffusion: Callable[..., Any] | None = None,
    seed: int | None = None,
    max_steps: int = 10_000,
    max_events: int = 1_000,
    throw: bool = True,
    compile: bool = False,
) -> Solution:
    """Solve dy/dt = field(t, y) for a batch, stopping each sample at its own event or at `t1`.

    The field and the event are called on any subset of the rows, in any order, so a row's result
    must depend on that row alone.

    Args:
        field: `field(t, y) -> dy/dt`, with `t` of shape (B,) and `y` like `y0`.
        y0: The initial states, (B, ...), in float32 or float64; or a tuple or dict of such.
        t0, t1: Numbers or (B,) tensors, which may require grad. `t1 < t0` runs backwards. With an
            event, `t1` may be infinite.
        event: `event(t, y) -> (B,)` or `(B, K)`, whose first change of sign stops a sample; or an
            `Event`; or a list of either.
        method: "tsit5", "dopri5" or "bosh3" (adaptive); "rk4", "heun" or "euler" (fixed step);
            "radau5" (adaptive, for small stiff systems). An SDE takes "euler" or "milstein".
        adjoint: "gauss", "quadrature", "backsolve" or "backprop"; or an `Adjoint`.
        engine: "batched" (a step size for each sample), "torchdiffeq" (one for the batch), "fused"
            (native code, for a module of linear layers and no events), or "auto", which takes
            "fused" wherever it can run and "batched" otherwise.
        rtol, atol: The error allowed in one step. `atol` may have one entry for each component.
        dt: The step of a fixed-step method, or the first step of an adaptive one.
        dt_max: The longest step allowed.
        jump_t: Times at which the field is discontinuous, (J,) or (B, J).
        t_eval: Times at which to save the state in `ys`, (N,) or (B, N).
        args: Per-sample data, given last to every function: (B, ...) tensors or `Interpolant`s,
            alone or in a tuple or dict.
        params: Tensors that plain functions close over. An `nn.Module`'s are found.
        diffusion: `diffusion(t, y)`, shaped like `y`, makes this an Itô SDE with diagonal noise.
            The defaults are then "euler" and "backprop".
        seed: Fixes an SDE's noise. By default it is drawn from torch's global generator.
        max_steps: How many steps a sample may try, rejected ones included.
        max_events: How many resets a sample may have.
        throw: If false, a failed sample gets a status and no gradient instead of an exception.
        compile: Run each step of the "batched" engine through `torch.compile`.

    Returns:
        The state `y` and time `t` of each stop; the `event` that fired, or −1; each sample's
        `status`; `ys`; the record of `resets`; `stats`; and `evaluate`, for other times.

    Raises:
        SolveError: Some samples failed, and `throw` is true.
    """
    problem = pose(field, y0, t0, t1, event, jump_t, t_eval, args, params, diffusion, seed)
    atol = arguments.read_atol(atol, problem.system.field.layout, problem.y0)
    settings = Settings.check(
        *(method, adjoint, engine, rtol, atol, dt, dt_max, max_steps, throw, max_events),
        noisy=diffusion is not None,
        compile=compile,
    )
    extras = {"event": event, "jump_t": jump_t, "args": args}
    fused = solve_if_fused(field, y0, problem, extras, settings)
    return fused or solve_problem(problem, settings)
