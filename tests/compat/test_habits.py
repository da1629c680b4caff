"""Code that is written for torchdiffeq runs on the fused engine, with the same answers."""

import gc
import logging
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
import torchdiffeq
from support.numerics import close, grads, relative_error, same_gradients
from torch import nn

import haltode
from haltode.compat import pauses
from haltode.solvers.fused import engine
from haltode.solvers.fused.tracing import session, trace

TIGHT = {"rtol": 1e-8, "atol": 1e-10}
RING = torch.eye(6).roll(1, 0).to_sparse()


@pytest.fixture(autouse=True)
def in_float64_with_no_past():
    session._histories.of.clear()
    pauses._pauses.clear()
    trace._used_once.clear()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def rows(monkeypatch):
    """How many rows each solve had in the kernel. One that torchdiffeq ran adds nothing."""
    found, solve = [], engine._solve_traced

    def noting(library, problem, traced):
        result = solve(library, problem, traced)
        found.append(traced.rows.count)
        return result

    monkeypatch.setattr(engine, "_solve_traced", noting)
    return found


class Field(nn.Module):
    """Its hidden layer is as wide as the batches are long, so that shapes alone settle nothing."""

    def __init__(self, function, inputs=3, **parts):
        super().__init__()
        self.function, self.nfe = function, 0
        self.net = nn.Sequential(nn.Linear(inputs, 6), nn.Tanh(), nn.Linear(6, 3))
        for name, shape in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(shape)))

    def forward(self, t, y):
        self.nfe += 1
        return self.function(self, t, y)


def parts_of(state):
    return state if isinstance(state, tuple) else (state,)


def assert_as_torchdiffeq(field, y0, name="odeint", times=(0.0, 0.3, 1.0), rtol=2e-6, **options):
    t = torch.tensor(times, requires_grad="method" not in options)
    leaves = [x for x in (*parts_of(y0), t, *field.parameters()) if x.requires_grad]
    got = parts_of(getattr(haltode, name)(field, y0, t, **TIGHT | options))
    want = parts_of(torchdiffeq.odeint(field, y0, t, **{"rtol": 1e-10, "atol": 1e-12} | options))
    assert [x.shape for x in got] == [x.shape for x in want]
    results = []
    for parts in (got, want):
        flat = torch.cat([x.flatten() for x in parts])
        found = torch.autograd.grad(flat.sin().sum(), leaves, materialize_grads=True)
        results.append((flat.detach(), torch.cat([g.flatten() for g in found])))
    assert max(map(relative_error, *results)) < rtol


def by_elements(m, t, y):
    slope = torch.zeros(3)
    slope[0] = y[1] * m.k[0]
    slope[1:] -= y[:2] * t.cos()
    return slope


def with_a_divergence(m, t, state):
    with torch.enable_grad():
        z = state[0].requires_grad_()
        slope = m.net(z) * (m.k * t).sin()
        each = (torch.autograd.grad(slope[:, i].sum(), z, create_graph=True)[0] for i in range(3))
        return slope, -sum(g[:, i] for i, g in enumerate(each))


def along_a_spline(m, t, y):
    knots = torch.linspace(-1, 2, 4)
    piece = torch.bucketize(t.detach(), knots).sub(1).clamp(0, 2)
    bump = (t - knots[piece]) ** 3 * (knots[piece + 1] - t) ** 3
    return m.net(y) + m.table[..., piece, :] * bump


def checked(m, t, y):
    slope = m.net(y)
    assert not slope.isnan().any()
    assert slope.isfinite().all() & (y.abs().max() < 100)
    m.size = slope.norm()
    return slope


def by_items(m, t, y):
    assert -1 <= t.item() < 5
    m.size = y.norm().item()
    return m.net(torch.cat([y, torch.full((len(y), 1), 1 - t.item() ** 2)], 1))


def normalised(m, t, y):
    return m.net(F.batch_norm(y, None, None, training=True))


def written_into(m, t, y):
    matrix = m.k.clone()
    matrix[0, 1] = t
    return y @ matrix


def timed(columns):
    return lambda m, t, y: m.net(torch.cat([y, columns(t, y)], 1))


