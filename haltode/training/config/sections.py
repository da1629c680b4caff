"""The sections of a config. Each key's docstring is its entry in the schema and the manual."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from haltode.choices import MOST_DEPTH, AdjointName, Calculus, EngineName, MethodName, Readout, Task
from haltode.registry import BUILT_IN, SERIES_KINDS
from haltode.training.config.equation_values import (
    Doses,
    Errors,
    Expressions,
    Moment,
    Observations,
    Parameters,
)
from haltode.training.config.values import (
    NUMBER,
    Columns,
    ConfigSection,
    Count,
    DatasetName,
    Device,
    FieldName,
    Fraction,
    HaltingName,
    Losses,
    MetricNames,
    MissingMarks,
    ModelName,
    NonNegative,
    Options,
    Positive,
    RowNumbers,
    Seed,
    StemName,
    Width,
    Widths,
    Word,
)

TimeFormat = Literal["auto", "day_first", "month_first", "year_first", "number"]
TimeUnit = Literal["seconds", "minutes", "hours", "days", "weeks", "months", "years"]

if TYPE_CHECKING:
    MethodOrAuto = str
else:
    MethodOrAuto = Literal[MethodName, "auto"]

# The keys of `data` that say how a file's rows and cells are read.
READING_KEYS = {"decimal", "na_values", "skip_rows", "test_skip_rows"}


class DataConfig(ConfigSection):
    name: DatasetName
    """A named dataset, `file`, or a registered name. It is `file` if there is a `path`."""
    path: Word | None = None
    """A CSV, Excel, Parquet or NPZ file, the folder of a named dataset, or on a server
    `upload:ID`. A relative path starts from the working directory."""
    test_path: Word | None = None
    """A file to test on."""
    options: Options = {}
    """Keyword arguments for a registered dataset."""
    download: bool = True
    """Whether a named dataset may be downloaded."""
    fallback: Literal["mnist_5k"] | None = None
    """Stands in for MNIST, with a notice, if that cannot be found or downloaded."""
    dim: Width = 2
    """The dimensions of `annuli`."""
    train_samples: Count | None = None
    """Use only this many training samples, counted before the validation split is taken."""
    test_samples: Count | None = None
    """Use only this many test samples."""
    test_fraction: Fraction = 0.2
    """The share of a file's rows held out for testing, if there is no test file. With 0, evaluation
    is on the training rows, and says so."""
    validation_fraction: Fraction = 0.0
    """The share of the training rows held out for validation."""
    seed: Seed | None = None
    """The seed of the splits and of generated data, if not `train.seed`, or in fine-tuning the
    source's. Set it to vary the weights over one split."""
    normalize: bool = True
    """Standardise by the training split: images by channel, tables by column. Generated points stay
    as they are."""
    task: Literal["auto", Task] = "auto"
    """What the targets are. `auto` takes text as classes, and otherwise follows `loss.task` and the
    values."""
    targets: Columns = []
    """The column or columns to predict, if not `y`. Of a time series, the measured entries of the
    state."""
    features: Columns = []
    """The input columns, if not all the others."""
    ignore: Columns = []
    """Columns that are not inputs."""
    categorical: Columns = []
    """Columns of numbers that are categories."""
    difficulty: Word | None = None
    """A column of numbers against which evaluations report halting time and work. It is no
    feature, unless `features` lists it."""
    missing: Literal["error", "drop", "mean"] = "error"
    """`drop` leaves out a row with a missing value. `mean` gives a missing feature its training
    mean, also when predicting, and leaves out a row without a target."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of numbers that can be read both ways, also when predicting."""
    na_values: MissingMarks | None = None
    """The marks of a missing value, in place of the usual ones such as `NA`. An empty cell is
    always missing."""
    skip_rows: RowNumbers = []
    """Rows of the file to leave out, numbered as in errors."""
    test_skip_rows: RowNumbers = []
    """The same, of `test_path`."""
    case_sensitive: bool = False
    """Whether `Setosa` and `setosa` are two labels or categories."""
    time: Word | None = None
    """The column of times of a time series: numbers, or dates. A trajectory's series may not
    repeat one."""
    time_format: TimeFormat = "auto"
    """How to read a date such as `01.02.25`. With `number`, `20250131` is not a date."""
    time_unit: TimeUnit | None = None
    """What dates and clock times are counted in, and so what rates are per. Equations need it for
    those, and a trajectory takes seconds without it. A year has 365.25 days, and 12 months."""
    series: Word | None = None
    """The column that tells series apart."""
    inputs: Columns = []
    """Columns that drive a trajectory or equations. The solver lands on each of their rows."""
    interpolation: Literal["linear", "hold"] = "linear"
    """How such an input goes from row to row, and across its gaps."""

    @classmethod
    def _complete(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"name": "file"} | given if given.get("path") else given

    @property
    def paths(self) -> dict[str, str]:
        """The keys that name a file or folder to read, with their values."""
        return {key: path for key in ("path", "test_path") if (path := getattr(self, key))}

    @property
    def columns(self) -> list[tuple[str, str]]:
        """Each column that a file must have, after the key that names it."""
        keys = ("features", "inputs", "ignore", "categorical", "time", "series", "difficulty")
        named = {"targets": self.targets or ["y"]} | {key: getattr(self, key) or [] for key in keys}
        return [
            (key, name)
            for key, names in named.items()
            for name in ([names] if isinstance(names, str) else names)
        ]


