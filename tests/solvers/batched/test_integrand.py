"""The gradient of standard layers is formed by hand, where that gives what autograd would."""

import pytest
import torch
import torch.nn.functional as F
from support.numerics import close, grads
from torch import nn

import haltode
from haltode.solvers.batched.adjoints import integrand, layers

SIZE = 10  # of the state, and the number of points, so that rows could pass for columns
ORDER = torch.arange(SIZE).roll(3)

BY_HAND = {
    "stack": lambda a, b, x: b(a(x).tanh()),
    "shared": lambda a, b, x: a(F.silu(a(x))) + x,
    "gated": lambda a, b, x: a(x).sigmoid() * b(x) / 2 - a(x),
    "joined": lambda a, b, x: F.linear(torch.cat([a(x), x[:, :0]], -1), b.weight, a.bias),
    "squeezed": lambda a, b, x: a(x).view(SIZE, 1, SIZE).squeeze(1),
}
BY_AUTOGRAD = {
    "permuted rows": lambda a, b, x: a(x[ORDER])[ORDER.argsort()],
    "rows as columns": lambda a, b, x: (
        x * F.linear(torch.eye(SIZE).to(x), ONE.weight, ONE.bias).view(-1)
    ),
    "bias outside": lambda a, b, x: a(x) * a.bias,
    "scaled weight": lambda a, b, x: F.linear(x, 2 * a.weight, a.bias),
    "scaled product": lambda a, b, x: torch.addmm(a.bias, x, a.weight.t(), alpha=2),
    "weight as input": lambda a, b, x: x * a(b.weight).sum(0),
    "layer norm": lambda a, b, x: F.layer_norm(a(x), (SIZE,), b.bias),
}
ONE = nn.Linear(SIZE, 1).double()


@pytest.mark.parametrize("name", BY_HAND | BY_AUTOGRAD)
def test_the_weighted_sum_is_autograds(name):
    a, b = (nn.Linear(SIZE, SIZE).double() for _ in range(2))
    leaves = [*a.parameters(), *b.parameters(), *ONE.parameters()]
    x, adjoint = torch.randn(2, SIZE, SIZE, dtype=torch.float64)
    weights = F.pad(torch.rand(3, 2, dtype=torch.float64), (0, 0, 1, 1))
    out = (BY_HAND | BY_AUTOGRAD)[name](a, b, x)
    assert (layers.find_layers([out]) is not None) == (name in BY_HAND)

    reading = integrand.Integrand(leaves).evaluate([out], [adjoint], weights)
    for given in (None, weights * torch.tensor([1, 0])):
        u = adjoint * (weights if given is None else given).view(-1, 1)
        wanted = torch.autograd.grad(out, leaves, u, retain_graph=True, allow_unused=True)
        for got, want in zip(reading.total(given), wanted, strict=True):
            assert (got is None) == (want is None)
            if got is not None:
                close(got, want, atol=1e-12)


def image_net(*parts):
    return nn.Sequential(nn.Unflatten(1, (4, 3, 3)), *parts, nn.Flatten()).double()


class WithOnes(nn.Module):
    def forward(self, x):
        return torch.cat([torch.ones_like(x), x], -3)


OF_IMAGES = {
    "normed": lambda: [nn.GroupNorm(2, 4), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1)],
    "strided": lambda: [nn.Conv2d(4, 6, (3, 2), 2, 2, 2), nn.ConvTranspose2d(6, 2, 3, 2, 1, 1)],
    "grouped": lambda: [nn.Conv2d(4, 8, 2, groups=4, bias=False), WithOnes(), nn.Conv2d(16, 1, 1)],
    "shared": lambda: [nn.Conv2d(4, 4, 3, padding=1), nn.Tanh(), nn.GroupNorm(1, 4)] * 2,
    "of one axis": lambda: [nn.Flatten(2), nn.Conv1d(4, 2, 3), nn.GroupNorm(2, 2)],
}


@pytest.mark.parametrize("name", OF_IMAGES)
def test_the_weighted_sum_of_convolutions_is_autograds(name):
    net = image_net(*OF_IMAGES[name]())
    leaves, out = [*net.parameters()], net(torch.randn(SIZE, 36, dtype=torch.float64))
    assert layers.find_layers([out]) is not None
    adjoint = torch.randn_like(out)
    weights = F.pad(torch.rand(3, 2, dtype=torch.float64), (0, 0, 1, 1))
    got = integrand.Integrand(leaves).evaluate([out], [adjoint], weights).total(None)
    wanted = torch.autograd.grad(out, leaves, adjoint * weights.view(-1, 1))
    for pair in zip(got, wanted, strict=True):
        close(*pair, atol=1e-12)


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.GroupNorm])
def test_the_integral_of_a_layer_of_channels_is_controlled(kind):
    # As below. The two places of the input are opposite, so that the norm leaves their signs.
    layer = (nn.Conv1d(1, 1, 1) if kind is nn.Conv1d else nn.GroupNorm(1, 1, eps=1e-12)).double()
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    signs = torch.tensor([1.0, -1.0], dtype=torch.float64)
    field = lambda t, y: layer((t - 0.3).sign()[:, None, None] * signs)  # noqa: E731
    sol = haltode.solve(field, 0 * signs[None, None], t1=1.0, rtol=1e-7, engine="batched")
    close(grads(sol.y[..., 0], layer.weight)[0].sum(), 0.4)


def test_the_integral_of_a_layer_is_controlled_where_the_forward_steps_are_coarse(tensor, engine):
    # The layer is zero, so nothing moves and the steps are long. The gradient of its weight is
    # still the integral of a sharp step in time: ∫₀¹ tanh(80 (t − 0.3)) dt = 0.4.
    layer = nn.Linear(1, 1).to(tensor(0.0))
    layer.load_state_dict({"weight": tensor([[0.0]]), "bias": tensor([0.0])})
    options = {"t1": 1.0, "rtol": 1e-7, "engine": engine}
    sol = haltode.solve(
        lambda t, y: layer((80 * (t[:, None] - 0.3)).tanh()), tensor([[1.0]]), **options
    )
    assert sol.stats.steps < 10
    close(grads(sol.y, layer.weight)[0], 0.4)
