"""The fused engine runs the model that the user wrote, as it is at this call, or none at all."""

import threading
from functools import wraps

import numpy as np
import pytest
import torch
from support.numerics import close, grads, make_block, relative_error
from torch import nn

import haltode

EULER = {"t1": 0.5, "method": "euler", "dt": 0.5}
LAYER, PER_SAMPLE, BUFFER, KEPT = nn.Linear(3, 3), torch.randn(5, 3), torch.zeros(64, 3), []


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.tanh(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1, 1)


def swallows_errors(t, y):
    try:
        return y * y.max().item()
    except Exception:
        return y


def with_a_gradient_hook(t, y):
    hidden = y * 2
    if hidden.requires_grad:
        hidden.register_hook(torch.neg)
    return hidden


def in_half_precision(t, y):
    with torch.autocast("cpu"):
        return LAYER(y).float()


# Each field, and what the refusal says of it.
REFUSED = {
    "an unknown operation": (lambda t, y: y.i0(), "operation `torch.Tensor.i0`"),
    "a branch on time": (lambda t, y: y if t.max() >= 0 else -y, "branches on a sample's value"),
    "a caught error": (swallows_errors, "reads a value into Python"),
    "NumPy": (lambda t, y: y * torch.tensor(np.cos(t.detach().numpy()))[:, None], "into Python"),
    "a mean of the rows": (lambda t, y: y - y.mean(0), "mixes the rows"),
    "a sum of the rows": (lambda t, y: y * y.sum(), "mixes the rows"),
    "the first row's time": (lambda t, y: y * t[0], "mixes the rows"),
    "rows in another order": (lambda t, y: y.flip(0), "mixes the rows"),
    "the number of rows": (lambda t, y: y / len(y), "size of the batch"),
    "a number for each row": (lambda t, y: y * torch.arange(len(y))[:, None], "mixes the rows"),
    "data outside `args`": (lambda t, y: y * PER_SAMPLE, "raised RuntimeError"),
    "a mask that selects": (lambda t, y: y * y[y > -9].view(-1, 3), "selects by a mask"),
    "random numbers": (lambda t, y: y + 0 * torch.randn(3), "draws random numbers"),
    "a gradient of its own": (lambda t, y: Clipped.apply(y), "autograd Function"),
    "a gradient hook": (with_a_gradient_hook, "register_hook"),
    "autocast": (in_half_precision, "autocast"),
    "a wider type": (lambda t, y: y.double().sin().float(), "computes in torch.float64"),
    "a buffer": (lambda t, y: BUFFER[: len(y)].copy_(y.detach()), "not its own"),
    "a record": (lambda t, y: KEPT.append(y) or y, "keep a tensor for later"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_traced_runs_on_batched_or_is_refused_with_the_reason(name):
    (field, reason), y0 = REFUSED[name], torch.randn(5, 3)
    for _ in range(2):  # The second time there is an earlier recording to go by.
        with torch.no_grad():
            sol = haltode.solve(field, y0, **EULER)
        assert sol.stats.engine == "batched"
        close(sol.y, y0 + 0.5 * field(torch.zeros(5), y0), atol=1e-6)
        with pytest.raises(ValueError, match=f"cannot run this solve: .*{reason}"):
            haltode.solve(field, y0, engine="fused", **EULER)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_not_taken_for_a_constant():
    module, y0 = torch.jit.script(nn.Sequential(LAYER, nn.Tanh())), torch.randn(1, 3)
    sol = haltode.solve(lambda t, y: module(y), y0, t1=1.0)
    close(sol.y, haltode.solve(lambda t, y: LAYER(y).tanh(), y0, t1=1.0).y, atol=1e-4)


def test_the_refusal_names_the_function():
    event = haltode.Event(lambda t, y: y - 2, reset=lambda t, y: y.i0())
    with pytest.raises(ValueError, match=r"`reset` uses the operation `torch\.Tensor\.i0`"):
        haltode.solve(lambda t, y: y, torch.ones(2), t1=1.0, event=event, engine="fused")


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.flip, self.gain, self.power, self.column = False, 0.37, 2, 0
        self.register_buffer("order", torch.tensor([0, 1, 2]))
        self.register_buffer("mask", torch.tensor([True, False, True]))

    def forward(self, x):
        x = self.gain * x[:, self.order] ** self.power + x[:, self.column, None] * self.mask
        return -x if self.flip else x


def patch_class(net, patch):
    patch.setattr(nn.Tanh, "forward", wraps(nn.Tanh.forward)(lambda self, x: x.sigmoid()))


def hook_every_module(net, patch):
    hooks = nn.modules.module._global_forward_hooks
    patch.setitem(hooks, -1, lambda module, x, y: 1.1 * y if module is net[0] else None)


# Ways to change linear, tanh, linear, softplus, `Branching`.
CHANGES = {
    "another activation": lambda net, _: net.__setitem__(1, nn.SiLU()),
    "another layer": lambda net, _: net.__setitem__(0, nn.Linear(3, 3)),
    "one layer twice": lambda net, _: net.insert(2, net[0]),
    "tied weights": lambda net, _: setattr(net[2], "weight", net[0].weight),
    "a weight's values": lambda net, _: net[0].weight.data.mul_(2),
    "a frozen weight": lambda net, _: net[0].weight.requires_grad_(False).mul_(2),
    "no bias": lambda net, _: setattr(net[0], "bias", None),
    "a patched class": patch_class,
    "a patched instance": lambda net, _: setattr(net[1], "forward", torch.sin),
    "a subclass": lambda net, _: net.__setitem__(0, Doubled(3, 3)),
    "a setting": lambda net, _: setattr(net[3], "beta", 2.0),
    "a parametrisation": lambda net, _: nn.utils.parametrizations.orthogonal(net[0]),
    "a branch": lambda net, _: setattr(net[4], "flip", True),
    "a number": lambda net, _: setattr(net[4], "gain", 0.38),
    "a round number": lambda net, _: setattr(net[4], "gain", 1),
    "an exponent": lambda net, _: setattr(net[4], "power", 3),
    "an index": lambda net, _: setattr(net[4], "column", 1),
    "indices in place": lambda net, _: net[4].order.data.copy_(torch.tensor([2, 0, 0])),
    "a mask in place": lambda net, _: net[4].mask.data.logical_not_(),
    "a hook": lambda net, _: net[0].register_forward_hook(lambda module, x, y: y + 1),
    "a pre-hook": lambda net, _: net[2].register_forward_pre_hook(lambda module, x: -x[0]),
    "a global hook": hook_every_module,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls_is_seen(name, monkeypatch):
    block, x = make_block(3, (3,), method="euler", dt=0.5, t_max=0.5), torch.randn(2, 3)
    block.field.extend([nn.Softplus(), Branching()])
    before = [block(x).state for _ in range(2)]
    CHANGES[name](block.field, monkeypatch)
    out = block(x)
    assert out.stats.engine == "fused"
    assert relative_error(out.state, x + 0.5 * block.field(x)) < 1e-6
    assert relative_error(out.state, before[0]) > 1e-4


def test_a_backward_hook_is_seen_as_it_comes_and_goes():
    block, x = make_block(3), torch.randn(2, 3, requires_grad=True)
    assert block(x).stats.engine == "fused"
    with block.field[0].register_full_backward_hook(lambda *_: None):
        assert block(x).stats.engine == "batched"
    assert block(x).stats.engine == "fused"


def test_a_field_that_changes_from_call_to_call_is_not_frozen_at_one():
    calls = iter(range(10**6))
    sol = haltode.solve(lambda t, y: y * (0.1 + next(calls)), torch.ones(2), **EULER)
    assert sol.stats.engine == "batched"


def test_work_that_no_sample_touches_may_be_anything_and_has_its_gradient():
    raw, y0 = torch.randn(3, 3).double().requires_grad_(), torch.randn(4, 3).double()

    def matrix():
        return torch.matrix_exp(raw - raw.T) * torch.linalg.svdvals(raw).sort().values[0]

    y = haltode.solve(
        lambda t, y: y @ matrix(), y0, t1=1.0, rtol=1e-9, atol=1e-10, engine="fused"
    ).y
    exact = y0 @ torch.matrix_exp(matrix())
    close(y, exact)
    assert relative_error(*(grads(x.sin(), raw)[0] for x in (y, exact))) < 1e-7


def test_a_field_may_change_its_input_and_the_users_state_stays():
    y0 = torch.tensor([[-1.0, 2.0]])
    for _ in range(2):
        sol = haltode.solve(lambda t, y: y.relu_().mul_(2), y0, engine="fused", **EULER)
        assert (sol.y.tolist(), y0.tolist()) == ([[-1, 4]], [[-1, 2]])


def test_a_field_may_solve_an_ode_of_its_own():
    def field(t, y):
        return y * haltode.solve(lambda t, z: -z, torch.ones(1), t1=1.0).y

    close(haltode.solve(field, torch.ones(3), **EULER).y, 1 + 0.5 / np.e)


def test_threads_may_trace_different_models_at_once():
    found = {}

    def work(k):
        call = {"field": lambda t, y: y**k, "y0": torch.full((3,), 2.0), "engine": "fused"}
        found[k] = {haltode.solve(**call, **EULER).y[0].item() for _ in range(50)}

    workers = [threading.Thread(target=work, args=[k]) for k in (1, 2, 3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert found == {1: {3}, 2: {4}, 3: {6}}
