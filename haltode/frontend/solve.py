"""`solve`, and the one way from a `Problem` through an engine to a `Solution`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from haltode import _torch
from haltode._torch import never_compiled
from haltode.choices import AdjointName, Calculus, Default, EngineName, MethodName
from haltode.core.functions import StateLayout
from haltode.core.precision import in_full_precision
from haltode.core.problem import Problem
from haltode.core.solution import Solution, raise_for_failures
from haltode.errors import HaltodeError, VaryingLayerError
from haltode.frontend.arguments import build_problem, read_args, read_atol
from haltode.frontend.complex_states import in_real_numbers, read_real_or_complex_state
from haltode.frontend.diagnosis import diagnose
from haltode.frontend.engines import solve_on_best_engine
from haltode.frontend.events import Event, Impulse
from haltode.frontend.fixed_layers import with_fixed_layers
from haltode.frontend.jumps import with_jumps_after_impulses, with_ties_checked
from haltode.frontend.mass.engine import MassEngine
from haltode.frontend.mass.reading import read_mass
from haltode.frontend.signals import solve_on_knots
from haltode.frontend.times import read_saved_times
from haltode.frontend.transformed import TransformedEngine
from haltode.options import DEFAULT_ADJOINT, DEFAULT_METHOD, Adjoint, Settings
from haltode.solvers.engine import Engine, EngineResult

EventLike = Callable[..., Tensor] | Event | Impulse


@never_compiled
def solve(
    field: Callable[..., Any],
    y0: Any,
    *,
    t0: float | Tensor = 0.0,
    t1: float | Tensor,
    event: EventLike | Sequence[EventLike] | None = None,
    method: MethodName = DEFAULT_METHOD,
    adjoint: AdjointName | Adjoint = DEFAULT_ADJOINT,
    engine: EngineName = "auto",
    rtol: float = 1e-4,
    atol: Any = 1e-6,
    dt: float | None = None,
    dt_max: float | None = None,
    jump_t: Tensor | Sequence[float] | None = None,
    t_eval: Tensor | Sequence[float] | None = None,
    args: Any = None,
    params: Iterable[Tensor] | None = None,
    mass: Tensor | Sequence[Any] | None = None,
    diffusion: Callable[..., Any] | None = None,
    calculus: Calculus = "ito",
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
        y0: The initial states, (B, ...), in float32, float64, complex64 or complex128; or a tuple
            or dict of such, of one precision.
        t0, t1: Numbers or (B,) tensors, which may require grad. `t1 < t0` runs backwards. With an
            event, `t1` may be infinite.
        event: `event(t, y) -> (B,)` or `(B, K)`, whose first change of sign stops a sample; or an
            `Event`; or an `Impulse`; or a list of those.
        method: "tsit5", "dopri5", "bosh3" or "dop853" (adaptive, the last for tight tolerances);
            "rk4", "heun", "midpoint" or "euler" (fixed step); "radau5" (adaptive, for stiff systems
            and DAEs). An Itô SDE takes "euler" (its default) or "milstein", and a Stratonovich one
            "heun" (its default), "midpoint" or "rk4".
        adjoint: "gauss", "quadrature", "backsolve" or "backprop"; or an `Adjoint`.
        engine: "batched" (a step size for each sample), "torchdiffeq" (one for the batch), "fused"
            (the functions traced, and the whole solve in native code), "torchsde" (that library's
            steps and noise, for SDEs), or "auto", which takes "fused" wherever it can run and
            "batched" otherwise.
        rtol, atol: The error allowed in one step. `atol` may have one entry for each component.
            The real and the imaginary part of a complex one are each held to them.
        dt: The step of a fixed-step method, or the first step of an adaptive one.
        dt_max: The longest step allowed.
        jump_t: Times at which the field is discontinuous, (J,) or (B, J). Those of an
            `Interpolant` are found without it.
        t_eval: Times at which to save the state in `ys`, (N,) or (B, N).
        args: Per-sample data, given last to every function: (B, ...) tensors or `Interpolant`s,
            alone or in a tuple or dict.
        params: Tensors that plain functions close over. An `nn.Module`'s are found.
        mass: A constant M in M dy/dt = field(t, y), over the D entries of a flattened sample:
            (D, D), or (D,) for a diagonal. The default method is then "radau5". If M is singular,
            this is a DAE, whose index must be 1. At `t0` and after each reset or impulse, y is then
            made consistent with M y held fixed. M may require grad; the gradient is that for
            changes which keep its rank.
        diffusion: `diffusion(t, y)` makes this an SDE, whose adjoint is "backprop". Shaped like
            `y`, it gives each entry a real noise of its own; as (B, D, M), they share M noises.
        calculus: How an SDE is read: "ito" or "stratonovich".
        seed: Fixes an SDE's noise. By default it is drawn from torch's global generator.
        max_steps: How many steps a sample may try, rejected ones included.
        max_events: How many resets a sample may have.
        throw: If false, a failed sample gets a status and no gradient instead of an exception.
        compile: Build the "fused" kernel for this very model, which takes a C++ compiler and some
            seconds, once. It has no effect on the other engines.

    Returns:
        The state `y` and time `t` of each stop; the `event` that fired, or −1; each sample's
        `status`; `ys`; the record of `resets`; `stats`; and `evaluate`, for other times.

    Raises:
        SolveError: Some samples failed, and `throw` is true.
    """
    flat, layout = read_real_or_complex_state(y0)
    row_data, atol = read_args(args, flat.shape[0]), read_atol(atol, layout, flat)
    if mass is not None:
        if diffusion is not None:
            raise ValueError(
                "An SDE takes no `mass`. Multiply the field and the diffusion by its inverse."
            )
        mass = read_mass(mass, layout, flat)
        method = "radau5" if isinstance(method, Default) else method
    settings = Settings.check(
        method,
        adjoint,
        engine=engine,
        rtol=rtol,
        atol=atol,
        dt=dt,
        dt_max=dt_max,
        max_steps=max_steps,
        throw=throw,
        max_events=max_events,
        noisy=diffusion is not None,
        calculus=calculus,
        compile=compile,
    )
    with solver_mode(flat.device):
        problem = build_problem(
            field,
            flat,
            layout,
            t0,
            t1,
            settings,
            event=event,
            jump_t=jump_t,
            t_eval=t_eval,
            args=row_data,
            params=params,
            diffusion=diffusion,
            seed=seed,
            mass=mass,
        )
        return _solution_of(in_real_numbers(problem), layout)