class ModelConfig(ConfigSection):
    kind: ModelName = "halting"
    """A kind ignores the keys of the others, so `fixed_time` gives any config's twin that
    does not halt. A `trajectory` and `equations` have defaults of their own."""
    options: Options = {}
    """Keyword arguments for a registered model."""
    stem: StemName = "auto"
    """`linear` is one layer and SiLU. `auto` is `conv` for images, `linear` otherwise, and `none`
    for an `mlp`."""
    stem_channels: Widths = [16, 32]
    """The `conv` stem's 3×3 convolutions of stride 2, with ReLU. A linear layer and SiLU follow,
    unless the state stays an image."""
    stem_options: Options = {}
    """Keyword arguments for a registered stem."""
    dim: Width = 64
    """Width of the state after the stem's linear layer."""
    flatten: bool | None = None
    """`false` keeps the state an image, for a registered field. A `conv` field or halting unit
    implies it."""
    augment: Annotated[int, Field(ge=0, le=16_384), NUMBER] = 0
    """Features, or channels, of zeros added to the state. With `recall` it is 16 by default. Of a
    trajectory, the entries that are not measured."""
    field: FieldName = "mlp"
    """The network that gives dx/dt: a built-in or a registered name."""
    field_hidden: Widths = [64]
    """Its hidden widths or channels. A `conv` field is 1×1, then 3×3, and 1×1 last; with one hidden
    layer, 3×3 and 1×1. Of equations, the widths of each `net`."""
    field_options: Options = {}
    """Keyword arguments for a registered field."""
    halting: HaltingName = "auto"
    """The network that gives the halting rate. `conv` is 3×3 layers, the mean over pixels and a
    linear layer; with `recall`, a score for each place and the least of those. `auto` takes it if
    the state is an image or a sequence."""
    halting_hidden: Widths = [16]
    """Its hidden widths or channels. It ends in softplus."""
    halting_options: Options = {}
    """Keyword arguments for a registered halting unit."""
    hidden: Widths = [32]
    """The hidden widths of the kind `mlp`."""
    depth: Annotated[int, Field(ge=1, le=MOST_DEPTH), NUMBER] = 8
    """The steps of the kind `residual`, and the most that `pondernet` may take. Each is `t_max` /
    `depth` long."""
    activation: Literal["tanh", "silu", "softplus", "relu", "gelu", "elu", "sigmoid"] = "silu"
    """The activation between the layers of the built-in networks."""
    settle_time: Annotated[float, Field(gt=0, le=1000), NUMBER] | None = None
    """The time in which the hardest training sample can reach its answer. With it, the model is
    trained from random times to hold its answer, and halts once that has settled. It brings
    `recall`, and [defaults of its own](settling.md#defaults)."""
    recall: bool = False
    """The input stays in the state, where the field always sees it, and only the `augment` entries
    move. A `conv` field may then give [an answer at each place](settling.md#places)."""
    time_dependent: bool = False
    """Give the networks the time, as one more feature or channel."""
    t_max: Positive = 2.5
    """The time at which a sample stops if it has not halted."""
    eps: Annotated[float, Field(gt=0, lt=1), NUMBER] = 1e-4
    """A sample halts when its halting mass reaches 1 − eps."""
    h_min: NonNegative = 0.0
    """Added to the halting rate, so every sample halts by 1 / h_min."""
    readout: Readout = "mean_field"
    """`mean_field` weights the path by its halting mass. `endpoint` is the state at the stop."""
    detach_time: bool = False
    """Treat each halting time as a constant, so that the ponder term trains nothing."""
    noise: NonNegative = 0.0
    """Above zero, the block is an SDE with this much noise in each entry. It needs `solver.dt`, and
    the solver's defaults become `backprop` and a method for `solver.calculus`."""
    diffusion_hidden: Widths | None = None
    """Hidden widths of a network whose sigmoid scales that noise."""
    segment: Count | None = None
    """For a trajectory, how many intervals between rows make one segment of multiple shooting. Its
    default is 4, and with `null` a series is one segment."""
    start_rows: Count = 10
    """How many measured rows a trajectory's forecast uses to fit its initial state, and a held-out
    series of equations to fit its own parameters."""
    parameters: Parameters = {}
    """What equations fit, by name: each a start, or [a mapping](#a-parameter)."""
    states: Expressions = {}
    """Their states, each with the expression for its initial value."""
    derivatives: Expressions = {}
    """For each state, the expression for its derivative in time."""
    definitions: Expressions = {}
    """Names for numbers or expressions, which the others may use."""
    observe: Observations = {}
    """For a target, the expression that it measures, if not the state of its name."""
    doses: Doses = {}
    """For a state, a column whose filled cells are added to it at their rows' times."""
    errors: Errors = "additive"
    """Of all the targets, or of each. `proportional` errors are additive in the logarithms."""
    t0: Moment | None = None
    """The time or date of the initial values, if not each series' first."""

    @classmethod
    def _complete(cls, given: dict[str, Any]) -> dict[str, Any]:
        """In 0.1.0, which stored a config with all its keys, `equations` was a user's own model."""
        is_of_0_1 = given.keys() >= {"stem", "halting", "t_max"} and "derivatives" not in given
        if is_of_0_1 and given.get("kind") == "equations":
            return given | {"kind": "own_equations"}
        return given

    @property
    def fits_series(self) -> bool:
        return self.kind in SERIES_KINDS

    @property
    def has_net(self) -> bool:
        """Whether some expression calls `net`."""
        texts = (*self.definitions.values(), *self.derivatives.values(), *self.observe.values())
        return any(re.search(r"\bnet\s*\(", str(text)) for text in texts)

    @property
    def convolves(self) -> bool:
        """Whether the block has a part that needs its state as an image."""
        unit = self.has_halting_unit and self.halting == "conv"
        return self.has_field and (self.field == "conv" or unit)

    @property
    def is_local(self) -> bool:
        """Whether it can answer place by place."""
        return self.recall and self.has_field and (self.field == "conv" or self.flatten is False)

    @property
    def settles(self) -> bool:
        return self.settle_time is not None and self.kind in ("halting", "fixed_time")

    @property
    def is_registered(self) -> bool:
        return self.kind not in BUILT_IN["model"]

    @property
    def has_field(self) -> bool:
        return self.kind != "mlp" and not self.is_registered

    @property
    def has_halting_unit(self) -> bool:
        return self.kind in ("halting", "pondernet")


