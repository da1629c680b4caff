"""Every tensor that a solve uses gets its gradient, or a clear error."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from support.numerics import close, grads
from torch import nn

import haltode

continuous = pytest.mark.never(adjoint=["backprop"])


class Growth(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate, self.unused = (nn.Parameter(torch.tensor(0.5)) for _ in range(2))
        self.frozen = nn.Parameter(torch.tensor(2.0), requires_grad=False)

    def forward(self, t, y):
        return self.frozen * self.rate * y


WRAPS = {
    "module": lambda net: net,
    "method": lambda net: net.forward,
    "lambda": lambda net: lambda t, y: net(t, y),
    "partial": lambda net: functools.partial(Growth.forward, net),
}


@pytest.mark.parametrize("wrap", ["module", "method", "lambda"])
def test_parameters_are_found_and_gradients_accumulate(setup, solve, tensor, wrap):
    net = setup.put(Growth())
    for share in (0.25, 0.75):
        (share * solve(WRAPS[wrap](net), tensor([1.0]), t1=1.0).y.sum()).backward()
    close(net.rate.grad, 2 * math.e)
    assert not net.unused.grad
    assert net.frozen.grad is None


def test_a_gradient_hook_runs_once_on_the_whole_gradient(solve, tensor):
    k, seen = tensor(1.0, True), []
    k.register_hook(lambda grad: seen.append(grad) or grad / 2)
    solve(lambda t, y: k * y, tensor([1.0]), t1=1.0, jump_t=[0.5]).y.sum().backward()
    close(k.grad, math.e / 2)
    assert len(seen) == 1


def test_a_computed_tensor_gets_its_gradient_or_an_error(setup, solve, tensor):
    log_k = tensor(0.0, True)
    k = log_k.exp()

    def gradient(*params):
        return grads(solve(lambda t, y: k * y, tensor([1.0]), t1=1.0, params=params).y, log_k)[0]

    close(gradient(k), math.e)
    for params, message in (((), "Pass it in `params`"), ((k, log_k), "counted twice")):
        if setup.adjoint == "backprop" or setup.engine == "fused":
            close(gradient(*params), math.e)
        else:
            with pytest.raises(ValueError, match=message):
                gradient(*params)


@pytest.mark.never(engine=["fused"])  # It cannot be traced.
def test_a_tensor_that_is_used_only_for_a_while_is_found(solve, tensor):
    boost, level = tensor(3.0, True), tensor(4.0, True)

    def field(t, y):
        during = (t > 1) & (t < 2)
        return torch.where(during, boost, 1) if during.any() else torch.ones_like(y)

    def event(t, y):
        return torch.where(t > 2, y - level, -1) if (t > 2).any() else -torch.ones_like(y)

    sol = solve(field, tensor([-1.0]), t1=9.0, jump_t=[1.0, 2.0], event=event)
    close(sol.t, 3)
    close(torch.stack(grads(sol.t, boost, level)), [-1, 1])


@pytest.mark.parametrize("value", [0.5, 1.0], ids=["equal", "other"])
@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.only(dtype=[torch.float64], engine=["batched"])
def test_borrowed_weights_get_their_gradient(setup, solve, tensor, wrap, value):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.field = Growth()

        def forward(self, y0):
            return solve(WRAPS[wrap](self.field), y0, t1=1.0)

    model, rate = setup.put(Model()), tensor(value, True)
    sol = torch.func.functional_call(model, {"field.rate": rate}, tensor([1.0]))
    close(grads(sol.y, rate)[0], 2 * math.exp(2 * value))
    close(grads(sol.evaluate(0.5), rate)[0], math.exp(value))
    assert isinstance(model.field.rate, nn.Parameter)


def test_weights_lent_inside_the_field_get_their_gradient(setup, solve, tensor):
    net, rate = setup.put(Growth()), tensor(0.25, True)
    sol = solve(
        lambda t, y: torch.func.functional_call(net, {"rate": rate}, (t, y)), tensor([1.0]), t1=1.0
    )
    close(grads(sol.y, rate)[0], 2 * math.exp(0.5))


@continuous
@pytest.mark.never(engine=["fused"])  # Its backward pass calls no function.
def test_a_tensor_swapped_for_an_equal_one_is_an_error(solve, tensor):
    store = {"k": tensor(0.5, True)}
    sol = solve(lambda t, y: store["k"] * y, tensor([1.0]), t1=1.0)
    store["k"] = tensor(0.5, True)
    with pytest.raises(RuntimeError, match="no longer uses a tensor"):
        sol.y.sum().backward()


def test_a_weight_changed_before_the_backward_pass_is_an_error(setup, solve, tensor):
    net = setup.put(Growth())
    sol = solve(net, tensor([1.0]), t1=1.0)
    with torch.no_grad():
        net.rate += 1
        net.frozen += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        sol.y.sum().backward()


@continuous
@pytest.mark.never(engine=["fused"])  # Its backward pass calls no function.
def test_a_closure_that_changes_before_the_backward_pass_is_an_error(solve, tensor):
    y0, total = tensor([1.0], True), 0
    for k in (1.0, 2.0):
        total = total + solve(lambda t, y: k * y, y0, t1=1.0).y  # noqa: B023
    with pytest.raises(RuntimeError, match="loop variable"):
        total.sum().backward()


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (nn.BatchNorm1d(2), "Batch"),
        (nn.TransformerEncoderLayer(2, 1, 4), "Dropout of attention"),
        (lambda y: F.scaled_dot_product_attention(y, y, y, None, 0.1), "Dropout of attention"),
        (lambda y: F.dropout(y.T, 0.1).T, "first axis"),
        (lambda y: torch.batch_norm(y, None, None, None, None, True, 0.1, 1e-5, False), "Batch"),
        (nn.GRU(2, 2, 2, dropout=0.1), "Dropout between"),
    ],
    ids=["batch norm", "attention", "functional", "transposed", "by position", "recurrent"],
)
@pytest.mark.never(engine=["fused"])  # It cannot be traced.
def test_layers_that_cannot_be_held_fixed_are_refused_wherever_they_hide(
    setup, solve, tensor, layer, words
):
    layer = setup.put(layer) if isinstance(layer, nn.Module) else layer
    with pytest.raises(ValueError, match=f"{words}.*eval mode"):
        solve(lambda t, y: layer(y), tensor([[1.0, 2.0], [3.0, 5.0]]), t1=1.0)


@pytest.mark.never(engine=["fused"])  # It cannot be traced.
def test_a_field_that_draws_random_numbers_is_an_error(solve, tensor):
    def differentiate():
        y0 = tensor([[1.0] * 9], True)
        grads(solve(lambda t, y: y * torch.rand_like(y), y0, t1=1.0, method="rk4", dt=0.1).y, y0)

    with pytest.raises(RuntimeError, match="must be deterministic"):
        differentiate()


@continuous
@pytest.mark.never(engine=["fused"])  # It differentiates only once.
def test_a_field_that_is_differentiable_only_once_works_with_a_warning(solve, tensor):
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
    sol = solve(lambda t, y: Square.apply(k) * y, tensor([1.0]), t1=1.0)
    with pytest.warns(UserWarning, match="dt_max"):
        close(grads(sol.y, k)[0], 2 * math.e)


@pytest.mark.never(engine=["fused"])  # It cannot be traced.
@pytest.mark.parametrize("rows", [1, 3])
def test_a_tensor_that_only_one_stage_uses_is_found(setup, solve, tensor, rows):
    """One step of rk4 is Simpson's rule here, which gives the middle a weight of two thirds."""
    early, boost = tensor(1.0, True), tensor(3.0, True)

    def field(t, y):
        if not (middle := (t - 0.5).abs() < 0.3).any():
            return early + 0 * y
        return torch.where(middle, boost, early)

    sol = solve(field, tensor([0.0] * rows), t1=1.0, method="rk4", dt=1.0)
    close(sol.y, 7 / 3)
    declared = solve(field, tensor([0.0] * rows), t1=1.0, method="rk4", dt=1.0, params=[boost])
    close(grads(sol.y, boost)[0], grads(declared.y, boost)[0])
    assert grads(sol.y, boost)[0] > rows / 3


