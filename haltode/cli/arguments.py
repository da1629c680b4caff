"""The commands and their arguments. Each is a function, of the same name, in the module given."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from contextlib import suppress
from pathlib import Path
from typing import get_args

from haltode import __version__
from haltode.hosts import DEFAULT_SERVER
from haltode.training.config.limits import Limits
from haltode.training.records import JobOrder, State
from haltode.training.trials import ObjectiveName

_COMMANDS = {
    "demo": ("hosting", "Start a server, submit an experiment, follow it, and fetch the model."),
    "train": ("local", "Train in this process, without a server."),
    "predict": (
        "local",
        "Print a saved model's prediction and halting time for each row of a file.",
    ),
    "plot": ("results", "Draw the figures of a run, of several runs overlaid, or of a sweep."),
    "export": ("results", "Write a run's metrics as CSV, or to TensorBoard or MLflow."),
    "config": ("local", "List the shipped configs, print one, or propose one for a data file."),
    "schema": ("local", "Print the JSON Schema of a config, for an editor."),
    "serve": ("hosting", "Run the server and its workers."),
    "worker": ("hosting", "Run more workers for a server, on this host or another."),
    "submit": ("remote", "Send an experiment to a server, and print the job's id."),
    "sweep": ("remote", "Send a grid or a search to a server, and print the sweep's id."),
    "upload": ("remote", "Send a data file to a server, and print the path for configs."),
    "watch": ("remote", "Follow a job or a sweep to its end."),
    "jobs": ("remote", "List a server's jobs, or search and sort them."),
    "table": ("remote", "Print a sweep's means and spreads over its seeds."),
    "cancel": ("remote", "Stop a job, or all those of a sweep."),
    "resume": ("remote", "Queue a cancelled or failed job again, or all such of a sweep."),
    "delete": ("remote", "Remove a job, a sweep or an upload, with its files."),
}

Commands = dict[str, ArgumentParser]


def parser() -> ArgumentParser:
    # Abbreviated flags would stop working as soon as a similar flag was added.
    root = ArgumentParser(
        prog="haltode",
        description="Train neural ODEs that decide, per sample, how long to integrate.",
        allow_abbrev=False,
    )
    root.add_argument("--version", action="version", version=f"haltode {__version__}")
    subparsers, commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND"), {}
    for name, (module, text) in _COMMANDS.items():
        commands[name] = subparsers.add_parser(
            name, help=text, description=text, allow_abbrev=False
        )
        commands[name].set_defaults(module=module)
    for describe in (_training, _predicting, _results, _hosting, _remote, _common):
        describe(commands)
    return root


def _training(commands: Commands) -> None:
    config = "a YAML or JSON file, or the name of a shipped config such as ait_mnist"
    text = f"{config}; or a data file, for which a config is proposed"
    commands["train"].add_argument("config", metavar="CONFIG", help=text)
    for name in ("submit", "sweep"):
        commands[name].add_argument("config", metavar="CONFIG", help=config)
    commands["demo"].add_argument(
        "config", metavar="CONFIG", nargs="?", default="ait_mnist", help=config
    )
    for name in ("train", "submit", "sweep", "demo", "config"):
        text = "override a config key, as in train.epochs=3; may be repeated"
        commands[name].add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help=text
        )
    for name in ("train", "demo"):
        text = "where the model goes (default: a new folder in ./runs)"
        commands[name].add_argument("--out", type=Path, metavar="DIR", help=text)
    text = "such as annuli_2d, or a data file"
    commands["config"].add_argument("name", metavar="NAME", nargs="?", help=text)
    text = "go on from the last checkpoint in --out, with the same config"
    commands["train"].add_argument("--resume", action="store_true", help=text)


def _predicting(commands: Commands) -> None:
    add = commands["predict"].add_argument
    add("model", metavar="MODEL", help="a model file, or the folder of a run")
    add("input", metavar="INPUT", help="a CSV, Excel, JSON, Parquet, NPZ, NPY or IDX file")
    add("--out", type=Path, metavar="FILE", help="default: standard output")
    add("--batch-size", type=_size, default=256, metavar="N", help="default: 256")
    add("--device", default="cpu", help="default: cpu")
    add("--seed", type=_count, default=0, help="of an SDE's noise (default: 0)")
    add(
        "--skip-failed", action="store_true", help="leave a row empty if its solve fails, and go on"
    )
    text = "the decimal mark of numbers that can be read both ways, such as 1,234"
    add("--decimal", choices=["point", "comma"], help=text)
    text = "rows to leave out, numbered as in messages, such as 2,14"
    add("--skip-rows", type=_rows, default=[], metavar="N,…", help=text)
    text = "also write the input's columns, with its separator and decimal mark"
    add("--with-inputs", action="store_true", help=text)
    text = "the solver's tolerance, in place of the model's; a looser one takes less work"
    add("--rtol", type=_positive, metavar="X", help=text)
    text = "when a row stops if it has not halted, in place of the model's"
    add("--t-max", type=_positive, metavar="T", help=text)


def _results(commands: Commands) -> None:
    add = commands["plot"].add_argument
    text = "the folder of a run, or the id of a job or a sweep"
    add("targets", nargs="+", metavar="RUN", help=text)
    text = "a folder for a file of each figure, or one .png or .svg file for all (default: ./plots)"
    add("--out", type=Path, default="plots", metavar="PATH", help=text)
    add("--format", choices=["png", "svg"], type=str.lower, help="default: png")
    add = commands["export"].add_argument
    add("target", metavar="RUN", help="the folder of a run, or the id of a job")
    destinations = ["csv", "tensorboard", "mlflow"]
    add("--to", choices=destinations, type=str.lower, default="csv", help="default: csv")
    text = (
        "a file for csv (default: standard output), a folder for tensorboard (default: in "
        "./tensorboard), or a tracking URI for mlflow (default: $MLFLOW_TRACKING_URI)"
    )
    add("--out", metavar="PLACE", help=text)


def _hosting(commands: Commands) -> None:
    add = commands["serve"].add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1; any other needs HALTODE_TOKEN")
    add("--port", type=_count, default=8000, help="default: 8000; 0 takes any")
    text = "a folder whose files a config may name; may be repeated"
    add("--allow-path", type=Path, action="append", default=[], metavar="DIR", help=text)
    text = f"change one of {', '.join(Limits.names())}; may be repeated"
    add("--limit", type=_limit, action="append", default=[], metavar="NAME=N", help=text)
    for name, kind in (("serve", _count), ("worker", _size)):
        add = commands[name].add_argument
        text = "where jobs and models are kept (default: ./haltode-data)"
        add("--data-dir", type=Path, default="haltode-data", metavar="DIR", help=text)
        text = "a postgresql:// URL (default: $HALTODE_DATABASE_URL, or SQLite in --data-dir)"
        add("--database", metavar="URL", help=text)
        text = "how many jobs run here at once (default: one for each GPU, or else 1)"
        add("--workers", type=kind, metavar="N", help=text)
        text = "what the workers use (default: auto, the GPUs first and then the CPU)"
        add("--device", choices=["auto", "cpu", "cuda"], default="auto", help=text)
        text = "for jobs with several train.processes (default: 1)"
        add("--gpus-per-job", type=_size, default=1, metavar="N", help=text)
        levels = ["debug", "info", "warning", "error"]
        add("--log-level", choices=levels, type=str.lower, default="info", help="default: info")
    add = commands["demo"].add_argument
    add("--port", type=_count, default=0, help="default: any free one")
    text = "where the server keeps the job (default: `server` in the --out folder)"
    add("--data-dir", type=Path, metavar="DIR", help=text)


def _remote(commands: Commands) -> None:
    for name in ("watch", "cancel", "resume"):
        commands[name].add_argument("id", metavar="ID", help="of a job or a sweep")
    commands["delete"].add_argument("id", metavar="ID", help="of a job or a sweep, or upload:ID")
    commands["upload"].add_argument(
        "file", metavar="FILE", help="a CSV, Excel, Parquet or NPZ file"
    )
    add = commands["table"].add_argument
    add("id", metavar="ID", help="of a sweep")
    add("--csv", action="store_true", help="print every figure, as CSV")
    add = commands["sweep"].add_argument
    text = "the values to try for a key, as in loss.ponder_weight=0.01,0.1; may be repeated"
    add("--grid", action="append", default=[], metavar="KEY=A,B", help=text)
    add("--seeds", type=_size, metavar="N", help="run each with the seeds from 0 to N - 1")
    text = "search with this many trials, among the values of --grid and within each --range"
    add("--trials", type=_size, metavar="N", help=text)
    text = "as in optimizer.lr=1e-4:0.1:log, where :log is optional; may be repeated"
    add("--range", action="append", default=[], metavar="KEY=LOW:HIGH", help=text)
    text = "what a search improves on the validation split (default: accuracy); may be given twice"
    add("--objective", action="append", choices=get_args(ObjectiveName), help=text)
    add("--no-prune", action="store_true", help="let a search's poor trials run to their end")
    add("--name", help="what to call the sweep")
    add = commands["jobs"].add_argument
    add("--limit", type=_count, default=100, metavar="N", help="default: 100")
    add("--state", choices=get_args(State), help="only those in this state")
    add("--sweep", metavar="ID", help="only those of this sweep")
    add("--search", metavar="WORDS", help="only those with these in their name, or with this id")
    add("--since", metavar="TIME", help="only those submitted since, as in 2026-01-31T14:05 (UTC)")
    add("--until", metavar="TIME", help="only those submitted before")
    add(
        "--min-accuracy", type=float, metavar="X", help="only those with at least this, from 0 to 1"
    )
    add("--max-rmse", type=float, metavar="X", help="only those with at most this")
    text = "newest, from A, running or best first (default: time)"
    add("--sort", choices=get_args(JobOrder), type=str.lower, default="time", help=text)
    add("--reverse", action="store_true", help="sort the other way round")


def _common(commands: Commands) -> None:
    for name, command in commands.items():
        module = _COMMANDS[name][0]
        if module in ("remote", "results"):
            text = f"default: $HALTODE_SERVER, or {DEFAULT_SERVER}"
            command.add_argument("--server", metavar="URL", help=text)
        if name in ("train", "predict", "serve", "worker", "demo"):
            text = "a module or .py file that registers your own code by name; may be repeated"
            command.add_argument(
                "--plugin", action="append", default=[], metavar="MODULE", help=text
            )
        if name not in ("serve", "worker", "schema"):
            command.add_argument("--json", action="store_true", help="print one JSON object a line")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number of zero or more")
    return int(text)


def _rows(text: str) -> list[int]:
    return [_count(part.strip()) for part in text.strip("[]").split(",")]


def _size(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number above zero")


def _limit(text: str) -> tuple[str, int]:
    name, _, number = text.partition("=")
    if name not in (names := Limits.names()):
        raise ArgumentTypeError(f"{name!r} is not one of {', '.join(names)}")
    return name, _size(number.replace(",", "").replace("_", ""))
