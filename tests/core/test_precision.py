"""TF32 is off within a call and its derivatives, and everywhere else as the user has set it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import tf32
from torch import backends
from torch.autograd import forward_ad
from torch.nn.functional import conv1d

from haltode.core.precision import in_full_precision
from haltode.core.solution import Resets

CHOICES = [
    "pass",
    "backends.cudnn.allow_tf32 = False",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "backends.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cudnn.allow_tf32 = False; backends.cudnn.rnn.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'; backends.cudnn.conv.fp32_precision = 'tf32'",
]


@pytest.fixture(autouse=True)
def as_on_a_gpu():
    with tf32.as_on_a_gpu():
        yield


def guarded(function, *arguments, rtol=1e-4, adjoint_rtol=1e-4, device="cpu"):
    settings = SimpleNamespace(rtol=rtol, adjoint_rtol=adjoint_rtol)
    problem = SimpleNamespace(span=SimpleNamespace(device=torch.device(device)), settings=settings)
    return in_full_precision(problem, function, *arguments)


def older_switches():
    readers = (
        partial(getattr, backends.cudnn, "allow_tf32"),
        partial(getattr, backends.cuda.matmul, "allow_tf32"),
        torch.get_float32_matmul_precision,
    )
    found = []
    for read in readers:
        try:
            found.append(read())
        except RuntimeError:
            found.append("refused")
    return found


def all_settings():
    levels = backends, backends.cudnn, *tf32.ON_A_GPU, backends.mkldnn.matmul, backends.mkldnn.conv
    return [level.fp32_precision for level in levels], older_switches()


@pytest.mark.parametrize("choice", CHOICES)
def test_both_of_torchs_interfaces_say_off_within_and_the_same_as_before_afterwards(choice):
    exec(choice)
    before = all_settings()
    assert guarded(lambda: (tf32.is_allowed(), older_switches())) == (
        False,
        [False, False, "highest"],
    )
    assert all_settings() == before
    with pytest.raises(ZeroDivisionError):
        guarded(lambda: 1 / 0)
    assert all_settings() == before


def test_a_precision_that_was_inherited_still_is():
    backends.fp32_precision = "tf32"
    guarded(tf32.is_allowed)
    backends.fp32_precision = "ieee"
    assert not tf32.is_allowed()


def test_only_a_loose_tolerance_in_both_passes_or_another_device_keeps_tf32():
    assert guarded(tf32.is_allowed, rtol=1e-2, adjoint_rtol=1e-2)
    assert guarded(tf32.is_allowed, device="meta")
    assert not guarded(tf32.is_allowed, rtol=1e-2, adjoint_rtol=1e-3)
    assert not guarded(tf32.is_allowed, rtol=1e-3, adjoint_rtol=1e-2)


def test_the_last_thread_to_leave_restores_the_settings():
    before, has_entered, may_leave = all_settings(), threading.Event(), threading.Event()

    def second():
        has_entered.set()
        assert may_leave.wait(30)
        return tf32.is_allowed()

    def first():
        outcome = pool.submit(guarded, second)
        assert has_entered.wait(30)
        return outcome

    with ThreadPoolExecutor() as pool:
        outcome = guarded(first)
        may_leave.set()
        assert outcome.result() is False
    assert all_settings() == before


def layer(x):
    return conv1d(x, torch.ones(1, 1, 1)).tanh()


@pytest.mark.parametrize("pack", [lambda y: [(y,)], lambda y: Resets(y, None, None)])
def test_the_backward_pass_is_guarded_but_not_that_of_the_layers_around_it(pack):
    inside = []

    def function(x):
        inside.append(layer(layer(x)))
        return pack(inside[0])

    guarded(function, layer(torch.ones(1, 1, 3, requires_grad=True)))
    loss = layer(inside[0]).sum()
    for _ in range(2):
        with tf32.Convolutions() as seen:
            loss.backward(retain_graph=True)
        assert seen.in_tf32 == [True, False, False, True]


def test_higher_derivatives_are_guarded():
    x = torch.ones(1, 1, 3, requires_grad=True)
    y = guarded(lambda: layer(layer(x)))
    for _ in range(3):
        with tf32.Convolutions() as seen:
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert set(seen.in_tf32) == {False}


def test_the_gradient_of_a_tangent_is_guarded():
    x = torch.ones(1, 1, 3, requires_grad=True)
    with forward_ad.dual_level():
        y = guarded(layer, forward_ad.make_dual(x, x * 2))
        tangent = forward_ad.unpack_dual(y).tangent
    with tf32.Convolutions() as seen:
        tangent.sum().backward()
    assert set(seen.in_tf32) == {False}


def test_a_backward_pass_that_fails_restores_the_settings():
    x = torch.ones(3, requires_grad=True) * 1
    before, y = all_settings(), guarded(torch.sin, x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert all_settings() == before
