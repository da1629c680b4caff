"""A sequence or a grid being worked out over time, for the halting snapshot."""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from haltode.models.halting import HaltingODE
from haltode.models.network import Network
from haltode.training.data.features import places
from haltode.training.data.signature import Label, Scale, Signature
from haltode.training.data.splits import Split
from haltode.training.losses import answers_of, true_answers
from haltode.training.records import Record

# By the number of axes: the most places that are shown along each, and the most times.
_MOST_PLACES, _MOST_TIMES = {1: 64, 2: 32}, {1: 16, 2: 6}
_MOST_INPUTS = 4


def working(
    model: Network, sample: Split, stop: float, signature: Signature, threshold: float
) -> Record:
    """One sample's layers: its inputs, its answer at even times up to the `stop`, and the truth.

    Each has `values` as rows, of which a sequence has one. Of several targets it is the first.
    """
    assert isinstance(model.block, HaltingODE) and signature.features and signature.scale
    axes = signature.place_axes
    interval = math.ceil(stop / _MOST_TIMES[axes])  # Whole numbers are where Euler steps end.
    times = [*range(interval, math.ceil(stop), interval), stop]
    path = model.block(model.encode(sample.inputs), t_eval=times).states
    outputs, targets, wrong = model.read_path(path)[0].cpu(), sample.targets[0].cpu(), None
    if signature.target_scale is None:
        answers, truth = answers_of(outputs, signature, threshold), true_answers(targets, signature)
        if signature.task == "multilabel":
            answers, truth = answers[..., 0], truth[..., 0]
        wrong = (answers != truth).long()
        numbers = _numbers_for(signature.class_names or (0, 1))
        answers, truth = numbers[answers.long()], numbers[truth.long()]
    else:
        answers, truth = (_undone(x, signature.target_scale)[..., 0] for x in (outputs, targets))

    def rows(values: Tensor) -> list[list[float]]:
        shown = torch.atleast_2d(values)[: _MOST_PLACES[axes], : _MOST_PLACES[axes]]
        return [[float(f"{x:.4g}") for x in row] for row in shown.tolist()]

    # Rounding gives whole numbers back, and adding 0 takes the sign from −0.
    inputs = _undone(sample.inputs[0].cpu(), signature.scale).round(decimals=5) + 0
    given = []
    for feature, channels in zip(signature.features, places(signature.features), strict=True):
        own = inputs[..., channels]
        if feature.categories:
            given.append((feature.name, _numbers_for(feature.categories)[own.argmax(-1)]))
        else:
            names = [f"{feature.name}_{i}" for i in range(feature.width)]
            given += zip(
                names if feature.width > 1 else [feature.name], own.unbind(-1), strict=True
            )
    return {
        "stop": stop,
        "places": list(truth.shape),
        "inputs": [{"name": name, "values": rows(x)} for name, x in given[:_MOST_INPUTS]],
        "answers": [
            {"time": time, "values": rows(x), "wrong": None if wrong is None else rows(wrong[i])}
            for i, (time, x) in enumerate(zip(times, answers, strict=True))
        ],
        "truth": {"name": signature.targets[0], "values": rows(truth)},
    }


def _numbers_for(labels: Sequence[Label]) -> Tensor:
    """The labels themselves if they are whole numbers, and otherwise their indices."""
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,4}", str(label)) for label in labels)
    return torch.tensor(list(map(int, labels))) if are_numbers else torch.arange(len(labels))


def _undone(values: Tensor, scale: Scale) -> Tensor:
    return torch.from_numpy(scale.undo(values.double().numpy()))
