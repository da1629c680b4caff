"""A field that counts its calls reads as if the kernel had called it."""

import pytest
import torch
from torch import nn

import haltode

CALLS = 0


class Counting(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.nfe = start

    def forward(self, t, y):
        self.nfe += 1
        return -4 * y


def in_an_attribute():
    field = Counting(0)
    return field, lambda: field.nfe


def in_a_tensor():
    field = Counting(torch.tensor(0))
    return field, lambda: int(field.nfe)


def in_a_submodule():
    net = nn.Sequential(Counting(0))
    return lambda t, y: net[0](t, y), lambda: net[0].nfe


def in_a_closure():
    calls = 0

    def field(t, y):
        nonlocal calls
        calls += 1
        return -4 * y

    return field, lambda: calls


def in_a_dict():
    log = {"calls": 0}

    def field(t, y):
        log["calls"] += 1
        return -4 * y

    return field, lambda: log["calls"]


def in_a_global():
    def field(t, y):
        global CALLS
        CALLS += 1
        return -4 * y

    return field, lambda: CALLS


@pytest.mark.parametrize(
    "make", [in_an_attribute, in_a_tensor, in_a_submodule, in_a_closure, in_a_dict, in_a_global]
)
def test_a_counter_gains_the_most_evaluations_that_a_row_took(make):
    field, read = make()
    for t1 in (1.0, 5.0):
        before = read()
        stats = haltode.solve(field, torch.tensor([1e-3, 1.0]), t1=t1, engine="fused").stats
        assert read() - before == stats.evaluations.max() > stats.evaluations.min()


def test_a_list_of_the_calls_keeps_a_field_on_batched():
    calls = []
    sol = haltode.solve(lambda t, y: calls.append(None) or -4 * y, torch.ones(2), t1=1.0)
    assert sol.stats.engine == "batched"
    assert len(calls) >= sol.stats.evaluations.max()


def test_so_does_a_counter_in_an_event():
    event = Counting(0)
    sol = haltode.solve(lambda t, y: -y, torch.ones(2), t1=9.0, event=event)
    assert sol.stats.engine == "batched"
    assert event.nfe >= sol.stats.steps.max()
