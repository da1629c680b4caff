"""A method and its adjoint's quadrature rule, as the numbers that `csrc/method.h` reads."""

from array import array
from functools import cache
from typing import Any

import numpy as np

from haltode.core import quadrature, radau
from haltode.core.tableaus import TABLEAUS


@cache
def describe_method(name: str, adjoint: str) -> "array[float]":
    implicit, sizes = name == "radau5", list(method_constants(name, adjoint).values())
    order, c, a, errors, dense = _radau() if implicit else _explicit(name)
    rule = _rule(adjoint, order, len(errors) > 0)
    # The ends have no weight. The kernel takes them last, and for the checks alone.
    inside = rule.inside
    order_of_nodes = np.argsort(~inside, kind="stable")
    checks = (
        () if rule.checks is None else np.vstack([rule.checks, rule.roughness])[:, order_of_nodes]
    )
    parts = [sizes[:5], c, a, errors, dense, sizes[5:], rule.nodes[inside], rule.weights[inside]]
    parts += [checks, *(_eigenbasis() if implicit else ())]
    return array("d", np.concatenate([np.ravel(part) for part in parts], dtype=np.float64))


def method_constants(name: str, adjoint: str) -> dict[str, int]:
    """Its sizes, by their names in emitted code and in the order in which the kernel reads them."""
    implicit = name == "radau5"
    order, c, _, errors, dense = _radau() if implicit else _explicit(name)
    rule, long_panels = (
        _rule(adjoint, order, len(errors) > 0),
        adjoint == "quadrature" and not implicit,
    )
    return {
        "kOrder": order,
        "kStages": len(c),
        "kDegree": len(dense),
        "kErrorEstimates": len(errors),
        "kImplicit": implicit,
        "kNodes": int(rule.inside.sum()),
        "kChecks": 0 if rule.checks is None else len(rule.checks),
        "kStepsInAPanel": quadrature.STEPS_IN_A_KRONROD_PANEL if long_panels else 1,
    }


def _rule(adjoint: str, order: int, adaptive: bool) -> quadrature.QuadratureRule:
    return (
        quadrature.gauss_kronrod() if adjoint == "quadrature" else quadrature.gauss(order, adaptive)
    )


def _explicit(name: str) -> tuple[Any, ...]:
    tableau = TABLEAUS[name]
    errors = [tableau.error, *tableau.null_rules] if tableau.adaptive else []
    # The kernel always reads two null rules.
    errors += [np.zeros(tableau.stages)] * (len(errors) == 2)
    return tableau.order, tableau.nodes, tableau.matrix, errors, tableau.dense


def _radau() -> tuple[Any, ...]:
    """With stages at the start, at the three nodes, at the inner check and at the end."""
    c = np.array([0, *radau.NODES, radau.CHECKS[1], 1])
    dense, powers = np.pad(radau.DENSE, ((0, 0), (1, 2))), np.arange(1, 4)
    slopes_of_cubic = powers * c[:, None] ** (powers - 1) @ dense
    defects = (slopes_of_cubic - np.eye(len(c)))[[0, 4]]
    return 4, c, c[:, None] ** powers @ dense, radau.GAMMA * defects, dense


def _eigenbasis() -> list[Any]:
    """Of Radau IIA's matrix: the real eigenvalue and a complex one, and their rows and columns."""
    values, vectors = np.linalg.eig(radau.A)
    real, upper = np.abs(values.imag).argmin(), values.imag.argmax()
    parts = values, np.linalg.inv(vectors), vectors.T
    return [[x[real].real, x[upper].real, x[upper].imag] for x in parts]
