"""The commands that run a server or workers."""

import os
import signal
import threading
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from haltode.cli import display
from haltode.cli.local import load_config, output_folder
from haltode.client.api import Client
from haltode.imports import lasting_imports
from haltode.service.store.database import URL_VARIABLE
from haltode.service.workers import slots
from haltode.service.workers.pool import HostSettings, running_workers
from haltode.training.config.limits import Limits
from haltode.training.files import write_atomically
from haltode.training.records import FIT_FILE, HALTING_FILE, METRICS_FILE, MODEL_FILE, encode


def serve(options: Namespace) -> bool:
    with lasting_imports():
        from haltode.service.server import serving

    limits = Limits(**dict(options.limit))
    server = serving(
        options.host, options.port, _host_settings(options), options.allow_path, limits
    )
    _stop_on_sigterm()
    with suppress(KeyboardInterrupt), server as url:
        with suppress(OSError):  # The output may go to a file on a full disk.
            display.say(f"Serving on {url}, with jobs in {options.data_dir.resolve()}")
            display.say("Open that address for the dashboard. Ctrl-C saves the jobs and stops.")
        threading.Event().wait()
    return True


def worker(options: Namespace) -> bool:
    settings = _host_settings(options)
    _stop_on_sigterm()
    with suppress(KeyboardInterrupt), running_workers(settings):
        kinds = [slot.gpus > 0 for slot in settings.slots]
        counts = f"{kinds.count(False)} CPU and {kinds.count(True)} CUDA workers"
        with suppress(OSError):  # The output may go to a file on a full disk.
            display.say(f"Running {counts}, with jobs in {options.data_dir.resolve()}")
        threading.Event().wait()
    return True


def demo(options: Namespace) -> bool:
    with lasting_imports():
        from haltode.service.server import serving

    config = load_config(options)
    out, train = output_folder(options), config.train
    allowed = [Path(path) for path in (*config.data.paths.values(), train.init_from) if path]
    # Start the kind of worker that the job needs, or fail now if there can be none.
    on_gpus = train.device.startswith("cuda")
    kind = "cuda" if on_gpus else "auto" if train.device == "auto" else "cpu"
    settings = HostSettings(
        options.data_dir or out / "server",
        None,
        slots.plan(1, kind, train.processes if on_gpus else 1),
        "warning",
    )
    _stop_on_sigterm()
    with serving("127.0.0.1", options.port, settings, allowed, Limits()) as url:
        client = Client(url)
        job_id = client.submit(config.model_dump(mode="json"))
        display.say(
            f"Submitted {options.config}. While it trains, see {url}/#/jobs/{job_id}", options.json
        )
        try:
            if not display.follow(client.stream(job_id), options.json):
                return False
        except KeyboardInterrupt:
            client.cancel(job_id)
            display.say(f"Job {job_id} is cancelled.", aside=True)
            raise
        lines = "".join(f"{encode(record)}\n" for record in client.metrics(job_id))
        write_atomically(out / METRICS_FILE, lines.encode())
        if halting := client._snapshot(job_id, "halting"):
            write_atomically(out / HALTING_FILE, encode(halting).encode())
        if fit := client._snapshot(job_id, "fit"):
            write_atomically(out / FIT_FILE, encode(fit).encode())
        write_atomically(out / MODEL_FILE, client._model(job_id))
    display.say(f"Model: {out / MODEL_FILE}", options.json)
    return True


def _host_settings(options: Namespace) -> HostSettings:
    plan = slots.plan(options.workers, options.device, options.gpus_per_job)
    url = options.database or os.environ.get(URL_VARIABLE)
    return HostSettings(options.data_dir, url, plan, options.log_level)


def _stop_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
