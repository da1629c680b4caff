"""`auto` builds a program only when that is worth the wait. The work is counted, not timed."""

import pytest
import torch
from torch import nn

import haltode
from haltode.solvers.fused.program.graph import Graph
from haltode.solvers.fused.tracing import budget, session

EULER = {"t1": 1.0, "method": "euler", "dt": 1.0}


@pytest.fixture(autouse=True)
def no_earlier_solves():
    session._histories.of.clear()


@pytest.fixture
def work(monkeypatch):
    """Each amount that is spent on building, up to the one that is refused."""
    amounts, spend = [], Graph.spend

    def counted(graph, amount):
        spend(graph, amount)
        amounts.append(amount)

    monkeypatch.setattr(Graph, "spend", counted)
    return amounts


def with_many_results():
    return lambda t, y: y.repeat(1, 8000).sin()[:, :8], torch.randn(2, 8)


def with_work_behind_few_results():
    points = torch.randn(600, 200)
    return lambda t, y: torch.cdist(y, points)[:, :200], torch.randn(2, 200)


def with_many_weights():
    net = nn.Sequential(nn.Linear(1500, 3000), nn.Linear(3000, 1500))
    return lambda t, y: net(y), torch.randn(2, 1500)


@pytest.mark.parametrize(
    "make", [with_many_results, with_work_behind_few_results, with_many_weights]
)
def test_a_large_program_is_not_waited_for(work, make):
    field, y0 = make()
    sol = haltode.solve(field, y0, **EULER)
    assert sol.stats.engine == "batched"
    assert sum(work) <= budget.WORK_AT_ONCE
    torch.testing.assert_close(sol.y, y0 + field(0, y0), rtol=1e-3, atol=1e-3)


def middling(size):
    """A field of its own for each size, of about twice the work that is done at once."""
    return lambda t, y: y.repeat(1, size).sin().cos().view(len(y), -1, 4).mean(1), torch.ones(2, 4)


def test_a_program_is_built_once_the_solves_on_batched_have_paid_for_it():
    problem = middling(600)
    engines = [haltode.solve(*problem, **EULER).stats.engine for _ in range(80)]
    assert (engines[0], engines[-1]) == ("batched", "fused")
    assert engines == sorted(engines)


def test_it_is_built_at_once_for_training_or_if_the_engine_is_named():
    with budget.expecting_many_solves():
        assert haltode.solve(*middling(601), **EULER).stats.engine == "fused"
    assert haltode.solve(*middling(602), engine="fused", **EULER).stats.engine == "fused"


def test_a_wide_net_is_built_when_the_rows_on_batched_would_take_as_long():
    layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.Tanh())]
    net = nn.Sequential(*layers)

    def engine(batch):
        return haltode.solve(lambda t, y: net(y), torch.randn(batch, 1024), **EULER).stats.engine

    assert [engine(2), engine(128)] == ["batched", "fused"]
