"""The residuals of equations with their Jacobian, and fitting each series' own parameters."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from haltode import _torch
from haltode.core.solution import Status
from haltode.models.equations.dynamics import Direction, States
from haltode.models.equations.learned import Offsets
from haltode.models.equations.model import Equations, Observed
from haltode.models.equations.parameters import Coordinates
from haltode.models.equations.paths import Paths
from haltode.sensitivity.failures import collecting_lost_gradients
from haltode.training.fitting.lockstep import Array, Linear, minimise

_MOST_NUMBERS = 1 << 22  # in the states of one solve
_ITERATIONS_OF_A_SERIES = 30
_LARGEST_SLOPE = 1e100  # Beyond it, SciPy's products would overflow.


@torch.no_grad()
def residuals_of(
    model: Equations, paths: Paths, measured: Observed, coordinates: Coordinates
) -> Observed:
    """Observed less measured, on the errors' scale: 0 if not measured, NaN if the solve fails."""
    sol = model.solve(paths, coordinates, throw=False)
    residuals = _residuals(model, paths, measured, model.named.values(coordinates), sol.ys)
    return residuals.where((sol.status <= Status.EVENT)[:, None, None], torch.nan)


def _residuals(
    model: Equations,
    paths: Paths,
    measured: Observed,
    values: Tensor,
    states: States,
    offsets: Offsets | None = None,
) -> Observed:
    observed = model.observe(paths, values, states, wanted := measured.isfinite(), offsets)
    residuals = model.error_scale(observed, measured) - model.error_scale(measured, measured)
    return residuals.where(wanted, 0.0)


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

    Each direction of each series is a row of one batch. A series whose slopes cannot be had has NaN
    for its residuals too.
    """
    count = coordinates.shape[1]
    width = count + with_nets * sum(map(torch.numel, model.last_layers))
    directions = torch.eye(width).to(coordinates)[[*places, *range(count, width)]]
    size = max(1, _MOST_NUMBERS // (len(directions) * paths.shape[1] * len(model.sizes)))
    parts = []
    for chunk in zip(paths.split(size), measured.split(size), coordinates.split(size), strict=True):
        own_paths, own_measured, at = (x.repeat_interleave(len(directions), 0) for x in chunk)
        along = directions.repeat(len(chunk[0]), 1)
        residuals, slopes = _along(model, own_paths, own_measured, at, along)
        slopes = slopes.unflatten(0, (-1, len(directions))).movedim(1, -1)
        is_sound = (slopes.abs() < _LARGEST_SLOPE).flatten(1).all(1)[:, None, None]
        parts.append((residuals[:: len(directions)].where(is_sound, torch.nan), slopes))
    residuals, jacobian = map(torch.cat, zip(*parts, strict=True))
    return residuals, jacobian


def _along(
    model: Equations, paths: Paths, measured: Observed, coordinates: Coordinates, along: Tensor
) -> tuple[Observed, Observed]:
    """The residuals, and their derivative in one direction for each series, or else NaN."""
    count, values = coordinates.shape[1], model.named.values(coordinates)
    d_values, d_offsets = model.named.slopes(coordinates) * along[:, :count], along[:, count:]
    initial, d_initial = _pushforward(partial(model.initial_states, paths), [values], [d_values])
    with collecting_lost_gradients() as lost:
        direction = Direction(d_initial, d_values, d_offsets)
        sol, d_states = model.solve_from(paths, initial, values, direction, throw=False)
    assert d_states is not None
    inputs, tangents = [values, sol.ys], [d_values, d_states]
    if d_offsets.shape[1]:
        inputs.append(torch.zeros_like(d_offsets))
        tangents.append(d_offsets)
    residuals, slopes = _pushforward(partial(_residuals, model, paths, measured), inputs, tangents)
    has_failed = sol.status > Status.EVENT
    has_failed[list(lost)] = True
    return residuals, slopes.masked_fill(has_failed[:, None, None], torch.nan)


@torch.enable_grad()
def _pushforward(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """A function's value and tangent, as the transpose of its pullback.

    Arithmetic on dual numbers would import torch's compiler, which takes longer than most fits.
    """
    leaves = [x.detach().requires_grad_() for x in inputs]
    cotangent = torch.zeros_like(value := function(*leaves), requires_grad=True)
    gradients = _torch.vjp([value], leaves, [cotangent], create_graph=True)
    pairs = [(g, tangent) for g, tangent in zip(gradients, tangents, strict=True) if g is not None]
    (found,) = _torch.vjp([g for g, _ in pairs], [cotangent], [tangent for _, tangent in pairs])
    return value.detach(), torch.zeros_like(value) if found is None else found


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
