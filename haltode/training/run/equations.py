"""A run that fits written equations: by least squares, or with a net by the usual training."""

import copy
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from haltode.errors import SolveError, TrainingError
from haltode.models.equations.calibration import calibrate_nets, calibrate_solver
from haltode.models.equations.model import Equations
from haltode.models.network import Result, keep
from haltode.solvers.fused.tracing.budget import expecting_many_solves
from haltode.training.artifacts.equations_snapshot import EquationsSnapshot
from haltode.training.artifacts.snapshot import Snapshot
from haltode.training.data.equation_series import EquationsDataset
from haltode.training.data.splits import Dataset, SeriesSplit, Split
from haltode.training.fitting.estimates import Estimates
from haltode.training.fitting.least_squares import LeastSquares
from haltode.training.fitting.regression import Regression
from haltode.training.fitting.residuals import coordinates_for
from haltode.training.records import Record, counted
from haltode.training.run.accumulator import Accumulator
from haltode.training.run.checkpoints import HasState
from haltode.training.run.loop import Run
from haltode.training.run.objective import Objective
from haltode.training.run.optimizers import Optimizer

# One long solve that drifts out of phase with the data has a useless gradient. So gradient descent
# begins with a small share of each series, and has the whole after this share of its steps.
_FIRST_SHARE, _STEPS_TO_THE_WHOLE = 0.1, 0.4
_RETREAT, _LEAST_SHARE = 0.75, 0.01
_REWEIGHINGS, _MOST_REFINEMENTS = 3, 10


class EquationsObjective(Objective):
    _model: Equations

    def _solve(self, batch: Split, seed: int, penalties: set[str]) -> Result:
        model = self._model
        coordinates = coordinates_for(model, batch.inputs, batch.known)
        throw = model.options["throw"] and torch.is_grad_enabled()
        result = model(batch.inputs, coordinates, batch.targets.isfinite(), throw)
        return result._replace(outputs=result.outputs[..., : batch.targets.shape[2]])

    def _measure(
        self, result: Result, batch: Split, accumulator: Accumulator
    ) -> tuple[Tensor | None, int]:
        outputs = self._model.error_scale(result.outputs, keep(result.solved, batch.targets))
        targets = self._model.error_scale(batch.targets, batch.targets)
        scaled = result._replace(outputs=outputs), replace(batch, targets=targets)
        return super()._measure(*scaled, accumulator)


