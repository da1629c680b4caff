"""Building the model that a config describes, and saving it with that description."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import nn

from haltode.errors import HaltodeError
from haltode.models.classifier import Classifier, Diffusion, WithTime, conv_stem, mlp
from haltode.models.halting import HaltingODE
from haltode.solvers.settings import Adjoint
from haltode.training.config import Config
from haltode.training.files import write_atomically

FORMAT, FORMAT_VERSION = "haltode-model", "1"


def build(config: Config, shape: Sequence[int], classes: int) -> Classifier:
    """A new model for inputs of `shape`, initialised from torch's global generator."""
    model, solver = config.model, config.solver
    stem: nn.Module
    if model.stem == "conv":
        stem, dim = conv_stem(shape, model.stem_channels, model.dim), model.dim
    else:
        stem, dim = nn.Flatten(), math.prod(shape)

    def net(hidden: Sequence[int], outputs: int, *last: nn.Module) -> nn.Module:
        layers = mlp([dim + model.time_dependent, *hidden, outputs], model.activation)
        layers.extend(last)
        return WithTime(layers) if model.time_dependent else layers

    field, halting = net(model.field_hidden, dim), net(model.halting_hidden, 1, nn.Softplus())
    shaping = None if model.diffusion_hidden is None else net(model.diffusion_hidden, dim)
    block = HaltingODE(
        field,
        halting,
        t_max=model.t_max,
        eps=model.eps,
        h_min=model.h_min,
        readout=model.readout,
        time_dependent=model.time_dependent,
        detach_time=model.detach_time,
        diffusion=Diffusion(model.noise, shaping) if model.noise else None,
        adjoint=Adjoint(
            solver.adjoint,
            rtol=solver.adjoint_rtol,
            atol=solver.adjoint_atol,
            checkpoint_every=solver.checkpoint_every,
        ),
        **solver.model_dump(
            exclude={"adjoint", "adjoint_rtol", "adjoint_atol", "checkpoint_every"}
        ),
    )
    return Classifier(stem, block, nn.Linear(dim, 1 if config.loss.task == "huber" else classes))


def save(model: Classifier, config: Config, data: dict[str, Any], path: Path) -> None:
    """`data` is the dataset's description."""
    metadata = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "config": config.model_dump_json(),
        "data": json.dumps(data),
    }
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load(path: Path) -> Classifier:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise HaltodeError(f"{path} cannot be read as a model: {error}.") from None
    if metadata.get("format") != FORMAT:
        raise HaltodeError(f"{path} holds tensors, but haltode did not write it.")
    if metadata.get("format_version") != FORMAT_VERSION:
        raise HaltodeError(f"{path} was written by a newer haltode. Upgrade to read it.")
    data = json.loads(metadata["data"])
    model = build(Config.check(json.loads(metadata["config"])), data["shape"], data["classes"])
    model.load_state_dict(safetensors.torch.load_file(path))
    return model
