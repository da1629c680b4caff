"""A saved model, and its predictions."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor, nn

from haltode.core.solution import Status
from haltode.errors import ModelError, SolveError
from haltode.models.effort import with_effort
from haltode.models.equations.model import Equations
from haltode.models.network import Network, Result
from haltode.models.trajectory import Trajectory
from haltode.options import check_count, check_number
from haltode.spelling import check_choice
from haltode.training.artifacts import model_file
from haltode.training.data import readers
from haltode.training.data.features import inputs_for, places_for
from haltode.training.data.remarks import Remarks
from haltode.training.data.signature import Label, Mark
from haltode.training.data.table import Reading, Table
from haltode.training.devices import choose_device
from haltode.training.files import write_atomically
from haltode.training.forecasting import forecasts
from haltode.training.losses import classes_of, gives_logits, output_width
from haltode.training.raw_modules import RawEquations, RawField, RawNetwork
from haltode.training.records import MODEL_FILE
from haltode.training.simulating import simulations

# The fused engine holds only a tile of rows at a time, and each call has a cost of its own. So once
# a table has had this many batches, it gets as many in a call. Not with noise, which goes by batch.
_JOINED = 16


@dataclass(frozen=True)
class Prediction:
    """One entry for each row that was given, in order, on the CPU. A failed row has NaN or None.

    With an answer at each place, the axes of the places follow that of the rows.
    """

    outputs: Float[Tensor, "rows ... outputs"]  # the head's scores, or quantities in their units
    labels: list[Any] | None  # of a model that picks a class
    probabilities: Float[Tensor, "rows ... classes"] | None  # if its loss makes the scores logits
    halt_time: Float[Tensor, " rows"]
    halted: Bool[Tensor, " rows"]  # false where the row ran to `t_max`
    evaluations: Int64[Tensor, " rows"]  # of the field
    failed: Bool[Tensor, " rows"]
    notes: list[str | None] = field(repr=False)  # why a row failed, or else what to beware of
    notices: list[str]  # what was left out, filled in or not predicted, in all
    _table: Table = field(repr=False, compare=False)
    # Of equations, by name: every state, and the parameters that each series has of its own.
    states: dict[str, Float[Tensor, " rows"]] = field(default_factory=dict)
    parameters: dict[str, Float[Tensor, " rows"]] = field(default_factory=dict)

    @property
    def rows(self) -> list[int]:
        """Each row's number in the input, as messages give it."""
        return self._table.rows.tolist()


