"""The discrete adjoint. Its steps are coarse here, so the continuous gradient would be far off."""

import pytest
import torch
from support.numerics import close, grads, make_block, same_gradients

import haltode

COARSE = {"dt": 0.23, "adjoint": "backprop"}


def course(method, engine, k, y0, t0, t1, times, dose_t, dose, level):
    """A field that reads t, through a dose, bounces and saved times, to a stop or to t1."""
    sol = haltode.solve(
        lambda t, y: torch.stack([y[:, 1], -k * y[:, 0].sin() - 2 + (2 * t).cos()], 1),
        y0,
        t0=t0,
        t1=t1,
        t_eval=times,
        event=[
            haltode.Impulse(dose_t, dose),
            haltode.Event(
                lambda t, y: y[:, 0] + 0.1 * t,
                direction=-1,
                reset=lambda t, y: torch.stack([y[:, 0], t / 9 - 0.8 * y[:, 1]], 1),
            ),
            lambda t, y: y[:, 0] - level,
        ],
        method=method,
        engine=engine,
        **COARSE,
    )
    assert sol.event.tolist() == [-1, 2, -1]
    assert sol.resets.count.tolist() == [1, 0, 1]
    return sol.y, sol.t, sol.ys, sol.resets.t.nan_to_num()


@pytest.fixture
def inputs(device, tensor):
    values = [
        1.3,
        [[0.5, 0.0], [1.0, 3.0], [0.8, -0.4]],
        [0.0, 0.1, -0.2],
        [1.3, 1.5, 0.94],
        [[-0.5, 0.31, 0.9, 1.2, 7.0]] * 3,
        [[0.4], [0.3], [0.07]],
        [[[0.1, 0.2]]] * 3,
        2.0,
    ]
    return [tensor(x, grad=True) for x in values]


@pytest.mark.parametrize("method", ["euler", "heun", "midpoint"])
def test_it_is_the_derivative_of_the_numbers_returned(inputs, method):
    assert torch.autograd.gradcheck(
        lambda *x: course(method, "fused", *x), inputs, atol=1e-7, rtol=1e-6
    )


def test_above_order_two_a_time_within_a_step_moves_along_the_field_as_on_batched(inputs):
    found = []
    for engine in ("fused", "batched"):
        loss = sum((x * x.detach().cos()).sum() for x in course("rk4", engine, *inputs))
        found.append(grads(loss, *inputs))
    for ours, theirs in zip(*found, strict=True):
        close(ours, theirs, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("t1", [1.0, -1.0])
def test_the_gradient_of_a_linear_step_is_that_of_its_polynomial(device, tensor, t1):
    k, y0 = tensor(-1.7, grad=True), tensor([1.0, 2.0], grad=True)
    options = {"method": "rk4", "dt": 0.25, "adjoint": "backprop", "engine": "fused"}
    z = k * t1 / 4
    exact = y0 * (1 + z + z**2 / 2 + z**3 / 6 + z**4 / 24) ** 4
    got = haltode.solve(lambda t, y: k * y, y0, t1=t1, **options).y
    for ours, theirs in zip(grads(got, k, y0), grads(exact, k, y0), strict=True):
        close(ours, theirs, rtol=1e-13)


def test_a_halting_block_has_the_derivative_of_its_numbers(device):
    block = make_block(5, (9,), timed=True, engine="fused", method="heun", **COARSE)
    block, names = block.to(device, torch.float64), [name for name, _ in block.named_parameters()]

    def run(x, *weights):
        out = torch.func.functional_call(block, dict(zip(names, weights, strict=True)), x)
        return out.readout, out.state, out.time

    x = torch.randn(3, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(run, [x, *block.parameters()], atol=1e-7, fast_mode=True)


def test_forward_mode_is_left_to_batched(device, tensor):
    def derivative(engine):
        def solve(k):
            return haltode.solve(
                lambda t, y: k * y, tensor([1.0]), t1=0.46, method="euler", engine=engine, **COARSE
            ).y

        return torch.func.jvp(solve, (tensor(2.0),), (tensor(1.0),))[1]

    close(derivative("auto"), 0.46 * 1.46)
    with pytest.raises(ValueError, match="forward mode with the gauss and quadrature adjoints"):
        derivative("fused")


@pytest.mark.parametrize("dose_times", [[0.3, 0.3], [1.0], [0.0, 0.5, 0.5]])
def test_a_row_between_segments_waits_while_the_others_step(device, tensor, dose_times):
    # Rows of different lengths reach their empty segments at different turns.
    y0, t0 = tensor([1.0] * 150, True), -torch.arange(150, dtype=torch.float64).remainder(7) / 10
    doses = haltode.Impulse(dose_times, tensor([[0.1] * len(dose_times)] * 150))
    options = {"method": "euler", "adjoint": "backprop", "engine": "fused", "dt": 0.1}
    sol = haltode.solve(lambda t, y: -y, y0, t0=t0.to(y0), t1=1.0, event=doses, **options)
    close(grads(sol.y, y0)[0], 0.9 ** (10 - 10 * t0.to(y0)), rtol=1e-12)


@pytest.mark.parametrize("threads", [1, 2])
def test_rows_that_share_their_steps_may_part_in_the_backward_pass(build, threads, monkeypatch):
    # Some rows fail, and the loss reads each of the others at another time.
    monkeypatch.setattr("haltode.solvers.fused.native.thread_count", lambda: threads)
    y0, times = torch.linspace(1, 2, 203, dtype=torch.float64), torch.tensor([0.25, 0.5, 1.0])
    y0[::29] = torch.nan
    rows = y0.requires_grad_().isfinite().nonzero()[:, 0]
    options = {"method": "euler", "dt": 0.125, "adjoint": "backprop", "engine": "fused"}
    sol = haltode.solve(lambda t, y: -y * y, y0, t1=1.0, t_eval=times, throw=False, **options)
    steps = [y0[rows]]
    for _ in range(8):
        steps.append(steps[-1] - steps[-1] ** 2 / 8)
    exact = torch.stack([steps[2], steps[4], steps[8]], 1)
    for read in (rows % 3, rows // 16 % 3, 0 * rows + 2):
        got, want = (x.gather(1, read[:, None]) for x in (sol.ys[rows], exact))
        close(grads(got, y0)[0], grads(want, y0)[0], rtol=1e-12)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_eulers_steps_through_a_net_have_the_gradient_of_a_loop(compile):
    net = torch.nn.Sequential(torch.nn.Linear(8, 20), torch.nn.Tanh(), torch.nn.Linear(20, 8))
    y = y0 = torch.randn(37, 8)
    options = {"method": "euler", "dt": 0.25, "adjoint": "backprop", "engine": "fused"}
    sol = haltode.solve(lambda t, y: net(y), y0, t1=1.0, compile=compile, **options)
    for _ in range(4):
        y = y + net(y) / 4
    same_gradients(sol.y, y, *net.parameters())


@pytest.mark.parametrize("adjoint", ["backprop", "gauss"])
def test_zero_over_a_tiny_number_has_a_gradient_of_zero(adjoint):
    # The loss's gradient over this number would overflow, and then be multiplied by zero.
    tiny, zero = torch.tensor(1.2e-38, requires_grad=True), torch.zeros(1, 1)
    options = {"t1": 1.0, "adjoint": adjoint, "engine": "fused"}
    sol = haltode.solve(lambda t, y: zero * y.detach() / tiny - y, torch.ones(1, 1), **options)
    assert grads(1e4 * sol.y, tiny)[0] == 0
