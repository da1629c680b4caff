"""How well the naive answer does on a split, and whether a model has done better."""

import torch
from torch import Tensor

from haltode.training.data import naive
from haltode.training.data.signature import Signature
from haltode.training.data.splits import SeriesSplit, Split
from haltode.training.losses import scores_of, true_answers
from haltode.training.records import Record

_ROUNDING = 1e-6  # Metrics are summed in float32, so a smaller lead is a tie.


def baseline(train: Split, split: Split, signature: Signature) -> Record:
    """The naive answer's `name`, and its metrics under the names that an evaluation gives them."""
    if isinstance(split, SeriesSplit) and split.naive is not None:
        which = split.better_naive(signature)
        errors = _errors(split.naive[:, which], split.targets, signature)
        return {"name": naive.NAMES[which]} | errors
    if signature.target_scale is not None:
        mean = train.targets.flatten(0, -2).double().nanmean(0)
        return {"name": "the training mean"} | _errors(mean, split.targets, signature)
    seen = true_answers(train.targets, signature).flatten(0, signature.place_axes)
    if signature.task == "multilabel":
        name, answer = "each label's commonest value", seen.double().mean(0) > 0.5
    else:
        name, answer = "the commonest class", seen.bincount().argmax()
    scores = scores_of(true_answers(split.targets, signature) == answer)
    return {"name": name} | {key: x.double().mean().item() for key, x in scores.items()}


def _errors(answers: Tensor, targets: Tensor, signature: Signature) -> Record:
    assert signature.target_scale is not None
    unit = max(deviations := signature.target_scale.std)  # Squares in the data's could overflow.
    weights = torch.tensor(deviations, dtype=torch.float64) / unit
    errors = ((answers.double() - targets) * weights)[targets.isfinite()]
    figures = {"rmse": errors.square().mean().sqrt() * unit, "mae": errors.abs().mean() * unit}
    return {name: x.item() if x.isfinite() else None for name, x in figures.items()}


def shortfall(evaluation: Record, signature: Signature) -> str | None:
    """The warning for an evaluation that does not beat its baseline."""
    base, is_series = evaluation["baseline"], signature.clock is not None
    split = "training" if evaluation.get("split") == "train" else "test"
    if "accuracy" in base:
        if evaluation["accuracy"] > base["accuracy"] + _ROUNDING:
            return None
        facts = f"its {split} accuracy is {evaluation['accuracy']:.2%}, against "
        facts += f"{base['accuracy']:.2%}"
    elif base["rmse"] is None:  # There was no measurement to score.
        return None
    elif failed := evaluation.get("failed_rows"):  # Its error is over the others alone.
        things = "series" if is_series else "samples"
        facts = f"its solve failed for {failed:,} of the {evaluation['samples']:,} {split} {things}"
    elif (rmse := evaluation.get("rmse")) is None:
        facts = f"its {split} RMSE is not finite"
    elif rmse < base["rmse"] * (1 - _ROUNDING):
        return None
    else:
        facts = f"its {split} RMSE is {rmse:.4g}, against {base['rmse']:.4g}"
    advice = "Raise train.epochs, try another optimizer.lr, or give it more telling inputs."
    if signature.equations is not None:
        advice = (
            "Check the equations and their initial values, or give the parameters other starts."
        )
    elif is_series:
        advice = "Try another model.segment or model.augment, or add what drives it to data.inputs."
    return f"The model does not beat the baseline, {base['name']}: {facts}. {advice}"
