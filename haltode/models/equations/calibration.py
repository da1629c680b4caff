"""What equations find out by trying: their states' sizes, their stiffness, their nets' scales."""

import torch
from torch import Tensor

from haltode.core.solution import Status
from haltode.models.equations.dynamics import States
from haltode.models.equations.learned import LearnedTerm
from haltode.models.equations.model import EXPLICIT, IMPLICIT, Equations, Observed
from haltode.models.equations.paths import ELAPSED, Paths

_FEW_STEPS = 300  # With no more, an implicit method has little to save.
_COST_OF_AN_IMPLICIT_STEP = 3
_LEAST_SIZE = 1e-12  # of the least seed


@torch.no_grad()
def calibrate_solver(model: Equations, paths: Paths) -> None:
    """Set `sizes` and `is_stiff`, for the parameters as they are now.

    A state may grow from a tiny seed, as an epidemic does, so its peak is no measure of the error
    that it can bear. Its size is the least initial value or dose of any state, or its peak if less.
    """
    coordinates = model.named.of_series(model.layout.series(paths))
    initial = model.initial_states(paths, model.named.values(coordinates))
    seeds = torch.cat([initial.flatten(), model.layout.impulses(paths)[1].flatten()]).abs()
    seeds = seeds[(seeds > 0) & seeds.isfinite()]
    model.sizes.fill_(seed := float(seeds.min()) if len(seeds) else 1.0)
    is_auto = model.options["method"] == "auto"
    method = EXPLICIT if is_auto else model.options["method"]
    sol = model.solve(paths, coordinates, method=method, throw=False)
    model.is_stiff.fill_(False)
    if is_auto and (steps := (sol.stats.steps + sol.stats.rejected).max()) > _FEW_STEPS:
        other = model.solve(paths, coordinates, method=IMPLICIT, throw=False)
        cost = _COST_OF_AN_IMPLICIT_STEP * (other.stats.steps + other.stats.rejected).max()
        is_quicker = cost < steps or (sol.status == Status.MAX_STEPS).any()
        if is_quicker and (other.status > Status.EVENT).sum() <= (sol.status > Status.EVENT).sum():
            model.is_stiff.fill_(True)
            sol = other
    peaks = torch.cat([initial[:, None], sol.ys], 1).nan_to_num().abs().amax((0, 1))
    model.sizes.copy_(peaks.where(peaks > 0, seed).clamp(_LEAST_SIZE * seed, seed))


@torch.no_grad()
def calibrate_nets(model: Equations, paths: Paths, measured: Observed) -> None:
    """Scale each new net's arguments to the data, and its output to the terms beside it."""
    new = [name for name, term in model.terms.items() if not term.last.weight.any()]
    if not new:
        return
    chosen, coordinates = measured.isfinite().any(2), model.named.of_series()
    values = model.named.values(coordinates[model.layout.series(paths)])
    states = _guess_states(model, paths, measured)
    given = model.at_rows(paths, values, states, chosen)

    def results(raised: str | None) -> Tensor:
        """The derivatives and what is observed, if one net gives 1 and the others 0."""

        def net(name: str, arguments: Tensor) -> Tensor:
            if raised is None and name in new:
                _standardise(model.terms[name], arguments)
            return torch.full_like(arguments[:, 0], name == raised)

        return torch.cat([x(given, net) for x in (model.dynamics.derivatives, *model.observed)], 1)

    known, count = results(None), states.shape[2]
    # A derivative is as large as its known terms, or as it takes to cover the state's range.
    span, (low, high) = paths[:, -1, ELAPSED].mean(), states[chosen].aminmax(dim=0)
    rates = torch.fmax(_size(known[:, :count]), (high - low) / span)
    wanted = torch.cat([rates, model.target_scales])
    for name in new:
        scales = wanted / _size(results(name) - known)
        if len(scales := scales[(scales > 0) & scales.isfinite()]):
            model.terms[name].scale.copy_(scales.min())


def _guess_states(model: Equations, paths: Paths, measured: Observed) -> States:
    """The latest measurement of each state that has any, and otherwise its path without nets."""
    coordinates = model.named.of_series(model.layout.series(paths))
    sol = model.solve(paths, coordinates, throw=False)
    initial = model.initial_states(paths, model.named.values(coordinates))
    states = sol.ys.where((sol.status <= Status.EVENT)[:, None, None], initial[:, None])
    places = torch.arange(paths.shape[1], device=paths.device)
    for name, target in model.specification.measured_states.items():
        own = measured[..., target] * model.target_scales[target]
        latest = own.gather(1, (places * own.isfinite()).cummax(1).values)
        state = model.specification.states.index(name)
        states[..., state] = latest.where(latest.isfinite(), states[..., state])
    return states


def _standardise(term: LearnedTerm, arguments: Tensor) -> None:
    arguments = arguments.where(arguments.isfinite(), torch.nan)
    mean = arguments.nanmean(0).nan_to_num()
    std, fallback = _size(arguments - mean), mean.abs().where(mean != 0, 1.0)
    term.mean.copy_(mean)
    term.std.copy_(std.where(std > 1e-6 * fallback, fallback))


def _size(values: Tensor) -> Tensor:
    return values.square().nanmean(0).sqrt()
