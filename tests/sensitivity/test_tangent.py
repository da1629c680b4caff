"""Forward mode, against reverse mode and closed forms."""

import math

import pytest
import torch
from support.numerics import close, falling, float64_only, make_block, rising
from torch import nn
from torch.autograd import forward_ad

import haltode
from haltode import Event, Impulse

pytestmark = pytest.mark.forward_mode


def tangent_of(function, inputs, directions):
    with forward_ad.dual_level():
        out = function(*map(forward_ad.make_dual, inputs, directions))
        return forward_ad.unpack_dual(out).tangent


def check(function, exact, *inputs):
    """The tangent along one direction, and the gradient, against those of a formula."""
    inputs = [x.detach() for x in inputs]
    directions = [1 + torch.rand_like(x) for x in inputs]
    value, want = torch.func.jvp(exact, tuple(inputs), tuple(directions))
    scale = (1e-7 if want.dtype == torch.float64 else 5e-5) * want.abs().max().item()
    close(tangent_of(function, inputs, directions), want, atol=scale)

    weights, out = 1 + torch.rand_like(want), function(*(x.requires_grad_() for x in inputs))
    close(out, value, atol=scale)
    gradients = torch.autograd.grad(out, inputs, weights)
    along = sum((g * v).sum() for g, v in zip(gradients, directions, strict=True))
    close(along, (weights * want).sum(), atol=scale * want.numel())


def test_a_stop_moves_with_everything(setup, solve, tensor):
    def run(k, level, y0, t0, t1, saved):
        sol = solve(
            lambda t, y: -k * y, y0, t0=t0, t1=t1, event=lambda t, y: y - level, t_eval=saved
        )
        assert sol.stats.engine == setup.engine
        return torch.cat([sol.t, sol.y, sol.ys.flatten(), sol.evaluate(saved).flatten()])

    def exact(k, level, y0, t0, t1, saved):
        stop = torch.minimum(t0 + (y0 / level).log() / k, t1)
        ys = y0[:, None] * (-k * (saved.clamp(t0[:, None], stop[:, None]) - t0[:, None])).exp()
        return torch.cat([stop, y0 * (-k * (stop - t0)).exp(), ys.flatten(), ys.flatten()])

    inputs = 0.7, 1.0, [1.5, 4.0, 90.0], [0.0, 0.5, 0.0], [3.0, 3.0, 2.5], [0.2, 1.0, 2.9]
    check(run, exact, *map(tensor, inputs))


def test_bounces_and_their_times(solve, tensor):
    def run(g, e, h):
        bounce = Event(
            lambda t, y: y[:, 0], -1, lambda t, y: torch.stack([y[:, 0], -e * y[:, 1]], 1)
        )
        sol = solve(falling(g), torch.stack([h, 0 * h], 1), t1=2.3, event=bounce)
        return torch.cat([sol.resets.t, sol.y], 1)

    def exact(g, e, h):
        first = (2 * h / g).sqrt()
        second, speed = first * (1 + 2 * e), e**2 * g * first
        s = 2.3 - second
        return torch.stack([first, second, speed * s - g * s**2 / 2, speed - g * s], 1)

    check(run, exact, *map(tensor, (2.0, 0.5, [1.0, 1.1])))


@pytest.mark.parametrize("sign", [1, -1])
def test_impulses_jumps_args_and_an_interpolant(solve, tensor, sign):
    def run(k, times, doses, switch, levels):
        signal = haltode.Interpolant(tensor([-9.0, 9.0]).expand(2, 2), levels, "hold")
        return solve(
            lambda t, y, args: sign * ((sign * t > switch) * args[1](t) - args[0] * y),
            tensor([0.0, 0.0]),
            t1=sign * 2.0,
            event=Impulse(sign * times, doses, lambda t, y, dose: y + dose * t * sign),
            jump_t=sign * switch[None],
            args=(k, signal),
        ).y

    def exact(k, times, doses, switch, levels):
        given = (doses * times * (-k[:, None] * (2 - times)).exp()).sum(1)
        return given + levels[:, 0] / k * (1 - (-k * (2 - switch)).exp())

    inputs = [0.7, 0.3], [0.5, 1.5], [[1.0, 2.0], [3.0, 4.0]], 0.8, [[1.0, 0.0], [2.0, 0.0]]
    check(run, exact, *map(tensor, inputs))


def test_a_field_that_switches_on_an_event_that_changes_nothing(solve, tensor):
    def run(s):
        mark = Event(lambda t, y: t - s, reset=lambda t, y: y)
        return solve(lambda t, y: 3.0 * (t < s).to(y), tensor([0.0]), t1=2.0, event=mark).y

    check(run, lambda s: 3 * s[None], tensor(0.7))


def test_a_halting_block(setup, tensor):
    def run(x, k, c):
        out = haltode.HaltingODE(
            lambda x: -k * x, lambda x: c + 0 * x[:, 0], eps=0.1, **setup.tight
        )(x)
        return torch.cat([out.time, out.readout[:, 0]])

    def exact(x, k, c):
        decay = (-k * 0.9 / c).exp()
        return torch.cat([0.9 / c.expand(2), x[:, 0] * (c / k * (1 - decay) + 0.1 * decay)])

    check(run, exact, *map(tensor, ([[1.0], [2.0]], 0.7, 1.5)))


