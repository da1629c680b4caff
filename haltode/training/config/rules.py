"""Rules against config keys that are each valid, but do not go together."""

from haltode.choices import conflicts
from haltode.registry import BUILT_IN
from haltode.training.config.documents import UPLOAD
from haltode.training.config.named_series import NAMED_SERIES, with_columns
from haltode.training.config.sections import (
    DataConfig,
    LossConfig,
    ModelConfig,
    OptimizerConfig,
    ScheduleConfig,
    SolverConfig,
    TrainConfig,
)

ConfigRule = tuple[object, str, str]  # (whether it is broken, the key at fault, the message)

_IMAGES = ("mnist", "mnist_5k", "fashion_mnist", "cifar10")
_POINTS = ("annuli", "spirals", "2d_twist")
_SUMS = "32_bit_sums"
_SERIES = tuple(NAMED_SERIES)
_OF_COLUMNS = (
    *("targets", "features", "ignore", "categorical", "difficulty"),
    *("time", "series", "inputs"),
)


def conflicts_in(
    data: DataConfig,
    model: ModelConfig,
    solver: SolverConfig,
    loss: LossConfig,
    optimizer: OptimizerConfig,
    train: TrainConfig,
) -> list[tuple[str, str]]:
    rules = [
        *_of_data(data),
        *_of_model(model, data, loss),
        *_of_settling(model, data, loss),
        *_of_series(model, data, train),
        *_of_equations(model, data, loss, optimizer, train),
        *_of_solver(solver, model, train),
        *_of_training(train, data, loss, optimizer),
        *_of_schedule("optimizer.schedule", optimizer.schedule),
        *_of_schedule("loss.ponder_schedule", loss.ponder_schedule),
        *_of_schedule("loss.work_schedule", loss.work_schedule),
    ]
    return [(key, text) for broken, key, text in rules if broken]


def _of_data(data: DataConfig) -> list[ConfigRule]:
    name, fixed = data.name, data.name in (*_IMAGES, *_POINTS, *_SERIES, _SUMS)
    task = "multilabel" if name == _SUMS else "auto" if name in _SERIES else "classification"
    needs_a_file = f"This goes with a file of your own, and {name} is not one. Remove it."
    return [
        (
            name == "file" and not data.path,
            "data.path",
            "Name the CSV, Excel, Parquet or NPZ file here.",
        ),
        (
            data.path and name in ("mnist_5k", *_POINTS, *_SERIES, _SUMS),
            "data.path",
            f"{name} is not read from a folder. Remove the path.",
        ),
        (
            name in _IMAGES and (data.path or "").startswith(UPLOAD),
            "data.path",
            f"{name} is read from a folder, and an upload is one file. Set data.name to file.",
        ),
        (data.test_path and name != "file", "data.test_path", needs_a_file),
        (data.skip_rows and name != "file", "data.skip_rows", needs_a_file),
        (
            data.test_skip_rows and not data.test_path,
            "data.test_skip_rows",
            "These are rows of data.test_path, which is not set. Remove them, or set it.",
        ),
        (
            data.fallback and not name.startswith("mnist"),
            "data.fallback",
            f"{data.fallback} cannot stand in for {name}. Set the fallback to null.",
        ),
        (
            data.options and name in BUILT_IN["dataset"],
            "data.options",
            f"These are for a registered dataset, and {name} has none. Remove them.",
        ),
        (
            fixed and data.task not in ("auto", task),
            "data.task",
            f"The task of {name} cannot be changed. Remove this.",
        ),
        *(
            (
                fixed and getattr(data, key),
                f"data.{key}",
                f"{name} has no columns to choose. Remove this, or set data.name to file.",
            )
            for key in _OF_COLUMNS
        ),
    ]


