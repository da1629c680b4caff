"""The gradient where the field goes on to another entry of a tensor, which has the same value."""

import pytest
import torch
from support.numerics import close, grads

import haltode

PICKS = {
    "index": lambda table, i: table[i],
    "gather": lambda table, i: table.expand(len(i), -1).gather(1, i[:, None])[:, 0],
    "mask": lambda table, i: (table * (i[:, None] == torch.arange(len(table)).to(i))).sum(1),
    "matrix": lambda table, i: (i[:, None] == torch.arange(len(table)).to(i)).to(table) @ table,
    "embedding": lambda table, i: torch.nn.functional.embedding(i, table[:, None])[:, 0],
}
continuous = pytest.mark.never(adjoint=["backprop"])  # Backprop has no error control.


@continuous
@pytest.mark.parametrize("count", [2, 7, 60])
@pytest.mark.parametrize("pick", PICKS)
def test_each_entry_gets_the_time_for_which_it_is_picked(setup, tensor, pick, count):
    rates = tensor([0.1] * count, True)
    edges = tensor([4 * i / count for i in range(1, count)])
    field = lambda t, y: PICKS[pick](rates, torch.bucketize(t, edges)) * y  # noqa: E731
    sol = haltode.solve(field, tensor([1.0]), t1=4.0, **setup.loose)
    close(grads(sol.y, rates)[0], sol.y * 4 / count, rtol=1e-2)


@continuous
@pytest.mark.parametrize("own", [False, True], ids=["shared", "in args"])
def test_a_table_of_the_state_gives_each_piece_its_share(setup, tensor, own):
    knots, speeds = tensor([[0.0, 1.0, 1.5, 4.0]]), tensor([[2.0] * 4], True)
    table = haltode.Interpolant(*(x if own else x[0] for x in (knots, speeds)), "hold")
    sol = haltode.solve(lambda t, y, u: u(y), tensor([0.0]), t1=3.0, args=table, **setup.loose)
    close(grads(sol.y, speeds)[0], [[0.5, 0.25, 1.25, 1.0]], rtol=1e-2)
