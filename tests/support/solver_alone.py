"""A script for an environment that has only the solver's packages, and so no pytest."""

import math
import pkgutil
import pydoc
from importlib import import_module

import torch
from torch import nn
from torch.testing import assert_close

import haltode

PARTS = ("compat", "core", "frontend", "models", "sensitivity", "solvers")


def import_every_module():
    """Some load only on a GPU, or for one method."""
    for part in PARTS:
        package = import_module(f"haltode.{part}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not module.name.rpartition(".")[2].startswith("_"):  # Those are the kernels.
                import_module(module.name)


def close(found, expected):
    assert_close(found, torch.full_like(found, expected), rtol=2e-3, atol=0)


def decay(t, y):
    return -y


def solve_on_every_engine():
    choices = [{"engine": name} for name in ("fused", "batched", "torchdiffeq")]
    for options in (*choices, {"engine": "fused", "compile": True}):
        y0 = torch.full((3, 1), 2.0, requires_grad=True)
        sol = haltode.solve(decay, y0, t1=5.0, event=lambda t, y: y[:, 0] - 1, **options)
        sol.t.sum().backward()
        close(sol.t, math.log(2))
        close(y0.grad, 0.5)


def solve_the_other_kinds():
    y0, times = torch.ones(3, 1), torch.tensor([0.0, 1.0])
    ramp = haltode.Interpolant(times, times[:, None])
    close(haltode.solve(lambda t, y: ramp(t), y0, t1=1.0).y, 1.5)
    close(haltode.solve(decay, y0, t1=0.1, diffusion=lambda t, y: 0 * y, dt=0.01).y, 0.99**10)
    block = haltode.HaltingODE(nn.Linear(1, 1), lambda x: 2 + 0 * x)
    close(block(y0).time, 0.5)

    close(haltode.odeint(decay, y0, times)[-1], 1 / math.e)
    close(haltode.odeint(decay, y0, times, method="dopri8")[-1], 1 / math.e)  # torchdiffeq's own
    close(haltode.odeint_adjoint(decay, y0, times, adjoint_params=())[-1], 1 / math.e)
    stop, _ = haltode.odeint_event(decay, y0[0], times[0], event_fn=lambda t, y: y - 0.5)
    close(stop, math.log(2))


def ask_for_the_missing_parts():
    for name in ("load", "Client"):
        try:
            getattr(haltode, name)
        except haltode.HaltodeError as error:
            message = str(error)
        else:
            raise AssertionError(f"{name} was imported")
        assert message.startswith(f"`haltode.{name}` needs `"), message
        assert "`pip install .`" in message
    assert "odeint_event" in pydoc.render_doc(haltode)


import_every_module()
solve_on_every_engine()
solve_the_other_kinds()
ask_for_the_missing_parts()
