"""The rules that only a scalar t or a state without a batch can reach, against torchdiffeq.

The check of new programs is off, so that a right value is the tracer's own doing.
"""

import pytest
import torch
import torch.nn.functional as F
import torchdiffeq

import haltode
from haltode.solvers.fused import engine

pytestmark = [
    pytest.mark.usefixtures("unchecked"),
    pytest.mark.filterwarnings("ignore:Converting a tensor"),
]
_random = torch.Generator().manual_seed(0)
# The coefficients of a path for each of five rows, and a signal that they share.
PATHS, SIGNAL = DATA = [
    torch.randn(shape, generator=_random, dtype=torch.float64).requires_grad_()
    for shape in ((5, 300, 8), (300,))
]
KNOTS = torch.linspace(0, 1, 300).double()


def controlled(t, y):
    """As a neural CDE reads its spline."""
    index = (torch.bucketize(t.detach(), KNOTS) - 1).clamp(0, 298)
    values, slopes = PATHS[..., :4], PATHS[..., 4:]
    return y * (values[..., index, :] + slopes[:, index] * (t - KNOTS[index])) + SIGNAL[-index]


def without_a_batch(t, y):
    square = y.view(2, 2)
    rest = torch.block_diag(square, square.T) @ y + y[y.argmax()] + y.median()
    rest = rest * square.trace() + y.dot(y.sin()) + F.pdist(y[:, None])[:4]
    return (rest / 10 + torch._is_any_true(y > 0)).sin()


def attention(y):
    return F.scaled_dot_product_attention(*[y.view(-1, 1, 2, 2)] * 3).view(y.shape)


def cut_at_the_time(t, y):
    out = y.clone()
    out[:, : (3 * t).long()] = 0
    return out


# Each field, and the shape of its state.
TRACED = {
    "an index of the time": (controlled, (5, 4)),
    "the time as a number": (lambda t, y: y * torch.full((len(y), 1), t.detach()), (5, 4)),
    "a tensor of a list": (lambda t, y: torch.tensor([y[1] * t, 2]) + y.new([1, -y[0]]), (2,)),
    "a result that is only for the backward pass": (
        lambda t, y: torch.func.vjp(attention, y)[0],
        (5, 4),
    ),
    "no batch": (without_a_batch, (4,)),
}
# torch would read these indices without a call that shows it.
OTHERS = {
    "a slice that ends at the time": (cut_at_the_time, (5, 4)),
    "a list of indices": (lambda t, y: y[[y.argmax(), y.argmin()],], (2,)),
}


@pytest.mark.parametrize("name", TRACED | OTHERS)
def test_the_values_and_the_gradients_are_torchdiffeqs(name, monkeypatch):
    field, shape = (TRACED | OTHERS)[name]
    y0 = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    times = torch.tensor([0.0, 0.4, 0.7], dtype=torch.float64)

    def results(odeint):
        y = odeint(field, y0, times, method="rk4", options={"step_size": 0.07})
        return y, *torch.autograd.grad(y.sin().sum(), [y0, *DATA], materialize_grads=True)

    solved, solve = [], engine._solve_traced
    monkeypatch.setattr(engine, "_solve_traced", lambda *args: solved.append(1) or solve(*args))
    torch.testing.assert_close(results(haltode.odeint), results(torchdiffeq.odeint))
    assert bool(solved) == (name in TRACED)