# Each function, the shapes of its state, what else it has, and the rows that are to be found.
HABITS = {
    "times t": (lambda m, t, y: m.net(y) * t, [(6, 3)], {}, 6),
    "t expanded": (timed(lambda t, y: t.expand(len(y), 1)), [(6, 3)], {"inputs": 4}, 6),
    "t filled in": (timed(lambda t, y: t * torch.ones(len(y), 1)), [(6, 3)], {"inputs": 4}, 6),
    "a gate": (lambda m, t, y: m.net(y) * (t.view(1, 1) @ m.k).tanh(), [(6, 3)], {"k": (1, 3)}, 6),
    "context": (lambda m, t, y: m.net(y + m.k.exp()), [(6, 3)], {"k": (6, 3)}, 6),
    "context, transposed": (lambda m, t, y: m.net(y) * (m.k * t).T, [(6, 3)], {"k": (3, 6)}, 6),
    "a weight like a batch": (lambda m, t, y: (y @ m.k.T).sin() @ m.k, [(6, 3)], {"k": (6, 3)}, 6),
    "a spline": (along_a_spline, [(6, 3)], {"table": (6, 3, 3)}, 6),
    "two batch axes": (lambda m, t, y: m.net(y) * m.k, [(2, 4, 3)], {"k": (2, 4, 1)}, 8),
    "one of two axes": (lambda m, t, y: m.net(y.flip(1)), [(2, 4, 3)], {}, 2),
    "the batch last": (lambda m, t, y: torch.stack([y[1] * m.k, -y[0]]), [(2, 5)], {"k": 5}, 5),
    "a batch of numbers": (lambda m, t, y: m.k * (y + t).sin(), [(5,)], {"k": ()}, 5),
    "a single number": (lambda m, t, y: m.k * y.cos(), [()], {"k": ()}, 1),
    "no batch": (by_elements, [(3,)], {"k": 2}, 1),
    "a mean of the batch": (lambda m, t, y: m.net(y - y.mean(0)), [(6, 3)], {}, 1),
    "a graph": (lambda m, t, y: m.net(m.k @ y), [(6, 3)], {"k": (6, 6)}, 1),
    "a sparse graph": (lambda m, t, y: m.net(torch.sparse.mm(RING.to(y), y)), [(6, 3)], {}, 1),
    "batch statistics": (normalised, [(6, 3)], {}, 1),
    "a weight written into": (written_into, [(6, 3)], {"k": (3, 3)}, 6),
    "the size of the batch": (lambda m, t, y: m.net(y) / len(y), [(6, 3)], {}, 6),
    "a flow": (with_a_divergence, [(6, 3), (6,)], {"k": 3}, 6),
    "a total": (lambda m, t, y: (m.net(y[0]), y[0].square().sum()), [(6, 3), ()], {}, 1),
    "assertions and a log": (checked, [(6, 3)], {}, 6),
}  # fmt: skip


@pytest.mark.parametrize("habit", HABITS)
def test_values_and_gradients(rows, habit):
    function, shapes, parts, count = HABITS[habit]
    field, y0 = Field(function, **parts), [(0.5 * torch.randn(s)).requires_grad_() for s in shapes]
    y0 = tuple(y0) if len(y0) > 1 else y0[0]
    assert_as_torchdiffeq(field, y0)
    assert_as_torchdiffeq(field, y0, "odeint_adjoint", times=(0.9, 0.5, 0.1))
    assert rows == [count, count]


@pytest.mark.parametrize("options", [None, {"step_size": 0.023}], ids=["on t", "step_size"])
@pytest.mark.parametrize("method", ["euler", "heun2", "midpoint", "rk4"])
def test_fixed_steps_give_the_same_numbers_and_the_same_count(rows, method, options):
    field, y0 = Field(lambda m, t, y: m.net(y) * t.cos()), torch.randn(4, 3, requires_grad=True)
    t, counts = torch.linspace(1, 0, 20) ** 2, []
    assert_as_torchdiffeq(field, y0, times=t.tolist(), rtol=1e-13, method=method, options=options)
    for module in (haltode, torchdiffeq):
        field.nfe = 0
        module.odeint(field, y0, t, method=method, options=options).view(-1)
        counts.append(field.nfe)
    assert (rows, counts[0]) == ([4, 4], counts[1])


def test_an_item_serves_in_arithmetic_in_a_comparison_and_in_a_log(rows):
    field, y0, t = Field(by_items, inputs=4), torch.randn(6, 3), torch.tensor([0.0, 1.0])
    # torchdiffeq's backprop differentiates its first step's length, which `item` leaves lopsided.
    want = torchdiffeq.odeint_adjoint(field, y0, t, rtol=1e-10, atol=1e-12)
    ys = haltode.odeint(field, y0, t, **TIGHT)
    assert (rows, field.size) == ([6], pytest.approx(ys[1].norm().item()))
    assert type(field.size) is float
    same_gradients(ys, want, field.net[0].weight)


def test_second_derivatives(rows):
    field, y0 = Field(lambda m, t, y: m.net(y + m.k) * t, k=(4, 3)), torch.randn(4, 3)
    found = []
    for module in (haltode, torchdiffeq):
        ys = module.odeint(field, y0, torch.tensor([0.0, 0.5, 1.0]), **TIGHT)
        (first,) = torch.autograd.grad(ys.square().sum(), field.k, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), field.net[0].weight)[0])
    assert rows == [4]
    assert relative_error(*found) < 1e-6