class SolverConfig(ConfigSection):
    engine: EngineName = "auto"
    """`auto` takes `fused` where it can, and otherwise `batched`. `torchdiffeq` is for ODEs only,
    and `torchsde` for SDEs."""
    method: MethodOrAuto = "tsit5"
    """`euler`, `heun`, `midpoint`, `rk4` and `milstein` take fixed steps, and `radau5` is for
    stiff problems. `auto`, which is for equations, takes `radau5` if they turn out to be stiff, and
    otherwise `tsit5`."""
    adjoint: AdjointName = "gauss"
    """How the gradient is computed."""
    calculus: Calculus = "ito"
    """How `model.noise` is integrated. `ito` takes `euler` or `milstein`, and `stratonovich` takes
    `heun`, `midpoint` or `rk4`. The first of each is its default."""
    rtol: Positive = 1e-4
    """The relative error allowed in an adaptive step."""
    atol: Positive = 1e-6
    """The absolute error allowed in an adaptive step. For equations it is a fraction of the least
    initial value or dose, or of a state's peak if that is less."""
    dt: Positive | None = None
    """The step of a fixed-step method, or the first of an adaptive one."""
    dt_max: Positive | None = None
    """The longest step."""
    max_steps: Count = 10_000
    """A sample's solve fails after this many steps."""
    adjoint_rtol: Positive | None = None
    """The backward pass's relative tolerance, if not `rtol`."""
    adjoint_atol: Positive | None = None
    """Its absolute tolerance, as a fraction of the largest entry of the sample's adjoint."""
    checkpoint_every: Count | None = None
    """Keep one state in this many steps, and recompute the others in the backward pass."""
    compile: bool = False
    """Build the model into the `fused` kernel. It has no effect on the other engines."""


class ScheduleConfig(ConfigSection):
    name: Literal["constant", "linear", "cosine", "exponential", "step"] = "constant"
    """The shape of the factor after the warm-up, where it starts from 1."""
    warmup_steps: Annotated[int, Field(ge=0, le=10**9), NUMBER] = 0
    """The factor rises linearly to 1 over this many steps."""
    final: NonNegative | None = None
    """The last factor of `linear` and `cosine`, where it defaults to 0, and of `exponential`, which
    requires it."""
    milestones: list[Count] = []
    """The steps after which `step` multiplies by `factor`."""
    factor: Positive = 0.1
    """What `step` multiplies by."""


_BY_NAME = BeforeValidator(lambda given: {"name": given} if isinstance(given, str) else given)


