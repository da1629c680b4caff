"""The names that the solver accepts, apart from torch so that the config schema can share them."""

import difflib
import reprlib
from collections.abc import Sequence
from typing import Literal, get_args

Method = Literal["rk4", "dopri5", "tsit5"]
Adjoint = Literal["gauss", "quadrature"]
Engine = Literal["auto", "torchdiffeq", "batched", "fused"]
Readout = Literal["mean_field", "endpoint"]

FIXED_STEP_METHODS = ("rk4",)


def suggest(given: object, valid: Sequence[str]) -> str:
    """A sentence or two that offer the valid name nearest to `given`, and list the rest."""
    nearest = isinstance(given, str) and difflib.get_close_matches(given.lower(), valid, 1, 0.5)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Valid names: {', '.join(valid)}."


def check_choice(name: str, given: object, choices: object) -> None:
    """Raise unless `given` is one of the `Literal` type's names."""
    valid = get_args(choices)
    if given not in valid:
        raise ValueError(f"Unknown `{name}` {reprlib.repr(given)}. {suggest(given, valid)}")