@pytest.mark.parametrize("size", [0, 1e-10])
def test_a_row_at_rest_has_the_gradient_that_the_others_steps_give_it(rows, size):
    turn = torch.tensor([[0.0, 10.0], [-10.0, 0.0]])
    y0 = torch.tensor([[1.0, 0.0], [size, 0.0]], requires_grad=True)
    ys = haltode.odeint(lambda t, y: y @ turn, y0, torch.tensor([0.0, 2.0]))
    close(grads(ys[1, 1, 0], y0)[0][1], torch.matrix_exp(2 * turn)[:, 0], 1e-5)
    assert rows == [2]


def test_an_event_stops_the_whole_system(rows):
    k, y0 = torch.tensor(0.7, requires_grad=True), torch.tensor([4.0, 2.0, 3.0])
    t, ys = haltode.odeint_event(
        lambda t, y: -k * y, y0, torch.tensor(0.0), event_fn=lambda t, y: y - 1
    )
    same_gradients(t, math.log(2) / k, k)
    close(ys[1], y0 / 2)
    assert rows == [1]


def test_the_adjoint_gives_gradients_only_through_its_parameters(rows):
    rate, outside = torch.tensor(-0.5, requires_grad=True), torch.ones(3, requires_grad=True)
    context = 2 * outside
    call = lambda t, y: -rate.exp() * y * context, torch.ones(3), torch.tensor([0.0, 1.0])
    haltode.odeint_adjoint(*call, adjoint_params=[rate])[1].sum().backward()
    close(rate.grad, -6 * rate.exp() * (-2 * rate.exp()).exp())
    assert (outside.grad, rows) == (None, [3])


def test_a_counter_gains_in_both_passes_of_the_adjoint(rows):
    field, counts = Field(lambda m, t, y: m.net(y)), []
    ys = haltode.odeint_adjoint(field, torch.randn(4, 3), torch.tensor([0.0, 1.0]))
    counts.append(field.nfe)
    field.nfe = 0
    ys.sum().backward()
    assert rows == [4]
    assert counts[0] % 6 == 2  # two to start with, and six for each attempt
    assert field.nfe >= counts[0]


def test_a_kept_tensor_is_that_of_the_end_and_has_its_gradient(rows):
    field = Field(checked)
    for _ in range(2):
        ys = haltode.odeint(field, torch.randn(4, 3), torch.tensor([0.0, 1.0]))
        same_gradients(field.size, field.net(ys[-1]).norm(), field.net[0].weight)
    assert rows == [4, 4]


def test_a_kept_tensor_does_not_hold_the_solves_before_it(rows):
    field, earlier = Field(checked), []
    for _ in range(6):
        field.size = haltode.odeint(field, torch.randn(4, 3), torch.tensor([0.0, 1.0])).sum()
        earlier.append(weakref.ref(field.size))
    gc.collect()
    assert len(rows) == 6
    assert not any(kept() is not None for kept in earlier[:-2])


def test_what_another_thread_sets_during_a_failed_attempt_stays(monkeypatch):
    field, solve = Field(lambda m, t, y: y * (t - 0.5).log()), engine._solve_traced

    def interrupted(*arguments):
        field.should_stop = True
        return solve(*arguments)

    monkeypatch.setattr(engine, "_solve_traced", interrupted)
    haltode.odeint(field, torch.randn(4, 3), torch.linspace(0, 0.1, 9), method="rk4")
    assert (field.should_stop, field.nfe) == (True, 32)


def test_a_variable_that_is_set_on_a_later_branch_is_set_only_when_due():
    def phased(m, t, y):
        if t > 1:
            m.notes["is late"] = True
        return -y

    field = Field(phased)
    for t1 in (0.5, 0.5, 2, 0.5, 2, 0.5, 0.5, 2):
        field.notes = {}
        haltode.odeint(field, torch.ones(3), torch.linspace(0, t1, 9), method="rk4")
        assert bool(field.notes) == (t1 > 1)


def test_noise_that_is_drawn_once_for_a_solve_is_torchdiffeqs(rows):
    def noisy(m, t, y):
        if m.noise is None:
            m.noise = torch.randn_like(y)
        return m.net(y) * m.noise

    field, y0, found = Field(noisy), torch.randn(4, 3), []
    for module in (haltode, haltode, torchdiffeq):
        field.noise = None
        torch.manual_seed(1)
        found.append(module.odeint(field, y0, torch.tensor([0.0, 1.0]), **TIGHT) + torch.rand(()))
    assert rows == [4, 4]
    assert max(relative_error(x, found[-1]) for x in found) < 1e-7


