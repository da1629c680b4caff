"""Halting SDEs: statistics against closed forms, and gradients on a fixed noise path."""

import math

import pytest
import torch
from support.numerics import close, grads, make_block, rising
from torch import nn

import haltode
from haltode import Event, Status

each_method = pytest.mark.parametrize("method", ["euler", "milstein"])


class Constant(nn.Module):
    def __init__(self, value, rate=False):
        super().__init__()
        self.value, self.rate = nn.Parameter(torch.tensor(value)), rate

    def forward(self, x):
        return self.value.expand(len(x)) if self.rate else self.value.expand_as(x)


def assert_mean(samples, want):
    """Within four standard errors."""
    samples = samples.detach().double().flatten()
    error = samples.std() / math.sqrt(len(samples))
    print(f"{samples.mean():.5f} ± {error:.5f}, exact {want:.5f}")
    assert abs(samples.mean() - want) < 4 * error < 0.1 * abs(want) + 0.02


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_halting_brownian_motion_has_its_statistics(device, dtype):
    sigma, c, eps = 0.7, 1.6, 0.1
    block = haltode.HaltingODE(
        Constant(0.0), Constant(c, rate=True), diffusion=Constant(sigma), eps=eps, dt=0.002
    ).to(device, dtype)
    out = block(torch.zeros(5000, 4, dtype=dtype, device=device), seed=1)

    time = (1 - eps) / c
    assert out.halted.all()
    close(out.time, time)
    assert_mean(out.state, 0)
    assert_mean(out.state**2, sigma**2 * time)
    assert_mean(out.readout**2, sigma**2 * (1 - eps**3) / (3 * c))
    assert_mean(out.state[:, 0] * out.state[:, 1], 0)
    close(grads(out.time.mean(), block.halting.value)[0], -time / c)


@each_method
def test_the_noise_is_itos_and_each_row_has_its_own_span(device, method):
    # Stratonovich's reading would have a mean 13% higher at t = 1.
    t0 = torch.tensor([0.0, 3.03], device=device).repeat(10_000)
    t1 = t0 + torch.tensor([1.0, 0.255], device=device).repeat(10_000)
    options = {"t0": t0, "t1": t1, "method": method, "dt": 0.01, "seed": 2}
    y = haltode.solve(lambda t, y: 0.2 * y, 0 * t0 + 1, diffusion=lambda t, y: y / 2, **options).y
    for rows, span in ((y[0::2], 1.0), (y[1::2], 0.255)):
        assert_mean(rows, math.exp(0.2 * span))
        assert_mean(rows**2, math.exp(0.65 * span))


def test_short_steps_at_jumps_and_at_the_end_have_their_variance(device):
    options = {"t1": 0.25, "jump_t": [0.03, 0.06], "dt": 0.1, "seed": 3, "diffusion": rising}
    sol = haltode.solve(lambda t, y: 0 * y, torch.zeros(40_000, device=device), **options)
    assert_mean(sol.y**2, 0.25)


@pytest.mark.parametrize(("method", "order"), [("euler", 0.5), ("milstein", 1.0)])
def test_a_method_has_its_strong_order(device, method, order):
    def error(dt):
        # The same seed gives the same increments, so the first solve shows W(1).
        ones = torch.ones(4000, dtype=torch.float64, device=device)
        options = {"t1": 1.0, "method": method, "dt": dt, "seed": 4}
        w = haltode.solve(lambda t, y: 0 * y, 0 * ones, diffusion=rising, **options).y
        y = haltode.solve(lambda t, y: y / 4, ones, diffusion=lambda t, y: y, **options).y
        return (y - (w - 1 / 4).exp()).abs().mean().item()

    measured = math.log(error(1 / 16) / error(1 / 256), 16)
    print(method, measured)
    assert measured == pytest.approx(order, abs=0.1)


