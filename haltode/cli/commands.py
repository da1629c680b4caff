"""One function for each command, which returns whether it succeeded.

torch, the server and the config schema are imported only by the commands that need them.
"""

import itertools
import signal
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from haltode.cli import display, tables
from haltode.client import Client
from haltode.errors import HaltodeError
from haltode.training.files import write_atomically
from haltode.training.records import (
    CHECKPOINTS,
    METRICS_FILE,
    MODEL_FILE,
    Record,
    checkpoint_file,
    encode,
)

if TYPE_CHECKING:
    from haltode.training.config import Config


def train(options: Namespace) -> bool:
    from haltode.training.startup import load_trainer

    config = _load(options)
    out = _folder_to_resume(options) if options.resume else _output_folder(options)

    def records() -> Iterator[Record]:
        run = load_trainer()(config, out, out if options.resume else None)
        yield from ({"seq": seq, **record} for seq, record in enumerate(run, 1))

    succeeded = display.follow(records(), options.json)
    if succeeded:
        display.say(f"Model: {out / MODEL_FILE}", options.json)
    return succeeded


def predict(options: Namespace) -> bool:
    from haltode.training.prediction import load

    out: Path | None = options.out
    if out is not None and out.exists():
        raise HaltodeError(f"{out} exists already. Choose another --out, or remove it.")
    model = load(options.model, options.device)
    how = {key: getattr(options, key) for key in ("batch_size", "seed", "skip_failed", "decimal")}
    columns, notices = model._tabulate(model.predict(options.input, **how))
    for notice in notices:
        display.say(f"Notice: {notice}", aside=True)
    text = tables.as_json_lines(columns) if options.json else tables.as_csv(columns)
    if out is None:
        print(text, end="", flush=True)
    else:
        write_atomically(out, text.encode(errors="backslashreplace"))
    return True


def serve(options: Namespace) -> bool:
    from haltode.service.server import serving

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server = serving(
        options.host, options.port, options.data_dir, options.workers, options.allow_path
    )
    with suppress(KeyboardInterrupt), server as url:
        display.say(f"Serving on {url}, with jobs in {options.data_dir.resolve()}")
        threading.Event().wait()
    return True


def submit(options: Namespace) -> bool:
    job = Client(options.server).submit(_load(options, here=False).model_dump(mode="json"))
    print(encode(job) if options.json else job["id"])
    return True


def watch(options: Namespace) -> bool:
    client = Client(options.server)
    succeeded = display.follow(client.stream(options.id), options.json)
    if succeeded:
        display.say(f"Model: {client.model_url(options.id)}", options.json)
    return succeeded


def jobs(options: Namespace) -> bool:
    display.list_jobs(Client(options.server).jobs(options.limit), options.json)
    return True


def cancel(options: Namespace) -> bool:
    job = Client(options.server).cancel(options.id)
    if job["state"] != "cancelled":
        raise HaltodeError(f"Job {job['id']} had already {job['state']}.")
    display.say(f"Job {job['id']} is cancelled.")
    return True


def resume(options: Namespace) -> bool:
    job = Client(options.server).resume(options.id)
    display.say(f"Job {job['id']} is {job['state']}.")
    return True


def demo(options: Namespace) -> bool:
    config = _load(options)
    out = _output_folder(options)
    from haltode.service.server import serving

    allowed = [Path(path) for path in config.data.paths.values()]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with serving("127.0.0.1", options.port, options.data_dir or out / "server", 1, allowed) as url:
        client = Client(url)
        job_id = client.submit(config.model_dump(mode="json"))["id"]
        display.say(f"Serving on {url}. Submitted {options.config} as job {job_id}.", options.json)
        try:
            if not display.follow(client.stream(job_id), options.json):
                return False
        except KeyboardInterrupt:
            client.cancel(job_id)
            display.say(f"Job {job_id} is cancelled.", aside=True)
            raise
        write_atomically(out / MODEL_FILE, client.model(job_id))
    display.say(f"Model: {out / MODEL_FILE}", options.json)
    return True


def _load(options: Namespace, here: bool = True) -> "Config":
    from haltode.training import config_files

    config = config_files.load(options.config, options.set, here=here)
    # A server has a working directory of its own.
    paths = {
        key: str(Path(path).expanduser().absolute()) for key, path in config.data.paths.items()
    }
    return config.with_keys("data", **paths)


def _output_folder(options: Namespace) -> Path:
    """Made before training, so that a folder which cannot be written wastes no run."""
    out: Path = options.out or _new_run_folder(Path(options.config).stem)
    if (out / MODEL_FILE).exists():
        raise HaltodeError(f"{out} holds a model already. Choose another --out, or remove it.")
    out.mkdir(parents=True, exist_ok=True)
    if (out / CHECKPOINTS).exists():  # A run that did not finish, and could still be resumed.
        names = (out / f"unfinished-{number}" for number in itertools.count(1))
        (aside := next(name for name in names if not name.exists())).mkdir()
        for name in (CHECKPOINTS, METRICS_FILE):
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
