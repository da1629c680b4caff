"""From a user's arguments to a `Problem`, and from that to a `Solution` on a PyTorch engine."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from haltode.solvers.callback import Callback
from haltode.solvers.results import Solution
from haltode.solvers.settings import (
    Settings,
    check_count,
)
from haltode.solvers.system import System
from haltode.solving import arguments
from haltode.solving.arguments import Span
from haltode.solving.driver import Driver, Problem
from haltode.solving.path import solver_mode


def pose(
    field: Callable[..., Any],
    y0: object,
    t0: object,
    t1: object,
    event: object = None,
    jump_t: object = None,
    t_eval: object = None,
    args: object = None,
    params: Iterable[Tensor] | None = None,
    diffusion: Callable[..., Any] | None = None,
    seed: int | None = None,
    *,
    one_system: bool = False,
) -> Problem:
    """Check the arguments of `solve` that say what to solve. See `Callback`."""
    flat, layout = arguments.read_state(y0)
    data, select = arguments.read_args(args, len(flat))
    if seed is not None:
        check_count("seed", seed, least=0)
    elif diffusion is not None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    with solver_mode(flat.device):
        system = System(
            Callback("field", field, layout, one_system),
            arguments.read_events(event, layout),
            None if diffusion is None else Callback("diffusion", diffusion, layout),
            tuple(x.clone() if x.is_inference() else x for x in data),
            select,
            torch.arange(len(flat), device=flat.device),
        )
        span = Span.read(t0, t1, flat, system.events is not None)
        return Problem(
            *(system, flat, span, arguments.read_params(params)),
            None if jump_t is None else span.read_times("jump_t", jump_t),
            None if t_eval is None else span.read_saved_times("t_eval", t_eval),
            int(seed or 0),
        )


def solve_problem(problem: Problem, settings: Settings) -> Solution:
    with solver_mode(problem.y0.device):
        settings = replace(
            settings,
            engine="batched" if settings.engine == "auto" else settings.engine,
            weights=arguments.norm_weights(problem.system.field.layout, problem.y0),
        )
        return Driver(problem, settings).solve()