def test_a_seed_fixes_the_noise_whatever_the_other_rows_do(device):
    def run(seed, t1=(1.0, 1.0, 1.0), **options):
        y0 = torch.zeros(3, 2, device=device)
        return haltode.solve(
            lambda t, y: -y, y0, t1=t1, diffusion=rising, dt=0.02, seed=seed, **options
        )

    state = torch.get_rng_state()
    first = run(7, t_eval=[0.5])
    assert torch.equal(torch.get_rng_state(), state)
    assert len(first.y.unique()) == 6
    assert torch.equal(run(7).y, first.y)
    assert torch.equal(run(7, (0.1, 1.0, 3.0)).y[1], first.y[1])
    assert torch.equal(run(7).evaluate([0.5]), first.ys)
    assert not torch.isin(run(8).y, first.y).any()

    unseeded = [run(None).y, run(None).y]
    torch.set_rng_state(state)
    assert torch.equal(run(None).y, unseeded[0])
    assert not torch.equal(*unseeded)


@pytest.mark.slow
@each_method
def test_a_blocks_gradients_match_finite_differences_on_a_fixed_path(device, method):
    diffusion = nn.Sequential(nn.Linear(3, 3), nn.Sigmoid())
    block = make_block(3, diffusion=diffusion, method=method, dt=0.07, t_max=1.15)
    block.to(device, torch.float64)
    x = 2 * torch.randn(6, 3, dtype=torch.float64, device=device)
    assert 0 < block(x, seed=5).halted.sum() < 6
    names, weights = zip(*block.named_parameters(), strict=True)

    def run(x, *weights):
        out = torch.func.functional_call(block, dict(zip(names, weights, strict=True)), (x, 5))
        return torch.cat([out.readout.flatten(), out.time])

    assert torch.autograd.gradcheck(run, (x.requires_grad_(), *weights), rtol=1e-5, fast_mode=True)


@pytest.mark.slow
def test_gradients_pass_through_resets_and_a_noisy_stop(device):
    def run(y0, sigma, level, t0):
        events = [Event(lambda t, y: y[0] - level, 1, lambda t, y: (y[0] - 1, y[1] + 1))]
        sol = haltode.solve(
            lambda t, y: (2 + y[0].sin(), 0 * y[1] + 0.1),
            (y0, 0 * y0),
            t0=t0,
            t1=math.inf,
            event=[*events, lambda t, y: y[1] + y[0] - 2.5],
            diffusion=lambda t, y: (sigma * y[0].cos(), 0 * y[1]),
            dt=0.05,
            seed=6,
            t_eval=[0.42],
        )
        assert (sol.resets.count >= 1).all()
        return torch.cat([sol.y[0], sol.t, sol.ys[0][:, 0]])

    values = ([0.0, 0.3], 0.3, 1.0, 0.1)
    inputs = [
        torch.tensor(v, dtype=torch.float64, device=device, requires_grad=True) for v in values
    ]
    assert torch.autograd.gradcheck(run, inputs, rtol=1e-5)


def test_an_event_that_is_zero_at_the_start_does_not_fire_there(device):
    options = {"t1": 1.0, "dt": 0.1, "seed": 0, "diffusion": rising, "event": lambda t, y: y}
    sol = haltode.solve(rising, torch.zeros(200, device=device), **options)
    assert (sol.status == Status.EVENT).any()
    assert sol.t.min() > 0.1


def test_a_failed_row_spoils_no_other(device):
    def run(second):
        sigma = torch.tensor(0.1, device=device, requires_grad=True)
        y0 = torch.tensor([0.1, second], device=device)
        options = {"t1": 1.0, "dt": 0.02, "seed": 0, "throw": False}
        sol = haltode.solve(lambda t, y: y**2, y0, diffusion=lambda t, y: sigma * y, **options)
        return sol.status[1], sol.y[0], *grads(sol.y[0], sigma)

    (status, *got), (_, *want) = run(50.0), run(0.1)
    assert status == Status.NONFINITE
    assert got == want
