"""Many saved times in a step: right gradients, at a cost that goes with the steps."""

import pytest
import torch
from support.numerics import close, grads, relative_error

import haltode
from haltode.solvers.fused.passes import KernelPasses

pytestmark = pytest.mark.only(engine=["fused"])
continuous = pytest.mark.never(adjoint=["backprop"])
COUNT = 1000


@pytest.fixture
def evaluations(monkeypatch):
    """The most that a row took, in each backward pass."""
    seen = []
    report = staticmethod(lambda counts: seen.append(int(counts.max())))
    monkeypatch.setattr(KernelPasses, "after_backward", report)
    return seen


def options(setup):
    tolerance = 1e-7 if setup.double else 1e-5
    return setup.loose | {"rtol": tolerance, "atol": tolerance}


def same_gradients(setup, got, exact, inputs, weights):
    pairs = (grads((ys * weights).sum(), *inputs) for ys in (got, exact))
    for ours, theirs in zip(*pairs, strict=True):
        assert relative_error(ours, theirs) < 20 * options(setup)["rtol"]


def logistic(k, y0, t):
    return 1 / (1 + (1 / y0[:, None] - 1) * (-k * t).exp())


@continuous
@pytest.mark.parametrize("method", ["tsit5", "rk4"])
def test_the_backward_pass_costs_no_more_for_more_saved_times(setup, tensor, evaluations, method):
    k, y0 = tensor(1.5, grad=True), tensor([0.1, 0.4, 2.0], grad=True)
    steps = options(setup) | ({"dt": 0.02} if method == "rk4" else {})
    for count in (1, COUNT, 10 * COUNT):
        t = setup.put(torch.arange(1, count + 1) / count)
        sol = haltode.solve(
            lambda t, y: k * y * (1 - y), y0, t1=1.0, t_eval=t, method=method, **steps
        )
        same_gradients(setup, sol.ys, logistic(k, y0, t), (k, y0), 1 + t)
    alone, many, more = evaluations
    # Without saved times, one panel of `quadrature` spans eight steps.
    assert many <= (3 if setup.adjoint == "gauss" else 6) * alone
    assert more <= 1.3 * many


@continuous
@pytest.mark.only(device=["cpu"], on_host=[False])  # A GPU's kernels are chosen with the problem.
def test_evaluating_a_solution_costs_as_little(setup, tensor, evaluations):
    k, y0 = tensor(1.5, grad=True), tensor([0.1, 2.0], grad=True)
    t = setup.put(torch.linspace(0, 1, COUNT))
    sol = haltode.solve(lambda t, y: k * y * (1 - y), y0, t1=1.0, **options(setup))
    same_gradients(setup, sol.evaluate(t), logistic(k, y0, t), (k, y0), 1 + t)
    assert evaluations[0] < COUNT


def test_an_entry_that_the_field_does_not_read_is_saved_too(setup, tensor):
    k, y0 = tensor(1.5, grad=True), tensor([[1.0, 0.0], [2.0, 1.0]], grad=True)
    t = setup.put(torch.linspace(0, 1, COUNT))
    sol = haltode.solve(
        lambda t, y: torch.stack([-k * y[:, 0], k * y[:, 0].square()], 1),
        y0,
        t1=1.0,
        t_eval=t,
        **options(setup),
    )
    x = y0[:, :1] * (-k * t).exp()
    exact = torch.stack([x, y0[:, 1:] + (y0[:, :1].square() - x.square()) / 2], 2)
    for entry in tensor([[1.0, 0.0], [0.0, 1.0]]):  # Together, their gradients in k nearly cancel.
        same_gradients(setup, sol.ys, exact, (k, y0), entry * (1 + torch.randn_like(exact)))


# At θ = 0 the state stays at zero, so the forward steps know nothing of how it moves with θ.
UNFELT = {
    "oscillation": (
        lambda t, y, theta: theta * (50 * t).cos(),
        lambda t: (50 * t).sin() / 50,
    ),
    "state at rest": (
        lambda t, y, theta: torch.stack([50 * y[:, 1], theta[:, 0] - 50 * y[:, 0]], 1),
        lambda t: (1 - (50 * t).cos()) / 50,
    ),
    "switch": (
        lambda t, y, theta: theta * (t > 0.937),
        lambda t: (t - 0.937).relu(),
    ),
    "switch of the Jacobian": (
        lambda t, y, theta: theta - y * (t > 0.937),
        lambda t: torch.where(t < 0.937, t, 1 - 0.063 * (0.937 - t).exp()),
    ),
    "singular start": (
        lambda t, y, theta: torch.stack(
            [theta[:, 0] * y[:, 1].sqrt(), torch.ones_like(y[:, 1])], 1
        ),
        lambda t: t**1.5 / 1.5,
    ),
}


