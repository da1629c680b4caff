"""Dropout, spectral norm, lazy layers and TorchScript in a field."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.numerics import close, float64_only, grads, make_block, same_gradients
from torch import nn

import haltode


@pytest.mark.parametrize(
    "dropout",
    [nn.Dropout(0.25), nn.Dropout(0.25, inplace=True), lambda y: torch.dropout(y, 0.25, True)],
    ids=["module", "in place", "function"],
)
def test_each_sample_keeps_one_mask_for_the_solve(setup, solve, tensor, dropout):
    """An entry grows at the rate k/(1 − p) or not at all."""
    k, y0 = tensor(0.6, True), setup.put(torch.ones(40, 5))
    sol, other = (solve(lambda t, y: dropout(k * y), y0, t1=1.0) for _ in range(2))
    kept = sol.y > 1.5
    assert sol.stats.engine == setup.engine
    assert 0.6 < kept.double().mean() < 0.9
    assert len(kept.unique(dim=0)) > 8
    assert not torch.equal(kept, other.y > 1.5)
    same_gradients(sol.y, (kept * k / 0.75).exp(), k)
    same_gradients(sol.evaluate(0.5), (kept * k / 1.5).exp(), k)


def test_dropout_goes_with_args_events_and_several_layers(solve, tensor):
    speed, y0 = tensor([1.0, 2.0] * 8, True), tensor([[0.0, 0.0, 0.0]] * 16)

    def field(t, y, speed):
        return torch.stack([speed, F.dropout(speed, 0.5), F.dropout(speed, 0.5)], 1)

    torch.manual_seed(1)
    sol = solve(field, y0, t1=9.0, args=speed, event=lambda t, y, speed: y[:, 0] - 1)
    same_gradients(sol.t, 1 / speed, speed)
    close(sol.y[:, 1:], 2 * (sol.y[:, 1:] > 1))
    assert len(sol.y.round().unique(dim=0)) == 4
    torch.manual_seed(1)
    close(solve(field, y0, t1=1.0, args=speed).y, sol.y * speed[:, None])


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout2d(0.5),
        nn.AlphaDropout(0.5),
        lambda x: torch.feature_dropout(x, 0.5, True),
        lambda x: torch.alpha_dropout(x, 0.5, True),
        lambda x: torch.feature_alpha_dropout_(x.clone(), 0.5, True),
    ],
    ids=["channels", "alpha", "channels by position", "alpha by position", "in place"],
)
def test_other_dropouts_give_what_torch_gives(engine, tensor, layer):
    slopes = torch.randn(6, 3, 2, 2, dtype=torch.float64).to(tensor(0.0))
    torch.manual_seed(1)
    sol = haltode.solve(
        lambda t, y, slopes: layer(slopes), 0 * slopes, t1=1.0, args=slopes, engine=engine
    )
    torch.manual_seed(1)
    close(sol.y, layer(slopes))


@pytest.mark.parametrize(
    "layer", [nn.RReLU(0.1, 0.9), lambda x: torch.rrelu(x, 0.1, 0.9, True)], ids=["module", "call"]
)
def test_each_sample_keeps_its_slopes_of_rrelu(engine, tensor, layer):
    y0 = tensor([[-1.0, 1.0]] * 40, True)
    y = haltode.solve(lambda t, y: layer(y), y0, t1=1.0, rtol=1e-9, atol=1e-9, engine=engine).y
    slopes = (y / y0).log()
    close(slopes[:, 1], 1)
    assert 0.1 < slopes[:, 0].min() < 0.3 < 0.7 < slopes[:, 0].max() < 0.9
    close(grads(y, y0)[0], y / y0)


@float64_only
def test_a_block_with_dropout_in_both_nets_matches_finite_differences(setup):
    block = setup.put(make_block(3, **setup.tight))
    block.field.insert(2, nn.Dropout(0.3))
    block.halting.insert(2, nn.Dropout(0.3))

    def run(x):
        torch.manual_seed(1)
        out = block(x)
        assert out.stats.engine == setup.engine
        return out.readout + out.time[:, None]

    x = setup.put(torch.randn(3, 3)).requires_grad_()
    direction = torch.randn_like(x)
    change = (run(x + 1e-5 * direction) - run(x - 1e-5 * direction)).sum() / 2e-5
    close((grads(run(x), x)[0] * direction).sum(), change, rtol=1e-4)
    assert block(x[:0]).time.shape == (0,)


def test_dropout_under_a_transform(engine, tensor):
    def run(k):
        return haltode.solve(
            lambda t, y: F.dropout(k * y), tensor([1.0] * 9), t1=1.0, rtol=1e-9, engine=engine
        ).y

    y, pull_back = torch.func.vjp(run, tensor(0.5))
    close(pull_back(torch.ones_like(y))[0], 2 * math.e * (y > 2).sum(), rtol=1e-5)


@pytest.mark.parametrize(
    "spectral_norm",
    [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm],
    ids=["hook", "parametrization"],
)
def test_spectral_norm_takes_one_power_iteration_in_a_solve(setup, solve, tensor, spectral_norm):
    def layer():
        torch.manual_seed(0)
        return setup.put(spectral_norm(nn.Linear(3, 3, bias=False)))

    ours, plain, y0 = layer(), layer(), tensor([[1.0, 0.0, 2.0], [0.5, -1.0, 0.0]])
    # Both solves come before either backward pass.
    solutions = [solve(lambda t, y: ours(y), y0, t1=1.0) for _ in range(2)]
    for sol in solutions:
        want = y0 @ plain(setup.put(torch.eye(3))).matrix_exp()
        assert sol.stats.engine == setup.engine
        close(sol.y, want, atol=1e-5)
        close(grads(sol.y, *ours.parameters())[0], grads(want, *plain.parameters())[0], atol=1e-4)


def test_a_lazy_layer_gets_its_weights(setup, solve, tensor):
    layer = nn.LazyLinear(1, bias=False, device=setup.device, dtype=setup.dtype)
    sol = solve(haltode.as_field(layer), tensor([[1.0]]), t1=1.0)
    same_gradients(sol.y, layer.weight.exp(), layer.weight)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.never(engine=["fused"])  # It cannot be traced.
@pytest.mark.parametrize("whole", [False, True])
def test_torchscript_gets_gradients(setup, solve, tensor, whole):
    class Field(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, t, y):
            return self.layer(y)

    layer = setup.put(nn.Linear(1, 1, bias=False))
    field = torch.jit.script(Field(layer)) if whole else Field(torch.jit.script(layer))
    same_gradients(solve(field, tensor([[1.0]]), t1=1.0).y, layer.weight.exp(), layer.weight)