class EquationsRun(Run):
    """By gradient descent."""

    _model: Equations
    _objective_class = EquationsObjective

    @expecting_many_solves()
    def _prepare(self, data: Dataset, is_new: bool) -> tuple[Dataset, HasState]:
        model, regression = self._model, self._set_regression(data)
        if is_new:
            calibrate_solver(model, regression.paths)
            calibrate_nets(model, regression.paths, regression.measured)
        no_decay = list(model.named.parameters())
        self._optimizer = Optimizer(model.parameters(), self._config.optimizer, no_decay)
        calls = Counter(map(str, model.specification.nets.values()))
        notices = (
            f"Each {call} is a net of its own. To use one twice, name it in model.definitions."
            for call, count in calls.items()
            if count > 1
        )
        return data.noting(*notices), self._optimizer

    def _set_regression(self, data: Dataset) -> Regression:
        train = data.train.to(self._device)
        assert isinstance(train, SeriesSplit) and data.signature.equations is not None
        names = data.signature.equations.series
        every = train.padded(torch.arange(len(train), device=self._device))
        self._regression = Regression(self._model, every.inputs, every.targets, names)
        return self._regression

    def _parameter_count(self) -> int:
        unused_typical_values = len(self._model.named.places("independent"))
        return sum(map(torch.numel, self._model.parameters())) - unused_typical_values

    def _snapshots_for(self, data: Dataset, out: Path) -> list[Snapshot]:
        assert isinstance(data, EquationsDataset)
        whole = data.whole.to(self._device)
        return [EquationsSnapshot(self._model, whole, data.whole_names, data.signature, out)]

    def _take_step(self, batch: Split, epoch: int) -> Record:
        assert isinstance(batch, SeriesSplit)
        grown = self._progress.step / (_STEPS_TO_THE_WHOLE * self._total)
        share = 1.0 if self._config.train.init_from else _FIRST_SHARE + (1 - _FIRST_SHARE) * grown
        record = self._on_as_much_as_can_be_solved(batch, epoch, min(share, 1.0))
        self._model.named.settle()
        if self._step == self._total:
            self._finish()
        return record

    def _on_as_much_as_can_be_solved(self, batch: SeriesSplit, epoch: int, share: float) -> Record:
        """A path may blow up beyond the part of its series that has been fitted so far."""
        while True:
            try:
                return super()._take_step(batch.beginnings(share), epoch)
            except (SolveError, TrainingError):
                if (share := _RETREAT * share) < _LEAST_SHARE:
                    raise
                self._model.zero_grad()

    @expecting_many_solves()
    def _finish(self) -> None:
        """Gradient descent crawls along a narrow valley, and standard errors hold at its bottom."""
        if self._model.terms and self._config.loss.is_squared_error:
            self._regression.reweigh(_REWEIGHINGS)
            for _ in range(_MOST_REFINEMENTS):
                if self._regression.refine() is not False:
                    return

    def _findings(self) -> Record:
        calibrate_solver(self._model, self._regression.paths)
        estimates = self._estimates(self._regression)
        method = self._config.solver.method
        is_stiff = bool(self._model.is_stiff) if method == "auto" else None
        found: Record = {} if is_stiff is None else {"stiff": is_stiff}
        if estimates is None:
            named = self._model.named
            values = named.values(named.typical).tolist()
            return found | {"field_parameters": dict(zip(named.names, values, strict=True))}
        return found | estimates.record(self._signature.targets)

    def _estimates(self, regression: Regression) -> Estimates | None:
        """There are none if a training series cannot be solved."""
        linear = regression.reweigh(_REWEIGHINGS)
        return None if linear is None else Estimates(regression, linear)

    def _last_warnings(self, saved: Record) -> dict[str, str]:
        model, trained = copy.deepcopy(self._model), self._regression
        model.load_state_dict(self._checkpoints.weights_to_save())
        estimates = self._estimates(
            Regression(model, trained.paths, trained.measured, trained.series)
        )
        warnings = {} if estimates is None else estimates.warnings()
        if advice := self._why_not_converged(estimates, warnings):
            warnings = {"not_converged": f"The fit did not converge: {advice}"} | warnings
        return warnings | super()._last_warnings(saved)

    def _why_not_converged(self, estimates: Estimates | None, warnings: Record) -> str | None:
        if estimates is None:
            return (
                "a training series cannot be solved. Lower optimizer.lr, or bound the parameters."
            )
        if not estimates.is_at_minimum:
            return "its loss could still fall by much. Raise train.epochs, or change optimizer.lr."
        return None


class LeastSquaresRun(EquationsRun):
    _search: LeastSquares

    @expecting_many_solves()
    def _prepare(self, data: Dataset, is_new: bool) -> tuple[Dataset, HasState]:
        starts, seed = self._config.optimizer.starts, self._config.train.seed
        self._search = LeastSquares(self._set_regression(data), starts, seed)
        notice = self._search.begin() if is_new else None
        return data.noting(notice) if notice else data, self._search

    def _advice(self, error: Exception) -> list[str]:
        return []

    def _rows_in_a_step(self) -> int:
        return len(self._training)

    @property
    def _has_converged(self) -> bool:
        return self._search.has_converged

    @expecting_many_solves()
    def _take_step(self, batch: Split, epoch: int) -> Record:
        start, self._step = time.perf_counter(), self._progress.step + 1
        record: Record = {"type": "step", "step": self._step, "epoch": epoch}
        record |= self._objective.measure(self._training)
        self._save_if_due()
        self._search.step()
        self._progress.step = self._step
        return self._report(record, len(batch) / (time.perf_counter() - start))

    def _findings(self) -> Record:
        found: Record = super()._findings() | {"converged": self._has_converged}
        # Where the data leave a parameter open, every start ends somewhere else.
        is_settled = None not in found.get("standard_errors", {}).values()
        others = self._search.other_fits() if is_settled else []
        return found | ({"other_fits": others} if others else {})

    def _why_not_converged(self, estimates: Estimates | None, warnings: Record) -> str | None:
        if not self._has_converged:
            steps = counted(self._total, "step")
            return f"it has had its {steps}. Raise train.epochs, or give likelier starts."
        if estimates is None or not (estimates.is_at_minimum or "unidentifiable" in warnings):
            return (
                "it stopped short of a minimum, where the equations cannot be solved or are not "
                "smooth. Bound the parameters, or give likelier starts."
            )
        return None
