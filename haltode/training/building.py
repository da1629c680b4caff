"""Building the model that a config describes."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from haltode import registry
from haltode.errors import PluginError, TrainingError
from haltode.models import nets
from haltode.models.discrete import PonderNet, TiedResidual
from haltode.models.equations.model import Equations
from haltode.models.equations.paths import PathLayout
from haltode.models.fields import as_field
from haltode.models.halting import HaltingODE
from haltode.models.network import FixedTimeODE, Network, NoBlock
from haltode.models.recall import LeastSettled, Recall
from haltode.models.registered import RegisteredNetwork
from haltode.models.trajectory import InDataUnits, Trajectory
from haltode.options import Adjoint
from haltode.training.config.equations import specify
from haltode.training.config.schema import Config
from haltode.training.config.sections import ModelConfig
from haltode.training.data.signature import Signature
from haltode.training.losses import output_width

Shape = tuple[int, ...]
Model = Network | Trajectory | Equations


def build(config: Config, signature: Signature) -> Model:
    """A new model, initialised from torch's global generator."""
    model, options = config.model, _solver_options(config)
    if model.kind == "trajectory":
        return _trajectory(config, signature, options)
    if model.kind == "equations":
        return _equations(config, signature, options)
    channels = signature.shape[0] if signature.images else 1
    outputs = output_width(config.loss, signature)
    if model.is_registered:
        offered = {"shape": tuple(signature.shape), "outputs": outputs, "solver": dict(options)}
        net = _made("model", model.kind, "model.options", model.options, **offered)
        return RegisteredNetwork(model.kind, net, outputs, options, channels)
    stem, (width, *rest) = _stem(model, signature)
    augment = 0 if model.kind == "mlp" else model.augment
    shape, by_place = (width + augment, *rest), bool(signature.place_axes)
    block = NoBlock() if model.kind == "mlp" else _block(config, shape, options)
    sizes = math.prod(shape), outputs
    head: nn.Module
    if model.kind == "mlp":
        head = nets.mlp([sizes[0], *model.hidden, sizes[1]], model.activation)
    else:
        head = nn.Linear(*sizes)
    return Network(stem, block, head, options, augment, channels, by_place)


def _solver_options(config: Config) -> dict[str, Any]:
    options = config.solver.model_dump()
    options["adjoint"] = Adjoint(
        options["adjoint"],
        rtol=options.pop("adjoint_rtol"),
        atol=options.pop("adjoint_atol"),
        checkpoint_every=options.pop("checkpoint_every"),
    )
    return options | {"throw": not config.train.skip_failed}


def _stem(model: ModelConfig, signature: Signature) -> tuple[nn.Module, Shape]:
    """The stem, and the shape of one sample's output from it."""
    shape, size, stem = tuple(signature.shape), math.prod(signature.shape), model.stem
    if signature.place_axes:
        if stem not in ("auto", "none") or model.field == "oscillator" or model.halting == "mlp":
            raise TrainingError(
                "The targets have an answer at each place, so the model must be local throughout. "
                "Remove model.stem and model.halting, and set model.field to conv."
            )
        return nn.Identity(), (size, *[1] * signature.place_axes)  # The places may be any number.
    if stem not in registry.BUILT_IN["stem"]:
        return _registered_stem(model, shape)
    if not signature.images and (stem == "conv" or model.convolves):
        key = "stem" if stem == "conv" else "field" if model.field == "conv" else "halting"
        raise TrainingError(
            f"model.{key} is conv, which takes images, and each sample here is {size} numbers. "
            "Remove it. For sequences with a target at each place, set model.recall."
        )
    if stem == "auto":
        stem = "none" if model.kind == "mlp" else "conv" if signature.images else "linear"
    if stem == "linear":
        return nn.Sequential(nn.Flatten(), nn.Linear(size, model.dim), nn.SiLU()), (model.dim,)
    if model.convolves or model.flatten is False:
        if stem == "conv":
            return nets.feature_maps(shape, model.stem_channels)
        return nn.Identity(), shape
    if stem == "conv":
        return nets.conv_stem(shape, model.stem_channels, model.dim), (model.dim,)
    return nn.Flatten(), (size,)


def _registered_stem(model: ModelConfig, shape: Shape) -> tuple[nn.Module, Shape]:
    """The user's stem is tried on two rows of zeros, to learn the shape of the state."""
    name, options = model.stem, model.stem_options
    stem = _made("stem", name, "model.stem_options", options, shape=shape, dim=model.dim)
    try:
        with torch.no_grad():
            state = stem.eval()(torch.zeros(2, *shape))
    except RuntimeError as error:
        raise PluginError(f"The stem {name!r} fails on samples of shape {shape}: {error}") from None
    if not isinstance(state, Tensor) or state.ndim < 2 or len(state) != 2:
        found = f"shape {tuple(state.shape)}" if isinstance(state, Tensor) else reprlib.repr(state)
        raise PluginError(
            f"The stem {name!r} returned {found} for 2 rows. It must give one tensor, with a state "
            "for each: (rows, features) or (rows, channels, height, width)."
        )
    if model.convolves and state.ndim != 4:
        raise PluginError(
            f"A conv field or halting unit takes images, and the stem {name!r} gives states of "
            f"shape {tuple(state.shape[1:])}. Choose mlp for both."
        )
    return stem.train(), tuple(state.shape[1:])