class TrainedModel:
    """What `haltode.load` returns.

    Attributes:
        config: The experiment, with every key.
        features: The input columns, or None if the training data had no names.
        targets: The names of what it predicts, if they had any.
        classes: The labels, in the order of a prediction's `probabilities`, or None.
        module: The `nn.Module`, whose `state_dict` is the file's tensors.
    """

    def __init__(self, saved: model_file.Saved, device: torch.device) -> None:
        self._config, self._signature, self._device = saved.config, saved.signature, device
        signature, self._metadata = saved.signature, saved.metadata
        self.module: nn.Module = saved.model.to(device)
        self.config = saved.config.model_dump(mode="json")
        self.features = None if signature.features is None else [f.name for f in signature.features]
        self.targets = list(signature.targets)
        self.classes: list[Label] | None = None
        if signature.task == "distribution":
            self.classes = [*signature.targets]
        elif signature.classes is not None:
            self.classes = [*(signature.labels or range(signature.classes))]

    def __repr__(self) -> str:
        model, shape = self._config.model, tuple(self._signature.shape)
        return f"TrainedModel({model.kind}, {self._signature.task}, inputs of shape {shape})"

    @cached_property
    def raw_module(self) -> nn.Module:
        """`module`, with the same weights, for values in the data's own units."""
        if isinstance(self.module, Trajectory):
            return RawField(self.module, self._signature)
        if isinstance(self.module, Equations):
            return RawEquations(self.module)
        assert isinstance(self.module, Network)
        return RawNetwork(self.module, self._signature, self.standardise)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model, with the weights that `module` has now, so that `load` can read it.

        Args:
            path: A file, or an existing folder to put one in.
            overwrite: Replace the file if it exists. Otherwise that is an error.
        """
        content = model_file.encode(self.module.state_dict(), self._metadata, {})
        file = _file_at(path)
        if file.exists() and not overwrite:
            raise ModelError(f"{file} exists already. Choose another path, or pass overwrite=True.")
        try:
            write_atomically(file, content)
        except OSError as error:
            raise ModelError(f"Cannot write {file}: {error.strerror}. Check the path.") from None

    def standardise(self, inputs: Any, *, decimal: Mark | None = None) -> Tensor:
        """Turn raw inputs, in any form that `predict` takes, into a tensor for `module`."""
        if not isinstance(self.module, Network):
            raise ModelError("This model's module takes whole series. Use `predict`.")
        table, case_sensitive = self._read(inputs, decimal, ()), self._config.data.case_sensitive
        return inputs_for(self._signature, table, case_sensitive).to(self._device)

    def predict(
        self,
        inputs: Any,
        *,
        batch_size: int = 256,
        seed: int = 0,
        skip_failed: bool = False,
        decimal: Mark | None = None,
        skip_rows: Sequence[int] = (),
        rtol: float | None = None,
        t_max: float | None = None,
    ) -> Prediction:
        """Predict from raw inputs, which are standardised as in training.

        Each of the result's `notices` is also given as a warning.

        Args:
            inputs: An array or tensor with a row for each sample; a data frame or a mapping of
                columns; or the path of a CSV, Excel, JSON, Parquet, NPZ or NPY file.
            seed: Fixes an SDE's noise.
            skip_failed: Mark a row whose solve fails, instead of raising `SolveError`.
            decimal: "point" or "comma", for a file whose numbers can be read both ways, if not
                as in training.
            skip_rows: Rows to leave out, numbered as in messages.
            rtol: The solver's tolerance, in place of the one in training. `atol` changes by the
                same factor.
            t_max: The time at which a row stops if it has not halted, in place of the model's.
        """
        table = self._read(inputs, decimal, skip_rows)
        prediction = self._predict(table, batch_size, seed, skip_failed, rtol, t_max)
        for notice in prediction.notices:
            warnings.warn(notice, stacklevel=2)
        return prediction

    @torch.no_grad()
    def _predict(
        self,
        table: Table,
        batch_size: int = 256,
        seed: int = 0,
        skip_failed: bool = False,
        rtol: float | None = None,
        t_max: float | None = None,
    ) -> Prediction:
        check_count("batch_size", batch_size)
        check_count("seed", seed, least=0)
        for name, value in (("rtol", rtol), ("t_max", t_max)):
            if value is not None:
                check_number(name, value)
        module, remarks = with_effort(self.module, rtol, t_max), Remarks(table)
        outputs, time, halted, evaluations, status = self._gather(module, remarks, batch_size, seed)
        failed = ~outputs.isfinite().flatten(1).all(1)
        unsolved = [row for row in failed.nonzero()[:, 0].tolist() if row not in remarks.reasons]
        causes = [
            Status(code if code > Status.EVENT else Status.NONFINITE).name
            for code in status[unsolved].tolist()
        ]
        if unsolved and not skip_failed:
            raise SolveError(
                f"The solve failed for {len(unsolved):,} of the rows of {table.source}, first for "
                f"row {table.rows[unsolved[0]]} ({causes[0]}). They may lie far outside the "
                "training data. To predict the others, pass skip_failed=True, or --skip-failed.",
                unsolved,
            )
        for row, cause in zip(unsolved, causes, strict=True):
            remarks.reasons[row] = f"The solve failed ({cause})."
        if clock := self._signature.clock:
            time *= clock.unit
        state_names, parameter_names = self._beside_the_targets
        widths = [outputs.shape[-1] - len(state_names) - len(parameter_names), len(state_names)]
        outputs, states, parameters = outputs.split([*widths, len(parameter_names)], -1)
        outputs, labels, probabilities = self._interpret(outputs, failed)
        return Prediction(
            outputs=outputs,
            labels=labels,
            probabilities=probabilities,
            halt_time=time,
            halted=halted,
            evaluations=evaluations,
            failed=failed,
            notes=remarks.notes(),
            notices=remarks.notices(),
            _table=table,
            states=dict(zip(state_names, states.unbind(-1), strict=True)),
            parameters=dict(zip(parameter_names, parameters.unbind(-1), strict=True)),
        )

    @property
    def _beside_the_targets(self) -> tuple[list[str], list[str]]:
        """The names of a prediction's states and parameters."""
        if not isinstance(model := self.module, Equations):
            return [], []
        return model.specification.states, [model.named.names[i] for i in model.named.own_places]

    def _gather(
        self, module: nn.Module, remarks: Remarks, batch_size: int, seed: int
    ) -> tuple[Tensor, ...]:
        """Returns each row's outputs, time, whether it halted, evaluations and status."""
        rows, width = len(remarks.table), output_width(self._config.loss, self._signature)
        width += sum(map(len, self._beside_the_targets))
        dtype = torch.float64 if isinstance(module, Equations) else torch.get_default_dtype()
        sizes = places_for(self._signature, remarks.table)
        outputs = torch.full((rows, *sizes, width), torch.nan, dtype=dtype)
        time = torch.full((rows,), torch.nan, dtype=dtype)
        halted = torch.zeros(rows, dtype=torch.bool)
        evaluations, status = torch.zeros(2, rows, dtype=torch.int64)
        if isinstance(module, Network):
            batches = self._solve(module, remarks, batch_size, seed)
        elif isinstance(module, Equations):
            batches = simulations(module, self._config, self._signature, remarks, batch_size)
        else:
            batches = forecasts(module, self._config, self._signature, remarks, batch_size)
        for places, sample, step, result in batches:
            evaluations[places] = result.stats.evaluations.cpu()[sample]
            status[places] = result.status.cpu()[sample]
            if result.solved is not None:
                solved = torch.isin(sample, result.solved.cpu())
                places, step = places[solved], step[solved]
                sample = torch.searchsorted(result.solved.cpu(), sample[solved])
            found = result.outputs.cpu()
            outputs[places] = found[sample] if isinstance(module, Network) else found[sample, step]
            time[places], halted[places] = result.time.cpu()[sample], result.halted.cpu()[sample]
        return outputs, time, halted, evaluations, status

    def _read(
        self, inputs: Any, decimal: Mark | None, skip_rows: Sequence[int], source: str | None = None
    ) -> Table:
        if decimal is not None:
            check_choice("decimal", decimal, Mark)
        for row in skip_rows:
            check_count("Each of skip_rows", row, least=0)
        data, signature = self._config.data, self._signature
        reading = Reading(
            decimal or data.decimal, data.na_values, skip_rows, signature.notation, "skip_rows"
        )
        if not isinstance(inputs, str | os.PathLike):
            return readers.from_values(inputs, "the input", reading)
        wanted = signature.columns
        if signature.clock and signature.clock.series:
            wanted.append(signature.clock.series)
        return readers.read_file(os.fspath(inputs), wanted, reading, source)[0]

    def _solve(
        self, module: Network, remarks: Remarks, size: int, seed: int
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Result]]:
        """Yield each batch's table rows, the sample and time index of each row, and the result."""
        case_sensitive = self._config.data.case_sensitive
        inputs = inputs_for(self._signature, remarks.table, case_sensitive, remarks)
        if self._signature.images and self._config.data.normalize:
            remarks.check_pixels(inputs.numpy(), float(module.mean.mean()), float(module.std.max()))
        usable = torch.ones(len(inputs), dtype=torch.bool)
        usable[list(remarks.reasons)] = False
        rows, start, number = usable.nonzero()[:, 0], 0, 0
        while start < len(rows):
            places = rows[start : start + size]
            result = module(inputs[places].to(self._device), seed << 32 | number)
            yield places, (sample := torch.arange(len(places))), sample, result
            start, number = start + size, number + 1
            if number == _JOINED and result.stats.engine == "fused" and inputs.ndim == 2:
                size *= 1 if self._config.model.noise else _JOINED

    def _interpret(
        self, outputs: Tensor, failed: Tensor
    ) -> tuple[Tensor, list[Any] | None, Tensor | None]:
        signature, loss = self._signature, self._config.loss
        if signature.target_scale is not None:
            return torch.tensor(signature.target_scale.undo(outputs.double().numpy())), None, None
        probabilities = None
        if gives_logits(loss, signature):
            if self.classes is not None and outputs.shape[-1] == 1:
                probabilities = torch.cat([-outputs, outputs], -1).sigmoid()
            elif self.classes is None or set(loss.weights) == {"binary_cross_entropy"}:
                probabilities = outputs.sigmoid()
            else:
                probabilities = outputs.softmax(-1)
        if self.classes is None:
            return outputs, None, probabilities
        labels = np.array(self.classes, object)[classes_of(outputs).numpy()]
        labels[failed.numpy()] = None
        return outputs, labels.tolist(), probabilities


def _file_at(path: str | os.PathLike[str]) -> Path:
    file = Path(path).expanduser()
    return file / MODEL_FILE if file.is_dir() else file


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> TrainedModel:
    """The model in a file that training saved, or in the folder of a run.

    Args:
        device: Where it is to predict, or "auto" for CUDA if there is one.
    """
    chosen = choose_device("device", device)
    return TrainedModel(model_file.load(_file_at(path)), chosen)
