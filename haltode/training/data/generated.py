"""The datasets that are made from a seed."""

import numpy as np
import torch

from haltode.training.config.sections import DataConfig
from haltode.training.data.signature import Signature
from haltode.training.data.splits import Dataset, Split


def annuli(config: DataConfig, seed: int) -> Dataset:
    """1,000 points with ‖x‖ ≤ 0.5 inside 2,000 with 1 ≤ ‖x‖ ≤ 1.5, uniform by volume."""
    random, dim = np.random.default_rng(seed), config.dim

    def draw() -> Split:
        labels = random.permutation(np.repeat([0, 1], [1000, 2000]))
        outer, hollow = np.where(labels, 1.5, 0.5), labels * (1 / 1.5) ** dim
        radius = outer * random.uniform(hollow, 1) ** (1 / dim)
        direction = random.standard_normal((len(labels), dim))
        points = direction * (radius / np.linalg.norm(direction, axis=1))[:, None]
        return Split(torch.tensor(points, dtype=torch.float32), torch.tensor(labels))

    signature = Signature(shape=[dim], classes=2, labels=[-1, 1])
    source = f"generated with dim {dim} from seed {seed}"
    return Dataset("annuli", source, signature, draw(), draw())


def spirals(config: DataConfig, seed: int) -> Dataset:
    """Two arms of 1,000 points, half a turn apart, that wind one and a half times to radius 1.5."""
    random = np.random.default_rng(seed)

    def draw() -> Split:
        labels = random.permutation(np.repeat([0, 1], 1000))
        along = np.sqrt(random.uniform(0.01, 1, len(labels)))  # Uniform along the arm.
        angle = 3 * np.pi * along + np.pi * labels
        points = 1.5 * along[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
        points += random.normal(0, 0.04, points.shape)
        return Split(torch.tensor(points, dtype=torch.float32), torch.tensor(labels))

    signature = Signature(shape=[2], classes=2)
    return Dataset("spirals", f"generated from seed {seed}", signature, draw(), draw())


def twist(config: DataConfig, seed: int) -> Dataset:
    """The quadrant that a point is in after n iterations of a twist map. The difficulty is n.

    The map turns a point of radius r about the origin by 0.7 + 0.1 r radians. The inputs are the
    point, with r from 0.5 to 1.5, and n / 8 − 2. Small values of n, which goes up to 32, are the
    most common, because a model learns the map from those.
    """
    random = np.random.default_rng(seed)

    def draw(count: int) -> Split:
        n = np.floor(32 * random.random(count) ** 2) + 1
        radius, angle = random.uniform(0.5, 1.5, count), random.uniform(0, 2 * np.pi, count)
        inputs = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), n / 8 - 2])
        quadrant = (angle + n * (0.7 + 0.1 * radius)) // (np.pi / 2) % 4
        x, y, difficulty = (torch.tensor(a, dtype=torch.float32) for a in (inputs, quadrant, n))
        return Split(x, y.long(), difficulty=difficulty)

    signature = Signature(shape=[3], classes=4)
    return Dataset("2d_twist", f"generated from seed {seed}", signature, draw(20_000), draw(4000))
