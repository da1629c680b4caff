"""dop853: its orders, its gradients, and the rounding and the error control of its long steps."""

import math

import numpy as np
import pytest
import torch
from support.numerics import (
    BLOCKS,
    check_reference_block,
    close,
    float64_only,
    grads,
    same_gradients,
)
from torch.autograd import forward_ad

import haltode


def spiral(t, y, k):
    """The radius has r′ = r (1 − r²)/10, and the angle turns at the rate k."""
    growth = (1 - y.square().sum(1, keepdim=True)) / 10
    return growth * y + k[:, None] * torch.stack([-y[:, 1], y[:, 0]], 1)


def errors(setup, dt):
    """In the end state, a saved state and an event's time, and then in their gradients.

    The rows cross, and are saved, at different parts of a step. Huge tolerances hold it to `dt`.
    """
    k = setup.tensor(np.linspace(0.7, 1.3, 100), True)
    y0, saved = setup.tensor([[0.5, 0.0]] * 100), 2 / k.detach()

    def exact(t):
        radius = (1 + 3 * (-t / 5).exp()) ** -0.5
        return radius[:, None] * torch.stack([(k * t).cos(), (k * t).sin()], 1)

    options = {"method": "dop853", "dt": dt, "dt_max": dt, "rtol": 1.0, "atol": 1.0, "args": k}
    whole = setup.solve(spiral, y0, t1=4.0, t_eval=saved[:, None], **options)
    stop = setup.solve(spiral, y0, t1=4.0, event=lambda t, y, k: y[:, 0], **options).t
    pairs = [(whole.y, exact(k.new_full((100,), 4.0))), (whole.ys[:, 0], exact(saved))]
    pairs += [(stop, math.pi / 2 / k)]
    pairs += [(grads(got, k)[0], grads(want, k)[0]) for got, want in pairs]
    return np.array([(got - want).norm().item() for got, want in pairs])


@float64_only
@pytest.mark.only(engine=["fused", "batched"], adjoint=["gauss"], on_host=[False])
def test_the_step_has_order_8_and_what_reads_its_dense_output_at_least_7(setup):
    step, *others = np.log2(errors(setup, 0.4) / errors(setup, 0.2))
    print("dop853", *(f"{x:.2f}" for x in (step, *others)))
    assert step == pytest.approx(8, abs=0.2)
    assert min(others) > 7


def refilled(setup, k, y0, dose, times):
    """y′ = −ky² is dosed at t = 0.3, and reset to 8 when it has fallen to 1.

    Returns the saved states, the time of the reset and the end state; and their closed forms.
    """
    refill = haltode.Event(lambda t, y: y - 1, reset=lambda t, y: 8 * y)
    events = [refill, haltode.Impulse([0.3], dose.view(1, 1))]
    options = {"t1": 1.5, "event": events, "t_eval": times, "method": "dop853"}
    sol = setup.solve(lambda t, y: -k * y * y, y0, **options)

    dosed = 1 / (1 / y0 + 0.3 * k) + dose
    reset = 0.3 + (1 - 1 / dosed) / k
    saved = [1 / (1 / y0 + k * times[0]), 1 / (1 / dosed + k * (times[1] - 0.3))]
    exact = torch.stack([*saved, reset, 1 / (1 / 8 + k * (1.5 - reset))], 1)
    return torch.cat([sol.ys, sol.resets.t, sol.y[:, None]], 1), exact


def test_gradients_through_a_dose_a_reset_and_saved_times(setup, tensor):
    inputs = [tensor(x, True) for x in (0.7, [1.5, 2.5], 0.5, [0.2, 0.5])]
    same_gradients(*refilled(setup, *inputs), *inputs)


@pytest.mark.forward_mode
@float64_only
@pytest.mark.only(engine=["fused", "batched"], adjoint=["gauss"], on_host=[False])
def test_tangents_through_a_dose_a_reset_and_saved_times(setup, tensor):
    with forward_ad.dual_level():
        primals = map(tensor, (0.7, [1.5, 2.5], 0.5, [0.2, 0.5]))
        got, exact = refilled(setup, *(forward_ad.make_dual(x, x.cos()) for x in primals))
        close(forward_ad.unpack_dual(got).tangent, forward_ad.unpack_dual(exact).tangent)


@pytest.mark.never(adjoint=["backsolve"])  # It has no tape, and so takes a step for each time.
def test_gradients_through_a_stop_and_many_saved_times(setup, tensor):
    k, y0, times = tensor(0.7, True), tensor([2.5, 4.0], True), tensor(np.linspace(0, 0.8, 300))
    options = {"t1": 9.0, "event": lambda t, y: y - 1, "t_eval": times, "method": "dop853"}
    sol = setup.solve(lambda t, y: -k * y * y, y0, **options)
    same_gradients(sol.t, (1 - 1 / y0) / k, k, y0)
    same_gradients(sol.ys, 1 / (1 / y0[:, None] + k * times), k, y0)


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.exhaustive] * (i > 0)) for i, x in enumerate(BLOCKS)],
)
def test_reference_blocks_agree_with_scipy(setup, name):
    bound = 1e-6 if setup.double else 2e-4
    check_reference_block(name, setup.dtype, setup.device, bound, method="dop853", **setup.tight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_dense_output_loses_few_digits_to_rounding(engine, tensor, dtype):
    # Every method is exact on a straight line. In powers of θ it would be 1,000 roundings off.
    slopes, times = (tensor(np.linspace(*x)).to(dtype) for x in ((1, 2, 500), (0, 1, 21)))
    options = {"t1": 1.0, "dt": 1.0, "t_eval": times, "args": slopes, "engine": engine}
    sol = haltode.solve(lambda t, y, k: k + 0 * y, 0 * slopes, method="dop853", **options)
    assert sol.stats.steps.max() == 1
    assert (sol.ys / slopes[:, None] - times).abs().max() < 50 * torch.finfo(dtype).eps


@pytest.mark.parametrize("tolerance", [1e-4, 1e-10])
def test_no_place_of_a_kink_leaves_the_state_far_off(engine, tensor, tolerance):
    # y rises at the rate 1 up to zero, and from there y + 1/3 grows at the rate 3.
    y0 = tensor(np.linspace(-0.9, -0.1, 3000))
    options = {"t1": 1.0, "rtol": tolerance, "atol": tolerance, "engine": engine}
    sol = haltode.solve(lambda t, y: 1 + 3 * y.relu(), y0, method="dop853", **options)
    growth = (3 * (1 + y0)).exp()
    assert ((sol.y - (growth - 1) / 3) / growth).abs().max() < 15 * tolerance