@pytest.mark.parametrize("method", ["euler", "milstein"])
def test_a_tensor_that_the_diffusion_uses_later_is_found(device, tensor, method):
    """The state is that tensor times the noise since then."""
    size = tensor(0.5, True)

    def diffusion(t, y):
        return size * (t > 0.55) + 0 * y if (t > 0.55).any() else 0 * y

    y = haltode.solve(
        lambda t, y: 0 * y, tensor([0.0] * 3), t1=1.0, diffusion=diffusion, dt=0.1, method=method
    ).y
    assert y.all()
    close(grads(y, size)[0], y.sum() / size)


@pytest.mark.never(engine=["fused"])
@pytest.mark.parametrize("dropout", [0, 1e-9])
def test_a_tensor_that_the_field_keeps_gets_its_gradient_or_an_error(setup, solve, tensor, dropout):
    k, kept = tensor(0.5, True), []

    def field(t, y):
        y = F.dropout(y, dropout)
        if not kept:
            kept.append(k.repeat(11))
        return -kept[0] * y

    run = functools.partial(solve, field, tensor([[1.0] * 11]), t1=1.0)
    if setup.adjoint != "backprop":
        with pytest.raises(ValueError, match="`params`"):
            run()
    close(grads(run(params=kept).y, k)[0], -11 * math.exp(-0.5))


@pytest.mark.never(engine=["fused"])
def test_a_use_for_which_the_field_freezes_a_weight_gives_it_no_gradient(solve, tensor):
    k = tensor(0.5, True)

    def field(t, y):
        without = 3 * t * k.requires_grad_(False)
        return without + t * k.requires_grad_(True)

    close(grads(solve(field, tensor([0.0, 1.0]), t1=2.0).y, k)[0], 4)


@pytest.mark.never(engine=["fused"])
def test_a_weight_whose_data_the_field_swaps_has_each_value_in_turn(setup, solve, tensor):
    layer, y0 = setup.put(nn.Linear(1, 1, bias=False)), tensor([[1.0], [2.0]], True)

    def field(t, y):
        slope = 0
        for value in (1.0, -3.0):
            layer.weight.data = tensor([[value]])
            slope = slope + layer(y)
        return slope

    y = solve(field, y0, t1=1.0).y
    close(y, y0 * math.exp(-2))
    close(grads(y, y0)[0], math.exp(-2))
    close(grads(y, layer.weight)[0], 6 * math.exp(-2))