class LossConfig(ConfigSection):
    task: Losses = "auto"
    """A built-in or registered loss, or a weighted sum such as `{cross_entropy: 1, mse: 0.1}`."""
    label_smoothing: Fraction = 0.0
    """Mixes labels with the uniform distribution, for every built-in loss."""
    huber_delta: Positive = 1.0
    """Where `huber` turns from square to linear."""
    options: Options = {}
    """Keyword arguments for registered losses."""
    ponder_weight: NonNegative = 0.01
    """λ, the cost of the mean halting time of a model that halts. For `pondernet`, the cost of its
    divergence from the prior. With `model.settle_time`, that of going on once the answer has
    settled."""
    ponder_schedule: Annotated[ScheduleConfig, _BY_NAME] = ScheduleConfig()
    """Multiplies λ in training. Evaluation always uses the whole λ."""
    ponder_prior: Annotated[float, Field(gt=0, lt=1), NUMBER] = 0.2
    """For `pondernet`, the prior probability of stopping at each step."""
    work_weight: NonNegative = 0.0
    """ω, the cost of the work that a path makes for an adaptive solver, for `halting` and
    `fixed_time` models without noise."""
    work_schedule: Annotated[ScheduleConfig, _BY_NAME] = ScheduleConfig()
    """Multiplies ω in training. Evaluation always uses the whole ω."""
    kinetic_weight: NonNegative = 0.0
    """κ, the cost of the field's kinetic energy, for `halting` and `fixed_time` models without
    noise."""
    continuity_weight: NonNegative = 1.0
    """Of a trajectory, the cost of the mean squared gap between a segment's end and the next one's
    start."""

    @property
    def weights(self) -> dict[str, float]:
        return {self.task: 1.0} if isinstance(self.task, str) else self.task

    @property
    def is_squared_error(self) -> bool:
        """Whether, of a regression, it is what least squares lowers."""
        return set(self.weights) <= {"auto", "mse"}


class OptimizerConfig(ConfigSection):
    name: Literal["adam", "adamw", "sgd", "least_squares"] = "adam"
    """The first three compute what their namesakes in `torch.optim` do. `least_squares` is for
    equations without a net, and of the other keys takes only `starts`."""
    starts: Annotated[int, Field(ge=1, le=1024), NUMBER] = 24
    """From how many points `least_squares` begins. The first is the config's."""
    lr: Positive = 1e-3
    """The learning rate."""
    schedule: Annotated[ScheduleConfig, _BY_NAME] = ScheduleConfig()
    """Multiplies the learning rate."""
    weight_decay: NonNegative | None = None
    """The weight decay. By default it is 0, or 0.01 for `adamw`."""
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """The decay rates of the running means in Adam and AdamW."""
    eps: Positive = 1e-8
    """Added to the denominator in Adam and AdamW."""
    momentum: Fraction = 0.0
    """The momentum of SGD."""
    nesterov: bool = False
    """Whether SGD uses Nesterov momentum."""
    clip_norm: Positive | None = None
    """The largest 2-norm of the whole gradient."""


class TrainConfig(ConfigSection):
    init_from: Word | None = None
    """Start from the weights of a model file or a run's folder, or on a server from those of
    `job:ID` or `upload:ID`."""
    epochs: Count = 1
    """The run ends, with an evaluation, after this many epochs."""
    max_steps: Count | None = None
    """The run ends after this many steps, if that is sooner."""
    batch_size: Count = 128
    """The rows that are solved at once."""
    accumulate: Count = 1
    """This many batches make one step. Up to rounding it equals the step of one large batch, except
    that an SDE's noise and random starting times differ, and `torchdiffeq` shares its steps within
    each part."""
    drop_last: bool = False
    """Leave out each epoch's short last step."""
    eval_every: Count = 1
    """Epochs between evaluations of the test set and the validation split."""
    save_every: Count = 100
    """Steps between `last` checkpoints. One is also saved at every evaluation, and after a minute
    without."""
    metrics: MetricNames = []
    """Registered metrics, which every evaluation reports."""
    monitor: Literal["loss", "task_loss", "accuracy"] = "loss"
    """The validation metric that chooses the best weights."""
    patience: Count | None = None
    """Stop after this many evaluations without a gain. Needs `data.validation_fraction`."""
    min_delta: NonNegative = 0.0
    """A gain must be above this to count."""
    skip_failed: bool = False
    """Leave out and count the rows whose solve fails."""
    seed: Seed = 42
    """Sets the weights, the shuffling, the noise, the data's split, and the generators of torch,
    NumPy and Python."""
    device: Device = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes CUDA if there is one, unless the
    engine is `fused`."""
    processes: Annotated[int, Field(ge=1, le=64), NUMBER] = 1
    """This many processes share each batch, through `torch.distributed`."""
    compile: bool = False
    """Compile standardisation and the stem with `torch.compile`."""
