"""SDEs on a fixed noise path: stops, gradients, and the fused engine against its reference."""

import math

import pytest
import torch
from support.numerics import everything, grads, make_block, rising
from torch import nn
from torch.testing import assert_close

import haltode
from haltode import Event, Impulse, Status
from haltode.solvers.fused.tracing.rules import RULES

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
each_engine = pytest.mark.parametrize("engine", ["fused", "batched", "torchsde"])
METHODS = {
    "euler": {},
    "milstein": {"method": "milstein"},
    "heun": {"calculus": "stratonovich"},
    "midpoint": {"calculus": "stratonovich", "method": "midpoint"},
    "rk4": {"calculus": "stratonovich", "method": "rk4"},
}


def leaves(device, *values):
    return [torch.tensor(v, dtype=torch.float64, device=device, requires_grad=True) for v in values]


def eventful_inputs(device):
    y0 = [[0.1, 0.4], [0.7, -0.3], [-0.5, 0.9], [0.3, 1.2]]
    times = [0.013, 0.127, -0.07, 0.2], [1.43, 0.87, 1.21, 1.9], [0.33, 0.77], [0.41], [0.55]
    return leaves(device, y0, [1.3, 0.4, 0.9], [0.3, 0.5, 0.4, 0.2], *times)


def eventful(y0, p, sigma, t0, t1, t_eval, jump_t, dose_t, *, shared=False, sign=1, **options):
    """All that a solve can have. Its rows are reset, and some stop at an event and some at t1."""

    def field(t, y, sigma):
        first = p[0] + (t * y[:, 1]).sin() / 2
        return sign * torch.stack([first, p[1] * y[:, 0] + (sign * t > jump_t)], 1)

    def diffusion(t, y, sigma):
        g = sigma[:, None] * (y * p[2] + y.flip(1) / 3 + t[:, None]).cos()
        return torch.stack([g, g.flip(1) * y / 2, p[1] * g**2], 2) if shared else g

    def reset(t, y, sigma):
        return torch.stack([y[:, 0] - 1, y[:, 1] * p[2]], 1)

    events = [
        Event(lambda t, y, sigma: y[:, 0] - p[2], 1, reset),
        Event(lambda t, y, sigma: y[:, 1] - 1.8 + t / 10, 1),
        Impulse(sign * dose_t, p[1].expand(4, 1, 2) / 4),
    ]
    times = {"t0": t0, "t1": t1, "t_eval": t_eval, "jump_t": jump_t}
    options |= {name: sign * t for name, t in times.items()}
    sol = haltode.solve(
        field, y0, diffusion=diffusion, event=events, args=sigma, dt=0.15, seed=6, **options
    )
    assert sol.resets.count.sum() > 2
    assert set(sol.status.tolist()) == {Status.EVENT, Status.REACHED_END}
    return sol


def numbers_of(sol):
    return torch.cat([sol.y.flatten(), sol.t, sol.ys.flatten(), sol.resets.t.nan_to_num().sum(1)])


def assert_finite_differences(run, inputs):
    """The gradient of a weighted sum, along a random direction in each of the inputs in turn."""
    out, step = run(*inputs), 1e-6
    weights = torch.linspace(1, 2, len(out)).to(out)
    for x, gradient in zip(inputs, grads(out * weights, *inputs), strict=True):
        direction = torch.randn_like(x)
        with torch.no_grad():
            ahead, behind = (
                run(*(x + move if other is x else other for other in inputs))
                for move in (step * direction, -step * direction)
            )
        difference = (ahead - behind) @ weights / (2 * step)
        assert_close((gradient * direction).sum(), difference, rtol=1e-6, atol=1e-7)


def assert_same_as_batched(solve, inputs, tolerance=1e-10, **options):
    found = []
    for sol in (solve(*inputs, engine="fused", **options), solve(*inputs, engine="batched")):
        numbers = numbers_of(sol)
        weights = torch.linspace(1, 2, len(numbers)).to(numbers)
        gradients = grads(numbers * weights, *inputs)
        found.append([sol.stats.steps, sol.event, sol.resets.count, numbers, *gradients])
    assert_close(*found, rtol=tolerance, atol=tolerance)


