"""The defaults that follow from the kind of model, in place of the sections' own."""

import math
from typing import TYPE_CHECKING, Any

from haltode.choices import MOST_DEPTH, sde_defaults
from haltode.training.config.named_series import with_columns
from haltode.training.config.sections import (
    ModelConfig,
    OptimizerConfig,
    ScheduleConfig,
    SolverConfig,
    TrainConfig,
)

if TYPE_CHECKING:
    from haltode.training.config.schema import Config

SectionKeys = dict[str, dict[str, Any]]

# A start that learns in about a minute, with some evaluations to show how it goes.
MOST_STEPS, EVALUATIONS = 3000, 10
_EPOCHS = 600  # of a trajectory, whose segments often make only one batch
_MEMORY = 16  # the entries that move, in a model with recall


def implied_by(config: "Config") -> SectionKeys:
    """By section, the values of keys that a config with this model does not set."""
    model, train = config.model, config.train
    if model.kind == "equations":
        return _of_equations(model, config.optimizer, train)
    if model.kind != "trajectory":
        if model.settle_time is not None and model.has_field:
            return _of_settling(model, model.settle_time, config.solver, config.optimizer)
        keys: SectionKeys = {"solver": sde_defaults(config.solver.calculus)} if model.noise else {}
        return keys | ({"model": {"augment": _MEMORY}} if model.recall else {})
    measured = len(with_columns(config.data).targets) or 1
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


def _of_settling(
    model: ModelConfig, settle_time: float, solver: SolverConfig, optimizer: OptimizerConfig
) -> SectionKeys:
    """With recall, an Euler step of 1 puts the net's output in the place of the memory."""
    recalls = model.recall or "recall" not in model.model_fields_set
    usual_t_max = 4 * settle_time
    t_max = model.t_max if "t_max" in model.model_fields_set else usual_t_max
    keys: SectionKeys = {
        "model": {
            "recall": True,
            "augment": _MEMORY * recalls,
            "activation": "relu",
            "readout": "endpoint",
            "t_max": usual_t_max,
            "depth": math.ceil(min(t_max, MOST_DEPTH)),
        },
        "solver": {"method": "euler"},
        "optimizer": {
            "name": "adamw",
            "lr": 0.01,
            "betas": [0.9, 0.99],
            "schedule": ScheduleConfig(name="cosine"),
            "clip_norm": 1.0,
        },
    }
    if optimizer.name == "adamw" or "name" not in optimizer.model_fields_set:
        keys["optimizer"]["weight_decay"] = 0.1
    if solver.method == "euler" or "method" not in solver.model_fields_set:
        keys["solver"] |= {"dt": 1.0, "adjoint": "backprop"}
    return keys


def _of_equations(
    model: ModelConfig, optimizer: OptimizerConfig, train: TrainConfig
) -> SectionKeys:
    """So few small systems are solved on a CPU before a GPU's kernel is built."""
    usual = "adam" if model.has_net else "least_squares"
    descends = (
        optimizer.name if "name" in optimizer.model_fields_set else usual
    ) != "least_squares"
    usual_epochs = 1000 if descends else 100
    epochs = train.epochs if "epochs" in train.model_fields_set else usual_epochs
    keys: SectionKeys = {
        "data": {} if model.has_net else {"test_fraction": 0.0},
        "model": {"field_hidden": [32], "activation": "tanh"},  # A bounded net cannot blow up.
        "solver": {"method": "auto", "rtol": 1e-8, "atol": 1e-10},
        "optimizer": {"name": usual},
        "train": {"epochs": usual_epochs, "eval_every": epochs, "device": "cpu"},
    }
    if descends:
        schedule = ScheduleConfig(name="cosine")
        keys["solver"] |= {"rtol": 1e-5, "atol": 1e-7}
        keys["optimizer"] |= {"lr": 0.01, "betas": [0.9, 0.99], "schedule": schedule}
        keys["optimizer"]["clip_norm"] = 1.0  # A path that strays has a huge gradient.
        every = math.ceil(epochs / (10 * EVALUATIONS if train.patience else EVALUATIONS))
        keys["train"] |= {"batch_size": 320, "eval_every": every}
    return keys
