"""Rows that fail, and arguments that are wrong."""

import math

import pytest
import torch
from support.numerics import close, grads, rising
from torch import nn

import haltode
from haltode import Adjoint, Event, Interpolant, SolveError, Status

FAILURES = {
    "blows up": (2.0, {}, Status.STEP_TOO_SMALL, "too small"),
    "overflows": (9.0, {"method": "rk4", "dt": 0.02}, Status.NONFINITE, "NaN or infinite"),
    "starts as NaN": (math.nan, {}, Status.NONFINITE, "NaN or infinite"),
    "leaves the domain": (0.9, {}, Status.NONFINITE, "NaN or infinite"),
    "is stiff": (-1.0, {"max_steps": 60}, Status.MAX_STEPS, "all 60 steps"),
}


def failing(solve, tensor, case, throw):
    start, options, *_ = FAILURES[case]
    k, y0 = tensor(1.0, True), tensor([0.1, start], True)

    def field(t, y, start):
        slope = torch.where(start < 0, -1e5 * (y - t.cos()), k * y**2)
        return slope + 0 * torch.where(start == 0.9, 0.5 - t, 1).sqrt().detach()

    settings = {"rtol": 1e-6, "atol": 1e-8, "t_eval": [0.25, 0.75], "throw": throw} | options
    return solve(field, y0, t1=1.0, args=y0.detach(), **settings), y0, k


@pytest.mark.parametrize("case", FAILURES)
def test_a_failed_row_spoils_no_other(solve, tensor, case):
    sol, y0, k = failing(solve, tensor, case, throw=False)
    assert sol.status.tolist() == [Status.REACHED_END, FAILURES[case][2]]
    close(sol.y[0], 1 / 9, rtol=1e-5)
    close(sol.ys[0], [1 / 9.75, 1 / 9.25], rtol=1e-5)
    total = sol.y.sum() + sol.ys[1].sum() + sol.t[1]
    for got, want in zip(grads(total, y0, k), ([100 / 81, 0], 1 / 81), strict=True):
        close(got, want, rtol=1e-4)
    if case in ("blows up", "leaves the domain"):
        close(sol.t[1], 0.5, rtol=1e-4)
        assert sol.ys[1, 1] == sol.y[1]


@pytest.mark.only(adjoint=["gauss"])
@pytest.mark.parametrize("case", FAILURES)
def test_a_failed_row_is_named(solve, tensor, case):
    with pytest.raises(
        SolveError, match=rf"Rows \[1\] .*{FAILURES[case][3]}.*throw=False"
    ) as caught:
        failing(solve, tensor, case, throw=True)
    assert caught.value.rows == [1]
    assert ("stiff" in str(caught.value)) == (case == "is stiff")


@pytest.mark.only(dtype=[torch.float64])
def test_the_row_beside_a_blow_up_is_right_to_six_digits(solve, tensor):
    y0 = tensor([0.1, 2.0], True)
    sol = solve(lambda t, y: y**2, y0, t1=1.0, throw=False, rtol=1e-8, max_steps=150)
    assert sol.status[1] > Status.EVENT
    close(sol.t, [1, 0.5], rtol=1e-3)
    close(sol.y[0], 1 / 9)
    close(grads(sol.y, y0)[0], [100 / 81, 0])


def test_the_steps_are_counted_across_jumps(solve, tensor):
    options = {"method": "euler", "dt": 0.125, "jump_t": [0.5], "max_steps": 6, "throw": False}
    sol = solve(rising, tensor([0.0], True), t1=1.0, **options)
    assert (sol.status, sol.stats.steps, sol.t) == (Status.MAX_STEPS, 6, 0.75)


def test_an_event_that_never_fires_in_an_infinite_span_is_reported(solve, tensor):
    with pytest.raises(SolveError, match=r"Rows \[1\] have an infinite `t1`, and no event fired"):
        solve(rising, tensor([-1.0, 1.0]), t1=math.inf, event=lambda t, y: y, max_steps=300)


@pytest.mark.never(adjoint=["backprop"])
def test_a_row_whose_backward_pass_fails_is_named_by_its_place_in_the_batch(solve, tensor):
    # √|y| has no derivative at zero, where row 2 stays. Row 0 is not in the second leg.
    y0, t1 = tensor([1.0, 4.0, 0.0], True), tensor([0.5, 2.0, 2.0])

    def gradient(throw):
        sol = solve(lambda t, y: y.sqrt(), y0, t1=t1, jump_t=[1.0], throw=throw)
        return grads(sol.y, y0)[0]

    with pytest.raises(SolveError, match=r"Rows \[2\] .* in the backward pass"):
        gradient(True)
    with pytest.warns(UserWarning, match=r"no gradient. Rows \[2\]"):
        close(gradient(False), [1.25, 1.5, 0])


