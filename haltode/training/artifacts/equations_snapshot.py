"""The fit snapshot of equations: series over their measurements, and what the nets have learned."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from haltode.core.solution import Status
from haltode.models.equations.dynamics import States
from haltode.models.equations.model import Equations, Observed
from haltode.models.equations.parameters import Coordinates
from haltode.models.equations.paths import ELAPSED, FIRST_INPUT, T0, Paths
from haltode.training.artifacts.snapshot import Snapshot
from haltode.training.data.signature import Signature
from haltode.training.data.splits import SeriesSplit
from haltode.training.fitting.residuals import coordinates_for
from haltode.training.records import FIT_FILE, FIT_VERSION, Record, with_nulls

_SERIES, _TARGETS, _STATES = 100, 6, 12
_CURVE_TIMES, _POINTS, _GRID, _VISITED = 120, 500, 40, 400


class EquationsSnapshot(Snapshot):
    """Writes `fit.json`, in the data's units. Each `values` has a list for each target or state.

    That of the residuals goes on with each target's fitted values.
    """

    def __init__(
        self,
        model: Equations,
        whole: SeriesSplit,
        names: list[str],
        signature: Signature,
        out: Path,
    ) -> None:
        super().__init__(model, out / FIT_FILE, FIT_VERSION)
        self._model, self._signature, self._count = model, signature, len(whole)
        shown = np.linspace(0, len(whole) - 1, min(len(whole), _SERIES)).round().astype(int)
        self._names = [names[index] for index in shown]
        self._shown = whole.padded(whole.lengths.new_tensor(shown))
        specification = model.specification
        self._hidden = [x for x in specification.states if x not in specification.measured_states]

    def _describe(self) -> Record:
        model, paths, signature = self._model, self._shown.inputs, self._signature
        held_out, fitted = self._shown.targets, torch.full_like(self._shown.targets, torch.nan)
        if (known := self._shown.known) is not None:
            fitted[:, : known.shape[1]] = known
        coordinates = coordinates_for(model, paths, known)
        curves = torch.stack([self._for_a_curve(path) for path in paths])
        states, observed, solved = self._solve(paths, coordinates)
        curve_states, curve_observed, _ = self._solve(curves, coordinates)
        measured = fitted.where(fitted.isfinite(), held_out)
        residuals = model.error_scale(measured, measured) - model.error_scale(observed, measured)
        residuals *= model.error_units
        predicted = (observed * model.target_scales).where(measured.isfinite(), torch.nan)
        residuals = torch.cat([residuals[..., :_TARGETS], predicted[..., :_TARGETS]], 2)
        hidden = [model.specification.states.index(name) for name in self._hidden[:_STATES]]
        series = [
            {
                "name": name,
                "failed": not solved[i],
                "measured": self._points(paths[i], fitted[i] * model.target_scales),
                "held_out": self._points(paths[i], held_out[i] * model.target_scales),
                "fit": self._points(curves[i], curve_observed[i] * model.target_scales),
                "hidden": self._points(curves[i], curve_states[i][:, hidden], _STATES),
                "residuals": self._points(paths[i], residuals[i], 2 * _TARGETS),
            }
            for i, name in enumerate(self._names)
        ]
        elapsed = paths[..., ELAPSED]
        positive = elapsed[elapsed > 0]
        is_logarithmic = len(positive) > 0 and positive.median() < positive.max() / 100
        assert signature.clock is not None and signature.notation is not None
        return {
            "samples": self._count,
            "failed": int((~solved).sum()),
            "equations": {
                "time": signature.clock.time,
                "dates": signature.notation.times not in ("number", "clock"),
                "log_time": bool(is_logarithmic and not paths[..., T0].any()),
                "targets": signature.targets[:_TARGETS],
                "proportional": model.specification.is_proportional[:_TARGETS],
                "hidden": self._hidden[:_STATES],
                "series": series,
                "nets": self._nets(paths, coordinates, states, fitted.isfinite().any(2)),
            },
        }

    def _solve(self, paths: Paths, coordinates: Coordinates) -> tuple[States, Observed, Tensor]:
        """A series that fails, perhaps only in its forecast, is kept up to where it did."""
        model, sol = self._model, self._model.solve(paths, coordinates, throw=False)
        solved = sol.status <= Status.EVENT
        is_reached = (solved[:, None] | (paths[..., ELAPSED] < sol.t[:, None]))[..., None]
        observed = model.observe(paths, model.named.values(coordinates), sol.ys)
        return sol.ys.where(is_reached, torch.nan), observed.where(is_reached, torch.nan), solved

    def _for_a_curve(self, path: Tensor) -> Tensor:
        """The path with more rows: evenly in time, evenly between its own, and before each one."""
        rows, layout = path.cpu().numpy(), self._model.layout
        times, shares = rows[:, ELAPSED], np.linspace(0, 1, _CURVE_TIMES)
        knots = np.unique(np.append(0, times))
        between = np.interp(shares * (len(knots) - 1), np.arange(len(knots)), knots)
        added = np.concatenate([shares * times[-1], between, times if layout.dosed else []])
        before = times.searchsorted(added) - 1
        more = rows[before.clip(0)]
        more[:, ELAPSED], more[before < 0, layout.first_dose :] = added, 0
        if layout.interpolation == "linear":
            for column in range(FIRST_INPUT, FIRST_INPUT + len(layout.inputs)):
                more[:, column] = np.interp(added, times, rows[:, column])
        joined = np.vstack([more, rows])
        return path.new_tensor(joined[joined[:, ELAPSED].argsort(kind="stable")])

    def _points(self, path: Tensor, values: Tensor, most: int = _TARGETS) -> Record:
        """Of the rows that have a value and are not repeats."""
        assert self._signature.clock is not None
        times = (path[:, ELAPSED] + path[:, T0]) * self._signature.clock.seconds
        rows = torch.cat([times[:, None], values[:, :most]], 1)[values.isfinite().any(1)].cpu()
        is_new = torch.nn.functional.pad(rows.nan_to_num().diff(dim=0).any(1), (1, 0), value=True)
        rows = rows[is_new[: len(rows)]]
        times, *columns = rows[:: max(1, math.ceil(len(rows) / (2 * _POINTS)))].T
        return {"times": times.tolist(), "values": list(map(_rounded, columns))}

    def _nets(
        self, paths: Paths, coordinates: Coordinates, states: States, chosen: Tensor
    ) -> list[Record]:
        """Each net over the range of its first two arguments, with any others at their medians."""
        model, visited = self._model, defaultdict(list)

        def noting(name: str, arguments: Tensor) -> Tensor:
            visited[name].append(arguments)
            return model.terms[name](arguments)

        given = model.at_rows(paths, model.named.values(coordinates), states, chosen)
        for formulas in (model.dynamics.derivatives, *model.observed):
            formulas(given, noting)
        found = []
        for name, call in model.specification.nets.items():
            arguments = visited[name][0]
            if not len(arguments := arguments[arguments.isfinite().all(1)]):
                continue
            axes = [
                x.min().lerp(x.max(), torch.linspace(0, 1, _GRID).to(x)) for x in arguments.T[:2]
            ]
            grid = arguments.median(0).values.repeat(_GRID ** len(axes), 1)
            grid[:, : len(axes)] = torch.cartesian_prod(*axes[::-1]).view(-1, len(axes)).flip(1)
            some = arguments[:: math.ceil(len(arguments) / _VISITED)]
            found.append(
                {
                    "name": f"{call} in {call.place}",
                    "arguments": list(call.arguments),
                    "axes": [axis.tolist() for axis in axes],
                    "values": list(map(_rounded, model.terms[name](grid).view(-1, _GRID))),
                    "visited": list(map(_rounded, (*some.T[:2], model.terms[name](some)))),
                }
            )
        return found


def _rounded(values: Tensor) -> list[float | None]:
    return [x and float(f"{x:.6g}") for x in with_nulls(values)]