# Every method, and each kind of noise in each calculus and each direction of time.
CASES = [
    ("euler", False, 1),
    ("euler", True, -1),
    ("milstein", False, 1),
    pytest.param("milstein", False, -1, marks=slow),
    ("heun", True, 1),
    pytest.param("midpoint", False, -1, marks=slow),
    pytest.param("rk4", True, 1, marks=slow),
]


@pytest.mark.parametrize(("method", "shared", "sign"), CASES)
def test_fused_is_batched_path_by_path(device, method, shared, sign):
    def solve(*inputs, **options):
        return eventful(*inputs, shared=shared, sign=sign, **METHODS[method], **options)

    assert_same_as_batched(solve, eventful_inputs(device))


@slow
@pytest.mark.parametrize(
    ("method", "shared"), [("heun", True), pytest.param("milstein", False, marks=exhaustive)]
)
def test_a_compiled_sde_has_the_same_paths(method, shared):
    def solve(*inputs, **options):
        return eventful(*inputs, shared=shared, **METHODS[method], **options)

    assert_same_as_batched(solve, eventful_inputs("cpu"), compile=True)


@pytest.mark.parametrize("doses", [[0.3, 0.3], [1.0]])
def test_segments_of_no_length_beside_rows_that_stop_early(device, doses):
    def solve(y0, **options):
        events = [lambda t, y: y - 1.5, Impulse(doses, y0.new_full((150, len(doses)), 0.1))]
        options |= {"t1": 1.0, "dt": 0.1, "seed": 2, "event": events, "t_eval": [0.25]}
        return haltode.solve(lambda t, y: 1 - y / 9, y0, diffusion=lambda t, y: y.cos(), **options)

    assert_same_as_batched(solve, leaves(device, torch.linspace(0, 1, 150).tolist()))


def test_a_loss_may_ignore_all_that_follows_a_saved_time(device):
    def run(*inputs):
        return eventful(*inputs, engine="fused").ys[:, 0].flatten()

    assert_finite_differences(run, eventful_inputs(device))


def test_each_build_has_the_same_paths_in_float32(build):
    assert_same_as_batched(eventful, [x.float() for x in eventful_inputs("cpu")], 2e-4)


@pytest.mark.parametrize(("method", "shared", "sign"), CASES)
@pytest.mark.parametrize("engine", ["fused", pytest.param("batched", marks=exhaustive)])
def test_gradients_match_finite_differences_on_a_fixed_path(device, engine, method, shared, sign):
    def run(*inputs):
        options = {"shared": shared, "sign": sign, "engine": engine, **METHODS[method]}
        return numbers_of(eventful(*inputs, **options))

    assert_finite_differences(run, eventful_inputs(device))


@slow
@pytest.mark.parametrize(("method", "shared"), [("milstein", False), ("heun", True)])
def test_torchsdes_gradients_match_finite_differences(device, method, shared):
    def run(y0, sigma, level, t0):
        def diffusion(t, y):
            g = sigma * (y + t).cos()
            return torch.stack([g, g * y], 1) if shared else g

        event = Event(lambda t, y: y - level, 1, lambda t, y: y - 1)
        options = {"t0": t0, "t1": 0.93, "dt": 0.2, "seed": 6, "t_eval": [0.42], "event": event}
        options |= {"engine": "torchsde", **METHODS[method]}
        sol = haltode.solve(lambda t, y: 2 + y.sin(), y0, diffusion=diffusion, **options)
        assert (sol.resets.count >= 1).all()
        return numbers_of(sol)

    inputs = leaves(device, [0.0, 0.3], 0.3, 1.0, 0.1)
    assert_finite_differences(run, inputs)


