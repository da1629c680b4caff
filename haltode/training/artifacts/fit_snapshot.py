"""The fit snapshot: a model's predictions beside the truth, in the form that suits its task."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from haltode.models.network import Network, Result, keep
from haltode.models.trajectory import Trajectory
from haltode.training.artifacts.snapshot import Snapshot, commonest
from haltode.training.data.signature import Numbers, Signature
from haltode.training.data.splits import SeriesSplit, Split
from haltode.training.losses import answers_of, classes_of, true_answers, true_classes
from haltode.training.records import FIT_FILE, FIT_VERSION, Record, with_nulls

_LABELS, _TARGETS, _POINTS = 20, 6, 1000
_SERIES, _MOST_FAILED_SERIES, _CURVE_TIMES = 6, 2, 400
_OUTCOMES = ["true negative", "false positive", "false negative", "true positive"]


class SamplesSnapshot(Snapshot):
    """Writes `fit.json` with a confusion matrix, or with predicted against true quantities.

    Args:
        results: Yields each batch of the test set with its result, as an evaluation solves it.
        threshold: The score above which a label of a multilabel task is predicted.
    """

    def __init__(
        self,
        model: Network,
        results: Callable[[], Iterator[tuple[Split, Result]]],
        signature: Signature,
        threshold: float,
        out: Path,
    ) -> None:
        super().__init__(model, out / FIT_FILE, FIT_VERSION)
        self._results, self._signature, self._threshold = results, signature, threshold

    def _describe(self) -> Record:
        signature, samples, parts = self._signature, 0, []
        for batch, result in self._results():
            samples += len(batch)
            parts.append((result.outputs.cpu(), keep(result.solved, batch.targets).cpu()))
        outputs, targets = (torch.cat(each) for each in zip(*parts, strict=True))
        content: Record = {"samples": samples, "failed": samples - len(targets)}
        if not len(targets):
            return content
        outputs, targets = (x.flatten(0, signature.place_axes) for x in (outputs, targets))
        if signature.target_scale is not None:
            predicted, true = (_in_data_units(x, signature) for x in (outputs, targets))
            shown = slice(0, None, math.ceil(len(true) / _POINTS))
            content["targets"] = [
                _error(name, predicted[:, i], true[:, i])
                | {"true": with_nulls(true[shown, i]), "predicted": with_nulls(predicted[shown, i])}
                for i, name in enumerate(signature.targets[:_TARGETS])
            ]
        elif signature.task == "multilabel":
            answers = answers_of(outputs, signature, self._threshold)
            outcomes = 2 * true_answers(targets, signature).long() + answers
            counts = [own.bincount(minlength=4).tolist() for own in outcomes.T[:_LABELS]]
            rows = signature.targets[:_LABELS]
            content["confusion"] = {"rows": rows, "columns": _OUTCOMES, "counts": counts}
        else:
            content["confusion"] = _confusion(true_classes(targets), classes_of(outputs), signature)
        return content


def _confusion(true: Tensor, predicted: Tensor, signature: Signature) -> Record:
    """Count each pair of classes. Those beyond the commonest are lumped together."""
    names = signature.class_names
    kept = commonest(true, len(names))
    labels = [names[i] for i in kept.tolist()] + ["(the others)"] * (len(names) > len(kept))
    places = torch.full((len(names),), len(kept)).index_put_((kept,), torch.arange(len(kept)))
    pairs = places[true] * len(labels) + places[predicted]
    counts = pairs.bincount(minlength=len(labels) ** 2).view(len(labels), -1)
    return {"rows": labels, "columns": labels, "counts": counts.tolist()}


class ForecastSnapshot(Snapshot):
    """Writes `fit.json` with the errors over all test series, and the forecasts of a few."""

    def __init__(
        self,
        model: Trajectory,
        test: SeriesSplit,
        names: tuple[str, ...],
        signature: Signature,
        batch_size: int,
        out: Path,
    ) -> None:
        super().__init__(model, out / FIT_FILE, FIT_VERSION)
        self._model, self._test, self._names = model, test, names
        self._signature, self._size = signature, batch_size
        self._naive = test.better_naive(signature)

    def _describe(self) -> Record:
        signature, test = self._signature, self._test
        errors = torch.full((len(test),), torch.inf)  # of each series, and infinite if it failed
        parts = []
        for series in test.batches(self._size):
            batch = test.padded(series)
            result = self._model(batch.inputs, batch.known)
            outputs, targets = result.outputs.cpu(), keep(result.solved, batch.targets).cpu()
            squares = (outputs - targets).square().nanmean((1, 2))
            errors[keep(result.solved, series).cpu()] = squares.nan_to_num()
            parts.append((outputs.flatten(0, 1), targets.flatten(0, 1)))
        predicted, true = (
            _in_data_units(torch.cat(x), signature) for x in zip(*parts, strict=True)
        )
        times = signature.notation.times if signature.notation else None
        return {
            "samples": len(test),
            "failed": int(errors.isinf().sum()),
            "time": signature.clock and signature.clock.time,
            "dates": times not in (None, "number", "clock"),
            "targets": [
                _error(name, predicted[:, i], true[:, i])
                for i, name in enumerate(signature.targets[:_TARGETS])
            ],
            "series": [self._forecast(index) for index in _best_to_worst(errors)],
        }

    def _forecast(self, index: int) -> Record:
        """One series, in the data's units. Each of its lists has a list for each target."""
        signature, clock = self._signature, self._signature.clock
        chosen = self._test.lengths.new_tensor([index])
        one, guesses = self._test.padded(chosen), self._test.take(chosen).naive
        assert clock is not None and one.known is not None and guesses is not None
        times, given = one.inputs[0, :, 0], one.known.shape[1]
        curve_times = times[0].lerp(times[-1], torch.linspace(0, 1, _CURVE_TIMES).to(times))
        curve = self._model(one.inputs, one.known, t_eval=curve_times[None]).outputs
        shown = slice(0, None, math.ceil(len(times) / _POINTS))

        def points(at: Tensor, states: Tensor) -> Record:
            values = _in_data_units(states, signature).T[:_TARGETS]
            at = (at.cpu() * clock.unit + clock.origin) * clock.seconds
            return {"times": at.tolist(), "values": list(map(with_nulls, values))}

        return {
            "name": self._names[index] if self._names else None,
            "given": points(times[:given], one.known[0]),
            "measured": points(times[shown], one.targets[0, shown]),
            "baseline": points(times[given:][shown], guesses[given:, self._naive][shown]),
            "forecast": points(curve_times, curve[0]) if len(curve) else None,
        }


def _best_to_worst(errors: Tensor) -> list[int]:
    """A few series, evenly spread from the least error to the greatest, then failed ones."""
    order = errors.argsort(stable=True).tolist()
    count = int(errors.isfinite().sum())
    solved, failed = order[:count], order[count:][:_MOST_FAILED_SERIES]
    places = np.linspace(0, count - 1, min(count, _SERIES - len(failed))).round().astype(int)
    return [solved[place] for place in places] + failed


def _error(name: str, predicted: Numbers, true: Numbers) -> Record:
    """The RMSE, and that over the true values' standard deviation: their mean would score 1."""
    if not (measured := np.isfinite(true)).any():
        return {"name": name, "rmse": None, "relative_error": None}
    with np.errstate(all="ignore"):
        rmse = np.sqrt(np.square(predicted - true)[measured].mean())
        absolute, relative = with_nulls(np.array([rmse, rmse / true[measured].std()]))
    return {"name": name, "rmse": absolute, "relative_error": relative}


def _in_data_units(values: Tensor, signature: Signature) -> Numbers:
    assert signature.target_scale is not None
    return signature.target_scale.undo(values.cpu().double().numpy())
