"""The noise of an SDE: the shapes that a diffusion may have, and the normal numbers of a step."""

import math
from typing import Any

import torch
from jaxtyping import Float, Int64
from torch import Tensor

from haltode import _torch
from haltode.core.functions import SUBSET_HINT, StateLayout, as_numbers

# Each entry's factor of a noise of its own, or each entry's factor of each of the shared noises.
Diffusion = Float[Tensor, "rows state"] | Float[Tensor, "rows state noises"]
# Unsigned 32-bit words, in a type that has arithmetic on every device.
Words = Int64[Tensor, "..."]

_WORD = 2**32 - 1
_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_INCREMENTS = 0x9E3779B9, 0xBB67AE85


def flatten_diffusion(layout: StateLayout, value: Any, rows: int, dtype: torch.dtype) -> Diffusion:
    """What `diffusion` returned for `rows` rows."""
    parts = [as_numbers("diffusion", part, dtype) for part in layout.parts("diffusion", value)]
    noises = parts[0].shape[1 + len(layout.shapes[0]) :]
    flat = []
    for part, shape, size in zip(parts, layout.shapes, layout.sizes, strict=True):
        if part.shape != (rows, *shape, *noises) or len(noises) > 1 or 0 in noises:
            raise ValueError(
                f"`diffusion` returned shape {tuple(part.shape)} for a state of shape "
                f"{(rows, *shape)}. They must be equal, for a noise in each entry; or for M noises "
                f"that the entries share, each tensor has a last axis of M more. {SUBSET_HINT}"
            )
        flat.append(part.reshape(rows, size, *noises))
    return flat[0] if len(flat) == 1 else torch.cat(flat, 1)


def unflatten_diffusion(layout: StateLayout, matrix: Float[Tensor, "rows state noises"]) -> Any:
    """In the user's structure, with the noises along the last axis of each tensor."""
    return _torch.tree_map(lambda part: part.movedim(1, -1), layout.unflatten(matrix.mT))


def check_noise_suits(method: str, is_diagonal: bool) -> None:
    if method == "milstein" and not is_diagonal:
        raise ValueError(
            "Method 'milstein' takes diagonal noise only, since noises that the entries share need "
            "Lévy areas. Choose 'euler', or return a `diffusion` that is shaped like the state."
        )


def philox(counter: list[Words], key: list[int]) -> list[Words]:
    """Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), with a key of two words."""
    x0, x1, x2, x3 = counter
    for _ in range(_ROUNDS):
        # A product may wrap around to a negative number, which has the same 64 bits.
        first, second = x0 * _MULTIPLIERS[0], x2 * _MULTIPLIERS[1]
        x0 = ((second >> 32) ^ x1 ^ key[0]) & _WORD
        x2 = ((first >> 32) ^ x3 ^ key[1]) & _WORD
        x1, x3 = second, first
        key = [(k + step) & _WORD for k, step in zip(key, _KEY_INCREMENTS, strict=True)]
    return [x0, x1 & _WORD, x2, x3 & _WORD]


def standard_normals(
    seed: int,
    rows: Int64[Tensor, " rows"],
    steps: Int64[Tensor, "*steps rows"],
    noises: int,
    dtype: torch.dtype,
) -> Float[Tensor, "*steps rows noises"]:
    """Z of the step that a row takes after so many `steps`. The fused kernel draws the same.

    Each number is a function of the seed, the row's index, the step and the noise, so nothing is
    stored for the backward pass, and no row depends on its batch.
    """
    fours = torch.arange(math.ceil(noises / 4), device=rows.device)
    counter = [fours, steps[..., None], rows[:, None] & _WORD, rows[:, None] >> 32]
    words = torch.stack(philox(counter, [seed & _WORD, (seed >> 32) & _WORD]), -1)
    # Box and Muller's transform, of 24 bits each, which float32 holds exactly.
    a, b = (words >> 8).to(dtype).flatten(-2).unflatten(-1, (-1, 2)).unbind(-1)
    radius = (-2 * ((a + 1) / 2**24).log()).sqrt()
    angle = b * (math.tau / 2**24)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], -1).flatten(-2)[..., :noises]
