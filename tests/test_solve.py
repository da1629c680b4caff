"""What `solve` does at the edges: events, spans, shapes, failures and parameters."""

import gc
import math
import weakref

import pytest
import torch
from support import TIGHT, close, grads
from torch import nn

import haltode
from haltode import SolveError, Status


def rising(t, y):
    return torch.ones_like(y)


def test_the_earliest_of_several_events_in_one_step_wins(how, tensor):
    def event(t, y):
        return torch.stack([t - 1, 1e6 * (y - 0.5)], 1)

    sol = haltode.solve(rising, tensor([0.0, -1.0]), t1=4.0, dt=2.0, event=event, **how)
    close(sol.t, [0.5, 1.0], rtol=1e-12)
    assert sol.event.tolist() == [1, 0]


@pytest.mark.parametrize("first_step", [None, 10.0])
def test_an_event_that_is_zero_at_the_start_fires_at_its_next_crossing(how, tensor, first_step):
    y0 = tensor([[0.0, 3.0], [0.0, 1.0]], True)
    sol = haltode.solve(
        lambda t, y: torch.stack([y[:, 1], torch.full_like(t, -2)], 1),
        y0,
        t1=10.0,
        dt=first_step,
        event=lambda t, y: y[:, 0],
        **how,
    )
    close(sol.t, [3.0, 1.0])
    close(grads(sol.t, y0)[0][:, 1], 1)


@pytest.mark.parametrize("level", [0.5, 0.9, 1.0], ids=["boundary", "last step", "t1"])
def test_a_crossing_at_the_edge_of_a_step_is_found(how, tensor, level):
    sol = haltode.solve(
        rising, tensor([0.0]), t1=1.0, method="rk4", dt=0.25, event=lambda t, y: t - level, **how
    )
    close(sol.t, level, rtol=1e-12)
    assert sol.status == Status.EVENT


def test_dt_max_catches_a_narrow_event(how, tensor):
    def event(t, y):
        return (y - 0.5) ** 2 - 1e-4

    close(haltode.solve(rising, tensor([0.0]), t1=1.0, event=event, dt_max=0.01, **how).t, 0.49)


def test_an_event_that_is_nan_only_past_its_root_is_found(how, tensor):
    y0 = tensor([-1.0])
    sol = haltode.solve(rising, y0, t1=9.0, dt=5.0, event=lambda t, y: (-y).log() + 1, **how)
    close(sol.t, 1 - math.exp(-1))


def test_the_field_never_sees_a_time_outside_the_span(how, tensor):
    seen = []

    def field(t, y):
        seen.append(t.detach())
        return (1 - t).sqrt() + 0 * y

    y0 = tensor([0.0], True)
    sol = haltode.solve(field, y0, t1=1.0, **how, **TIGHT)
    sol.y.sum().backward()
    close(sol.y, 2 / 3)
    assert 0 <= torch.cat(seen).min() < torch.cat(seen).max() <= 1


def test_fixed_steps_are_counted_and_the_last_is_shortened(how, tensor):
    for t1, steps in ((1.0, 10), (1.05, 11)):
        stats = haltode.solve(rising, tensor([0.0]), t1=t1, method="rk4", dt=0.1, **how).stats
        assert (stats.steps, stats.rejected, stats.evaluations) == (steps, 0, 4 * steps + 1)


def test_evaluations_count_the_calls_that_a_row_took_part_in(how, tensor):
    calls = torch.zeros(2, dtype=torch.int64)

    def field(t, y, row):
        calls[row.cpu()] += 1
        return -y * t.cos() * 9

    y0 = tensor([1.0, 2.0])
    rows = torch.arange(2, device=y0.device)
    with torch.no_grad():
        stats = haltode.solve(field, y0, t1=tensor([1.0, 9.0]), args=rows, **how).stats
    assert stats.rejected.sum() > 0
    assert stats.evaluations.tolist() == calls.tolist()