def _of_model(model: ModelConfig, data: DataConfig, loss: LossConfig) -> list[ConfigRule]:
    name, integrates = data.name, model.kind in ("halting", "fixed_time")
    conv_key = "model.field" if model.field == "conv" else "model.halting"
    return [
        (
            name in _POINTS and model.stem == "conv",
            "model.stem",
            f"The conv stem takes images, and {name} are points. Set it to none.",
        ),
        (
            model.convolves and name in _POINTS,
            conv_key,
            f"conv takes images, and {name} are points. Set it to mlp.",
        ),
        (
            model.convolves and (model.flatten or model.stem == "linear"),
            conv_key,
            "conv needs the state as an image. Remove model.flatten, and set model.stem to conv "
            "or none.",
        ),
        (
            model.field_options and model.field in ("mlp", "conv"),
            "model.field_options",
            f"The {model.field} field has none. Its widths are in model.field_hidden.",
        ),
        (
            model.options and not model.is_registered,
            "model.options",
            f"These are for a registered model, and {model.kind} has none. Remove them.",
        ),
        (
            model.stem_options and model.stem in BUILT_IN["stem"],
            "model.stem_options",
            "A built-in stem has none. Its sizes are model.stem_channels and model.dim.",
        ),
        (
            model.halting_options and model.halting in BUILT_IN["halting"],
            "model.halting_options",
            "A built-in halting unit has none. Its widths are in model.halting_hidden.",
        ),
        (
            model.diffusion_hidden is not None and not model.noise,
            "model.noise",
            "model.diffusion_hidden shapes the noise, so give its scale, such as 0.1.",
        ),
        (
            model.noise and not integrates,
            "model.noise",
            f"A model of kind {model.kind} has no noise. Set it to 0.",
        ),
        *(
            (
                getattr(loss, key) and (model.noise or not integrates),
                f"loss.{key}",
                "This is for halting and fixed_time models without noise. Set it to 0.",
            )
            for key in ("kinetic_weight", "work_weight")
        ),
        (
            model.kind == "pondernet" and not set(loss.weights) <= set(BUILT_IN["loss"]),
            "loss.task",
            "A pondernet weights each row's loss at each step, and a registered loss gives only a "
            "mean. Choose a built-in one.",
        ),
    ]


def _of_settling(model: ModelConfig, data: DataConfig, loss: LossConfig) -> list[ConfigRule]:
    recalls = model.recall and model.has_field
    return [
        (
            data.name == _SUMS and not model.is_local,
            "model.field",
            "The test sums are longer than those of training, so they need a local field. Set this "
            "to conv, in a model that has model.recall.",
        ),
        (
            recalls and model.augment < 3,
            "model.augment",
            "With model.recall only these entries move, and they are normalised. Set it to 3 or "
            "more, such as 16.",
        ),
        (
            recalls and model.noise,
            "model.noise",
            "Noise would change the input that model.recall keeps. Set it to 0.",
        ),
        *(
            (model.settles and given, key, "This does not go with model.settle_time. Remove one.")
            for key, given in (
                ("model.noise", model.noise and not recalls),
                ("model.time_dependent", model.time_dependent),
                ("loss.kinetic_weight", loss.kinetic_weight),
                ("loss.work_weight", loss.work_weight),
            )
        ),
        (
            model.settles and model.kind == "halting" and not loss.ponder_weight,
            "loss.ponder_weight",
            "With model.settle_time and no cost of going on, no sample would halt. Remove this.",
        ),
    ]


def _of_series(model: ModelConfig, data: DataConfig, train: TrainConfig) -> list[ConfigRule]:
    fits, timed = model.fits_series, data.time or data.name in _SERIES
    return [
        (
            timed and not fits,
            "model.kind",
            "The data are time series. Set this to trajectory, or to equations if you write them.",
        ),
        (
            fits and not timed,
            "data.time",
            "This model is fitted to time series. Name their column of times here.",
        ),
        *(
            (
                getattr(data, key) and not data.time,
                f"data.{key}",
                "This is for time series, so it needs data.time. Otherwise use data.features.",
            )
            for key in ("series", "inputs", "time_unit")
        ),
        (
            fits and data.features,
            "data.features",
            "A time series has the states in data.targets and what drives them in data.inputs.",
        ),
        (
            fits and data.task not in ("auto", "regression"),
            "data.task",
            "A trajectory is a regression. Remove this.",
        ),
        (fits and model.convolves, "model.field", "A series has no image. Set this to mlp."),
        (
            fits and model.stem not in ("auto", "none"),
            "model.stem",
            "A trajectory's state is the data's, so it has no stem. Remove this.",
        ),
        *(
            (fits and given, key, "This is for samples, and not for time series. Remove it.")
            for key, given in (
                ("data.difficulty", data.difficulty),
                ("model.recall", model.recall),
                ("model.settle_time", model.settle_time),
                ("train.metrics", train.metrics),
            )
        ),
        (
            fits and train.device == "mps",
            "train.device",
            "A trajectory's times are float64, which MPS lacks. Set this to cpu or cuda.",
        ),
        (
            fits and train.compile,
            "train.compile",
            "This compiles the stem, and a trajectory has none. Try solver.compile.",
        ),
    ]


