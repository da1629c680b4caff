"""Seeded random programs, in value and in gradient against torch.

The check of new programs is off here, so each of these holds by the tracer's rules alone.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernel import assert_as_in_torch
from test_rules import ORDER, SHARED, SQUARE, V, W, assigned, mass, matrix

import haltode

pytestmark = [
    pytest.mark.usefixtures("unchecked"),
    pytest.mark.filterwarnings("ignore:This overload"),
]


def written(write):
    """A step that changes a copy of its first tensor, by way of some view."""

    def step(a, b):
        out = a.clone()
        write(out, b)
        return out

    return step


def seen_through_an_older_view(a, b):
    out = a * 2
    views = out.T, out.detach(), out.data, out.unfold(1, 2, 2)
    out[:, 1:4] = b[:, :3].sin()
    return (views[0].T + views[1] - views[2] / 2 + views[3].flatten(1)) / 4


def written_through_an_expansion(a, b):
    base = a[:, :2] + 1
    wide = base[:, :, None].expand(-1, -1, 3)
    wide[:, 0, 2] = b[:, 0]
    return wide.flatten(1) + base[:, :1]


def written_into_a_copy(a, b):
    out = a + 1
    matrix(out).mT.reshape(-1, 6).mul_(b)  # Its strides make this a copy,
    out[:, ORDER].zero_()  # and so is this,
    matrix(out).reshape(-1, 6)[:, 0].neg_()  # but this is a view.
    return out


def filled_for_the_batch(a, b):
    out = torch.zeros(len(a), 2, 3, dtype=a.dtype)
    out[:, 0] = V[:3].expand(len(a), -1)
    second = out[:, 1]
    second.copy_(a[:, 3:])
    out[:, 0, 1] += b[:, 0]
    return out.flatten(1)


def digits(a, dtype=torch.int64):
    return (a.detach().tanh() * 7.3).to(dtype)


ONE, SLOPE = torch.tensor(1), torch.tensor(0.3, dtype=torch.float64)
MASK = ORDER > 1
# Each takes two tensors of shape (batch, 6), and gives another of moderate size.
ARITHMETIC = [
    *(lambda a, b: a + b, lambda a, b: b - a, lambda a, b: -a, lambda a, b: a * b.tanh()),
    *(lambda a, b: a / (1 + b * b), lambda a, b: a * V - 0.3, lambda a, b: a * b[:, 2:3].sin()),
    *(lambda a, b: F.silu(a), lambda a, b: F.gelu(a), lambda a, b: F.softplus(a - b)),
    *(lambda a, b: torch.where(a > 0.1, a, b), lambda a, b: a.clamp(-1, 1), lambda a, b: a.cos()),
    *(lambda a, b: a.flip(1), lambda a, b: a.roll(1, 1), lambda a, b: a[:, ORDER]),
    *(lambda a, b: a - b.mean(1, keepdim=True), lambda a, b: a.softmax(1), lambda a, b: a.detach()),
    *(lambda a, b: F.linear(a, SQUARE, V) / 2, lambda a, b: (a @ W.T).tanh() @ W / 3),
    *(lambda a, b: torch.cat([a[:, :2], b[:, 2:]], 1), lambda a, b: F.layer_norm(a + V, [6], V)),
    *(lambda a, b: matrix(a.contiguous()).mT.flatten(1), lambda a, b: a.cumsum(1) / 3),
    lambda a, b: (matrix(a.contiguous()) @ mass(b.tanh())).flatten(1),
    *(lambda a, b: a.repeat(1, 2).square().sum(1, True).add(1).log() - b, lambda a, b: 0 * a + 1),
]
VIEWS_AND_WRITES = [
    lambda a, b: assigned(a),
    seen_through_an_older_view,
    written_through_an_expansion,
    written_into_a_copy,
    filled_for_the_batch,
    written(lambda out, b: out.add_(b, alpha=0.3)),
    written(lambda out, b: out[:, ::2].copy_(b[:, 1::2])),
    written(lambda out, b: out.T[4].sub_(b[:, 0])),
    written(lambda out, b: out.narrow(1, 1, 3).clamp_(-0.4, 0.7)),
    written(lambda out, b: matrix(out).diagonal(1, 1, 2).fill_(0.6)),
    written(lambda out, b: out.masked_fill_(b > 0.1, -0.3)),
    written(lambda out, b: out.__setitem__((..., MASK), b[:, :3])),
    written(lambda out, b: out.index_add_(1, ORDER, b, alpha=0.5)),
    written(lambda out, b: out.scatter_(1, ORDER[None, 3:].expand(len(b), 3), b[:, :3])),
    written(lambda out, b: F.leaky_relu(out[:, 2:], 0.2, inplace=True)),
    written(lambda out, b: out[:, :3].addcmul_(b[:, 3:].cos(), V[:3], value=-0.7)),
    written(lambda out, b: matrix(out).triu_()),
]
TYPES = [
    lambda a, b: digits(a) // 3 + b,
    lambda a, b: (digits(a) * digits(b) % 5 - 2) * b.cos(),
    lambda a, b: digits(a, torch.int32).fmod(-3) * b.sin(),
    lambda a, b: digits(a).div(2, rounding_mode="trunc") - b,
    lambda a, b: (digits(a) / 3).to(a.dtype) + b,  # The quotient is a float32.
    lambda a, b: (digits(a, torch.int8) ** 2 - digits(b)).to(a.dtype) * 0.03,
    lambda a, b: (digits(a).cumsum(1) > digits(b).sum(1, True)) * a,
    lambda a, b: ((a > 0.1) + (b > 0.1)) * a + ((a > 0.2) ^ MASK),
    lambda a, b: (a.detach() * 1.37).sum(1, True, dtype=torch.int64) * 0.125 + b,
    lambda a, b: a.detach().float().mul(0.37).add(ORDER) * b.cos(),
    lambda a, b: torch.where(a > 0.1, digits(b), 0.3 * a),
    lambda a, b: torch.cat([digits(a)[:, :2], b[:, 2:5], a[:, :1] > 0.1], 1),
    lambda a, b: digits(a).clone().copy_(b.detach() * 1.37 + 0.01) + a,
    lambda a, b: a.gather(1, digits(b) % 6),
    lambda a, b: V[digits(a).clamp(-6, 5)] * b.cos(),
]
KEYWORDS = [
    lambda a, b: torch.sub(other=b, input=a, alpha=0.7),
    lambda a, b: torch.addcdiv(a, 0.5, b, 2 + a.cos()),
    lambda a, b: torch.addcmul(a, tensor2=b.sin(), tensor1=V, value=-1.3),
    lambda a, b: torch.add(a, 0.4, b),
    lambda a, b: torch.roll(shifts=ONE, dims=-1, input=a),
    lambda a, b: torch.sum(a, axis=1, keepdims=True) / 3 - b,
    lambda a, b: torch.clamp(input=a, max=b + 0.0123),
    lambda a, b: a.clamp(SLOPE, 0.9),
    lambda a, b: F.leaky_relu(a, negative_slope=SLOPE),
    lambda a, b: torch.celu(a.tanh(), alpha=-1.5),
    lambda a, b: F.softplus(a, threshold=1.1, beta=-0.7),
    lambda a, b: torch.rrelu(a, 0.1, 0.4, False),
    lambda a, b: torch.addmm(V.detach() * math.nan, a, SQUARE, beta=0) / 2,
    lambda a, b: torch.linalg.vector_norm(a + V, ord=-1.5, dim=(1,), keepdim=True) - b,
    lambda a, b: torch.std(a + V, 1, False, True) + b,
    lambda a, b: torch.lerp(a, b, weight=0.8),
    lambda a, b: a.narrow(dim=1, start=ONE, length=1) * b.cos(),
    lambda a, b: mass(a).tril(diagonal=-ONE).flatten(1)[:, 3:].tanh(),
    lambda a, b: torch.round(a * 123.4, decimals=-1) / 100 + b,
]


def programs(steps, most):
    earlier = st.integers(0, 5)
    return st.lists(st.tuples(st.sampled_from(steps), earlier, earlier), min_size=2, max_size=most)


def composed(steps):
    def composition(x, other):
        values = [x, other]
        for step, i, j in steps:
            value = step(values[i % len(values)], values[j % len(values)])
            values.insert(0, value.to(x.dtype).contiguous())
        return torch.cat(values[:3], 1)

    return composition


FAMILIES = {"views and writes": VIEWS_AND_WRITES, "types": TYPES, "keywords": KEYWORDS}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_step_alone(family):
    for step in FAMILIES[family]:
        function = composed([(step, 0, 1)])
        assert_as_in_torch(function, torch.randn(2, 5, 6).double(), SHARED, 1e-10)


@settings(max_examples=200)
@given(
    steps=programs(ARITHMETIC + VIEWS_AND_WRITES + TYPES + KEYWORDS, 12),
    batch=st.sampled_from([1, 3, 6, 11, 37]),
)
def test_random_compositions(steps, batch):
    torch.manual_seed(0)
    assert_as_in_torch(composed(steps), torch.randn(2, batch, 6).double(), SHARED, 1e-9)


# Each is well conditioned wherever it is defined, so that a chain of them loses few digits.
AT_EXTREMES = [
    *(
        torch.mul,
        torch.div,
        torch.hypot,
        torch.atan2,
        torch.copysign,
        lambda a, b: a.where(a < b, b),
    ),
    *(lambda a, b: a.abs() + b.abs(), lambda a, b: 0 - a, lambda a, b: a + 0, lambda a, b: a * 0),
    *(lambda a, b: a.abs().sqrt(), lambda a, b: a.rsqrt(), lambda a, b: 1 / a, lambda a, b: a**3),
    # Between 0 and −0, torch's own choice depends on the place in a vector. Adding 0 hides that.
    *(lambda a, b: a.clamp(min=b) + 0, lambda a, b: a.clamp(max=b) + 0),
    *(lambda a, b: a.maximum(b) + 0, lambda a, b: a.fmin(b) + 0),
    *(lambda a, b: a.tanh(), lambda a, b: a.asinh(), lambda a, b: a.atan(), lambda a, b: a.sign()),
    *(lambda a, b: a.abs().log1p(), lambda a, b: a.relu(), lambda a, b: a.nan_to_num(2.0, 3.0)),
]
# These magnify a rounding error, so they come alone.
SENSITIVE = [
    *(torch.add, torch.sub, torch.pow, torch.fmod, torch.floor_divide),
    lambda a, b: a % (b * 1.0123),
    *(torch.xlogy, torch.logaddexp, lambda a, b: a * a - b * b, lambda a, b: a.lerp(b, 1.0)),
    *(lambda a, b: a.exp(), lambda a, b: a.exp2(), lambda a, b: a.expm1(), lambda a, b: a.sinh()),
    *(lambda a, b: a.log(), lambda a, b: a.log2().floor(), lambda a, b: a.log10().floor()),
    *(lambda a, b: a.sigmoid(), lambda a, b: F.softplus(a), lambda a, b: F.silu(a)),
    *(lambda a, b: F.logsigmoid(a), lambda a, b: F.elu(a), lambda a, b: a.ceil()),
    *(lambda a, b: torch.stack([a, b]).sum(0), lambda a, b: torch.stack([a, b]).logsumexp(0)),
    *(lambda a, b: torch.stack([a, b]).softmax(0)[0], lambda a, b: torch.stack([a, b]).amax(0) + 0),
]
SIZES = [0.0, 1e-30, 3e-20, 1e-3, 0.5, 1.0, 3.0, 10.0, 60.0, 1e3, 2.0**24, 4e20, 1e38, math.inf]


def as_solved(function, x, other):
    """As `args`, since a state must be finite."""
    zeros = torch.zeros_like(function(x, other))
    options = {"t1": 1.0, "method": "euler", "dt": 1.0, "engine": "fused"}
    return haltode.solve(lambda t, y, args: function(*args), zeros, args=(x, other), **options).y


def described(x):
    """Any number as finite ones: its value, whether it is NaN or infinite, and its sign."""
    sign = torch.ones_like(x).copysign(x).where(~x.isnan(), 0)
    return torch.stack([x.where(x.isfinite(), 0) / 4, x.isnan(), x.isinf(), sign], 1)


def assert_alike_at_extremes(steps, dtype):
    values = torch.tensor([*SIZES, *(-x for x in SIZES), math.nan], dtype=dtype)
    inputs, limits = torch.cartesian_prod(values, values).unbind(1), torch.finfo(dtype)

    def results(x, other):
        values = [x, other]
        for step, i, j in steps:
            values.insert(0, step(values[i % len(values)], values[j % len(values)]))
        return values

    def function(x, other):
        return results(x, other)[0]

    def description(x, other):
        return described(function(x, other))

    got, want = as_solved(description, *inputs), description(*inputs)
    torch.testing.assert_close(got, want, rtol=300 * limits.eps, atol=limits.tiny)

    # torch's slopes overflow or cancel before its values do, so here all results are moderate.
    sizes = torch.stack(results(*inputs)).abs()
    moderate = ((sizes > 1e-7) & (sizes < 1e7)).all(0)
    inputs = [x[moderate].requires_grad_() for x in inputs]
    if any(step is torch.floor_divide for step, _, _ in steps):  # torch has no derivative of it.
        return

    def gradients(out, inputs):
        return torch.stack(torch.autograd.grad(out.sum(), inputs, materialize_grads=True), 1)

    want = gradients(function(*inputs), inputs)
    rows = want.isfinite().all(1)
    inputs = [x[rows].detach().requires_grad_() for x in inputs]
    got = gradients(as_solved(function, *inputs), inputs)
    # Against the largest that a slope could be before its terms cancel.
    scale = sizes[:, moderate][:, rows].amax(0)[:, None] / torch.stack(inputs, 1).abs()
    assert ((got - want[rows]).abs() <= 1e3 * limits.eps * (want[rows].abs() + scale)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("number", range(len(SENSITIVE + AT_EXTREMES)))
def test_each_step_at_extreme_values(number, dtype):
    assert_alike_at_extremes([((SENSITIVE + AT_EXTREMES)[number], 0, 1)], dtype)


@settings(max_examples=60)
@given(steps=programs(AT_EXTREMES, 4))
def test_random_compositions_at_extreme_values(steps):
    assert_alike_at_extremes(steps, torch.float64)
