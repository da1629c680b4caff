"""The `haltode` command: its arguments and exit codes. What each command does is in `commands`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from haltode import __version__
from haltode.errors import ConfigError, HaltodeError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the locale.
    try:
        from haltode.cli import commands

        if hasattr(options, "plugin"):
            from haltode.registry import use_plugins

            use_plugins(options.plugin)
        return 0 if getattr(commands, options.command)(options) else FAILED
    except ConfigError as error:
        print(f"haltode: invalid input\n{error}", file=sys.stderr)
        return BAD_INPUT
    except BrokenPipeError:  # As after `| head`. Python would fail again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except (HaltodeError, OSError) as error:
        print(f"haltode: {error}", file=sys.stderr)
        return FAILED
    except KeyboardInterrupt:
        return INTERRUPTED


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of zero or more")
    return int(text)


def _size(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    # Abbreviated flags would stop working as soon as a similar flag was added.
    parser = argparse.ArgumentParser(
        prog="haltode",
        description="Train neural ODEs that decide, per sample, how long to integrate.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"haltode {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    train, predict, serve, submit, watch, jobs, cancel, resume, demo = (
        subparsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in {
            "train": "Train in this process, without a server.",
            "predict": "Print a saved model's prediction and halting time for each row of a file.",
            "serve": "Run the server and its workers.",
            "submit": "Send an experiment to a server, and print the job's id.",
            "watch": "Follow a job from its first step to its end.",
            "jobs": "List a server's jobs, newest first.",
            "cancel": "Stop a queued or running job.",
            "resume": "Queue a cancelled or failed job again, from its last checkpoint.",
            "demo": "Start a server, submit an experiment, follow it, and fetch the model.",
        }.items()
    )

    config = "a YAML or JSON file, or the name of a shipped config such as ait_mnist"
    for command in (train, submit):
        command.add_argument("config", metavar="CONFIG", help=config)
    demo.add_argument("config", metavar="CONFIG", nargs="?", default="ait_mnist", help=config)
    for command in (watch, cancel, resume):
        command.add_argument("id", metavar="ID", help="the job's id")

    for command in (train, submit, demo):
        text = "override a config key, as in train.epochs=3; may be repeated"
        command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=text)
    for command in (train, demo):
        text = "where the model goes (default: a new folder in ./runs)"
        command.add_argument("--out", type=Path, metavar="DIR", help=text)
    for command in (train, predict, submit, watch, jobs, demo):
        command.add_argument("--json", action="store_true", help="print one JSON object a line")
    for command in (submit, watch, jobs, cancel, resume):
        command.add_argument(
            "--server",
            default=os.environ.get("HALTODE_SERVER", "http://127.0.0.1:8000"),
            metavar="URL",
            help="default: $HALTODE_SERVER, or http://127.0.0.1:8000",
        )
    for command in (train, predict, serve, demo):
        text = "a module or .py file that registers fields, losses or datasets; may be repeated"
        command.add_argument("--plugin", action="append", default=[], metavar="MODULE", help=text)
    text = "go on from the last checkpoint in --out, with the same config"
    train.add_argument("--resume", action="store_true", help=text)
    jobs.add_argument("--limit", type=_count, default=100, metavar="N", help="default: 100")

    predict.add_argument("model", metavar="MODEL", help="a model file, or the folder of a run")
    predict.add_argument("input", metavar="INPUT", help="a CSV, Parquet, NPZ, NPY or IDX file")
    predict.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    predict.add_argument("--batch-size", type=_size, default=256, metavar="N", help="default: 256")
    predict.add_argument("--device", default="cpu", help="default: cpu")
    predict.add_argument("--seed", type=_count, default=0, help="of an SDE's noise (default: 0)")
    text = "leave a row empty if its solve fails, and go on"
    predict.add_argument("--skip-failed", action="store_true", help=text)
    text = "the decimal mark of numbers that can be read both ways, such as 1,234"
    predict.add_argument("--decimal", choices=["point", "comma"], help=text)

    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    serve.add_argument("--port", type=_count, default=8000, help="default: 8000; 0 takes any")
    text = "where jobs and models are kept (default: ./haltode-data)"
    serve.add_argument("--data-dir", type=Path, default="haltode-data", metavar="DIR", help=text)
    text = "how many jobs run at once (default: 1)"
    serve.add_argument("--workers", type=_count, default=1, metavar="N", help=text)
    text = "a folder whose files a config may name; may be repeated"
    serve.add_argument(
        "--allow-path", type=Path, action="append", default=[], metavar="DIR", help=text
    )
    demo.add_argument("--port", type=_count, default=0, help="default: any free one")
    text = "where the server keeps the job (default: `server` in the --out folder)"
    demo.add_argument("--data-dir", type=Path, metavar="DIR", help=text)
    return parser
