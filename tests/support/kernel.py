"""Running a function of each row in the native kernel, in any build of it."""

from functools import cache

import torch

import haltode
from haltode.solvers.fused import native

# Without any build, the tests of the portable one say so.
BUILDS = tuple(native.usable_builds()) or ("portable",)
_load = cache(native.NativeLibrary)


def use_build(name, monkeypatch):
    assert "portable" in native.usable_builds(), "the kernel was not built; install a C++ compiler"
    monkeypatch.setattr(native, "kernel", lambda dtype: _load(native.usable_builds(dtype)[name]))


def in_kernel(function, *inputs, **options):
    """`function(*inputs)`, as one Euler step of length 1 in which the inputs stay as they are.

    Its gradients are then exact too. Returns the value and each row's status.
    """
    with torch.no_grad():
        zero = torch.zeros_like(function(*inputs), dtype=inputs[0].dtype)

    def field(t, y):
        return *map(torch.zeros_like, y[:-1]), function(*y[:-1]).to(zero.dtype)

    options |= {"t1": 1.0, "method": "euler", "dt": 1.0, "engine": "fused"}
    sol = haltode.solve(field, (*inputs, zero), **options)
    return sol.y[-1], sol.status


def assert_as_in_torch(function, inputs, parameters=(), tolerance=1e-11):
    """The value and the gradients, against those that torch gives in float64."""
    results = []
    for run, dtype in ((lambda *x: in_kernel(function, *x)[0], None), (function, torch.float64)):
        own = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
        out = run(*own).to(own[0].dtype) + 0 * own[0].sum()
        weights = torch.arange(out.numel()).cos().view(out.shape).to(out)
        found = torch.autograd.grad(out, [*own, *parameters], weights, materialize_grads=True)
        results.append([out.detach(), *found])
    for got, want in zip(*results, strict=True):
        torch.testing.assert_close(got.double(), want, rtol=tolerance, atol=tolerance)