def solver_mode(device: torch.device) -> AbstractContextManager[None]:
    """Turn off autocast, whose half precision would drown the error estimate.

    Inference mode becomes `no_grad`, so that a field or an event can still be differentiated.
    """
    if _torch.is_being_traced():
        raise HaltodeError(_torch.CANNOT_BE_TRACED)
    if torch.is_inference_mode_enabled() or torch.is_autocast_enabled(device.type):
        return _without_autocast_or_inference(device)
    return nullcontext()


@contextmanager
def _without_autocast_or_inference(device: torch.device) -> Iterator[None]:
    tracking = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    with (
        torch.autocast(device.type, enabled=False),
        torch.inference_mode(False),
        torch.set_grad_enabled(tracking),
    ):
        yield


def run_engine(problem: Problem, what: str = "solve") -> tuple[Engine, EngineResult]:
    """Call this within `solver_mode`. `what` is the word for the problem in a message."""
    if problem.span.batch and any(map(nn.parameter.is_lazy, problem.declared_parameters)):
        problem = with_fixed_layers(problem)  # Their first call gives lazy layers their weights.
    try:
        return _run_engine(problem, what)
    except VaryingLayerError:
        if problem.system.field.one_system:
            raise
    return _run_engine(with_fixed_layers(problem), what)


def _run_engine(problem: Problem, what: str) -> tuple[Engine, EngineResult]:
    if _torch.are_transforms_active():
        transformed = TransformedEngine(problem, partial(_solve_plainly, what))
        return transformed, transformed.solve()
    solve_with_all_jumps = partial(_solve_with_all_jumps, what)
    return in_full_precision(
        problem, solve_on_knots, with_ties_checked(problem), solve_with_all_jumps
    )


def _solve_with_all_jumps(what: str, problem: Problem) -> tuple[Engine, EngineResult]:
    if problem.mass is not None:
        with_mass = MassEngine(problem, partial(_solve_with_all_jumps, what))
        return with_mass, with_mass.solve()
    problem = with_jumps_after_impulses(problem)
    engine, result = solve_on_best_engine(problem, what)
    settings = problem.settings
    if result.h_at_failure is not None and settings.throw:
        note = diagnose(problem, result, result.h_at_failure)
        raise_for_failures(result.status, result.t, settings.max_steps, note=note)
    return engine, _counting_impulses(problem, result)


def _solve_plainly(what: str, problem: Problem) -> EngineResult:
    with solver_mode(problem.y0.device):  # A backward pass calls this after the solve has returned.
        return _run_engine(problem, what)[1]


def _counting_impulses(problem: Problem, result: EngineResult) -> EngineResult:
    """An engine numbers the columns of g. In the user's list, each impulse takes a number too."""
    events = problem.system.events
    if events is None or not any(events.impulses_before) or not len(problem.y0):
        return result
    with torch.no_grad():
        system, t, y = problem.on_rows(1)
        system.event_values(t, y)  # This shows which function each column belongs to.
    # The last entry is for the −1 of no event.
    shifts = [*(events.impulses_before[owner] for owner in events.owner.tolist()), 0]
    of_stops, of_resets = (x + x.new_tensor(shifts)[x] for x in (result.event, result.resets.event))
    return result._replace(event=of_stops, resets=replace(result.resets, event=of_resets))


def _solution_of(problem: Problem, layout: StateLayout) -> Solution:
    """`run_engine`, with the states in the structure of the user's."""
    engine, result = run_engine(problem)
    ys = None if result.ys is None else layout.unflatten(result.ys)
    return Solution(
        y=layout.unflatten(result.y),
        t=result.t,
        event=result.event,
        status=result.status,
        stats=result.stats,
        ys=ys,
        resets=result.resets,
        _evaluate=partial(_evaluate, engine, problem, layout),
    )


@never_compiled
def _evaluate(engine: Engine, problem: Problem, layout: StateLayout, t: Any) -> Any:
    if _torch.are_transforms_active() and not isinstance(engine, TransformedEngine):
        raise RuntimeError("To use `evaluate` under `torch.func`, make the solve under it too.")
    with solver_mode(problem.y0.device):
        times = read_saved_times("t", t, problem.span)
        states = in_full_precision(problem, engine.evaluate, times)
    one_time = not isinstance(t, list | tuple) and getattr(t, "ndim", 0) == 0
    return layout.unflatten(states[:, 0] if one_time else states)
