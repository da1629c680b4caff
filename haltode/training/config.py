"""The schema of an experiment."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError

from haltode.choices import SDE_DEFAULTS, AdjointName, Engine, Method, Readout, Task
from haltode.errors import ConfigError
from haltode.training.config_parts import (
    NUMBER,
    Columns,
    Count,
    DatasetName,
    Device,
    FieldName,
    Fraction,
    HaltingName,
    Losses,
    NonNegative,
    Options,
    Positive,
    Section,
    Seed,
    Title,
    Width,
    Widths,
    Word,
    explain,
)
from haltode.training.config_rules import conflicts_in


class Data(Section):
    name: DatasetName
    path: Word | None = None
    test_path: Word | None = None
    options: Options = {}
    download: bool = True
    fallback: Literal["mnist_5k"] | None = None
    dim: Width = 2
    train_samples: Count | None = None
    test_samples: Count | None = None
    test_fraction: Fraction = 0.2
    validation_fraction: Fraction = 0.0
    seed: Seed | None = None
    normalize: bool = True
    task: Literal["auto", Task] = "auto"
    targets: Columns = []
    features: Columns = []
    ignore: Columns = []
    categorical: Columns = []
    missing: Literal["error", "drop", "mean"] = "error"
    decimal: Literal["point", "comma"] | None = None
    case_sensitive: bool = False
    time: Word | None = None
    series: Word | None = None
    inputs: Columns = []
    interpolation: Literal["linear", "hold"] = "linear"

    @classmethod
    def _complete(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"name": "file"} | given if given.get("path") else given

    @property
    def paths(self) -> dict[str, str]:
        """Every key that has a file or folder read, with its value."""
        return {key: path for key in ("path", "test_path") if (path := getattr(self, key))}


class Model(Section):
    kind: Literal["halting", "fixed_time", "mlp", "trajectory"] = "halting"
    stem: Literal["auto", "conv", "linear", "none"] = "auto"
    stem_channels: Widths = [16, 32]
    dim: Width = 64
    flatten: bool | None = None
    augment: Annotated[int, Field(ge=0, le=16_384), NUMBER] = 0
    field: FieldName = "mlp"
    field_hidden: Widths = [64]
    field_options: Options = {}
    halting: HaltingName = "auto"
    halting_hidden: Widths = [16]
    halting_options: Options = {}
    hidden: Widths = [32]
    activation: Literal["tanh", "silu", "softplus", "relu", "gelu", "elu", "sigmoid"] = "silu"
    time_dependent: bool = False
    t_max: Positive = 2.5
    eps: Annotated[float, Field(gt=0, lt=1), NUMBER] = 1e-4
    h_min: NonNegative = 0.0
    readout: Readout = "mean_field"
    detach_time: bool = False
    noise: NonNegative = 0.0
    diffusion_hidden: Widths | None = None
    segment: Count | None = None
    start_rows: Count = 10

    @property
    def convolves(self) -> bool:
        """Whether the block has a part that needs its state as an image."""
        unit = self.kind == "halting" and self.halting == "conv"
        return self.kind != "mlp" and (self.field == "conv" or unit)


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


class Schedule(Section):
    name: Literal["constant", "linear", "cosine", "exponential", "step"] = "constant"
    warmup_steps: Annotated[int, Field(ge=0, le=10**9), NUMBER] = 0
    final: NonNegative | None = None
    milestones: list[Count] = []
    factor: Positive = 0.1


_BY_NAME = BeforeValidator(lambda given: {"name": given} if isinstance(given, str) else given)


class Loss(Section):
    task: Losses = "auto"
    label_smoothing: Fraction = 0.0
    huber_delta: Positive = 1.0
    options: Options = {}
    ponder_weight: NonNegative = 0.01
    ponder_schedule: Annotated[Schedule, _BY_NAME] = Schedule()
    kinetic_weight: NonNegative = 0.0
    continuity_weight: NonNegative = 1.0

    @property
    def weights(self) -> dict[str, float]:
        return {self.task: 1.0} if isinstance(self.task, str) else self.task


class Optimizer(Section):
    name: Literal["adam", "adamw", "sgd"] = "adam"
    lr: Positive = 1e-3
    schedule: Annotated[Schedule, _BY_NAME] = Schedule()
    weight_decay: NonNegative | None = None
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    eps: Positive = 1e-8
    momentum: Fraction = 0.0
    nesterov: bool = False
    clip_norm: Positive | None = None


class Train(Section):
    epochs: Count = 1
    max_steps: Count | None = None
    batch_size: Count = 128
    accumulate: Count = 1
    drop_last: bool = False
    eval_every: Count = 1
    save_every: Count = 100
    monitor: Literal["loss", "task_loss", "accuracy"] = "loss"
    patience: Count | None = None
    min_delta: NonNegative = 0.0
    skip_failed: bool = False
    seed: Seed = 42
    device: Device = "auto"
    processes: Annotated[int, Field(ge=1, le=64), NUMBER] = 1
    compile: bool = False


class Config(Section):
    name: Title | None = None
    data: Data
    model: Model = Model()
    solver: Solver = Solver()
    loss: Loss = Loss()
    optimizer: Optimizer = Optimizer()
    train: Train = Train()

    @classmethod
    def check(cls, given: object, *, here: bool = True) -> Self:
        """Validate parsed JSON or YAML. Raises `ConfigError` with every problem found.

        Unless it is to run `here`, it may have names that only another process has registered.
        """
        try:
            config = cls.model_validate(given, context={"here": here})
        except ValidationError as error:
            raise ConfigError([explain(cls, details) for details in error.errors()]) from None
        if config.model.noise:
            unset = {
                k: v for k, v in SDE_DEFAULTS.items() if k not in config.solver.model_fields_set
            }
            config = config.with_keys("solver", **unset)
        if problems := conflicts_in(config):
            raise ConfigError(problems)
        return config

    def with_keys(self, section: str, **keys: object) -> Self:
        """A copy with these keys of one section changed, and not checked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=keys)})
