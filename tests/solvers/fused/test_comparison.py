"""A program that is not the user's model is caught, and costs only speed."""

import math

import pytest
import torch
from support.numerics import close, grads
from torch import nn

import haltode
from haltode.solvers.fused import comparison
from haltode.solvers.fused.tracing import session, trace
from haltode.solvers.fused.tracing.rules import RULES

TIGHT = {"rtol": 1e-8, "atol": 1e-10}


@pytest.fixture
def break_tanh(monkeypatch):
    """Puts a faulty rule in the place of tanh's, and keeps its programs from other tests."""
    monkeypatch.setattr(session, "_histories", type(session._histories)())
    trace._replay.cache_clear()
    right = RULES["tanh"]

    def install(spoil):
        wrong = right._replace(function=lambda x: spoil(x, right.function(x)))
        monkeypatch.setitem(RULES, "tanh", wrong)

    yield install
    trace._replay.cache_clear()


FAULTS = {
    "in the value": (lambda x, out: out * 1.001, "value"),
    "in the gradient": (lambda x, out: out.detach(), "gradient"),
    "only at the stop": (lambda x, out: out + (x > 1.5) * 0.01, "value"),
    "only at the start": (lambda x, out: out + (x < 0.6) * 0.01, "value"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_rule_in_the_field(break_tanh, fault):
    spoil, what = FAULTS[fault]
    break_tanh(spoil)
    k = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    y0 = torch.tensor([0.5, 0.55], dtype=torch.float64)

    def solve(**options):
        return haltode.solve(lambda t, y: k * y.tanh(), y0, t1=1.0, **TIGHT, **options)

    exact = (y0.sinh() * k.exp()).asinh()
    for _ in range(2):  # The second time the refusal is remembered.
        sol = solve()
        assert sol.stats.engine == "batched"
        close(sol.y, exact)
        close(grads(sol.y, k)[0], grads(exact, k)[0])
    with pytest.raises(ValueError, match=f"`field` has another {what} on real rows"):
        solve(engine="fused")


@pytest.mark.parametrize("name", ["event", "reset", "apply"])
def test_a_faulty_rule_in_another_function(break_tanh, name):
    break_tanh(lambda x, out: out * 1.01)
    event = {
        "event": lambda t, y: y.tanh() - 0.5,
        "reset": haltode.Event(lambda t, y: y - 0.9, reset=lambda t, y: y.tanh() - 1),
        "apply": haltode.Impulse([0.5], torch.ones(1, 1), lambda t, y, dose: y + dose.tanh()),
    }[name]
    with pytest.raises(ValueError, match=f"`{name}` has another value"):
        haltode.solve(lambda t, y: 1 + 0 * y, torch.zeros(3), t1=1.0, event=event, engine="fused")


def test_a_fault_that_a_weight_of_zero_hides_is_caught_by_a_later_check(break_tanh):
    break_tanh(lambda x, out: out * 1.01)
    weight = torch.tensor(0.0)

    def engine():
        return haltode.solve(lambda t, y: weight * y.tanh(), torch.ones(2), t1=1.0).stats.engine

    assert engine() == "fused"
    weight += 1
    assert [engine() for _ in range(9)][-2:] == ["batched", "batched"]


def test_the_check_sets_off_no_hook_and_leaves_no_gradient():
    layer, seen = nn.Linear(3, 3), []
    layer.weight.register_hook(seen.append)
    y0 = torch.randn(4, 3, requires_grad=True)
    sol = haltode.solve(lambda t, y: layer(y).sin(), y0, t1=1.0, engine="fused")
    assert (seen, layer.weight.grad, y0.grad) == ([], None, None)
    sol.y.sum().backward()
    assert len(seen) == 1


def test_a_state_on_a_switch_raises_no_alarm():
    # At the stop, the last bit of y decides which side of the switch each of the two computes.
    y0 = torch.linspace(0.1, 0.9, 11)
    sol = haltode.solve(
        lambda t, y: torch.where(y.exp() > math.e, -5.0, 1.0),
        y0,
        t1=2.0,
        event=lambda t, y: y - 1,
        rtol=1e-6,
        engine="fused",
    )
    close(sol.t, 1 - y0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_torchscript_writes_in_place_counts():
    squash = torch.jit.script(nn.Hardtanh(inplace=True))

    def field(t, y):
        slope = 3 * y
        squash(slope)
        return slope

    close(haltode.solve(field, torch.ones(2), t1=2.0).y, 3)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_torchscript_reduces_from_one_row_follows_the_state():
    total = torch.jit.trace(lambda y: y.sum(), torch.ones(1, 2))
    sol = haltode.solve(lambda t, y: -y * total(y), torch.ones(1, 2), t1=2.0, rtol=1e-6)
    close(sol.y, 1 / 5)


def test_a_net_that_is_made_a_field_for_each_solve_is_not_checked_anew(monkeypatch):
    checks, compare = [], comparison._compare
    monkeypatch.setattr(comparison, "_compare", lambda *args: checks.append(compare(*args)))
    net, y0 = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 3)), torch.randn(20, 3)
    for field in [haltode.as_field(net) for _ in range(6)]:
        haltode.solve(field, y0, t1=1.0, engine="fused")
    assert len(checks) <= 2