def _of_equations(
    model: ModelConfig,
    data: DataConfig,
    loss: LossConfig,
    optimizer: OptimizerConfig,
    train: TrainConfig,
) -> list[ConfigRule]:
    is_least_squares = optimizer.name == "least_squares"
    if model.kind != "equations":
        return [(is_least_squares, "optimizer.name", "This is for equations. Choose adam.")]
    scopes = {f"model.parameters.{name}": x.each_series for name, x in model.parameters.items()}
    return [
        (
            is_least_squares and model.has_net,
            "optimizer.name",
            "A net has too many weights for least squares. Remove this, or choose adam.",
        ),
        (
            is_least_squares and not loss.is_squared_error,
            "loss.task",
            "Least squares lowers mse. Remove this, or set optimizer.name to adam.",
        ),
        (train.processes > 1, "train.processes", "Equations take one process. Remove this."),
        *(
            (
                scope and not with_columns(data).series,
                key,
                "each_series needs the column that tells series apart. Name it in data.series.",
            )
            for key, scope in scopes.items()
        ),
        *(
            (
                scope == "population" and not is_least_squares,
                key,
                "A population is fitted by least squares, and without a net. Set each_series to "
                "true.",
            )
            for key, scope in scopes.items()
        ),
    ]


def _of_solver(solver: SolverConfig, model: ModelConfig, train: TrainConfig) -> list[ConfigRule]:
    fused = solver.engine == "fused"
    checkpointed = solver.checkpoint_every is not None
    is_auto = solver.method == "auto"
    shared = conflicts(
        "radau5" if is_auto else solver.method,
        solver.adjoint,
        solver.engine,
        has_dt=solver.dt is not None,
        noisy=model.noise > 0,
        calculus=solver.calculus,
        checkpointed=checkpointed,
    )
    return [
        (
            is_auto and model.kind != "equations",
            "solver.method",
            "Only equations choose their method. Remove this, or name one.",
        ),
        *(
            (True, f"solver.{name}", text + " Or set solver.method to tsit5." * is_auto)
            for name, text in shared
        ),
        *(
            (
                solver.adjoint == "backprop" and getattr(solver, name) is not None,
                f"solver.{name}",
                "backprop follows the forward steps, so it has no tolerances. Remove this.",
            )
            for name in ("adjoint_rtol", "adjoint_atol")
        ),
        (
            fused and checkpointed,
            "solver.checkpoint_every",
            "The fused engine has no checkpoints. Set solver.engine to auto.",
        ),
        (
            fused and solver.adjoint == "backsolve",
            "solver.adjoint",
            "The fused engine has no backsolve adjoint. Set solver.engine to auto.",
        ),
        (
            fused and train.device == "mps",
            "train.device",
            "The fused engine runs on the CPU and on CUDA only. Set solver.engine to auto.",
        ),
    ]


def _of_training(
    train: TrainConfig, data: DataConfig, loss: LossConfig, optimizer: OptimizerConfig
) -> list[ConfigRule]:
    return [
        (
            loss.options and set(loss.weights) <= set(BUILT_IN["loss"]),
            "loss.options",
            "These are for registered losses. The built-in ones have loss.label_smoothing and "
            "loss.huber_delta.",
        ),
        (
            optimizer.momentum and optimizer.name != "sgd",
            "optimizer.momentum",
            f"This is for sgd. {optimizer.name} has optimizer.betas.",
        ),
        (
            optimizer.nesterov and not optimizer.momentum,
            "optimizer.nesterov",
            "This needs sgd with an optimizer.momentum, such as 0.9.",
        ),
        (
            train.processes > train.batch_size,
            "train.processes",
            "The processes share the rows of train.batch_size, and some would have none. Lower it.",
        ),
        (
            train.processes > 1 and train.device == "mps",
            "train.processes",
            "Several processes run on the CPU or on CUDA only. Set this to 1.",
        ),
        (
            train.patience and not data.validation_fraction,
            "train.patience",
            "Early stopping watches the validation split, never the test set. Set "
            "data.validation_fraction, such as 0.1.",
        ),
    ]


def _of_schedule(key: str, schedule: ScheduleConfig) -> list[ConfigRule]:
    name = schedule.name
    return [
        (
            name == "exponential" and not schedule.final,
            f"{key}.final",
            "An exponential schedule needs its last factor, above zero, such as 0.01.",
        ),
        (
            name in ("constant", "step") and schedule.final is not None,
            f"{key}.final",
            f"A {name} schedule has none. Set its name to linear, cosine or exponential.",
        ),
        (
            (name == "step") != bool(schedule.milestones),
            f"{key}.milestones",
            "A step schedule, and no other, lists the steps after which it changes.",
        ),
    ]
