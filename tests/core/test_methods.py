"""The tableaus and quadrature rules, against order conditions and exact integrals."""

import numpy as np
import pytest
import torch
from support.numerics import close

import haltode
from haltode.core import quadrature
from haltode.core.tableaus import TABLEAUS


def order_conditions(tableau, order):
    """(elementary weights of the stages, γ) for every rooted tree of this order, some repeatedly.

    A tree is a smaller one with one more branch grafted onto its root.
    """
    if order == 1:
        return [(np.ones(tableau.dense_stages), 1)]
    return [
        (stock * (tableau.matrix @ branch), order * of_stock / size * of_branch)
        for size in range(1, order)
        for stock, of_stock in order_conditions(tableau, size)
        for branch, of_branch in order_conditions(tableau, order - size)
    ]


@pytest.mark.parametrize("name", TABLEAUS)
def test_a_method_and_its_dense_output_have_their_order(name):
    tableau = TABLEAUS[name]
    theta = 0.37
    dense = theta ** np.arange(1, len(tableau.dense) + 1) @ tableau.dense
    for order in range(1, tableau.order + 1):
        weights, gamma = map(np.array, zip(*order_conditions(tableau, order), strict=True))
        b = tableau.matrix[tableau.stages - 1]
        assert weights @ b == pytest.approx(1 / gamma, abs=1e-13)
        if order < max(tableau.order, 2):
            assert weights @ dense == pytest.approx(theta**order / gamma, abs=1e-13)


@pytest.mark.parametrize(
    ("name", "orders"),
    [("bosh3", [2]), ("dopri5", [4]), ("tsit5", [4]), ("dop853", [5, 3, 5, 5, 5])],
)
def test_the_error_estimates_have_their_orders(name, orders):
    tableau = TABLEAUS[name]
    for estimate, order in zip(tableau.error_weights, orders, strict=False):
        misses = [
            max(abs(estimate @ weights) for weights, _ in order_conditions(tableau, n))
            for n in range(1, order + 2)
        ]
        assert max(misses[:-1]) < 1e-13
        assert misses[-1] > 1e-5


@pytest.mark.parametrize(
    ("rule", "degree"),
    [
        (quadrature.gauss(4, False), 3),
        (quadrature.gauss(5, True), 5),
        (quadrature.gauss(8, True), 9),
        (quadrature.gauss_kronrod(), 23),
    ],
)
def test_a_rule_is_exact_up_to_its_degree(rule, degree):
    legendre = np.polynomial.legendre.legvander(2 * rule.nodes - 1, degree + 1)
    integrals = rule.weights @ legendre
    np.testing.assert_allclose(integrals[:-1], np.eye(degree + 1)[0], atol=1e-13)
    assert abs(integrals[-1]) > 1e-4


@pytest.mark.parametrize(
    "rule", [quadrature.gauss(5, True), quadrature.gauss(8, True), quadrature.gauss_kronrod()]
)
def test_a_checked_rule_sees_a_jump_wherever_it_is(rule):
    for jump in np.linspace(1e-6, 1 - 1e-6, 999):
        assert np.abs(rule.checks @ (rule.nodes > jump)).max() > 1e-3


@pytest.mark.parametrize("engine", ["batched", "torchdiffeq"])
def test_rk4_is_the_classical_rule(engine):
    # On y' = f(t) it is Simpson's rule, which gives 5/24 for ∫t⁴. The 3/8 rule gives 11/54.
    y0 = torch.zeros(1, dtype=torch.float64)
    sol = haltode.solve(lambda t, y: t**4, y0, t1=1.0, method="rk4", dt=1.0, engine=engine)
    close(sol.y, 5 / 24, rtol=1e-14)
