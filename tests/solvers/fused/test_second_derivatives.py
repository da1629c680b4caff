"""With `backprop`, a gradient that is differentiated again comes from the traced graph in torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import hessian
from torch.testing import assert_close

import haltode
from haltode.solvers.fused.program.operations import OPERATIONS

FUSED = {"engine": "fused", "adjoint": "backprop"}
TIGHT = {"rtol": 1e-9, "atol": 1e-11, **FUSED}
RK4 = {"t1": 1.0, "method": "rk4", "dt": 0.5, "adjoint": "backprop"}
CLOSE = {"rtol": 1e-5, "atol": 1e-7}


def tensor(values, requires_grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=requires_grad)


def decay(k, y0=None, **options):
    y0 = tensor([[2.0]]) if y0 is None else y0
    return haltode.solve(lambda t, y: -y * k, y0, **({"t1": 1.0} | TIGHT | options))


def derivatives(loss, inputs, **options):
    """The gradient, and the gradient of its squared length."""
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    length = sum(g.square().sum() for g in first)
    return first, torch.autograd.grad(length, inputs, materialize_grads=True, **options)


def assert_same_as_batched(loss, inputs):
    """With `create_graph` the second pass is in torch too, so only rounding may differ."""
    found, expected = (
        derivatives(loss(engine), inputs, create_graph=True) for engine in ("fused", "batched")
    )
    assert_close(found, expected, rtol=1e-7, atol=1e-10)


def test_a_stop_time_has_the_hessian_of_its_closed_form():
    def stop(x):
        return decay(x[0], x[1].view(1, 1), t0=x[2:], t1=9.0, event=lambda t, y: y - 1).t.sum()

    x = tensor([0.7, 2.0, 0.1])
    expected = hessian(lambda x: x[2] + x[1].log() / x[0], x)
    assert_close(hessian(stop, x), expected, **CLOSE)


def test_resets_and_saved_states_have_the_hessian_of_their_closed_form():
    def solved(x):
        bounce = haltode.Event(
            lambda t, y: y[:, 0], direction=-1, reset=lambda t, y: y * torch.stack([x[0], -x[0]])
        )
        sol = haltode.solve(
            lambda t, y: torch.stack([y[:, 1], -x[1].expand(len(y))], 1),
            tensor([[1.0, 0.0]]),
            t1=1.0,
            t_eval=x[2:],
            event=[lambda t, y: y[:, 0] - 5, bounce],
            **TIGHT,
        )
        return sol.resets.t.sum() + sol.ys[0, 0, 0]

    def exact(x):
        landing = (2 / x[1]).sqrt()
        flight = x[2] - landing
        return landing + x[0] * x[1] * landing * flight - x[1] * flight**2 / 2

    x = tensor([0.8, 9.8, 0.7])
    assert_close(hessian(solved, x), hessian(exact, x), **CLOSE)


def test_impulses_have_the_hessian_of_their_closed_form():
    def solved(x):
        doses = haltode.Impulse(x[1:3], x[3:].view(1, 2, 1), lambda t, y, dose: y + dose**2)
        return decay(x[0], event=doses).y.sum()

    def exact(x):
        return 2 * (-x[0]).exp() + (x[3:] ** 2 * (-x[0] * (1 - x[1:3])).exp()).sum()

    x = tensor([0.7, 0.2, 0.6, 1.5, 0.5])
    assert_close(hessian(solved, x), hessian(exact, x), **CLOSE)


@pytest.mark.parametrize("kind", ["hold", "linear", "cubic"])
def test_interpolants_and_row_data_match_batched(kind):
    torch.manual_seed(0)
    own, common, rates, y0 = inputs = [
        torch.rand(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(2, 4, 2), (3, 2), (2, 2), (2, 2)]
    ]
    knots = tensor([[0.0, 0.3, 0.6, 0.9], [0.1, 0.6, 0.9, 0.9]])

    def loss(engine):
        shared = haltode.Interpolant(tensor([0.0, 0.6, 1.0]), common, kind)
        return haltode.solve(
            lambda t, y, args: args[0](t) * y.sin() - args[1] * y * shared(t),
            y0,
            args=(haltode.Interpolant(knots, own, kind), rates),
            engine=engine,
            **RK4,
        ).y.sum()

    assert_same_as_batched(loss, inputs)


def test_an_embedding_matches_batched():
    table, y0 = (tensor(x, requires_grad=True) for x in ([0.5, 0.7, 0.9], [0.3, 0.4]))

    def loss(engine):
        options = {"args": torch.tensor([2, 0]), "engine": engine, **RK4}
        return haltode.solve(lambda t, y, i: y.sin() * table[i], y0, **options).y.sum()

    assert_same_as_batched(loss, [table, y0])


def test_each_tensor_of_a_state_is_held_to_the_tolerance():
    k = tensor(9.0, requires_grad=True)
    y0 = {"fast": tensor([1.0]), "still": tensor([[1.0] * 50])}

    def loss(engine):
        def field(t, y):
            return {"fast": -k * y["fast"], "still": 0 * y["still"]}

        return haltode.solve(field, y0, t1=0.3, adjoint="backprop", engine=engine).y["fast"].sum()

    assert_same_as_batched(loss, [k])


def test_the_halting_block_matches_batched():
    torch.manual_seed(0)
    field = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Linear(12, 3)).double()
    unit = nn.Sequential(nn.Linear(3, 1), nn.Softplus()).double()
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)

    def loss(engine):
        options = {"method": "rk4", "dt": 0.5, "adjoint": "backprop", "engine": engine}
        out = haltode.HaltingODE(field, unit, **options)(x)
        return out.readout.sum() + out.time.sum()

    assert_same_as_batched(loss, [x, *field.parameters(), *unit.parameters()])


class Decay(nn.Module):
    def __init__(self):
        super().__init__()
        self.k, self.unused = nn.Parameter(tensor(0.7)), nn.Parameter(tensor(1.0))

    def field(self, t, y):
        return -self.k * y

    def forward(self, y0):
        return haltode.solve(self.field, y0, t1=1.0, **TIGHT).y.sum()


def test_a_step_of_maml_is_differentiated_with_the_weights_that_were_lent():
    model, y0 = Decay(), tensor([[2.0]])

    def meta_gradient(loss):
        k = model.k
        for _ in range(2):
            k = k - 0.3 * torch.autograd.grad(loss(k), k, create_graph=True)[0]
        return torch.autograd.grad(loss(k), model.k)

    found = meta_gradient(lambda k: torch.func.functional_call(model, {"k": k}, y0))
    assert_close(found, meta_gradient(lambda k: 2 * (-k).exp()), **CLOSE)


def test_a_parameter_that_is_not_used_gets_zero():
    model = Decay()
    assert torch.autograd.grad(model(tensor([[2.0]])), model.unused, create_graph=True)[0] == 0


def test_the_functions_may_change_before_the_backward_pass():
    k = rate = tensor(0.7, requires_grad=True)
    factor = 2.0
    y = haltode.solve(lambda t, y: -factor * y * rate, tensor([[1.0]]), t1=1.0, **TIGHT).y.sum()
    factor, rate = 5.0, tensor(3.0)
    assert_close(derivatives(y, [k]), derivatives((-2 * k).exp(), [k]), **CLOSE)


def test_inputs_that_come_from_one_another_are_counted_once():
    x = tensor([[0.7]], requires_grad=True)
    square = x**2
    sol = haltode.solve(lambda t, y, a: -a * square * x * y, x, t1=x[0], args=x, **TIGHT)
    exact = (x * (-(x**5)).exp()).sum()
    assert_close(derivatives(sol.y.sum(), [x]), derivatives(exact, [x]), **CLOSE)


def test_a_tensor_that_was_changed_in_place_is_an_error():
    k = tensor(0.7, requires_grad=True)
    y = decay(k).y.sum()
    k.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y, k, create_graph=True)


def test_a_row_that_failed_adds_nothing():
    k = tensor(0.7, requires_grad=True)
    y = decay(k, tensor([[2.0], [torch.nan]]), throw=False).y
    assert_close(derivatives(y.sum(), [k]), derivatives(2 * (-k).exp(), [k]), **CLOSE)


def test_the_upstream_gradient_may_be_dual_or_batched():
    k = tensor([0.7, 0.2], requires_grad=True)
    y, slopes = decay(k, tensor([[1.0, 1.0]])).y[0], -(-k).exp()

    def pull_back(g, **options):
        return torch.autograd.grad(y, k, g, retain_graph=True, **options)[0]

    seeds = torch.eye(2, dtype=torch.float64)
    assert_close(torch.func.vmap(pull_back)(seeds), slopes.diag(), **CLOSE)
    with forward_ad.dual_level():
        dual = pull_back(forward_ad.make_dual(*seeds.clone()))
        assert_close(forward_ad.unpack_dual(dual).tangent, slopes * seeds[1], **CLOSE)
    jacobian = pull_back(seeds, is_grads_batched=True, create_graph=True)
    assert_close(torch.autograd.grad(jacobian.sum(), k)[0], -slopes, **CLOSE)


def test_the_second_backward_pass_may_be_in_forward_mode():
    k = tensor(0.7, requires_grad=True)
    (slope,) = torch.autograd.grad(decay(k).y.square().sum(), k, create_graph=True)
    with forward_ad.dual_level():
        assert_close(torch.autograd.grad(slope, k)[0], 16 * (-2 * k).exp(), **CLOSE)


def test_transforms_nest():
    k = tensor(0.7)
    second = torch.func.grad(torch.func.grad(lambda k: decay(k).y.sum()))
    assert_close(second(k), 2 * (-k).exp(), **CLOSE)


def test_an_infinite_slope_that_no_gradient_meets_does_no_harm():
    y0 = tensor([[0.5, 0.0]], requires_grad=True)

    def loss(engine):
        def field(t, y):
            return y * y[:, :1].sqrt() * (y[:, 1:].sqrt() < 1) + y * t.sqrt()[:, None]

        return haltode.solve(field, y0, engine=engine, **RK4).y.sum()

    assert_same_as_batched(loss, [y0])


def slope_of(function):
    def slope(a, b):
        with torch.enable_grad():
            a = a.clone().requires_grad_()
            return torch.autograd.grad((function(a) * b).sum(), a, create_graph=True)[0]

    return slope


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


# What a user writes to get an operation, unless that is torch's function of the same name.
WRITTEN = {
    "add_product": lambda a, b: a * b + a,
    "sub_product": lambda a, b: a - a * b,
    "where": lambda a, b: torch.where(a < b, a * a, b),
    "to_float32": lambda a, b: a.float().double(),
    "sqrt_cubed": lambda a, b: a**1.5,
    "acosh": lambda a, b: (a + 1).acosh(),
    "through_tanh": slope_of(torch.tanh),
    "silu_slope": slope_of(F.silu),
    "gelu_slope": slope_of(F.gelu),
    "alias": slope_of(torch.sin),
    "with_slope": lambda a, b: Square.apply(a),
    "elu": lambda a, b: F.elu(a - b),
    "relu": lambda a, b: F.relu(a - b),
    "softplus": lambda a, b: F.softplus(a),
    "silu": lambda a, b: F.silu(a),
    "gelu": lambda a, b: F.gelu(a),
}


def test_every_operation_has_the_derivatives_of_torch():
    def field(t, y):
        results = []
        for name, part in zip(OPERATIONS, y.unbind(1), strict=True):
            operands = part.unbind(1)
            if name in WRITTEN:
                result = WRITTEN[name](*operands)
            else:
                result = getattr(torch, name)(*operands[: len(OPERATIONS[name])])
            results.append(result[:, None] * part)
        return torch.stack(results, 1)

    torch.manual_seed(0)
    y0 = (0.1 + 0.8 * torch.rand(5, len(OPERATIONS), 2, dtype=torch.float64)).requires_grad_()
    y = haltode.solve(field, y0, t1=0.01, method="euler", dt=0.01, **FUSED).y
    step = y0 + 0.01 * field(0, y0)
    found, expected = (derivatives((x - y0).sum() * 100, [y0]) for x in (y, step))
    assert_close(found, expected, rtol=1e-6, atol=1e-6)
