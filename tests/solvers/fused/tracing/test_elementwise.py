"""Each elementwise function that can be traced, and its first two derivatives, against torch's."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from support.kernel import assert_as_in_torch, in_kernel

from haltode import Status
from haltode.solvers.fused.interface import OPCODES
from haltode.solvers.fused.program.graph import TRANSPARENT
from haltode.solvers.fused.program.operations import OPERATIONS
from haltode.solvers.fused.tracing.rules import RULES, RuleKind

# The places of kinks and poles, and then magnitudes from tiny to beyond overflow.
KINKS = [0.0, 0.5, 1.0, 2.0, 3.0, 6.0]
SIZES = [1e-6, 0.013, 0.37, 0.83, 1.7, 4.4, 11.3, 21.0, 55.5, 130.0, 1000.25, 20000.5]

# How to call those that take more than tensors of numbers, or have options.
CALLS = {
    "add": lambda f, a, b: f(a, b, alpha=0.3) + f(a, b),
    "sub": lambda f, a, b: f(a, b, alpha=0.3) + f(a, b),
    "div": lambda f, a, b: (
        f(a, b) + f(a, b, rounding_mode="floor") + f(a, b, rounding_mode="trunc")
    ),
    "remainder": lambda f, a, b: f(a, 1.0123 * b),
    "sinc": lambda f, a: f(a.where(a.abs() > 0.1, 0)),  # Near 0 its slope cancels, in torch too.
    "addcmul": lambda f, a, b: f(a, b, a, value=0.7),
    "addcdiv": lambda f, a, b: f(a, a, b, value=0.7),
    "where": lambda f, a, b: f(a > b, a * a, b) + a.where(a < 1, 0.25),
    "masked_fill": lambda f, a, b: f(a, b > 0, 0.3),
    "clamp": lambda f, a, b: f(a, -0.7, 1.3) + f(a, max=b + 0.01) + f(a, min=0),
    "clip": lambda f, a: f(a, -1, 2),
    "clamp_min": lambda f, a: f(a, 0.5),
    "clamp_max": lambda f, a: f(a, 0.5),
    "round": lambda f, a: f(a) + f(a + 0.001, decimals=1),
    "nan_to_num": lambda f, a: f(a.detach().log(), 3.3, 4.4, 5.5) + f(a),
    "logit": lambda f, a: f(a, 0.01),
    "softplus": lambda f, a: f(a) + f(a, 2.5, 7),
    "elu": lambda f, a: f(a) + f(a, 0.3),
    "celu": lambda f, a: f(a, 0.5),
    "gelu": lambda f, a: f(a) + f(a, approximate="tanh"),
    "leaky_relu": lambda f, a: f(a) + f(a, 0.3),
    "rrelu": lambda f, a: f(a),
    "prelu": lambda f, a: f(a, a.new_tensor([0.25])),
    "hardtanh": lambda f, a: f(a) + f(a, -2, 3),
    "threshold": lambda f, a: f(a, 0.5, 7.7),
    "dropout": lambda f, a: f(a, 0.5, training=False),
    "fill": lambda f, a: f(a, 0.3) + a.clone().zero_(),
    "detach": lambda f, a: a * f(a) * a.data,
    "lerp": lambda f, a, b, c: f(a, b, c),
}
BINARY = """mul lt le gt ge eq ne maximum minimum fmax fmin fmod floor_divide copysign pow atan2
multiply less less_equal greater greater_equal not_equal arctan2 subtract rsub divide true_divide
hypot logical_and logical_or logical_xor heaviside xlogy logaddexp"""
# Functions that torch expands to the operators which have rules.
EXPANDED = """multiply less less_equal greater greater_equal not_equal arctan2 subtract divide
true_divide negative positive absolute square fix isfinite clip arcsin arccos arctan arcsinh arccosh
arctanh ndtr expit selu rrelu prelu relu6 softsign logsigmoid tanhshrink dropout"""
# Operators that only the kernel has, or that those functions, `test_operators` or `torch.func` use.
INTERNAL = """add_product sub_product sqrt_cubed through_tanh silu_slope gelu_slope alias to_float32
zero _prelu_kernel rrelu_with_noise log_sigmoid_forward bitwise_not bitwise_and bitwise_or
bitwise_xor tanh_backward sigmoid_backward silu_backward with_slope"""
WITH_A_RULE = {
    name.partition(".")[0] for name, rule in RULES.items() if rule.kind is RuleKind.ELEMENTWISE
}
ELEMENTWISE = WITH_A_RULE - set(INTERNAL.split()) | set(EXPANDED.split())
# torch has no derivative for these, and the kernel's is zero.
STEPS = {"floor_divide", "heaviside"}
# torch itself has a float32 constant, or a slope of exactly 1 beyond a threshold.
ROUGH = {"hardsigmoid": 1e-7, "softplus": 1e-9}


def call_for(name):
    """A function of some tensors that uses the rule of this name, and how many it takes."""
    spaces = (F, torch, torch.special, torch.Tensor)
    function = next(getattr(space, name) for space in spaces if hasattr(space, name))
    call = CALLS.get(name, lambda f, *x: f(*(y.detach() if name in STEPS else y for y in x)))
    count = CALLS[name].__code__.co_argcount - 1 if name in CALLS else 1 + (name in BINARY.split())
    return (lambda *x: call(function, *x)), count


def grid(count, values, dtype):
    signed = sorted({sign * x for x in values for sign in (1, -1)})
    return torch.tensor(list(product(signed, repeat=count)), dtype=dtype).unbind(1)


def slopes(function, inputs, **options):
    inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]
    total = (function(*inputs) + 0 * inputs[0]).sum()
    return torch.autograd.grad(total, inputs, materialize_grads=True, **options)


def within_range(function, inputs):
    """The rows at which the value and the slopes have a size that the inputs' type can hold."""
    exact, largest = [x.double() for x in inputs], torch.finfo(inputs[0].dtype).max ** 0.5
    found = torch.stack([function(*exact).double(), *slopes(function, exact)])
    return [x[(found.abs() < largest).all(0)] for x in inputs]


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("name", sorted(ELEMENTWISE))
def test_the_value_and_the_slope_over_the_whole_range(name):
    function, count = call_for(name)
    values = KINKS + SIZES if count < 3 else SIZES[2:6]
    inputs = grid(count, values, torch.float64)
    assert_as_in_torch(function, within_range(function, inputs), (), ROUGH.get(name, 1e-11))
    with torch.no_grad():
        failed = in_kernel(function, *inputs, throw=False)[1] == Status.NONFINITE
    assert torch.equal(failed, ~function(*inputs).isfinite())

    # In float32 a large argument has lost the digits that a remainder or a power depends on.
    inputs = grid(count, values if count == 1 else values[:-6] or values, torch.float32)
    assert_as_in_torch(function, within_range(function, inputs), tolerance=3e-6)


