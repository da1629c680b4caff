"""An expression is read into a tree and computed with torch. Nothing else of Python's gets in."""

import math
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from haltode.models.equations.expressions import FUNCTIONS, ExpressionError, as_name, parse
from haltode.models.equations.formulas import Formulas
from haltode.models.equations.specification import Specification

NOTHING = Specification([], {}, {}, {}, [], [], {}, {})


def computed(text, **values):
    given = {"t": torch.tensor([2.0], dtype=torch.float64)}
    given |= {name: torch.as_tensor(x, dtype=torch.float64).view(1) for name, x in values.items()}
    return Formulas(NOTHING, [parse(text, "place")[0]])(given, None)[0, 0]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-x**2 + 3 * x / 2 - 1e-1", -4.6),
        ("2 * x^2^.5", 2 * 3**2**0.5),
        ("2**x − 1.5E+1 × t · +x", -82),
        ("(t > 1) + (t <= 1) - (x == 3) - 2 * (x != 3) - (t ≥ 2)", -1),
        ("(1 < t < x) + 10 * (1 < x < t) + 100 * (1 < 2)", 101),
        ("min(x, t, 7) * max(-1, -x)", -2),
        ("ln(x) + sin(pi / 2)", math.log(3) + 1),
        ("lambda * in + None", 11),
        ("µ + k₁", 13),
        ("x\n  + 1", 4),
        ("(-x)**t + (-x)**-1", 9 - 1 / 3),
        ("sqrt(-x) + (-x)**(t / 4) + (-8)**(1 / 3)", 0),
        ("1 / 0 + 9**9**9", math.inf),
        (7, 7),
    ],
)
def test_it_means_what_it_does_on_paper(text, value):
    names = {"x": 3, "lambda": 2, "in": 5, "None": 1, "μ": 6, "k1": 7}
    assert computed(text, **names).item() == pytest.approx(value)


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"min", "max"}))
def test_each_function_is_its_namesake(name):
    others = {"ln": math.log, "abs": abs, "sigmoid": lambda x: 1 / (1 + math.exp(-x))}
    expected = (others.get(name) or getattr(math, name))(0.3)
    assert [computed(f"{name}(x)", x=0.3), computed(f"{name}(0.3)")] == pytest.approx(
        [expected] * 2
    )


@pytest.mark.parametrize("text", ["sqrt(x)", "x**0.75", "x**(t / 4)"])
def test_a_root_of_zero_has_a_finite_slope(text):
    x = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    computed(text, x=x).backward()
    assert x.grad.item() == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("__import__('os').getcwd()", "the sign"),
        ("x.real", "'x.real' is not allowed"),
        ("x[0]", "the sign '['"),
        ("(lambda: 1)()", "the sign ':'"),
        ("exp(x)(x)", "operator is missing"),
        ("exp(*x)", "not allowed"),
        ("exp(x=1)", "not allowed"),
        ("x // 2", "not allowed"),
        ("...", "not allowed"),
        ("x if t else 1", "operator is missing"),
        ("x # + 1", "the sign '#'"),
        ("2x", "Write a product with *"),
        ("2 (x + 1)", "Write a product with *"),
        ("1j", "operator is missing"),
        ("k(x + 1)", "write k * (…)"),
        ("exq(x)", "Did you mean 'exp'?"),
        ("log(x, 2)", "takes one argument"),
        ("max(x)", "two arguments or more"),
        ("net()", "as in net(x, y)"),
        ("net(x", "in quotes"),
        ("x)", "not opened"),
        ("0,5 * x", "decimals with a point"),
        ("dx = -x", "only the right-hand side"),
        ("x²", "x**2"),
        (" ", "It is empty"),
        ("9" * 400, "too large"),
        ("x + " * 100_000 + "x", "may have 2,000"),
        ("(" * 900 + "x" + ")" * 900, "100 deep"),
        ("-" * 1999 + "x", "100 deep"),
        ("x**" * 600 + "x", "100 deep"),
        ("(0<" * 40 + "x" + "<1)" * 40, "not allowed"),
        ("(0==" * 40 + "x" + "==1)" * 40, "not allowed"),
    ],
    ids=lambda text: text[:20],
)
def test_anything_else_is_refused_with_its_cause(text, words):
    with pytest.raises(ExpressionError) as refusal:
        parse(text, "place")
    assert words in str(refusal.value)


PIECES = [*"xt2+-*/()(),<.=é٣· ", ".5", "1e3", "**", "==", "exp(", "min(", "if", "not"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join))
def test_any_text_is_refused_or_can_be_computed(text):
    with suppress(ExpressionError):
        names = parse(text, "place")[0].names
        assert computed(text, **dict.fromkeys(names, 0.5)).dtype == torch.float64


def test_any_column_has_a_name():
    headings = ["Wt", "Body weight (kg)", "a__b", "24 h", "µg/l", "%"]
    names = ["Wt", "Body_weight_kg", "a__b", "_24_h", "μg_l", "_"]
    assert list(map(as_name, headings)) == names
    assert [parse(name, "place")[0].names for name in names] == [[name] for name in names]
