"""Any solve accepts `compile=True`, which only the fused engine acts on."""

import pytest
import torch

import haltode

SDE = {"diffusion": lambda t, y: 0.1 * y, "dt": 0.1, "seed": 0}


@pytest.mark.parametrize(
    "options",
    [
        {"engine": "batched"},
        {"engine": "batched", "method": "radau5"},
        {"engine": "torchdiffeq"},
        SDE,
    ],
    ids=["batched", "radau5", "torchdiffeq", "sde"],
)
def test_compile_changes_nothing_on_the_engines_in_torch(options):
    results = []
    for compile in (False, True):
        y0 = torch.tensor([1.0, 2.0], requires_grad=True)
        y = haltode.solve(lambda t, y: -y * y, y0, t1=1.0, compile=compile, **options).y
        results.append(torch.cat([y, *torch.autograd.grad(y.sum(), y0)]))
    assert torch.equal(*results)