@each_engine
def test_a_first_passage_has_the_gradient_of_its_closed_form(device, engine):
    # y = y₀ + μt + σW(t), where W is straight within a step. At the stop y = L, so for each
    # parameter ∂T/∂p = −(∂y/∂p − ∂L/∂p) / (μ + σẆ).
    y0, mu, sigma, level = inputs = leaves(device, [0.0, 0.3, -0.4], 1.5, 0.6, 1.0)
    options = {"t1": 4.0, "dt": 0.125, "seed": 1, "engine": engine}
    grid = torch.arange(33).to(y0) / 8
    w = haltode.solve(
        lambda t, y: 0 * y, 0 * y0.detach(), diffusion=rising, t_eval=grid, **options
    ).ys
    path = y0[:, None] + mu * grid + sigma * w
    after = (path >= level).int().argmax(1, keepdim=True)
    low, high = (path.gather(1, i)[:, 0] for i in (after - 1, after))
    exact = grid[after[:, 0] - 1] + (level - low) / (high - low) / 8

    sol = haltode.solve(
        lambda t, y: mu + 0 * y,
        y0,
        diffusion=lambda t, y: sigma + 0 * y,
        event=lambda t, y: y - level,
        **options,
    )
    assert (sol.status == Status.EVENT).all()
    assert_close(sol.t, exact, rtol=1e-12, atol=0)
    assert_close(grads(sol.t, *inputs), grads(exact, *inputs), rtol=1e-10, atol=0)


@slow
@pytest.mark.parametrize(
    ("method", "shared"), [pytest.param("milstein", False, marks=exhaustive), ("heun", True)]
)
@pytest.mark.parametrize("engine", ["fused", pytest.param("batched", marks=exhaustive)])
def test_second_derivatives_and_tangents_have_the_same_noise(device, engine, method, shared):
    def run(y0, sigma):
        def diffusion(t, y):
            g = sigma * y[0].cos(), y[1].sin() / 3
            return tuple(torch.stack([x, x**2], -1) for x in g) if shared else g

        sol = haltode.solve(
            lambda t, y: (1 + y[1].sum(1).sin() / 2, -y[1]),
            (y0[:, 0], y0[:, 1:]),
            t1=2.0,
            diffusion=diffusion,
            event=lambda t, y: y[0] - 1,
            dt=0.3,
            seed=2,
            engine="auto" if engine == "fused" else engine,
            **METHODS[method],
        )
        engines.add(sol.stats.engine)
        return torch.cat([sol.t, sol.y[1].flatten()])

    inputs, engines = leaves(device, [[0.1, 0.5, 0.2], [0.4, -0.3, 0.6]], 0.3), set()
    assert torch.autograd.gradgradcheck(run, inputs, rtol=1e-5, fast_mode=True)
    assert engines == {engine}
    forward = torch.func.jacfwd(run, 1)(*(x.detach() for x in inputs))
    assert_close(forward, torch.autograd.functional.jacobian(run, tuple(inputs))[1])


def test_milsteins_tangent_in_the_state_is_its_gradient(device):
    def run(y0):
        options = {"t1": 1.0, "dt": 0.25, "seed": 2, "method": "milstein"}
        return haltode.solve(lambda t, y: -y, y0, diffusion=lambda t, y: y.sin(), **options).y

    (y0,) = leaves(device, [0.5, 1.5])
    _, tangent = torch.func.jvp(run, (y0.detach(),), (torch.ones_like(y0),))
    assert_close(tangent, grads(run(y0), y0)[0])


def noisy_block(device, method, shared, **options):
    shape = (3, 2) if shared else (3,)
    torch.manual_seed(0)
    diffusion = nn.Sequential(nn.Linear(3, math.prod(shape)), nn.Sigmoid(), nn.Unflatten(1, shape))
    block = make_block(3, diffusion=diffusion, dt=0.07, t_max=1.15, **METHODS[method], **options)
    x = 2 * torch.randn(6, 3, dtype=torch.float64, device=device)
    return block.to(device, torch.float64), x


