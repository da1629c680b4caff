"""Helpers for the tests of the library."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import haltode
from haltode.models.fields import as_field
from haltode.models.nets import mlp

TIGHT = {"rtol": 1e-10, "atol": 1e-12}
# Made by reference/generate.py, with SciPy and finite differences.
BLOCKS = json.loads((Path(__file__).parents[1] / "reference" / "halting.json").read_text())
needs_cuda = pytest.mark.needs_cuda
float64_only = pytest.mark.only(dtype=[torch.float64])


def close(got, want, rtol=None, atol=0.0):
    """Each entry to `rtol`: by default 1e-6 in float64 and 2e-4 in float32.

    An entry that should be zero is held to 1e-9 or 2e-5.
    """
    default, zero = (1e-6, 1e-9) if got.dtype == torch.float64 else (2e-4, 2e-5)
    want = torch.as_tensor(want, dtype=got.dtype, device=got.device).detach().expand_as(got)
    rtol = default if rtol is None else rtol
    bound = torch.where(want == 0, max(atol, zero), atol + rtol * want.abs())
    assert ((got - want).abs() <= bound).all(), f"got {got}, want {want}"


def same_gradients(got, exact, *inputs, rtol=None):
    """Values, and gradients under unequal weights, against a formula that autograd can follow.

    An entry that is small by cancellation is held to 1e-8 or 2e-5 of its tensor's largest.
    """
    weights = torch.linspace(1, 2, got.numel()).to(got).view_as(got)
    wanted = torch.autograd.grad(exact, inputs, weights, True, materialize_grads=True)
    for ours, theirs in zip((got, *grads(got * weights, *inputs)), (exact, *wanted), strict=True):
        largest = theirs.abs().max().item() if theirs.numel() else 0
        close(ours, theirs, rtol, (1e-8 if got.dtype == torch.float64 else 2e-5) * largest)


def rising(t, y):
    return torch.ones_like(y)


def falling(gravity):
    """The field of (height, speed)."""
    return lambda t, y: torch.stack([y[:, 1], torch.zeros_like(t) - gravity], 1)


def relative_error(got, want):
    got, want = got.detach().cpu().double(), torch.as_tensor(want, dtype=torch.float64).detach()
    assert got.shape == want.shape
    return float((got - want.cpu()).norm() / want.norm())


def grads(output, *inputs):
    return torch.autograd.grad(output.sum(), inputs, retain_graph=True)


def make_block(dim, field=(8,), halting=(4,), activation="tanh", timed=False, **options):
    nets = [
        mlp([dim + timed, *field, dim], activation),
        mlp([dim + timed, *halting, 1], activation).append(nn.Softplus()),
    ]
    nets = [as_field(net, time=True) for net in nets] if timed else nets
    return haltode.HaltingODE(*nets, time_dependent=timed, **options)


def everything(block, x):
    """A block's outputs, then the gradients of a loss that uses them all, in x and each weight."""
    x = x.detach().requires_grad_()
    out = block(x)
    loss = out.readout.sin().sum() + out.state.cos().sum() / 3 + out.time.square().sum()
    return [out.readout, out.state, out.time, *grads(loss, x, *block.parameters())]


def check_reference_block(name, dtype, device, tolerance, **options):
    case, expected = BLOCKS[name], BLOCKS[name]["expected"]

    def tensor(values):
        return torch.tensor(values, dtype=dtype, device=device)

    hidden = [[len(bias) for _, bias in case[net][:-1]] for net in ("field", "halting")]
    settings = {key: case[key] for key in ("t_max", "h_min", "readout", "activation")}
    x0 = tensor(case["x0"]).requires_grad_()
    block = make_block(x0.shape[1], *hidden, timed=case["time_input"], **settings, **options)
    block.to(device, dtype)
    weights = [array for net in ("field", "halting") for layer in case[net] for array in layer]
    for parameter, values in zip(block.parameters(), weights, strict=True):
        parameter.data = tensor(values)

    out = block(x0)
    loss = (out.readout * tensor(case["readout_weight"])).sum()
    loss = loss + out.time @ tensor(case["time_weight"])
    loss.backward()

    assert out.stats.engine == options["engine"].replace("auto", "fused")
    assert out.halted.tolist() == expected["halted"]
    got = [out.readout, out.time, loss, x0.grad, *(p.grad for p in block.parameters())]
    want = [expected[key] for key in ("readout", "time", "loss", "grad_x0")]
    want += [a for net in ("field", "halting") for layer in expected[f"grad_{net}"] for a in layer]
    errors = [relative_error(*pair) for pair in zip(got, want, strict=True)]
    assert all(error < tolerance for error in errors), errors
