"""Corners of torch's semantics, each with a value that is worked out by hand.

The check of new programs is off, so that a right value is the tracer's own doing.
"""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.numerics import close, grads

import haltode

pytestmark = [
    pytest.mark.usefixtures("unchecked"),
    pytest.mark.filterwarnings("ignore:This overload", "ignore:.*torch.jit"),
]
EULER = {"t1": 1.0, "method": "euler", "dt": 1.0}
FLOAT, DOUBLE, INTEGER = torch.float32, torch.float64, torch.int64
TWO, LEVELS = torch.tensor(2), torch.tensor([0.1, 0.7], dtype=DOUBLE)


def clamped_through_data(x):
    out = 3 * x
    out.data.clamp_(max=4)
    return out


def seen_by_a_detached_alias(x):
    out = x + 1
    alias = out.detach()
    out.mul_(10)
    return alias + 0


def written_into_an_expansion(x):
    wide = (2 * x).expand(-1, 2)
    wide[:, 1] = 7
    return wide + 0


# The function, the type and the entries of one row of its argument, and that row's result.
TRACED = {
    "a write under an alias": (seen_by_a_detached_alias, FLOAT, [1], [20]),
    "a write into shared entries": (written_into_an_expansion, FLOAT, [1], [7, 7]),
    "a tensor as a shift": (lambda x: x.roll(TWO, 1), FLOAT, [1, 2, 3], [2, 3, 1]),
    "a tensor as a start": (lambda x: x.narrow(1, TWO, 1), FLOAT, [1, 2, 3], [3]),
    "log10 of powers": (lambda x: x.log10().floor(), DOUBLE, [1e3, 1e9, 1e15], [3, 9, 15]),
    "log2 of powers": (lambda x: x.log2().floor(), FLOAT, [8, 2**13, 2**-7], [3, 13, -7]),
    "whole powers": (lambda x: (10**x).floor(), DOUBLE, [2, 3, 5], [100, 1000, 1e5]),
    "zero minus zero": (lambda x: (0 - x[:, :1]).atan2(-x[:, 1:]), FLOAT, [0, 3], [math.pi]),
    "equal products": (
        lambda x: (x[:, :2] * x[:, :2] - x[:, 2:] * x[:, 2:]).sign(),
        FLOAT,
        [0.1, 1.7, 0.1, 1.7],
        [0, 0],
    ),
    "celu": (lambda x: F.celu(x, -2.0), FLOAT, [-2, 3], [2 - 2 * math.e, 3]),
    "addcdiv": (lambda x: torch.addcdiv(x, 3, x + 6, x), FLOAT, [2], [14]),
    "a sum of truncations": (lambda x: x.sum(1, True, dtype=INTEGER), FLOAT, [0.9, 0.9, 2.9], [2]),
    "float32's epsilon": (
        lambda x: F.rms_norm(x.float(), [1]),
        DOUBLE,
        [2.0**-14],
        [(1 + 2**5) ** -0.5],
    ),
    "float32's rounding": (lambda x: (x.float() + 1) - 1, DOUBLE, [1e-9], [0]),
    "a large hypot": (lambda x: x[:, :1].hypot(x[:, 1:]) / 1e25, FLOAT, [5e25, 12e25], [13]),
    "a small hypot": (lambda x: x[:, :1].hypot(x[:, 1:]) * 1e25, FLOAT, [5e-25, 12e-25], [13]),
    "the tail of softplus": (lambda x: F.softplus(x).log(), FLOAT, [-90, -93], [-90, -93]),
    "the tail of sigmoid": (lambda x: x.sigmoid().log(), DOUBLE, [-709.5], [-709.5]),
    "logaddexp of nothing": (lambda x: x.log().logaddexp(x.log()).exp(), FLOAT, [0, 2], [0, 4]),
    "a term that beta drops": (
        lambda x: torch.addmm(torch.tensor([math.inf]), x, torch.ones(2, 1), beta=0),
        FLOAT,
        [1, 2],
        [3],
    ),
    "sorting NaN and infinity": (
        lambda x: x.log().neg().argsort(dim=1, stable=True),
        FLOAT,
        [-1, 0, 2, -1, 1],
        [2, 4, 1, 0, 3],
    ),
    "the greatest is NaN": (lambda x: x.log().neg().topk(2).indices, FLOAT, [0, 1, -1], [2, 0]),
    "the median is NaN": (lambda x: x.log().median(1, True).indices, FLOAT, [3, -1, 2, -1], [1]),
    "a running NaN": (lambda x: x.log().cummax(1).indices, FLOAT, [1, 1, -1, 5], [0, 1, 2, 2]),
    "pooling an infinity": (
        lambda x: F.avg_pool1d(x.log(), 2).exp(),
        FLOAT,
        [0, 1, 2, 8],
        [0, 4],
    ),
    "a large complex divisor": (
        lambda x: (1 / torch.complex(x[:, :1], x[:, 1:])).real * 1e25,
        FLOAT,
        [3e25, 4e25],
        [3 / 25],
    ),
    "floor division by infinity": (lambda x: x // math.inf, FLOAT, [-3, 3], [-1, 0]),
}
# These may take either engine.
OTHERS = {
    "a write through data": (clamped_through_data, FLOAT, [1, 2], [3, 4]),
    "integers beyond 2**24": (lambda x: (x * 1000 + 7) % 10, INTEGER, [123_456], [7]),
    "integers that wrap": (lambda x: x.to(torch.int8) * 3, INTEGER, [100], [44]),
    "a float64 threshold": (lambda x: x > LEVELS, FLOAT, [0.1, 0.7], [1, 0]),
}


@pytest.mark.parametrize("name", TRACED | OTHERS)
def test_the_value(name):
    function, dtype, row, wanted = (TRACED | OTHERS)[name]
    x = torch.tensor([row, row], dtype=dtype)
    y0 = torch.zeros(2, len(wanted), dtype=dtype if dtype.is_floating_point else FLOAT)
    for engine in ("fused" if name in TRACED else "auto", "batched", "torchdiffeq"):
        sol = haltode.solve(lambda t, y, x: function(x).to(y), y0, args=x, engine=engine, **EULER)
        close(sol.y, wanted, rtol=2e-5)


def test_the_slope_of_an_angle_near_the_origin(engine, tensor):
    point = tensor([[5e-25, 12e-25]], True)
    sol = haltode.solve(
        lambda t, y, p: p[:, 0].atan2(p[:, 1]), tensor([0.0]), args=point, engine=engine, **EULER
    )
    close(grads(sol.y, point)[0], [[12e25 / 169, -5e25 / 169]])


@pytest.mark.parametrize("p", [1.5, 4])
def test_a_norm_has_no_slope_at_zero(engine, tensor, p):
    # In one dimension this is y' = −k y², so y = y₀ / (1 + k y₀ t).
    k, y0 = tensor(0.5, True), tensor([[0.0], [2.0]])
    sol = haltode.solve(
        lambda t, y: -k * y * y.norm(p, 1, True), y0, t1=1.0, rtol=1e-8, atol=1e-9, engine=engine
    )
    close(grads(sol.y, k)[0], -1.0)


def test_a_tangent_of_zero_stays_zero_at_an_infinite_slope(engine, tensor):
    def exposure(dose):
        return haltode.solve(
            lambda t, y: torch.stack([0 * t, y[:, 0].sqrt()], 1),
            tensor([[0.0, 0.0]]),
            t1=3.0,
            event=haltode.Impulse(tensor([1.0]), dose * tensor([[[1.0, 0.0]]])),
            engine=engine,
        ).y[0, 1]

    close(torch.func.jacfwd(exposure)(tensor(4.0)), 0.5)  # of 2√dose


@pytest.mark.parametrize("bound", ["min", "max"])
def test_a_bound_that_is_nan_fails_its_row(engine, tensor, bound):
    sol = haltode.solve(
        lambda t, y, limit: y.clamp(**{bound: limit}),
        tensor([1.0, 1.0]),
        args=tensor([math.nan, 1.0]),
        engine=engine,
        throw=False,
        **EULER,
    )
    assert sol.status.tolist() == [haltode.Status.NONFINITE, haltode.Status.REACHED_END]


TABLE = torch.tensor([1.0, 2.0, 3.0])
LOOKUPS = {
    "one_hot": lambda i: F.one_hot(i, 3).sum(1).float(),
    "index": lambda i: TABLE[i],
    "gather from the end": lambda i: TABLE.expand(len(i), 3).gather(1, 2 - i[:, None])[:, 0],
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_that_leaves_its_range_during_the_solve_raises(name):
    def solve(t1, **options):
        return haltode.solve(lambda t, y: LOOKUPS[name](t.long()), torch.zeros(2), t1=t1, **options)

    assert solve(2.5).stats.engine == "fused"
    with pytest.raises((RuntimeError, IndexError), match=r"out of bounds|must be smaller"):
        solve(4.5)
    with pytest.raises(haltode.SolveError):
        solve(4.5, engine="fused")


@pytest.mark.parametrize("factorise", [torch.linalg.cholesky, torch.linalg.inv])
def test_a_factorisation_that_fails_during_the_solve_raises(factorise):
    def solve(t1):
        def field(t, y):
            return (factorise((2 - t).relu()[:, None, None]) > 0).flatten().float()

        return haltode.solve(field, torch.zeros(2), **EULER | {"t1": t1})

    assert solve(1.0).stats.engine == "fused"
    with pytest.raises(torch.linalg.LinAlgError):
        solve(4.0)


def test_a_singular_matrix_has_the_slopes_of_its_determinant():
    entries = torch.tensor([[0.0, 2, 0, 3]], requires_grad=True)
    sol = haltode.solve(
        lambda t, y, a: a.view(-1, 2, 2).det(),
        torch.zeros(1),
        args=entries,
        engine="fused",
        **EULER,
    )
    close(grads(sol.y, entries)[0], [[3, 0, -2, 0]])


@pytest.mark.parametrize("by", ["data", "NumPy"])
def test_a_shared_tensor_has_each_of_its_values_in_turn(by):
    array = np.zeros(1, np.float32)
    rate = torch.from_numpy(array) if by == "NumPy" else torch.zeros(1)

    def term(value, y):
        if by == "NumPy":
            array[0] = value
        else:
            rate.data = torch.tensor([value])
        return rate * y

    sol = haltode.solve(lambda t, y: term(2.0, y) + term(-5.0, y), torch.ones(2), **EULER)
    close(sol.y, -2)


def test_a_use_of_a_frozen_weight_gives_it_no_gradient():
    k = torch.tensor(2.0, requires_grad=True)

    def field(t, y):
        live = k * (1 + 0 * y)
        frozen = 10 * k.requires_grad_(False) * (1 + 0 * y)
        k.requires_grad_(True)
        return live + frozen

    close(grads(haltode.solve(field, torch.ones(1), **EULER).y, k)[0], 1)


@pytest.mark.parametrize("size", [10, 11, 22])
def test_a_tensor_that_the_field_keeps_has_its_gradient_whatever_its_size(size):
    k, kept = torch.tensor(2.0, requires_grad=True), []

    def field(t, y):
        kept[:] = kept or [k.expand(size) * 3]
        return kept[0] + 0 * y

    close(grads(haltode.solve(field, torch.ones(1, size), **EULER).y, k)[0], 3 * size)


BY_SIZE = {
    "a sum of ones": (lambda y: y / torch.ones_like(y).sum(), [1 / 20] * 20),
    "a fill value": (lambda y: y / torch.full_like(y, len(y)), [1 / 20] * 20),
    "late rows": (lambda y: torch.cat([y[:15], 0 * y[15:]]), [1] * 15 + [0] * 5),
}


@pytest.mark.parametrize("name", BY_SIZE)
def test_the_size_of_the_batch_is_not_built_in(name):
    function, slopes = BY_SIZE[name]
    close(haltode.solve(lambda t, y: function(y), torch.ones(20), **EULER).y - 1, slopes)


def test_a_weight_of_zero_does_not_hide_the_size_of_the_batch():
    weight = torch.tensor(0.0)
    for value in (0.0, 8.0):
        weight.fill_(value)
        sol = haltode.solve(lambda t, y: weight / len(y) * y, torch.ones(4), **EULER)
        close(sol.y, 1 + value / 4)


def test_a_random_layer_whose_mode_is_given_by_position_is_random():
    sol = haltode.solve(lambda t, y: torch.rrelu(y, 0.2, 0.4, True), -torch.ones(64), **EULER)
    slopes = -1 - sol.y
    assert 0.2 <= slopes.min() < 0.25
    assert 0.35 < slopes.max() <= 0.4