@pytest.mark.parametrize(
    ("method", "shared"),
    [pytest.param("euler", False, marks=exhaustive), ("milstein", False), ("heun", True)],
)
def test_a_noisy_block_runs_on_fused_with_the_gradients_of_its_reference(device, method, shared):
    reference = everything(*noisy_block(device, method, shared, engine="batched"))
    block, x = noisy_block(device, method, shared)
    assert_close(everything(block, x), reference, rtol=1e-9, atol=1e-10)
    out = block(x, seed=5)
    assert out.stats.engine == "fused"
    assert 0 < out.halted.sum() < 6
    names, weights = zip(*block.named_parameters(), strict=True)

    def run(x, *weights):
        out = torch.func.functional_call(block, dict(zip(names, weights, strict=True)), (x, 5))
        return torch.cat([out.readout.flatten(), out.time])

    assert_finite_differences(run, (x.requires_grad_(), *weights))


@each_engine
def test_an_event_that_is_zero_at_the_start_does_not_fire_there(device, engine):
    options = {"t1": 1.0, "dt": 0.1, "seed": 0, "diffusion": rising, "engine": engine}
    sol = haltode.solve(rising, torch.zeros(200, device=device), event=lambda t, y: y, **options)
    assert (sol.status == Status.EVENT).any()
    assert sol.t.min() > 0.1


@each_engine
def test_a_failed_row_spoils_no_other(device, engine):
    def run(second):
        sigma = torch.tensor(0.1, device=device, requires_grad=True)
        y0 = torch.tensor([0.1, second], device=device)
        options = {"t1": 1.0, "dt": 0.05, "seed": 0, "throw": False, "engine": engine}
        sol = haltode.solve(lambda t, y: y**2, y0, diffusion=lambda t, y: sigma * y, **options)
        return sol.status[1], sol.y[0], *grads(sol.y[0], sigma)

    (status, *got), (_, *want) = run(50.0), run(0.1)
    assert status == Status.NONFINITE
    assert got == want


@pytest.mark.parametrize("events", [[], [lambda t, y: y - 9]])
@pytest.mark.parametrize("name", ["field", "diffusion"])
def test_a_program_with_another_gradient_in_time_is_refused(monkeypatch, name, events):
    right = RULES["atanh"]
    wrong = right._replace(function=lambda x: right.function(x).detach())
    monkeypatch.setitem(RULES, "atanh", wrong)
    functions = {"field": rising, "diffusion": rising, name: lambda t, y: y * (t / 7).atanh()}
    options = {"t1": 1.0, "dt": 0.5, "event": events, "engine": "fused"}
    with pytest.raises(ValueError, match=f"`{name}` has another gradient"):
        haltode.solve(
            functions["field"], torch.ones(3), diffusion=functions["diffusion"], **options
        )


def matrix(*shape):
    return lambda t, y: y.new_ones(len(y), *shape)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calculus": "Itô"}, "calculus"),
        ({"method": "heun"}, "Set `calculus` to 'stratonovich', or choose 'euler' or 'milstein'"),
        ({"method": "euler", "calculus": "stratonovich"}, "Set `calculus` to 'ito'"),
        ({"method": "tsit5", "calculus": "stratonovich"}, "takes 'heun', 'midpoint' or 'rk4'"),
        (METHODS["rk4"] | {"engine": "torchsde"}, "has no 'rk4'"),
        ({"diffusion": None, "engine": "torchsde"}, "SDEs only"),
        ({"diffusion": matrix(4, 2)}, r"`diffusion` returned shape \(3, 4, 2\)"),
        ({"diffusion": matrix(2, 0)}, r"`diffusion` returned shape \(3, 2, 0\)"),
        ({"diffusion": matrix(2, 2, 2)}, r"`diffusion` returned shape \(3, 2, 2, 2\)"),
        *(
            ({"diffusion": matrix(2, 2), "method": "milstein", "engine": engine}, "diagonal noise")
            for engine in ("fused", "batched", "torchsde")
        ),
    ],
)
def test_bad_input_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        haltode.solve(rising, torch.ones(3, 2), t1=1.0, dt=0.5, **{"diffusion": rising} | options)


def test_the_tensors_of_a_state_must_share_their_noises():
    def diffusion(t, y):
        return y[0][:, None].expand(-1, 2), y[1]

    with pytest.raises(ValueError, match="each tensor has a last axis of M more"):
        haltode.solve(lambda t, y: y, (torch.ones(3),) * 2, t1=1.0, dt=0.5, diffusion=diffusion)
