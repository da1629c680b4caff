"""The second task of `./run study depth`, which is registered as a user's own dataset would be."""

import numpy as np
from scipy.ndimage import binary_dilation

import haltode

WALLS = 0.4  # About this share first cuts a large grid apart, so regions of every size are common.
TO_A_NEIGHBOUR = np.array([[[0, 1, 0], [1, 1, 1], [0, 1, 0]]], bool)


def grids(random: np.random.Generator, count: int, side: int) -> dict[str, np.ndarray]:
    """The cells that can be reached from a start, and the distance of the furthest."""
    start = np.eye(side**2, dtype=bool)[random.integers(side**2, size=count)]
    start = start.reshape(count, side, side)
    wall = (random.random(start.shape) < WALLS) & ~start
    reached, distance = start, np.zeros(count)
    while ((further := binary_dilation(reached, TO_A_NEIGHBOUR) & ~wall) != reached).any():
        distance += (further != reached).any((1, 2))
        reached = further
    return {"wall": wall, "start": start, "reached": reached, "distance": distance}


@haltode.register("dataset", "reachability")
def reachability(seed: int) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    random = np.random.default_rng(seed)
    return grids(random, 8000, side=7), grids(random, 1000, side=13)
