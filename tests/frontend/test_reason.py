"""When `auto` passes over the fused engine, it says why, and where."""

import warnings

import numpy as np
import pytest
import torch
from support.numerics import close
from torch import nn

import haltode
from haltode.errors import SlowEngineWarning

GAINS = torch.from_numpy(np.linspace(0.5, 1, 3))


def with_an_unknown_operation(t, y):
    slope = -y
    return slope * torch.special.zeta(2 + y * y, 1)  # at fault


def with_a_value_in_python(t, y):
    slope = -y
    return slope * min(1.0, 1e9 + y.sum().item())  # at fault


def with_the_size_of_the_batch(t, y):  # at fault
    return -y * (len(y) / len(y) + 1e-30 * len(y)) + y.new_full((1,), 1e-30 * len(y))


def with_a_guard_that_fails(t, y):
    if (y < 0.5).any():  # at fault
        return -1 * y
    return -y


@pytest.mark.parametrize(
    ("field", "words"),
    [
        (with_an_unknown_operation, "`field` uses the operation `torch.special.zeta`"),
        (with_a_value_in_python, "`field` reads a value into Python, by `item`"),
        (with_the_size_of_the_batch, "depend on the size of the batch"),
        (with_a_guard_that_fails, "gone the other way"),
    ],
)
def test_it_warns_once_at_the_users_line_and_keeps_the_reason(field, words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reasons = [haltode.solve(field, torch.ones(2, 3), t1=1.0).stats.reason for _ in range(3)]
    (warning,) = caught
    with open(warning.filename) as file:
        assert file.readlines()[warning.lineno - 1].endswith("# at fault\n")
    assert warning.category is SlowEngineWarning
    assert words in reasons[0]
    assert reasons[0].endswith(f"({__file__}:{warning.lineno})")
    assert all(reason in str(warning.message) for reason in reasons)


def test_a_block_has_the_reason_too():
    class Odd(nn.Module):
        def forward(self, x):
            return torch.special.zeta(2 + x * x, 1)

    block = haltode.HaltingODE(Odd(), nn.Sequential(nn.Linear(3, 1), nn.Softplus()))
    with pytest.warns(SlowEngineWarning, match="zeta"):
        assert "zeta" in block(torch.ones(2, 3)).stats.reason


def test_a_diffusion_is_named_when_it_is_the_reason():
    options = {"t1": 1.0, "dt": 0.5, "diffusion": with_an_unknown_operation}
    with pytest.warns(SlowEngineWarning, match="`diffusion` uses the operation"):
        sol = haltode.solve(lambda t, y: -y, torch.ones(2, 3), **options)
    assert sol.stats.engine == "batched"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, None),
        ({"engine": "batched"}, None),
        (
            {"adjoint": "backsolve"},
            "it has the gauss, quadrature and backprop adjoints, not backsolve",
        ),
    ],
)
def test_what_the_user_asked_for_is_no_cause_for_a_warning(options, reason):
    assert haltode.solve(lambda t, y: -y, torch.ones(2), t1=1.0, **options).stats.reason == reason


@pytest.mark.filterwarnings("error")
def test_an_assertion_a_log_and_a_float64_constant_are_no_reason():
    log = {}

    def field(t, y):
        assert not y.isnan().any()
        log["y"] = y.detach()
        return -y * GAINS

    for _ in range(2):
        sol = haltode.solve(field, torch.ones(5, 3), t1=1.0)
        assert (sol.stats.engine, sol.stats.reason) == ("fused", None)
        close(sol.y, (-GAINS).exp().float().expand(5, 3), 1e-4)
        assert torch.equal(log["y"], sol.y)


@pytest.mark.parametrize("constant", [1e9, 1e60], ids=["digits", "range"])
def test_a_float64_that_is_needed_is_not_narrowed(constant):
    large = torch.full((1,), constant, dtype=torch.float64)

    def field(t, y):
        return large - (large + y) if constant < 1e10 else -y * large / large

    sol = haltode.solve(field, torch.ones(2), t1=1.0)
    assert "float64" in sol.stats.reason
    close(sol.y, np.exp(-1), 1e-4)