@pytest.mark.parametrize("output", ["y", "ys"])
def test_an_infinite_upstream_gradient_reaches_the_parameters(solve, tensor, output):
    k = tensor(0.5, True)
    sol = solve(lambda t, y: k * y, tensor([1.0, 2.0]), t1=1.0, t_eval=[0.5])
    assert not grads(getattr(sol, output).flatten() * tensor([1.0, math.inf]), k)[0].isfinite()


NOISY = {"diffusion": rising, "dt": 0.1}
PAIR = (torch.ones(3), torch.ones(3, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "tsit"}, "Did you mean 'tsit5'"),
        ({"adjoint": "Gaus"}, "Did you mean 'gauss'"),
        ({"engine": "fused", "adjoint": "backsolve"}, "fused engine cannot run this solve"),
        ({"method": "rk4"}, "Pass their size as `dt`"),
        ({"method": "radau5", "engine": "torchdiffeq"}, "explicit methods for ODEs only"),
        ({"method": "radau5", "adjoint": "backsolve"}, "takes the 'gauss'"),
        ({"method": "milstein", "dt": 0.1}, "is for SDEs"),
        ({"adjoint": Adjoint("backsolve", checkpoint_every=3)}, "has no checkpoints"),
        ({"diffusion": rising}, "Pass their size as `dt`"),
        (NOISY | {"method": "tsit5"}, "An SDE takes 'euler' or 'milstein'"),
        (NOISY | {"adjoint": "gauss"}, "An SDE takes 'backprop'"),
        (NOISY | {"engine": "torchdiffeq"}, "for ODEs only"),
        (NOISY | {"seed": -1}, "`seed` must be an integer"),
        (NOISY | {"diffusion": lambda t, y: y[:, 0]}, r"`diffusion` returned shape \(3,\)"),
        ({"dt": -0.1}, "`dt` must be finite and above zero"),
        ({"rtol": "1e-3"}, "`rtol` must be a number"),
        ({"atol": torch.ones(5)}, "`atol` has shape"),
        ({"max_steps": 0}, "`max_steps` must be a positive integer"),
        ({"max_events": 1.5}, "`max_events` must be an integer"),
        ({"t1": math.nan}, "`t1` must be finite"),
        ({"t1": math.inf}, "or infinite with an `event`"),
        ({"t1": "1"}, "`t1` must be a number or a tensor"),
        ({"t1": torch.ones(4)}, "one for each of the 3 samples"),
        ({"t_eval": [0.5, 1.5]}, "`t_eval` has the time 1.5, which is after `t1`"),
        ({"t_eval": [-0.5]}, "before `t0`"),
        ({"t_eval": torch.zeros(2, 4)}, r"or \(3, N\)"),
        ({"jump_t": [math.nan]}, "`jump_t` has NaN"),
        ({"y0": torch.ones(3, 2, dtype=torch.int64)}, "`y0` must be float32 or float64"),
        ({"y0": torch.tensor(1.0)}, r"must be \(batch, ...\)"),
        ({"y0": (torch.ones(3), torch.ones(4))}, "must agree in batch size"),
        ({"y0": PAIR, "field": lambda t, y: y[0]}, "`field` must have the structure of `y0`"),
        ({"y0": PAIR, "atol": (1e-3,)}, "`atol` must have the structure of `y0`"),
        ({"args": torch.ones(2)}, "one row for each of the 3 samples"),
        ({"args": Interpolant(torch.eye(2).sort().values, torch.ones(2, 2))}, "one row for each"),
        ({"params": [nn.Linear(1, 1)]}, r"module.parameters\(\)"),
        ({"field": lambda t, y: y[:, :1]}, r"`field` returned shape \(3, 1\)"),
        ({"field": lambda t, y: 1.0}, "`field` must return a tensor"),
        ({"event": lambda t, y: y.sum()}, r"`event` returned shape \(\)"),
        ({"event": lambda t, y: y > 2}, "returned booleans"),
        ({"event": [0.5]}, "`event` must be a function"),
        ({"event": Event(lambda t, y: t - 0.5, reset=lambda t, y: t)}, "`reset` returned shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(change, message):
    arguments = {"field": rising, "y0": torch.ones(3, 2), "t1": 1.0} | change
    with pytest.raises((ValueError, TypeError), match=message):
        haltode.solve(**arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Event(rising, direction=2), "`direction` must be"),
        (lambda: Event(rising, reset=0.5), "`reset` must be a function"),
        (lambda: Adjoint("gaus"), "Did you mean 'gauss'"),
        (lambda: Adjoint(rtol=0), "`rtol` must be finite and above zero"),
        (lambda: Adjoint(checkpoint_every=0), "`checkpoint_every` must be a positive integer"),
        (lambda: Adjoint("backprop", atol=1e-3), "no `atol` of its own"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings_objects_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_closing_over_per_sample_data_points_to_args():
    k = torch.tensor([1.0, 2.0, 30.0])
    with pytest.raises((RuntimeError, ValueError), match="through `args`"):
        haltode.solve(lambda t, y: -k * y, torch.ones(3), t1=1.0)


@pytest.mark.parametrize("part", ["field", "event"])
@pytest.mark.parametrize("y0", [[0.0, 1.0, 5.0], [2.0] * 4 + [0.0]], ids=["apart", "alike"])
def test_mixing_the_rows_is_an_error_that_names_the_rule(device, tensor, part, y0):
    functions = {"field": lambda t, y: 1 + y, part: lambda t, y: 1 + y - y.mean(0)}
    with pytest.raises(ValueError, match=r"mixes the rows.*independent"):
        haltode.solve(y0=tensor(y0), t1=1.0, **functions)


@pytest.mark.parametrize(
    "field",
    [
        lambda y: y.roll(1, 0),
        lambda y: y.softmax(0),
        lambda y: y[0] + 0 * y,
        lambda y: (y @ y.T).tanh() @ y,
    ],
    ids=["roll", "softmax", "first row", "attention"],
)
@pytest.mark.parametrize("name", ["auto", "torchdiffeq"])
def test_other_ways_to_mix_the_rows(field, name):
    with pytest.raises(ValueError, match="mixes the rows"):
        haltode.solve(
            lambda t, y: field(y), torch.randn(3, 2, requires_grad=True), t1=1.0, engine=name
        )


def test_rows_that_keep_in_step_may_mix(device, tensor):
    y0 = tensor([0.0, 2.0], True)
    sol = haltode.solve(
        lambda t, y: y - y.mean(0), y0, t1=1.0, method="rk4", dt=0.01, adjoint="backprop"
    )
    close(sol.y, [1 - math.e, 1 + math.e])


@pytest.mark.parametrize("method", ["tsit5", "radau5"])
def test_a_steep_start_is_no_blow_up(engine, tensor, method):
    """y′ = C/y gives y² = y₀² + 2Ct."""
    sol = haltode.solve(lambda t, y: 1e40 / y, tensor([1e3]), t1=2.0, method=method, engine=engine)
    close(sol.y, 2e20, rtol=1e-3)


def test_a_row_that_starts_at_its_steady_state_can_stop_at_once(engine, tensor):
    y0 = tensor([1e-4, 1.0])
    options = {"event": lambda t, y: y.abs() - 1e-3, "engine": engine, "max_steps": 99}
    with pytest.raises(haltode.SolveError, match=r"Rows \[0\].*starts beyond its event.*`t1 = t0`"):
        haltode.solve(lambda t, y: -y, y0, t1=math.inf, **options)
    sol = haltode.solve(
        lambda t, y: -y, y0, t1=torch.where(y0.abs() < 1e-3, 0, math.inf), **options
    )
    close(sol.t, [0, math.log(1e3)], rtol=1e-3)


def test_settings_that_equal_earlier_ones_are_checked_by_their_own_type():
    def solve(**options):
        return haltode.solve(lambda t, y: -y, torch.ones(1), t1=0.1, dt=0.1, **options)

    solve(max_steps=1)
    with pytest.raises(ValueError, match="`max_steps` must be a positive integer"):
        solve(max_steps=True)
    with pytest.raises(TypeError, match="`rtol` must be a number, not list"):
        solve(rtol=[1e-3])
    solve(diffusion=lambda t, y: y)
    with pytest.raises(ValueError, match="'tsit5' is for ODEs"):
        solve(diffusion=lambda t, y: y, method="tsit5")
