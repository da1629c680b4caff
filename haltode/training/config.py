"""The schema of an experiment, and errors that name the field at fault."""

import re
import reprlib
import unicodedata
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from haltode.choices import SDE_DEFAULTS, AdjointName, Engine, Method, Readout, conflicts, suggest
from haltode.errors import ConfigError


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,3})?", value := value.strip().lower()):
        raise ValueError("Input should be auto, cpu, cuda, cuda:N or mps")
    return value


def _printable(value: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in value):
        raise ValueError("Input should be one line of printable text")
    return value


_NUMBER = BeforeValidator(_not_boolean)
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _NUMBER]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _NUMBER]
Count = Annotated[int, Field(ge=1, le=10**9), _NUMBER]
Width = Annotated[int, Field(ge=1, le=16_384), _NUMBER]
Widths = Annotated[list[Width], Field(max_length=64)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _forgive_spelling(cls, given: Any) -> Any:
        """Reads `Max-Steps` as `max_steps`, `RK4` as `rk4`, and an empty section as no keys."""
        if not isinstance(given, dict):
            return {} if given is None else given
        tidy: dict[str, Any] = {}
        for spelling, value in given.items():
            if (key := fold(spelling)) in tidy:
                raise ValueError(f"The key {key!r} appears twice, spelled differently")
            is_choice = key in cls.model_fields and _choices(cls.model_fields[key].annotation)
            tidy[key] = fold(value) if is_choice and isinstance(value, str) else value
        return tidy


class Data(Section):
    name: Literal["mnist", "mnist_5k", "fashion_mnist", "annuli"]
    path: Annotated[str, Field(min_length=1), AfterValidator(_printable)] | None = None
    download: bool = True
    fallback: Literal["mnist_5k"] | None = None
    dim: Width = 2
    train_samples: Count | None = None
    test_samples: Count | None = None


class Model(Section):
    stem: Literal["conv", "none"] = "conv"
    stem_channels: Widths = [16, 32]
    dim: Width = 64
    field_hidden: Widths = [64]
    halting_hidden: Widths = [16]
    activation: Literal["tanh", "silu", "softplus", "relu", "gelu", "elu", "sigmoid"] = "silu"
    time_dependent: bool = False
    t_max: Positive = 2.5
    eps: Annotated[float, Field(gt=0, lt=1), _NUMBER] = 1e-4
    h_min: NonNegative = 0.0
    readout: Readout = "mean_field"
    detach_time: bool = False
    noise: NonNegative = 0.0
    diffusion_hidden: Widths | None = None


class Solver(Section):
    engine: Engine = "auto"
    method: Method = "tsit5"
    adjoint: AdjointName = "gauss"
    rtol: Positive = 1e-4
    atol: Positive = 1e-6
    dt: Positive | None = None
    dt_max: Positive | None = None
    max_steps: Count = 10_000
    adjoint_rtol: Positive | None = None
    adjoint_atol: Positive | None = None
    checkpoint_every: Count | None = None
    compile: bool = False


class Loss(Section):
    task: Literal["cross_entropy", "huber"] = "cross_entropy"
    ponder_weight: NonNegative = 0.01


class Optimizer(Section):
    name: Literal["adam"] = "adam"
    lr: Positive = 1e-3


class Train(Section):
    epochs: Count = 1
    max_steps: Count | None = None
    batch_size: Count = 128
    seed: Annotated[int, Field(ge=0, lt=2**32), _NUMBER] = 42
    device: Annotated[str, AfterValidator(_device)] = "auto"
    compile: bool = False


class Config(Section):
    name: Annotated[str, Field(max_length=200), AfterValidator(_printable)] | None = None
    data: Data
    model: Model = Model()
    solver: Solver = Solver()
    loss: Loss = Loss()
    optimizer: Optimizer = Optimizer()
    train: Train = Train()

    @classmethod
    def check(cls, given: object) -> Self:
        """Validate parsed JSON or YAML. Raises `ConfigError` with every problem found."""
        try:
            config = cls.model_validate(given)
        except ValidationError as error:
            raise ConfigError([_explain(details) for details in error.errors()]) from None
        if config.model.noise:
            unset = {
                k: v for k, v in SDE_DEFAULTS.items() if k not in config.solver.model_fields_set
            }
            config = config.model_copy(update={"solver": config.solver.model_copy(update=unset)})
        if problems := config._conflicts():
            raise ConfigError(problems)
        return config

    def _conflicts(self) -> list[tuple[str, str]]:
        data, solver = self.data, self.solver
        points, fused = data.name == "annuli", solver.engine == "fused"
        checkpointed = solver.checkpoint_every is not None
        of_solver = conflicts(
            *(solver.method, solver.adjoint, solver.engine),
            has_dt=solver.dt is not None,
            noisy=self.model.noise > 0,
            checkpointed=checkpointed,
            compiled=solver.compile,
        )
        rules = [
            *((True, f"solver.{name}", text) for name, text in of_solver),
            *(
                (
                    solver.adjoint == "backprop" and getattr(solver, name) is not None,
                    f"solver.{name}",
                    "backprop follows the forward steps, so it has no tolerances. Remove this.",
                )
                for name in ("adjoint_rtol", "adjoint_atol")
            ),
            (
                self.model.diffusion_hidden is not None and not self.model.noise,
                "model.noise",
                "model.diffusion_hidden shapes the noise, so give its scale, such as 0.1.",
            ),
            (
                fused and checkpointed,
                "solver.checkpoint_every",
                "The fused engine has no checkpoints. Set solver.engine to auto.",
            ),
            (
                fused and solver.adjoint not in ("gauss", "quadrature"),
                "solver.adjoint",
                "The fused engine has the gauss and quadrature adjoints only. Set solver.engine "
                "to auto.",
            ),
            (
                fused and self.train.device == "mps",
                "train.device",
                "The fused engine runs on the CPU and on CUDA only. Set solver.engine to auto.",
            ),
            (
                points and self.model.stem == "conv",
                "model.stem",
                "The conv stem takes images, and annuli are points. Set it to none.",
            ),
            (
                not points and self.loss.task == "huber",
                "loss.task",
                f"huber is for two classes, and {data.name} has ten. Use cross_entropy.",
            ),
            (
                data.path is not None and data.name in ("annuli", "mnist_5k"),
                "data.path",
                f"{data.name} is not read from a folder. Remove the path.",
            ),
            (
                data.fallback is not None and not data.name.startswith("mnist"),
                "data.fallback",
                f"{data.fallback} cannot stand in for {data.name}. Set the fallback to null.",
            ),
        ]
        return [(field, text) for broken, field, text in rules if broken]


def fold(name: object) -> str:
    """The one spelling of a key or of a choice."""
    return unicodedata.normalize("NFKC", str(name)).strip().lower().replace("-", "_")


def _choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [name for part in get_args(annotation) for name in _choices(part)]


_SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}


def _explain(error: ErrorDetails) -> tuple[str, str]:
    path = [str(part) for part in error["loc"]]
    section = _SECTIONS[path[0]] if len(path) > 1 else Config
    given = reprlib.repr(error["input"])
    match error["type"]:
        case "extra_forbidden":
            homes = [
                f"{name}.{path[-1]}" for name, s in _SECTIONS.items() if path[-1] in s.model_fields
            ]
            hint = f"Did you mean {' or '.join(homes)}?" if homes else ""
            text = f"Unknown key. {hint or suggest(path[-1], list(section.model_fields))}"
        case "literal_error":
            valid = _choices(section.model_fields[path[-1]].annotation)
            text = f"Unknown value {given}. {suggest(error['input'], valid)}"
        case "missing":
            text = "This is required."
        case "model_type":
            what = "This section" if path else "A config"
            text = f"{what} must be a mapping of `key: value` lines, but it is {given}."
        case kind:
            text = f"{error['msg'].removeprefix('Value error, ')}, but it is {given}."
            if kind == "float_parsing" and "," in given:
                text += " Write decimals with a point."
    return ".".join(path), text