@pytest.mark.parametrize("shape", [(0, 3), (1,), (3, 2, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_states_keep_their_shape_and_type(how, device, shape, dtype):
    y0 = torch.rand(shape, dtype=dtype, device=device, requires_grad=True)
    sol = haltode.solve(lambda t, y: -y, y0, t1=2.0, event=lambda t, y: t - 1, **how)
    assert (sol.y.shape, sol.y.dtype, sol.t.shape, sol.t.dtype) == (shape, dtype, shape[:1], dtype)
    close(sol.y, y0 / math.e, rtol=1e-3)
    close(grads(sol.y, y0)[0], 1 / math.e, rtol=1e-3)


def test_the_clock_is_exact_in_float32_far_from_zero(how, device):
    y0 = torch.ones(1, device=device)
    sol = haltode.solve(lambda t, y: -y, y0, t0=1e7, t1=1e7 + 1, method="rk4", dt=0.01, **how)
    close(sol.y, 1 / math.e, rtol=1e-5)


def test_atol_may_differ_by_component(how, tensor):
    rates, atol = tensor([0.0, -10.0]), tensor([1e-6, 1e-24])
    sol = haltode.solve(lambda t, y: rates * y, tensor([[1, 1e-9]]), t1=1.0, atol=atol, **how)
    close(sol.y, [[1, 1e-9 * math.exp(-10)]], rtol=2e-3)


def test_a_tensor_made_under_autocast_is_solved_in_full_precision(how, device):
    net, y0 = nn.Linear(3, 3).to(device), torch.randn(4, 3, device=device)
    plain = haltode.solve(lambda t, y: net(y), y0, t1=1.0, **how).y
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(haltode.solve(lambda t, y: net(y), y0, t1=1.0, **how).y, plain)


FAILURES = {
    "blows up": (2.0, {}, Status.STEP_TOO_SMALL, "too small"),
    "overflows": (9.0, {"method": "rk4", "dt": 0.02}, Status.NONFINITE, "NaN or infinite"),
    "starts as NaN": (math.nan, {}, Status.NONFINITE, "NaN or infinite"),
    "leaves the domain": (0.9, {}, Status.NONFINITE, "NaN or infinite"),
    "is stiff": (-1.0, {"max_steps": 60}, Status.MAX_STEPS, "all 60 steps"),
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_failed_row_is_named_and_spoils_no_other(how, tensor, case):
    start, options, status, words = FAILURES[case]
    k, y0 = tensor(1.0, True), tensor([0.1, start], True)

    def field(t, y, start):
        slope = torch.where(start < 0, -1e5 * (y - t.cos()), k * y**2)
        return slope + 0 * torch.where(start == 0.9, 0.5 - t, 1).sqrt().detach()

    def solve(throw):
        settings = how | options | {"rtol": 1e-7, "atol": 1e-9, "throw": throw}
        return haltode.solve(field, y0, t1=1.0, args=y0.detach(), params=[k], **settings)

    with pytest.raises(SolveError, match=rf"Rows \[1\] .*{words}.*throw=False") as caught:
        solve(throw=True)
    assert caught.value.rows == [1]

    sol = solve(throw=False)
    assert sol.status.tolist() == [Status.REACHED_END, status]
    close(sol.y[0], 1 / 9)
    for got, want in zip(grads(sol.y, y0, k), ([100 / 81, 0], 1 / 81), strict=True):
        close(got, want, rtol=1e-5)
    if case in ("blows up", "leaves the domain"):
        close(sol.t[1], 0.5, rtol=1e-4)


def test_a_stopped_row_is_not_integrated_into_its_blow_up(how, tensor):
    sol = haltode.solve(
        lambda t, y: y**2, tensor([2.0, 0.1]), t1=1.0, event=lambda t, y: y - 4, **how, **TIGHT
    )
    close(sol.t, [0.25, 1.0])


def test_a_stop_without_slope_is_reported_instead_of_an_infinite_gradient(how, tensor):
    y0 = tensor([0.0, -5.0], True)

    def solve(throw):
        event = lambda t, y: (y - 0.5).sign()  # noqa: E731
        return haltode.solve(rising, y0, t1=1.0, event=event, throw=throw, **how)

    with pytest.raises(SolveError, match=r"Rows \[0\] stopped where the event has no slope"):
        solve(True).t.sum().backward()
    with pytest.warns(UserWarning, match="no gradient"):
        close(grads(solve(False).y, y0)[0], [0, 1])


def test_an_infinite_upstream_gradient_reaches_the_parameters(how, tensor):
    k = tensor(0.5, True)
    sol = haltode.solve(lambda t, y: k * y, tensor([1.0, 2.0]), t1=1.0, params=[k], **how)
    assert not grads(sol.y * tensor([1.0, math.inf]), k)[0].isfinite()


class Growth(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate, self.unused = (nn.Parameter(torch.tensor(0.5).double()) for _ in range(2))
        self.frozen = nn.Parameter(torch.tensor(2.0).double(), requires_grad=False)

    def forward(self, t, y):
        return self.frozen * self.rate * y


@pytest.mark.parametrize("wrap", ["module", "method", "lambda"])
def test_parameters_are_found_and_gradients_accumulate(how, tensor, device, wrap):
    net = Growth().to(device)
    field = {"module": net, "method": net.forward, "lambda": lambda t, y: net(t, y)}[wrap]
    for _ in range(2):
        (haltode.solve(field, tensor([1.0]), t1=1.0, **how, **TIGHT).y.sum() / 2).backward()
    close(net.rate.grad, 2 * math.e)
    assert not net.unused.grad
    assert net.frozen.grad is None


def test_a_gradient_hook_runs_once_on_the_whole_gradient(how, tensor):
    k, seen = tensor(1.0, True), []
    k.register_hook(lambda grad: seen.append(grad) or grad / 2)
    haltode.solve(lambda t, y: k * y, tensor([1.0]), t1=1.0, **how, **TIGHT).y.sum().backward()
    close(k.grad, math.e / 2)
    assert len(seen) == 1


def test_a_computed_tensor_gets_its_gradient_or_an_error(how, tensor):
    log_k = tensor(0.0, True)
    k = log_k.exp()

    def solve(*params):
        return haltode.solve(
            lambda t, y: k * y, tensor([1.0]), t1=1.0, params=params, **how, **TIGHT
        )

    close(grads(solve(k).y, log_k)[0], math.e)
    with pytest.raises(ValueError, match="Pass it in `params`"):
        solve()
    with pytest.raises(ValueError, match="counted twice"):
        solve(k, log_k)


def test_borrowed_weights_get_their_gradient(how, tensor, device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.field = Growth()

        def forward(self, y0):
            return haltode.solve(self.field, y0, t1=1.0, **how, **TIGHT).y

    rate = tensor(1.0, True)
    y = torch.func.functional_call(Model().to(device), {"field.rate": rate}, tensor([1.0]))
    close(grads(y, rate)[0], 2 * math.e**2)


def test_a_weight_changed_before_the_backward_pass_is_an_error(how, tensor, device):
    net = Growth().to(device)
    sol = haltode.solve(net, tensor([1.0]), t1=1.0, **how)
    with torch.no_grad():
        net.rate += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        sol.y.sum().backward()


def test_a_closure_that_changes_before_the_backward_pass_is_an_error(how, tensor):
    y0, total = tensor([1.0], True), 0
    for k in (1.0, 2.0):
        total = total + haltode.solve(lambda t, y: k * y, y0, t1=1.0, **how).y  # noqa: B023
    with pytest.raises(RuntimeError, match="loop variable"):
        total.sum().backward()


def test_a_field_that_is_differentiable_only_once_works_with_a_warning(how, tensor):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    k = tensor(1.0, True)
    sol = haltode.solve(lambda t, y: Square.apply(k) * y, tensor([1.0]), t1=1.0, **how, **TIGHT)
    with pytest.warns(UserWarning, match="dt_max"):
        close(grads(sol.y, k)[0], 2 * math.e)


def test_second_derivatives_are_refused(how, tensor):
    y0 = tensor([1.0], True)
    sol = haltode.solve(lambda t, y: y, y0, t1=1.0, **how)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(sol.y.sum(), y0, create_graph=True)


@pytest.mark.parametrize("backward", [False, True])
def test_a_solve_is_freed_without_the_cycle_collector(how, tensor, device, backward):
    net = Growth().to(device)
    alive = weakref.ref(net)
    gc.disable()
    try:
        sol = haltode.solve(net, tensor([1.0]), t1=1.0, event=lambda t, y: y - 2, **how)
        if backward:
            sol.t.sum().backward()
        del net, sol
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "tsit"}, "Did you mean 'tsit5'"),
        ({"adjoint": "Gaus"}, "Did you mean 'gauss'"),
        ({"engine": "fused"}, "halting blocks only"),
        ({"method": "rk4"}, "Pass their size as `dt`"),
        ({"dt": -0.1}, "`dt` must be finite and above zero"),
        ({"rtol": "1e-3"}, "`rtol` must be a number"),
        ({"atol": torch.ones(5)}, "`atol` has shape"),
        ({"max_steps": 0}, "`max_steps` must be a positive integer"),
        ({"t1": math.nan}, "`t1` must be finite"),
        ({"t1": torch.ones(4)}, "one for each of the 3 samples"),
        ({"y0": torch.ones(3, 2, dtype=torch.int64)}, "`y0` must be float32 or float64"),
        ({"y0": torch.tensor(1.0)}, r"must be \(batch, ...\)"),
        ({"args": torch.ones(2)}, "one row for each of the 3 samples"),
        ({"params": [nn.Linear(1, 1)]}, r"module.parameters\(\)"),
        ({"field": lambda t, y: y[:, :1]}, r"`field` returned shape \(3, 1\)"),
        ({"field": lambda t, y: 1.0}, "`field` must return a tensor"),
        ({"event": lambda t, y: y.sum()}, r"`event` returned shape \(\)"),
        ({"event": lambda t, y: y > 2}, "returned booleans"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(change, message):
    arguments = {"field": rising, "y0": torch.ones(3, 2), "t1": 1.0} | change
    with pytest.raises((ValueError, TypeError), match=message):
        haltode.solve(**arguments)


def test_closing_over_per_sample_data_points_to_args():
    k = torch.tensor([1.0, 2.0, 30.0])
    with pytest.raises((RuntimeError, ValueError), match="through `args`"):
        haltode.solve(lambda t, y: -k * y, torch.ones(3), t1=1.0)
