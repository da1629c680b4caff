"""A function that was written for torchdiffeq's scalar `t` is told that `t` has shape (B,)."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import haltode
from haltode import Event, Impulse

WIDTH = 3
HINT = r"`t` has shape \(B,\).*`t\[:, None\]`.*`haltode.odeint`"
WEIGHT = torch.linspace(-1, 1, (WIDTH + 1) * WIDTH).view(WIDTH + 1, WIDTH)
TABLE = torch.tensor([1.0, 2.0, 3.0])
pytestmark = pytest.mark.filterwarnings("ignore:.*__array_wrap__:DeprecationWarning")


def joined(y, time):
    return torch.cat([y, time], 1) @ WEIGHT


WAYS = {
    "y * t": lambda t, y: y * t,
    "expand": lambda t, y: joined(y, t.expand(len(y), 1)),
    "expand_as": lambda t, y: t.expand_as(y),
    "repeat": lambda t, y: joined(y, t.repeat(len(y))[:, None]),
    "repeat to a column": lambda t, y: joined(y, t.repeat(len(y), 1)),
    "view": lambda t, y: y * t.view(1, 1),
    "reshape": lambda t, y: y * t.reshape(1),
    "unsqueeze": lambda t, y: y * t.unsqueeze(0),
    "float": lambda t, y: y * float(t),
    "item": lambda t, y: y * t.item(),
    "math": lambda t, y: y * math.sin(t),
    "numpy": lambda t, y: y * np.sin(t),
    "if": lambda t, y: y if t < 0.5 else -y,
    "where": lambda t, y: torch.where(t < 0.5, y, -y),
    "ones_like": lambda t, y: joined(y, torch.ones_like(y[:, :1]) * t),
    "full": lambda t, y: joined(y, torch.full((len(y), 1), t)),
    "stack": lambda t, y: y * torch.stack([t, 2 * t, 3 * t]),
    "table": lambda t, y: y * TABLE[int(t)],
    "tensor": lambda t, y: y * torch.tensor([t]),
    "frequencies": lambda t, y: y * torch.sin(TABLE * t),
}
each_way = pytest.mark.parametrize("function", WAYS.values(), ids=WAYS)
# With as many rows as columns, many of the ways broadcast without an error.
each_batch = pytest.mark.parametrize("batch", [4, WIDTH])


def states(batch=4, width=WIDTH):
    return torch.linspace(1, 2, batch * width).view(batch, width)


def message_of(kind, function, y0, **options):
    with pytest.raises(kind) as raised:
        haltode.solve(function, y0, t1=1.0, **options)
    return str(raised.value)


@each_way
def test_each_way_works_where_the_hint_says_so(function):
    assert haltode.odeint(function, states(), torch.tensor([0.0, 0.1]), method="euler").ndim == 3


@each_way
@each_batch
@pytest.mark.parametrize(
    "options",
    [{}, {"method": "rk4", "dt": 0.5}, {"engine": "torchdiffeq"}, {"engine": "fused"}],
    ids=["own clocks", "fixed step", "one clock", "fused"],
)
def test_a_field_gets_the_hint(function, batch, options):
    with pytest.raises(Exception, match=HINT):
        haltode.solve(function, states(batch), t1=1.0, **options)


class Timed(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, t, y):
        return self.function(t, y)


def rest(t, y):
    return 0 * y


def solve_with(y0, **options):
    haltode.solve(rest, y0, t1=1.0, engine="batched", **options)


def run_block(y0, field=rest, halting=lambda t, y: 1 + 0 * y[:, 0], **options):
    haltode.HaltingODE(Timed(field), Timed(halting), time_dependent=True, **options)(y0)


PLACES = {
    "event": lambda f, y0: solve_with(y0, event=lambda t, y: f(t, y)[:, 0] + 9),
    "reset": lambda f, y0: solve_with(y0, event=Event(lambda t, y: t - 0.5, reset=f)),
    "apply": lambda f, y0: solve_with(
        y0, event=Impulse([0.5], torch.ones(1, 1), lambda t, y, value: f(t, y))
    ),
    "diffusion": lambda f, y0: haltode.solve(rest, y0, t1=1.0, diffusion=f, dt=0.5),
    "field": lambda f, y0: run_block(y0, field=f),
    "halting": lambda f, y0: run_block(y0, halting=lambda t, y: f(t, y)[:, 0].exp()),
}


@each_batch
@pytest.mark.parametrize("way", ["y * t", "math", "stack"])
@pytest.mark.parametrize("name", PLACES)
def test_every_kind_of_function_gets_the_hint(name, way, batch):
    with pytest.raises(Exception, match=f"`{name}`.*{HINT}"):
        PLACES[name](WAYS[way], states(batch))


def test_a_result_of_the_wrong_shape_gets_the_hint_and_no_other():
    message = message_of(ValueError, WAYS["y * t"], states(width=1))
    assert "returned shape (4, 4)" in message
    assert "`t` has shape (B,)" in message
    assert "subset" not in message


@pytest.mark.parametrize(
    "event",
    [lambda t, y: y[:, :1] - t, lambda t, y: torch.tensor(float(t) - 0.5)],
    ids=["an event for each row's time", "a scalar"],
)
def test_an_event_of_another_shape_gets_the_hint(event):
    with pytest.raises(ValueError, match=HINT):
        solve_with(states(), event=event)


def test_dropout_args_and_a_tuple_state_do_not_hide_the_cause():
    def field(t, y, rate):
        return nn.functional.dropout(y[0]) * rate * t, y[1]

    with pytest.raises(RuntimeError, match=HINT):
        haltode.solve(field, (states(), states()), t1=1.0, args=states())


@each_batch
def test_a_signal_for_each_row_does_not_hide_the_cause(batch):
    signal = haltode.Interpolant(torch.arange(2.0).repeat(batch, 1), torch.ones(batch, 2, WIDTH))
    with pytest.raises(Exception, match="works with a scalar `t`"):
        haltode.solve(lambda t, y, u: u(t) + y * t, states(batch), t1=1.0, args=signal)


def test_a_branch_that_is_taken_late_gets_the_hint():
    with pytest.raises(RuntimeError, match=HINT):
        haltode.solve(lambda t, y: y * t if y.max() > 3 else y, states(), t1=1.0)


class TwoPartError(LookupError):
    def __init__(self, first, second):
        super().__init__(first, second)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (AssertionError(), AssertionError),
        (KeyError("time"), KeyError),
        (TwoPartError(1, 2), LookupError),
    ],
)
def test_the_error_keeps_its_type_if_it_can_and_is_chained(error, kind):
    def field(t, y):
        if t.ndim:
            raise error
        return y

    with pytest.raises(kind, match=HINT) as raised:
        haltode.solve(field, states(), t1=1.0)
    assert type(raised.value) is kind
    assert raised.value.__cause__ is error


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda t, y: y @ WEIGHT, {}),
        (lambda t, y: y[:, :2] * t[..., None], {}),
        # The first row's time is in the table, so a scalar would work.
        (lambda t, y: y * TABLE[t.long()][..., None], {"t0": torch.tensor([0.0, 0.0, 0.0, 9.0])}),
        (rest, {"event": lambda t, y: t - torch.tensor([0.1, 0.3, 0.5, 2.0]), "dt_max": 0.1}),
    ],
    ids=["a wrong weight", "a wrong shape", "one row's time", "data that is closed over"],
)
def test_other_mistakes_are_not_blamed_on_the_time(function, options):
    assert "scalar `t`" not in message_of(Exception, function, states(), **options)


@pytest.mark.parametrize("batch", [1, WIDTH])
@pytest.mark.parametrize("options", [{}, {"method": "rk4", "dt": 0.1}], ids=["adaptive", "fixed"])
def test_the_way_out_works_and_so_does_a_scalar_on_one_row(batch, options):
    field = WAYS["float"] if batch == 1 else lambda t, y: y * t[:, None]
    sol = haltode.solve(field, states(batch), t1=1.0, engine="batched", **options)
    assert_close(sol.y, states(batch) * math.exp(0.5), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("batch", "uses_time", "trials"), [(4, True, 0), (WIDTH, False, 0), (WIDTH, True, 1)]
)
def test_a_sound_field_is_tried_only_if_its_shapes_leave_a_doubt(batch, uses_time, trials):
    shapes = []

    def field(t, y):
        shapes.append(t.shape)
        return y * t[:, None] if uses_time else y

    with torch.no_grad():
        haltode.solve(field, states(batch), t1=1.0, method="rk4", dt=0.5, engine="batched")
    assert sum(shape != (batch,) for shape in shapes) == trials
