"""The names that the solver accepts, apart from torch so that the config schema can share them."""

from typing import TYPE_CHECKING, Any, Literal

from haltode.core.tableaus import TABLEAUS

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[(*TABLEAUS, "radau5", "milstein")]
AdjointName = Literal["gauss", "quadrature", "backsolve", "backprop"]
EngineName = Literal["auto", "torchdiffeq", "batched", "fused", "torchsde"]
Calculus = Literal["ito", "stratonovich"]
Readout = Literal["mean_field", "endpoint"]
Task = Literal["classification", "regression", "multilabel", "distribution"]

MOST_DEPTH = 10_000  # steps of a residual net or a PonderNet
FIXED_STEP_METHODS = (*(name for name, x in TABLEAUS.items() if not x.adaptive), "milstein")
# Those that converge to the solution in each calculus. The first is the default.
SDE_METHODS = {"ito": ("euler", "milstein"), "stratonovich": ("heun", "midpoint", "rk4")}


class Default(str):
    """A name that the user did not choose, so that an SDE may take another in its place."""


def sde_defaults(calculus: Calculus) -> dict[str, Any]:
    return {"method": SDE_METHODS[calculus][0], "adjoint": "backprop"}


def conflicts(
    method: str,
    adjoint: str,
    engine: str,
    *,
    has_dt: bool,
    noisy: bool,
    calculus: Calculus,
    checkpointed: bool,
) -> list[tuple[str, str]]:
    """The settings that do not go with the others, each with the reason and the way out."""
    stiff = method == "radau5"
    rules = [
        (
            noisy and method not in SDE_METHODS[calculus],
            "method",
            _why_not_for_the_sde(method, calculus),
        ),
        (
            not noisy and method == "milstein",
            "method",
            "Method 'milstein' is for SDEs. Without noise it is 'euler', so choose that.",
        ),
        (
            method in FIXED_STEP_METHODS and not has_dt,
            "dt",
            f"Method {method!r} takes fixed steps. Pass their size as `dt`, such as 0.01"
            + ("." if noisy else ", or choose an adaptive method such as 'tsit5'."),
        ),
        (
            noisy and adjoint != "backprop",
            "adjoint",
            f"The {adjoint} adjoint is for ODEs. An SDE takes 'backprop'.",
        ),
        (
            stiff and adjoint in ("backsolve", "backprop"),
            "adjoint",
            f"Method 'radau5' takes the 'gauss' or the 'quadrature' adjoint, not {adjoint!r}.",
        ),
        (
            checkpointed and adjoint not in ("gauss", "quadrature"),
            "checkpoint_every",
            f"The {adjoint} adjoint has no checkpoints. Choose 'gauss', or do without them.",
        ),
        (
            (stiff or noisy) and engine == "torchdiffeq",
            "engine",
            "The torchdiffeq engine has explicit methods for ODEs only. Choose the engine 'auto'.",
        ),
        (
            not noisy and engine == "torchsde",
            "engine",
            "The torchsde engine solves SDEs only. Choose the engine 'auto'.",
        ),
        (
            noisy and engine == "torchsde" and method == "rk4",
            "engine",
            "The torchsde engine has no 'rk4'. Choose 'heun' or 'midpoint', or the engine 'auto'.",
        ),
    ]
    return [(name, text) for broken, name, text in rules if broken]


def _why_not_for_the_sde(method: str, calculus: Calculus) -> str:
    *others, last = map(repr, SDE_METHODS[calculus])
    suitable = f"{', '.join(others)} or {last}"
    for own, methods in SDE_METHODS.items():
        if method in methods:
            return (
                f"Method {method!r} converges to an SDE's solution in the {own!r} calculus, and "
                f"not in {calculus!r}. Set `calculus` to {own!r}, or choose {suitable}."
            )
    return f"Method {method!r} is for ODEs. An SDE takes {suitable} in the {calculus!r} calculus."