@pytest.mark.parametrize("name", sorted(ELEMENTWISE - {"hardsigmoid"}))
def test_the_second_derivative(name):
    function, count = call_for(name)
    inputs = within_range(function, grid(count, SIZES[2:6], torch.float64))
    inputs = [x + 0.01 * i for i, x in enumerate(inputs)]  # No two are then equal.

    def slope(*x):
        with torch.enable_grad():
            return sum(slopes(function, x, create_graph=True))

    assert_as_in_torch(slope, within_range(function, inputs), tolerance=1e-10)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, 0.5, 1.5, 2.5, -0.5, -1.5, 0.3, 21])
def test_fixed_powers(exponent):
    def power(x):
        return x**exponent

    assert_as_in_torch(power, within_range(power, grid(1, KINKS + SIZES[:-3], torch.float64)))


def test_operators():
    def arithmetic(a, b):
        total = (2 - a) / b + 3 / b - (+a) * 2**b + a % 0.7 + 5 % b.detach() + a.detach() // 0.3
        total += abs(a) ** b
        total *= -b
        total -= 1
        total /= 3
        return total

    def logic(a, b):
        mask = ~(a > b) & (a != 1) | (b <= -1) ^ (a >= 0.5)
        mask |= torch.bitwise_not(a == b).bitwise_and(a < 0).bitwise_xor(b > 2).bitwise_or(a > 4)
        return mask * a + mask.float() + (a * 3).long() * b

    for function in (arithmetic, logic):
        assert_as_in_torch(function, grid(2, SIZES[2:6], torch.float64))


@pytest.mark.usefixtures("build")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        *((torch.exp, -80, 80), (torch.expm1, -1e-3, 1e-3), (torch.log, 1e-30, 9)),
        *((torch.log1p, -1e-3, 1e-3), (torch.tanh, -1e-3, 10), (torch.sigmoid, -8, 20)),
        *((F.softplus, -60, 19), (torch.sin, 1e-3, 3), (torch.cos, -1.5, 1.5)),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_the_elementary_functions_are_within_a_few_roundings(function, low, high, dtype):
    x = (low + (high - low) * torch.rand(20_000, dtype=torch.float64)).to(dtype)
    error = in_kernel(function, x)[0] / function(x.double()) - 1
    assert error.abs().max() < 5 * torch.finfo(dtype).eps


def test_every_operation_that_a_trace_can_have_has_a_derivative():
    of_steps = {"copy", "multiply_add", "add_where", "at_least", "at_most", "larger_magnitude"}
    of_steps |= {"finite_or", "random_size"}
    on_single_numbers = {name for name, code in OPCODES.items() if code < OPCODES["dot"]}
    assert on_single_numbers - of_steps == set(OPERATIONS) - set(TRANSPARENT)


def test_a_nan_is_kept_where_torch_keeps_it():
    functions = [F.relu, torch.tanh, torch.sigmoid, torch.exp, F.softplus, F.elu, F.gelu, F.silu]
    functions += [torch.sin, torch.log, torch.abs, F.hardtanh, lambda x: x.clamp(0, 1)]
    functions += [lambda x: x.maximum(torch.ones_like(x)), lambda x: torch.ones_like(x).minimum(x)]

    def are_nan(x):
        return torch.stack([f(x + math.nan).isnan() for f in functions], 1)

    for dtype in (torch.float32, torch.float64):
        assert in_kernel(are_nan, torch.ones(1, dtype=dtype))[0].all()
