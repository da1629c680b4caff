"""Real server processes, and the command line, for tests."""

import json
import subprocess
import sys
import time

import httpx
import psutil
from websockets.sync.client import connect

from haltode.training.config_files import load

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


class Server:
    def __init__(self, folder, *flags, port=0):
        command = [*HALTODE, "serve", "--port", str(port), "--data-dir", str(folder), *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().split()[2].rstrip(",")
        self.port = httpx.URL(self.url).port
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        self.process.communicate(timeout=30)

    def children(self, module=""):
        """This server's own descendants that run `haltode.service.<module>`."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            try:
                if f"haltode.service.{module}" in " ".join(child.cmdline()):
                    found.append(child)
            except psutil.NoSuchProcess:
                continue
        return found

    def submit(self, name, *overrides):
        response = self.http.post("/v1/jobs", json=load(name, overrides).model_dump())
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