@pytest.mark.never(adjoint=["backprop"])  # It has no error control of its own.
@pytest.mark.parametrize("scale", [1.0, 1e-12])
def test_the_tangent_has_its_own_error_control(solve, tensor, scale):
    def run(p):
        return solve(
            lambda t, y: p * torch.stack([(20 * t).cos(), (t - 0.4).relu()], 1),
            tensor([[0.0, 0.0]]),
            t1=1.0,
        ).y

    got = tangent_of(run, [tensor(0.0)], [tensor(scale)])
    close(got / scale, [[math.sin(20) / 20, 0.18]], atol=1e-5 * (got.dtype == torch.float32))


@pytest.mark.never(adjoint=["backprop"])  # There zero times infinity is NaN, as in torch.
def test_a_derivative_that_is_singular_at_the_start(solve, tensor):
    def run(c):
        return solve(lambda t, v: 2 - c * v.square().sqrt() * v, tensor([0.0]), t1=1.0).y

    close(tangent_of(run, [tensor(0.5)], [tensor(1.0)]), 2 / math.cosh(1) ** 2 - 2 * math.tanh(1))


@pytest.mark.parametrize(
    ("method", "options"),
    [("radau5", {}), ("dopri5", {}), ("rk4", {"dt": 0.01})],
)
def test_every_kind_of_method(engine, tensor, method, options):
    options = options | {"method": method, "engine": engine, "rtol": 1e-9, "atol": 1e-10}
    fast = 1e6 if method == "radau5" else 2.0

    def run(k, y0):
        def field(t, y):
            return torch.stack([-k * y[:, 0], fast * (y[:, 0] - y[:, 1])], 1)

        return haltode.solve(field, torch.stack([y0, 0 * y0], 1), t1=1.0, **options).y[:, 1]

    check(
        run,
        lambda k, y0: y0 * fast / (fast - k) * ((-k).exp() - math.exp(-fast)),
        tensor(0.5),
        tensor([1.0, 2.0]),
    )


@float64_only
def test_nets_and_autograd_inside_the_field(setup, solve):
    net = setup.put(nn.Sequential(nn.Linear(6, 9), nn.LayerNorm(9), nn.SiLU(), nn.Linear(9, 1)))
    names, weights = zip(*((name, p.detach()) for name, p in net.named_parameters()), strict=True)

    def run(y0, *weights):
        def field(t, y):
            with torch.enable_grad():
                y = y if y.requires_grad else y.detach().requires_grad_()
                energy = torch.func.functional_call(net, dict(zip(names, weights, strict=True)), y)
                return -torch.autograd.grad(energy.sum(), y, create_graph=True)[0]

        sol = solve(field, y0, t1=0.5)
        assert sol.stats.engine == setup.engine
        return sol.y

    inputs = [setup.put(torch.randn(3, 6)), *weights]
    directions = [torch.randn_like(x) for x in inputs]
    ahead, behind = (
        run(*(x + h * v for x, v in zip(inputs, directions, strict=True))) for h in (1e-5, -1e-5)
    )
    close(tangent_of(run, inputs, directions), (ahead - behind) / 2e-5, atol=1e-5)


def test_an_sde(device, tensor):
    """With one path of the noise, y is linear in y0."""

    def run(y0):
        return haltode.solve(
            lambda t, y: -y, y0, t1=1.0, dt=0.1, diffusion=lambda t, y: y / 2, seed=0
        ).y

    y0 = tensor([1.0, 2.0])
    close(tangent_of(run, [y0], [torch.ones_like(y0)]), run(y0) / y0)


def test_a_failed_row_has_no_tangent(solve, tensor):
    def run(y0):
        return solve(lambda t, y: y**2, y0, t1=1.0, throw=False, max_steps=200).y

    close(tangent_of(run, [tensor([0.5, 2.0])], [tensor([1.0, 1.0])]), [4, 0])


def test_a_stop_without_a_slope_is_an_error_or_a_warning(solve, tensor):
    def run(y0, throw=True):
        return solve(
            rising,
            y0,
            t1=2.0,
            event=lambda t, y: y.detach() + t.detach() - 1 + 0 * y + c,
            throw=throw,
        ).t

    with forward_ad.dual_level():
        c = forward_ad.make_dual(tensor(0.0), tensor(1.0))
        with pytest.raises(haltode.SolveError, match="no slope"):
            run(tensor([0.0]))
        with pytest.warns(UserWarning, match="no slope"):
            assert forward_ad.unpack_dual(run(tensor([0.0]), False)).tangent == 0


@pytest.mark.never(adjoint=["backprop"])
def test_reverse_mode_reaches_the_result_but_not_its_tangent(setup, tensor):
    block, x = setup.put(make_block(2, **setup.loose)), tensor([[1.0, 0.0]])
    weight = block.field[0].weight
    with forward_ad.dual_level():
        out = block(forward_ad.make_dual(x, torch.ones_like(x))).readout
        value, tangent = forward_ad.unpack_dual(out)
        with pytest.raises(RuntimeError, match="first derivatives only"):
            torch.autograd.grad(out.sum(), weight, retain_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(tangent.sum(), weight, retain_graph=True)
    close(*(torch.autograd.grad(y.sum(), weight)[0] for y in (value, block(x).readout)))


def test_a_solve_that_no_tangent_reaches_is_as_ever(solve, tensor):
    k = tensor(0.5, True)
    with forward_ad.dual_level():
        y = solve(lambda t, y: -k * y, tensor([1.0]), t1=1.0).y
        assert forward_ad.unpack_dual(y).tangent is None
        close(torch.autograd.grad(y, k)[0], -math.exp(-0.5))