def test_a_fork_on_time_is_learnt_from_the_first_solve(rows):
    def switched(m, t, y):
        if t <= 0.4:
            return m.net(y)
        return m.net(y * (t - 0.4).sqrt() * m.k) / (t - 0.3) if t < 0.8 else -y

    field, y0 = Field(switched, k=3), torch.randn(4, 3, requires_grad=True)
    options = {"method": "dopri5", "options": {"jump_t": torch.tensor([0.4, 0.8])}}
    for name in ("odeint", "odeint", "odeint_adjoint"):
        assert_as_torchdiffeq(field, y0, name, rtol=1e-5, **options)
    assert rows == [4, 4]


def test_so_is_one_on_the_state(rows):
    def field(t, y):
        return -y if y[0] > 1 else -torch.ones_like(y)

    for _ in range(2):
        ys = haltode.odeint(field, torch.tensor([math.e]), torch.tensor([0.0, 1.5]), **TIGHT)
        close(ys[1], 0.5, 1e-5)  # The field has a kink.
    assert rows == [1]


def test_an_assertion_still_fails_and_a_message_is_printed_only_when_due(rows, capsys):
    def field(t, y):
        assert (y < 100).all(), "too large"
        if y.max() > 10:
            print("large")
        return y

    def printed(t1):
        haltode.odeint(field, torch.ones(3), torch.tensor([0.0, t1]))
        return bool(capsys.readouterr().out)

    assert (printed(1), rows) == (False, [3])
    with pytest.raises(AssertionError, match="too large"):
        printed(5)
    assert [printed(t1) for t1 in (3, 3, 3, 1, 1, 1, 1, 1, 1)] == [1, 1, 1, 0, 0, 0, 0, 0, 0]


def with_a_total(m, t, y):
    m.total = m.total + y.square().sum()
    return m.net(y)


def with_a_warm_start(m, t, y):
    m.total = (m.total + y.detach()).tanh()
    return m.net(y) + 1e-4 * m.total


def with_a_list(m, t, y):
    m.times.append(t)
    return m.net(y)


HANDED_ON = {
    "a float of t": (lambda m, t, y: m.net(y) * math.sin(t), "reads a value into Python"),
    "noise": (lambda m, t, y: m.net(y) + 1e-6 * torch.randn_like(y), "random numbers"),
    "dropout": (lambda m, t, y: F.dropout(m.net(y), 1e-9), "Dropout"),
    "batch norm": (lambda m, t, y: m.norm(m.net(y)), "batch_norm"),
    "a total": (with_a_total, "keep a tensor"),
    "a warm start": (with_a_warm_start, "keep a tensor"),
    "a list": (with_a_list, "record of its calls"),
    "large products": (lambda m, t, y: (y.repeat(1, 300) @ m.k)[:, :3], "large products"),
    "a blow-up": (lambda m, t, y: y * (t - 0.5).log(), "failed"),
}  # fmt: skip


@pytest.mark.parametrize("habit", HANDED_ON)
def test_torchdiffeq_finds_no_sign_of_the_attempt(rows, caplog, habit):
    (function, reason), found = HANDED_ON[habit], []
    for module in (haltode, torchdiffeq):
        torch.manual_seed(0)
        field = Field(function, k=(900, 500))
        field.norm, field.total, field.times = nn.BatchNorm1d(3), torch.tensor(0.0), []
        with caplog.at_level(logging.INFO, "haltode"):
            ys = module.odeint(field, torch.randn(4, 3), torch.linspace(0, 0.1, 9), method="rk4")
        counts = field.nfe, len(field.times)
        found.append((ys, field.total, torch.rand(2), field.norm.state_dict(), counts))
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)
    assert not rows
    assert reason in caplog.text


def test_a_function_that_is_always_refused_is_traced_ever_more_rarely(monkeypatch):
    traces = []
    monkeypatch.setattr(engine, "trace", lambda problem: traces.append(1) or trace.trace(problem))
    for _ in range(40):
        t = torch.tensor([0.0, 1e-3])
        haltode.odeint(lambda t, y: y * float(t), torch.ones(2), t, rtol=1e-2, atol=1e-2)
    assert len(traces) <= 7


def test_programs_are_not_built_for_sizes_that_never_come_again(rows):
    field, t = Field(lambda m, t, y: m.net(y)), torch.tensor([0.0, 0.1])
    for size in range(2, 20):
        haltode.odeint(field, torch.randn(size, 3), t, rtol=1e-2, atol=1e-2)
    assert rows == list(range(2, 10))


def test_a_slope_that_is_infinite_at_the_start_spoils_only_what_it_does_in_autograd(rows):
    k, t = torch.tensor(1.0, requires_grad=True), torch.linspace(0, 1, 9)
    found = [
        grads(module.odeint(lambda t, y: y.sqrt() + k, torch.zeros(2), t, method="rk4"), k)[0]
        for module in (haltode, torchdiffeq)
    ]
    assert rows == [2]
    close(*found)
