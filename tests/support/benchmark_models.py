"""The benchmark's models as emitted code on the host. test_device.py runs this under sanitizers."""

import copy
import runpy
import sys

import pytest
import torch

from haltode.solvers.fused.gpu import nvrtc, text
from support import ROOT, devices

_module = runpy.run_path(str(ROOT / "benchmarks" / "models.py"))
NAMES, make = list(_module["MODELS"]), _module["make"]
_AS_SHIPPED = text._THREADS_IN_A_BLOCK


def cuda_sources(solve):
    """What a GPU would be given for each pass of `solve()`: the text, and the bytes to share."""
    found = {}

    def note(source, device, threads, shared_bytes):
        found["forward" if "TILE ForwardTile" in source else "backward"] = source, shared_bytes

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Built):  # noqa: PT012
        devices.on_host(patch)
        patch.setattr(text, "_THREADS_IN_A_BLOCK", _AS_SHIPPED)
        patch.setattr(nvrtc, "CudaModule", note)
        patch.setattr(nvrtc, "synchronize", _stop)
        solve()
    return found


def for_a_gpu(name):
    return cuda_sources(lambda: make(name, 3)(engine="fused"))


class _Built(BaseException):
    pass


def _stop(device):
    raise _Built


def slope_by_differences(model):
    """A direction in the weights, and the loss's slope along it, in float64 on the CPU."""
    model = copy.deepcopy(model).to("cpu", torch.float64)
    direction, losses = [torch.randn_like(p) * p.abs().mean() for p in model.parameters()], []
    for step in (1e-5, -2e-5):
        with torch.no_grad():
            for p, v in zip(model.parameters(), direction, strict=True):
                p += step * v
            losses.append(model(rtol=1e-11, atol=1e-11 * model.atol / model.rtol))
    return direction, float(losses[0] - losses[1]) / 2e-5


def check_gradient(model, direction, slope, **options):
    gradients = torch.autograd.grad(model(engine="fused", **options), list(model.parameters()))
    terms = torch.cat([(g.cpu() * v).flatten() for g, v in zip(gradients, direction, strict=True)])
    assert abs(terms.sum() - slope) < 100 * model.rtol * terms.norm(), (terms.sum(), slope)


def check_on_the_host(name, *flags):
    model = make(name, 3)
    expected = slope_by_differences(model)
    with pytest.MonkeyPatch.context() as patch:
        devices.on_host(patch, ("-O0", *flags))
        check_gradient(model, *expected)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        check_on_the_host(name, *devices.SANITIZERS)
        print(name)
