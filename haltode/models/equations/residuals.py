"""The residuals of equations with their Jacobian, and fitting each series' own parameters."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.autograd import forward_ad

from haltode.core.solution import Status
from haltode.models.equations.lockstep import Array, Linear, minimise
from haltode.models.equations.model import Equations, Observed
from haltode.models.equations.parameters import Coordinates
from haltode.models.equations.paths import Paths
from haltode.sensitivity.failures import collecting_lost_gradients

_MOST_NUMBERS = 1 << 22  # in the states of one solve
_ITERATIONS_OF_A_SERIES = 30
_LARGEST_SLOPE = 1e100  # Beyond it, SciPy's products would overflow.


@torch.no_grad()
def residuals_of(
    model: Equations,
    paths: Paths,
    measured: Observed,
    coordinates: Coordinates,
    offsets: Tensor | None = None,
) -> Observed:
    """Observed less measured, on the errors' scale: 0 if not measured, NaN if the solve fails."""
    wanted = measured.isfinite()
    sol = model.solve(paths, coordinates, offsets, throw=False)
    observed = model.observe(paths, coordinates, sol.ys, wanted, offsets)
    residuals = model.error_scale(observed, measured) - model.error_scale(measured, measured)
    return residuals.where(wanted, 0.0).where(
        (sol.status <= Status.EVENT)[:, None, None], torch.nan
    )


@torch.no_grad()
def linearise(
    model: Equations,
    paths: Paths,
    measured: Observed,
    coordinates: Coordinates,
    places: Sequence[int],
    with_nets: bool = False,
) -> tuple[Observed, Float[Tensor, "batch rows targets directions"]]:
    """The residuals, and their slopes in the parameters at `places`, and then in nets' offsets.

    Each direction of each series is a row of one batch, in forward mode. A series whose slopes
    cannot be had has NaN for its residuals too.
    """
    count = coordinates.shape[1]
    width = count + with_nets * sum(map(torch.numel, model.last_layers))
    directions = torch.eye(width).to(coordinates)[[*places, *range(count, width)]]
    points = torch.nn.functional.pad(coordinates, (0, width - count))
    size = max(1, _MOST_NUMBERS // (len(directions) * paths.shape[1] * len(model.sizes)))
    parts = []
    for chunk in zip(paths.split(size), measured.split(size), points.split(size), strict=True):
        own_paths, own_measured, at = (x.repeat_interleave(len(directions), 0) for x in chunk)
        with forward_ad.dual_level(), collecting_lost_gradients() as lost:
            at = forward_ad.make_dual(at, directions.repeat(len(chunk[0]), 1))
            offsets = at[:, count:] if width > count else None
            found = residuals_of(model, own_paths, own_measured, at[:, :count], offsets)
            values, slopes = forward_ad.unpack_dual(found)
        slopes = torch.zeros_like(values) if slopes is None else slopes
        slopes[list(lost)] = torch.nan
        slopes = slopes.unflatten(0, (-1, len(directions))).movedim(1, -1)
        is_sound = (slopes.abs() < _LARGEST_SLOPE).flatten(1).all(1)
        parts.append((values[:: len(directions)].where(is_sound[:, None, None], torch.nan), slopes))
    residuals, jacobian = map(torch.cat, zip(*parts, strict=True))
    return residuals, jacobian


@torch.no_grad()
def fit_each(
    model: Equations, paths: Paths, measured: Observed, starts: Coordinates, with_prior: bool
) -> tuple[Coordinates, Array]:
    """Fit each series' own parameters to its measurements. Returns them with the others, and costs.

    Args:
        with_prior: Add each one's distance from the typical value, in spreads, as a residual.
    """
    named, own = model.named, model.named.own_places
    wanted = measured.isfinite().cpu().numpy()
    typical = as_array(named.typical[own])
    prior = np.diag(1 / as_array(named.spreads))[: len(own) * with_prior]

    def evaluate(which: list[int], points: Array) -> Iterator[Linear]:
        at = starts[which]
        at[:, own] = at.new_tensor(points)
        residuals, slopes = linearise(model, paths[which], measured[which], at, own)
        residuals, slopes = residuals / model.deviations, slopes / model.deviations[:, None]
        for i, r, j, x in zip(which, as_array(residuals), as_array(slopes), points, strict=True):
            yield np.append(r[wanted[i]], prior @ (x - typical)), np.vstack([j[wanted[i]], prior])

    bounds = as_array(named.low[own]), as_array(named.high[own])
    outcomes = minimise(evaluate, as_array(starts[:, own]), *bounds, _ITERATIONS_OF_A_SERIES)
    found = starts.clone()
    found[:, own] = found.new_tensor(np.stack([outcome.point for outcome in outcomes]))
    return found, np.array([outcome.cost for outcome in outcomes])


def coordinates_for(model: Equations, paths: Paths, known: Observed | None) -> Coordinates:
    """A training series has its own. A new one has those that its `known` measurements suggest."""
    series = model.layout.series(paths)
    coordinates = model.named.of_series(series)
    if known is None or not model.named.own_places:
        return coordinates
    if (new := (series < 0) & known.isfinite().flatten(1).any(1)).any():
        given = paths[new, : known.shape[1]], known[new]
        coordinates[new] = fit_each(model, *given, coordinates[new], with_prior=True)[0]
    return coordinates


def as_array(x: Tensor) -> Array:
    return x.detach().cpu().numpy()