@continuous
@pytest.mark.parametrize("name", UNFELT)
def test_the_error_control_sees_what_the_state_does_not(setup, name):
    field, sensitivity = UNFELT[name]
    t = setup.put(torch.arange(1, COUNT + 1) / COUNT)
    signs = setup.put((-1) ** torch.arange(COUNT))
    weights = torch.stack([1 + t, signs, (50 * t + 1).sin(), torch.randn_like(t)])
    theta = torch.zeros_like(weights[:, :2], requires_grad=True)
    sol = haltode.solve(
        lambda t, y, theta: field(t.view(-1, 1), y, theta),
        torch.zeros_like(theta),
        t1=1.0,
        t_eval=t,
        args=theta,
        **options(setup),
    )
    terms = weights.double() * sensitivity(t.double())
    got = grads((sol.ys[..., 0] * weights).sum(), theta)[0][:, 0]
    size = terms.sum(1).abs().maximum(terms.norm(dim=1))
    assert ((got - terms.sum(1)).abs() / size).max() < 50 * options(setup)["rtol"]


@pytest.mark.parametrize("direction", [1, -1])
def test_each_row_has_its_own_times_around_a_reset_an_impulse_and_a_stop(
    setup, tensor, evaluations, direction
):
    k, y0 = tensor(0.8, grad=True), tensor([1.0, 1.2], grad=True)
    t0, dose = tensor([0.0, 0.1], grad=True), tensor([[0.3], [0.1]], grad=True)
    dose_t = tensor([[0.3], [0.25]], grad=True)
    t = setup.put(2.4 * torch.rand(2, COUNT) - 0.2).requires_grad_()
    sol = haltode.solve(
        lambda t, y: direction * k * y,
        y0,
        t0=direction * t0,
        t1=direction * 3.0,
        t_eval=direction * t,
        jump_t=tensor([direction * 0.5]),
        event=[
            haltode.Impulse(direction * dose_t, dose),
            haltode.Event(lambda t, y: y - 3, reset=lambda t, y: y / 4),
            lambda t, y: direction * t - 2,
        ],
        **options(setup),
    )
    start, within = t0[:, None], t.clamp(max=2).maximum(t0[:, None])
    dosed = y0[:, None] * (k * (dose_t - start)).exp() + dose
    later = dosed * (k * (within - dose_t)).exp()
    later = torch.where(later < 3, later, later / 4)
    exact = torch.where(within < dose_t, y0[:, None] * (k * (within - start)).exp(), later)

    close(sol.ys, exact, rtol=20 * options(setup)["rtol"])
    same_gradients(setup, sol.ys, exact, (k, y0, t0, dose, dose_t, t), 1 + torch.randn_like(t))
    assert all(count < COUNT for count in evaluations)


@pytest.mark.parametrize("size", [1, 3, 7, 21])
def test_a_state_of_any_size_is_saved_in_any_build(build, size):
    rates, y0 = (torch.rand(*shape, size, requires_grad=True) for shape in ((), (19, 1)))
    t, weights = torch.rand(60), torch.rand(19, 60, size)
    exact = y0 * (-rates * t[:, None]).exp()
    for adjoint in ("gauss", "backprop"):
        sol = haltode.solve(
            lambda t, y: -rates * y, y0[:, 0], t1=1.0, t_eval=t, adjoint=adjoint, engine="fused"
        )
        close(sol.ys, exact)
        pairs = (grads((ys * weights).sum(), rates, y0) for ys in (sol.ys, exact))
        for ours, theirs in zip(*pairs, strict=True):
            assert relative_error(ours, theirs) < 2e-4


@continuous
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_the_loss_changes_nothing(setup, tensor, evaluations, scale):
    k, y0 = tensor(1.5, grad=True), tensor([0.1, 2.0], grad=True)
    t = setup.put(torch.linspace(0, 1, COUNT))
    sol = haltode.solve(lambda t, y: k * y * (1 - y), y0, t1=1.0, t_eval=t, **options(setup))
    close(grads(scale * sol.ys.mean(), k)[0] / scale, grads(logistic(k, y0, t).mean(), k)[0])
    assert evaluations[0] < COUNT


@continuous
def test_a_row_that_spreads_changes_no_bit_of_one_that_does_not(setup, tensor):
    def gradient(rates):
        k = tensor(rates, grad=True)
        t = setup.put(torch.linspace(0, 1, 40))
        sol = haltode.solve(
            lambda t, y, k: (k * t).cos() * y,
            torch.ones_like(k),
            t1=1.0,
            t_eval=t,
            args=k,
            **options(setup),
        )
        return grads(sol.ys.square().sum(), k)[0]

    rates = [0.1, 60.0, 0.5]
    assert torch.equal(gradient(rates), torch.cat([gradient([rate]) for rate in rates]))
