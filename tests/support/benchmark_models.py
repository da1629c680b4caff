"""The benchmark's models as emitted code on the host. test_device.py runs this under sanitizers."""

import copy
import runpy
import sys

import pytest
import torch

from haltode.solvers.fused import engine
from haltode.solvers.fused.gpu import device
from support import ROOT, devices

_module = runpy.run_path(str(ROOT / "benchmarks" / "models.py"))
NAMES, make = list(_module["MODELS"]), _module["make"]


class _Found(BaseException):
    pass


def for_a_gpu(name):
    """The model's CUDA text and its worker, as they would be on a GPU."""
    text_of = device.cuda_text

    def stop(*outline):
        raise _Found(text_of(*outline), outline[-1])

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Found) as found:  # noqa: PT012
        patch.setattr(engine, "_is_native", lambda y0: False)
        patch.setattr(device.nvrtc, "why_not", lambda device: None)
        patch.setattr(device, "cuda_text", stop)
        make(name, 3)(engine="fused")
    return found.value.args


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
    model = make(name, 7)
    expected = slope_by_differences(model)
    with pytest.MonkeyPatch.context() as patch:
        devices.on_host(patch, ("-O0", *flags))
        check_gradient(model, *expected)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        check_on_the_host(name, *devices.SANITIZERS)
        print(name)
