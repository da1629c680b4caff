"""Autograd Functions, `torch.func` and TorchScript inside a field, each against torch."""

import pytest
import torch
from support.kernel import assert_as_in_torch, in_kernel
from support.numerics import relative_error
from torch import func, nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

import haltode

with torch.random.fork_rng():
    torch.manual_seed(0)
    NET = nn.Sequential(nn.Linear(3, 9), nn.Softplus(), nn.Linear(9, 3), nn.Tanh()).double()
    GAIN = torch.rand(3, dtype=torch.float64, requires_grad=True)


def function(forward, backward, decorate=lambda f: f):
    """Both are given the inputs, and `backward` the output and its gradient first."""

    class Custom(Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(out := forward(*inputs), *inputs)
            return out

        @staticmethod
        @decorate
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Custom.apply


class Polar(Function):
    @staticmethod
    def forward(x, scale):
        return x.norm(dim=1, keepdim=True) * scale, x.argmax(1, keepdim=True), x.sum(1, True)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.x, ctx.scale = inputs

    @staticmethod
    def backward(ctx, of_length, _, of_sum):
        return of_length * ctx.scale * ctx.x / ctx.x.norm(dim=1, keepdim=True) + of_sum, None


def masked(grad, out, x):
    grad = grad.clone()
    grad[x.abs() > 1] = 0
    return grad


def gradient_of(f):
    def differentiated(x):
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            return torch.autograd.grad(f(x).sum(), x, create_graph=True)[0]

    return differentiated


def pulled_back(x):
    out, pull_back = func.vjp(NET, x)
    return pull_back(out)[0]


SINE = function(torch.sin, lambda g, out, x: g * x.cos())
EXP = function(torch.exp, lambda g, out, x: g * out)
LINEAR = function(lambda x, w: x @ w.T, lambda g, out, x, w: (g @ w, g.T @ x))
SCALED = function(torch.mul, lambda g, out, x, k: (g * k, (g * x).sum(0)))
CASES = {
    "a reversed gradient": function(torch.tanh, lambda g, out, x: -g),
    "a straight-through estimator": function(torch.sign, masked),
    "once differentiable": function(torch.exp, lambda g, out, x: g * out, once_differentiable),
    "weights": lambda x: LINEAR(SCALED(x, GAIN), NET[0].weight),
    "several outputs": lambda x: torch.cat(Polar.apply(x, 0.3), 1),
    "a Function's gradient": gradient_of(lambda x: EXP(SINE(x))),
    "vmap of grad": func.vmap(func.grad(lambda x: NET(x).square().sum())),
    "jacrev": lambda x: func.vmap(func.jacrev(NET))(x).flatten(1),
    "jvp": lambda x: func.jvp(NET, (x,), (x.sin(),))[1],
    "vjp": pulled_back,
    "hessian": lambda x: func.vmap(func.hessian(lambda x: NET(x).sum()))(x).flatten(1),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name):
    for _ in range(2):  # The second time, no call really runs.
        assert_as_in_torch(CASES[name], [torch.randn(5, 3).double()], [*NET.parameters(), GAIN])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript():
    scripted = torch.jit.script(NET)
    for _ in range(4):  # It is optimised after some calls.
        assert_as_in_torch(scripted, [torch.randn(5, 3).double()], list(scripted.parameters()))


@pytest.mark.parametrize(
    "backward",
    [lambda g, out, x: g.clamp(-5, 5), lambda g, out, x: g + 1e-9 * x, lambda g, out, x: g * g],
    ids=["clipped", "with an offset", "squared"],
)
def test_a_backward_that_is_no_derivative_is_refused(backward):
    with pytest.raises(ValueError, match="not linear in the gradient"):
        in_kernel(function(torch.sin, backward), torch.randn(5, 3))


def test_a_mean_under_a_transform_is_not_taken_for_one_of_eleven_rows():
    def field(t, y):
        return func.grad(lambda y: y.square().mean())(y)

    with pytest.raises(ValueError, match="cannot run this solve"):
        haltode.solve(field, torch.ones(20, 2), t1=1.0, engine="fused")


def test_second_derivatives_go_through_the_backward():
    y0, found = torch.rand(4, 3).double().requires_grad_(), []
    for field, engine in (
        (lambda t, y: SINE(EXP(-y)), "fused"),
        (lambda t, y: (-y).exp().sin(), "batched"),
    ):
        options = {"method": "rk4", "dt": 0.25, "adjoint": "backprop", "engine": engine}
        y = haltode.solve(field, y0, t1=1.0, **options).y
        (first,) = torch.autograd.grad(y.square().sum(), y0, create_graph=True)
        found += torch.autograd.grad(first.square().sum(), y0)
    assert relative_error(*found) < 1e-12
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)
