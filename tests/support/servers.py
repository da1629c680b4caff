"""Real server processes, and the command line, for tests."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress

import httpx
import psutil
import pytest
import safetensors.torch
from websockets.sync.client import connect

from haltode.service.store.database import Database
from haltode.service.store.jobs import Store, new_job
from haltode.training.config.documents import read
from haltode.training.config.limits import Limits
from haltode.training.config.schema import Config
from support.runs import load

HALTODE = [sys.executable, "-m", "haltode"]
ENDLESS = "train.epochs=1000000"


def haltode(*arguments, **options):
    command = [*HALTODE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def have_ended(processes):
    def ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def descendants(pid, words=""):
    """Those of the process that have these words in their command."""
    found = []
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if words in " ".join(child.cmdline()):
                    found.append(child)
    return found


def responders(pid):
    """The process's children that measure, preview or predict."""
    return [child for child in descendants(pid, "popen_loky") if child.ppid() == pid]


def require(found, what):
    """A program that a test needs. Without it the test is skipped, unless this is CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}; see .ci/run")
    return found


@contextmanager
def opened(folder, url=None):
    with closing(Database(folder, url)) as database:
        yield Store(database)


def stand_in(store, *overrides):
    """A running job whose records the caller reports. No worker takes it, or misses it."""
    config = load("annuli_2d", ["train.device=cuda", "train.processes=64", *overrides])
    return store.claim(store.create(new_job(config, Limits())).id, 1, "stand-in")


def report(store, job, earlier, records):
    assert store.report(job, earlier, records)
    jobs = store.database.tables["jobs"]
    store.database.change(jobs.update().filter_by(id=job.id).values(heartbeat_at=time.time() + 1e4))


class Host:
    """`haltode serve` or `haltode worker`, with its log in a file."""

    def __init__(self, *arguments, **options):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [*HALTODE, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": self._log}
        self.process = subprocess.Popen(command, text=True, **pipes, **options)
        self.greeting = self.process.stdout.readline()
        assert self.greeting, self.log()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.process.terminate()
        self.process.communicate(timeout=30)
        if failure:
            print(self.log(), file=sys.stderr)
        self._log.close()

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def children(self, module=""):
        """This host's own descendants that run `haltode.service.workers.<module>`."""
        return descendants(self.process.pid, f"haltode.service.workers.{module}")


def place(folder, url):
    return ["--data-dir", folder, *(["--database", url] if url else [])]


class Workers(Host):
    def __init__(self, folder, *flags, url=None, **options):
        super().__init__("worker", *place(folder, url), "--device", "cpu", *flags, **options)


class Server(Host):
    def __init__(self, folder, *flags, port=0, url=None, **options):
        super().__init__("serve", "--port", port, *place(folder, url), *flags, **options)
        self.url = self.greeting.split()[2].rstrip(",")
        self.port = httpx.URL(self.url).port
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)

    def __exit__(self, *how):
        self.http.close()
        super().__exit__(*how)

    def weights(self, job_id):
        return safetensors.torch.load(self.http.get(f"/v1/jobs/{job_id}/model").content)

    def wait_for_news(self, job_id):
        before = self.job(job_id)["step"]
        wait_for(lambda: self.job(job_id)["step"] > before)

    def submit(self, name, *overrides):
        config = Config.check(read(name, overrides), here=False)  # Only the server has its plugins.
        response = self.http.post("/v1/jobs", json=config.model_dump())
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job_id):
        return self.http.get(f"/v1/jobs/{job_id}").json()

    def socket(self, job_id, after=0, **options):
        address = f"ws://127.0.0.1:{self.port}/v1/jobs/{job_id}/stream?after={after}"
        return connect(address, proxy=None, **options)

    def follow(self, job_id, after=0):
        with self.socket(job_id, after) as socket:
            records = [json.loads(message) for message in socket]
            assert socket.close_code == 1000
        assert [r["seq"] for r in records] == list(range(after + 1, after + 1 + len(records)))
        return records
