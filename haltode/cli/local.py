"""The commands that need no server. torch is imported only once their input has been checked."""

import itertools
import json
import shlex
import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from haltode.cli import display
from haltode.cli.configs import config_from, is_data_file
from haltode.errors import ConfigError, HaltodeError
from haltode.imports import lasting_imports
from haltode.spelling import suggest
from haltode.training.config.documents import parse, read, shipped, shipped_text
from haltode.training.config.schema import Config, json_schema
from haltode.training.files import keep_as, partial_file
from haltode.training.records import (
    CHECKPOINTS,
    FIT_FILE,
    HALTING_FILE,
    METRICS_FILE,
    MODEL_FILE,
    Record,
    checkpoint_file,
    encode,
)
from haltode.training.run import load_trainer
from haltode.training.run.context import RunContext


def train(options: Namespace) -> bool:
    config, context = load_config(options), RunContext()
    out = _folder_to_resume(options) if options.resume else output_folder(options)

    def records() -> Generator[Record]:
        run = load_trainer()(config, out, out if options.resume else None, context)
        first = next(run)  # Before this there is nothing to save, so a signal exits at once.
        with _pausing_on_signals(context.pause):
            for seq, record in enumerate(itertools.chain([first], run), 1):
                yield {"seq": seq, **record}
        if record["type"] != "state":
            raise KeyboardInterrupt

    try:
        with closing(records()) as stream:
            succeeded = display.follow(stream, options.json)
    except KeyboardInterrupt:
        if (out / checkpoint_file("last")).is_file():
            how = f"run the same command with --out {shlex.quote(str(out))} --resume"
            display.say(f"Stopped, with a checkpoint. To go on, {how}", aside=True)
        raise
    if succeeded:
        display.say(f"Model: {out / MODEL_FILE}", options.json)
    return succeeded


@contextmanager
def _pausing_on_signals(pause: threading.Event) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM waits for a checkpoint. A second does not."""

    def stop(*_: object) -> None:
        if pause.is_set():
            raise KeyboardInterrupt
        pause.set()

    earlier = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def predict(options: Namespace) -> bool:
    with lasting_imports():
        from haltode.training.artifacts import tables
        from haltode.training.prediction import load
        from haltode.training.tabulating import tabulate

    out: Path | None = options.out
    if out is not None and out.exists():
        raise HaltodeError(f"{out} exists already. Choose another --out, or remove it.")
    model = load(options.model, options.device)
    table = model._read(options.input, options.decimal, options.skip_rows)
    keys = ("batch_size", "seed", "skip_failed", "rtol", "t_max")
    prediction = model._predict(table, **{key: getattr(options, key) for key in keys})
    for notice in prediction.notices:
        display.say(f"Notice: {notice}", aside=True)
    tabulated = tabulate(model, prediction, options.with_inputs)
    chunks = [tables.as_json_lines(tabulated.columns)] if options.json else tabulated.csv_chunks()
    if out is None:
        sys.stdout.writelines(chunks)
        sys.stdout.flush()
    else:
        with partial_file(out.parent) as file:
            file.writelines(chunk.encode(errors="backslashreplace") for chunk in chunks)
            keep_as(file, out)
    return True


def config(options: Namespace) -> bool:
    if options.name is None:
        for name in shipped():
            about = shipped_text(name).decode().partition("\n")[0].removeprefix("# ")
            print(encode({"name": name, "about": about}) if options.json else f"{name:22}{about}")
    elif is_data_file(options.name) or (options.set and options.name in shipped()):
        text = config_from(options.name, options.set).as_yaml().rstrip()
        print(encode(parse(text.encode())) if options.json else text)
    elif options.name not in shipped():
        raise ConfigError(
            [("", f"{options.name} is not shipped. {suggest(options.name, shipped())}")]
        )
    else:
        text = shipped_text(options.name).decode().rstrip()
        print(encode(read(options.name)) if options.json else text)
    return True


def schema(options: Namespace) -> bool:
    dialect = {"$schema": "http://json-schema.org/draft-07/schema#"}
    print(json.dumps(dialect | json_schema(), indent=2))
    return True


def load_config(options: Namespace) -> Config:
    found = config_from(options.config, options.set)
    if is_data_file(options.config):
        display.say(f"The config for this file is:\n{found.as_yaml()}", aside=True)
    return found


def output_folder(options: Namespace) -> Path:
    """Make the run's folder before training, so that one which cannot be written wastes no run."""
    out: Path = options.out or _new_run_folder(Path(options.config).stem)
    if (out / MODEL_FILE).exists():
        raise HaltodeError(f"{out} holds a model already. Choose another --out, or remove it.")
    out.mkdir(parents=True, exist_ok=True)
    if (out / CHECKPOINTS).exists():  # Set aside an unfinished run, which can still be resumed.
        names = (out / f"unfinished-{number}" for number in itertools.count(1))
        (aside := next(name for name in names if not name.exists())).mkdir()
        for name in (CHECKPOINTS, METRICS_FILE, HALTING_FILE, FIT_FILE):
            with suppress(FileNotFoundError):
                (out / name).rename(aside / name)
        display.say(f"Notice: an earlier run did not finish, and is now in {aside}.", aside=True)
    return out.resolve()


def _folder_to_resume(options: Namespace) -> Path:
    out: Path | None = options.out
    if out is None:
        raise HaltodeError("--resume needs the --out folder of the run to go on with.")
    if (out / MODEL_FILE).exists():
        raise HaltodeError(f"The run in {out} has finished, so there is nothing to resume.")
    if not (out / checkpoint_file("last")).is_file():
        raise HaltodeError(f"{out} has no checkpoint. Leave out --resume to train from the start.")
    return out.resolve()


def _new_run_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    out, copy = Path("runs", stem), 1
    while True:
        try:
            out.mkdir(parents=True)
        except FileExistsError:
            copy += 1
            out = Path("runs", f"{stem}-{copy}")
        else:
            return out