def _block(
    config: Config, shape: Shape, options: dict[str, Any]
) -> HaltingODE | FixedTimeODE | TiedResidual:
    model = config.model
    field = Recall(_field(model, shape), model.augment) if model.recall else _field(model, shape)
    halting = _halting(model, shape) if model.has_halting_unit else None
    if model.kind in ("residual", "pondernet"):
        steps = model.model_dump(include={"depth", "t_max", "time_dependent"})
        if halting is None:
            return TiedResidual(field, **steps)
        return PonderNet(field, halting, prior=config.loss.ponder_prior, **steps)
    shaping = None
    if model.diffusion_hidden is not None:
        shaping = _built_in(model, shape, model.convolves, model.diffusion_hidden)
    options = options | {
        "t_max": model.t_max,
        "time_dependent": model.time_dependent,
        "diffusion": nets.Diffusion(model.noise, shaping) if model.noise else None,
    }
    if halting is None:
        return FixedTimeODE(field, **options)
    stop = model.model_dump(include={"eps", "h_min", "readout", "detach_time"})
    return HaltingODE(field, halting, **stop, **options)


def _field(model: ModelConfig, shape: Shape, inputs: int = 0) -> nn.Module:
    if model.field in ("mlp", "conv"):
        return _built_in(model, shape, model.field == "conv", model.field_hidden)
    if model.field == "oscillator" and (shape[0] % 2 or inputs or model.time_dependent):
        raise TrainingError(
            "The oscillator has a velocity for each position, and takes neither time nor inputs. "
            "Make the state's size even with model.augment, and remove the other two."
        )
    return _registered("field", model.field, model.field_options, shape, inputs)


def _halting(model: ModelConfig, shape: Shape) -> nn.Module:
    if model.halting not in registry.BUILT_IN["halting"]:
        return _registered("halting", model.halting, model.halting_options, shape)
    has_places = len(shape) == 3 or (model.recall and len(shape) == 2)
    conv = model.halting == "conv" or (model.halting == "auto" and has_places)
    return _built_in(model, shape, conv, model.halting_hidden, rate=True)


def _built_in(
    model: ModelConfig, shape: Shape, conv: bool, hidden: Sequence[int], rate: bool = False
) -> nn.Module:
    """A net that maps the state to the entries that move, or with `rate` to a halting rate."""
    width, pixels = shape[0] + model.time_dependent, math.prod(shape[1:])
    moving, axes = (model.augment if model.recall else shape[0], *shape[1:]), len(shape) - 1
    if conv and rate and model.recall:
        net = nets.conv_field([width, *hidden, 1], model.activation, axes).append(LeastSettled())
    elif conv and rate:
        net = nets.conv_score([width, *hidden], model.activation)
    elif conv:
        net = nets.conv_field([width, *hidden, moving[0]], model.activation, axes)
    else:
        net = nets.mlp(
            [width * pixels, *hidden, 1 if rate else math.prod(moving)], model.activation
        )
        if axes:
            net = nn.Sequential(nn.Flatten(), *net, *([] if rate else [nn.Unflatten(1, moving)]))
    if rate:
        net.append(nn.Softplus())
    return as_field(net, time=True) if model.time_dependent else net


def _registered(
    kind: registry.PluginKind, name: str, options: dict[str, Any], shape: Shape, inputs: int = 0
) -> nn.Module:
    offered = {"shape": shape, "dim": shape[0], "inputs": inputs}
    return _made(kind, name, f"model.{kind}_options", options, **offered)


def _made(
    kind: registry.PluginKind, name: str, key: str, options: dict[str, Any], **offered: object
) -> nn.Module:
    own = (kind, name) != ("field", "oscillator")
    function = registry.find(kind, name) if own else nets.Oscillator
    module = registry.make(function, key, options, **offered)
    if not isinstance(module, nn.Module):
        raise PluginError(f"The {kind} {name!r} made {reprlib.repr(module)}, not an nn.Module.")
    return module


def _trajectory(config: Config, signature: Signature, options: dict[str, Any]) -> Trajectory:
    model, clock = config.model, signature.clock
    states, inputs = signature.target_scale, signature.scale
    assert clock is not None and states is not None and inputs is not None
    size, driven = len(states.mean) + model.augment, len(inputs.mean)
    field: nn.Module
    if model.field == "mlp":
        sizes = [size + driven + model.time_dependent, *model.field_hidden, size]
        field = as_field(nets.mlp(sizes, model.activation), time=model.time_dependent)
    else:
        means = [clock.origin, *states.mean, *[0.0] * model.augment, *inputs.mean]
        deviations = [clock.unit, *states.std, *[1.0] * model.augment, *inputs.std]
        field = InDataUnits(_field(model, (size,), driven), model.time_dependent, means, deviations)
    options |= {key: options[key] / clock.unit for key in ("dt", "dt_max") if options[key]}
    return Trajectory(
        field, len(states.mean), model.augment, clock.segments, config.data.interpolation, options
    )


def _equations(config: Config, signature: Signature, options: dict[str, Any]) -> Equations:
    model, data, scale = config.model, signature.equations, signature.target_scale
    assert data is not None and scale is not None and signature.notation is not None
    layout = PathLayout(
        list(data.inputs),
        list(data.constants),
        list(data.doses),
        config.data.interpolation,
        has_dates=signature.notation.times != "number",
    )
    specification = specify(model, signature.targets)
    hidden, activation = model.field_hidden, model.activation
    return Equations(
        specification, layout, len(data.series), scale.std, hidden, activation, options
    )
