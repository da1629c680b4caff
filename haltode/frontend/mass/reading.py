"""Checking a user's `mass`."""

from typing import Any

import torch
from torch import Tensor

from haltode._torch import unwrapped
from haltode.core.functions import StateLayout
from haltode.frontend.complex_states import ComplexLayout


def read_mass(given: Any, layout: StateLayout, like: Tensor) -> Tensor:
    """A real matrix over the flat state, or its diagonal.

    A tensor keeps its type, whose rounding decides the rank.
    """
    if not isinstance(given, Tensor):
        given = _as_tensor(given, like.dtype)
    size = layout.of_entries.size if isinstance(layout, ComplexLayout) else layout.size
    if given.shape not in ((size,), (size, size)):
        raise ValueError(
            f"`mass` has shape {tuple(given.shape)}. For {size} entries in a sample's state it "
            f"must be ({size}, {size}), or ({size},) for a diagonal. All the samples share it."
        )
    mass = given if given.layout is torch.strided else given.to_dense()
    if mass.dtype.to_real() not in (torch.float32, torch.float64):
        mass = mass.to(like.dtype)
    if not unwrapped(mass).isfinite().all():
        raise ValueError("`mass` must be finite.")
    if isinstance(layout, ComplexLayout):
        return _in_real_numbers(mass, layout)
    if mass.is_complex():
        raise TypeError("`mass` is complex, and `y0` is real. Make `y0` complex.")
    return mass


def _as_tensor(given: Any, dtype: torch.dtype) -> Tensor:
    """With the precision of `dtype`, and complex if any of the numbers is."""
    try:
        if isinstance(given, list | tuple) and any(
            isinstance(x, Tensor | list | tuple) for x in given
        ):
            return torch.stack([_as_tensor(x, dtype) for x in given])  # This keeps gradients.
        is_complex = torch.as_tensor(given).is_complex()
        return torch.as_tensor(given, dtype=dtype.to_complex() if is_complex else dtype)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            "`mass` must be a constant matrix or diagonal, as a tensor or a list of numbers, not "
            f"{type(given).__name__}. For a mass that depends on t or y, solve for dy/dt in the "
            "field."
        ) from None


def _in_real_numbers(mass: Tensor, layout: ComplexLayout) -> Tensor:
    if mass.ndim == 1 and not mass.is_complex():
        return mass.repeat(2)[layout.places]
    mass = (mass.diag() if mass.ndim == 1 else mass).to(mass.dtype.to_complex())
    upper, lower = torch.cat([mass.real, -mass.imag], 1), torch.cat([mass.imag, mass.real], 1)
    columns = torch.cat([upper, lower])[:, layout.places]
    left_out = sorted(set(range(len(columns))) - set(layout.places))
    if unwrapped(columns[left_out]).any():
        raise ValueError(
            "`mass` makes the equation of a real entry complex. Make all of `y0` complex."
        )
    return columns[layout.places]
