"""The defaults that follow from the kind of model, in place of the sections' own."""

import math
from typing import Any

from haltode.choices import Calculus, sde_defaults
from haltode.training.config.sections import DataConfig, ModelConfig, ScheduleConfig, TrainConfig

SectionKeys = dict[str, dict[str, Any]]

# A start that learns in about a minute, with some evaluations to show how it goes.
MOST_STEPS, EVALUATIONS = 3000, 10
_EPOCHS = 600  # of a trajectory, whose segments often make only one batch


def implied_by(
    model: ModelConfig, data: DataConfig, train: TrainConfig, calculus: Calculus
) -> SectionKeys:
    """By section, the values of keys that a config with this model does not set."""
    if model.kind != "trajectory":
        return {"solver": sde_defaults(calculus)} if model.noise else {}
    measured = 2 if data.name == "pendulum" else len(data.targets) or 1
    of_model: dict[str, Any] = {"segment": 4}
    if model.field == "mlp":
        # With one entry in its state a path cannot turn back. A bounded field cannot blow up.
        of_model |= {"augment": int(measured == 1), "field_hidden": [64, 64], "activation": "tanh"}
    elif model.field == "oscillator":
        of_model["augment"] = measured % 2
    has_epochs = "epochs" in train.model_fields_set
    epochs = train.epochs if has_epochs else _EPOCHS
    return {
        "model": of_model,
        # Adam moves a parameter by about lr in a step, and an equation's have further to go.
        "optimizer": {
            "lr": 0.01 if model.field == "mlp" else 0.05,
            "betas": [0.9, 0.99],
            "schedule": ScheduleConfig(name="cosine"),
        },
        "train": {
            "epochs": _EPOCHS,
            "max_steps": None if has_epochs else MOST_STEPS,
            "batch_size": 320,
            "eval_every": 1 if train.patience else math.ceil(epochs / EVALUATIONS),
        },
    }
