"""The compose file's own commands and environment, run as processes against a real Postgres."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from dockerfile_parse import DockerfileParser
from support import ROOT
from support.postgres import Postgres, find_postgres, free_port
from support.servers import ENDLESS, Host, require, wait_for

import haltode
from haltode.cli.arguments import parser

SECRETS = {"HALTODE_TOKEN": "sesame-token", "POSTGRES_PASSWORD": "sesame @:/%#"}


def compose(variables, *flags):
    program = require(shutil.which("docker-compose"), "docker-compose")
    command = [program, "--env-file", os.devnull, *flags, "config", "--format", "json"]
    environment = {"PATH": os.environ["PATH"]} | variables
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def image():
    with (ROOT / "Dockerfile").open("rb") as file:
        steps = DockerfileParser(fileobj=file).structure
    return {step["instruction"]: step["value"] for step in steps}  # The last of each kind.


def test_compose_refuses_to_start_without_its_secrets():
    for name in SECRETS:
        result = compose({key: value for key, value in SECRETS.items() if key != name})
        assert (result.returncode > 0, f"Set {name}" in result.stderr) == (True, True)


def test_the_gpu_profile_adds_a_cuda_worker_and_only_the_server_is_published(image):
    services = json.loads(compose(SECRETS, "--profile", "gpu").stdout)["services"]
    assert set(services) - set(json.loads(compose(SECRETS).stdout)["services"]) == {"gpu-worker"}
    worker = services["gpu-worker"]
    assert parser().parse_args(worker["command"]).device == worker["build"]["args"]["VARIANT"]
    assert worker["environment"] == services["worker"]["environment"]
    published = {name: s["ports"][0]["host_ip"] for name, s in services.items() if "ports" in s}
    assert published == {"server": "127.0.0.1"}
    assert parser().parse_args(json.loads(image["CMD"])).data_dir == Path(image["VOLUME"])
    assert int(image["USER"]) > 0


@pytest.mark.slow
def test_the_services_train_a_job_across_a_restart_of_them_all(tmp_path, image):
    require(find_postgres(), "Postgres")
    services, port = json.loads(compose(SECRETS).stdout)["services"], str(free_port())
    settings = services["postgres"]["environment"]
    postgres = Postgres(settings["POSTGRES_USER"], settings["POSTGRES_PASSWORD"])

    def here(text):
        """What Docker would map: the volume, and the network's names and ports."""
        text = text.replace("postgres:5432", f"127.0.0.1:{postgres.port}")
        return text.replace("/data", str(tmp_path)).replace(":8000", f":{port}")

    def start(name, *more):
        service = services[name]
        assert [volume["target"] for volume in service["volumes"]] == [image["VOLUME"]]
        variables = dict([image["ENV"].split("=")]) | service["environment"]
        environment = os.environ | {key: here(value) for key, value in variables.items()}
        return Host(*map(here, service["command"]), *more, env=environment, cwd=tmp_path)

    def is_healthy():
        python, *arguments = json.loads(image["HEALTHCHECK"].partition("CMD")[2])
        command = [{"python": sys.executable}[python], *map(here, arguments)]
        return subprocess.run(command, capture_output=True).returncode == 0

    assert json.loads(image["ENTRYPOINT"]) == ["haltode"]
    client = haltode.Client(f"127.0.0.1:{port}", token=SECRETS["HALTODE_TOKEN"])
    with postgres:
        postgres.create(settings["POSTGRES_DB"])
        with start("server", "--port", port) as server, start("worker") as workers:
            assert is_healthy()
            assert httpx.get(f"{client.url}/v1/jobs", trust_env=False).status_code == 401
            job = client.submit("annuli_1d", dict([ENDLESS.split("=")]))
            next(client.stream(job))
            assert "Running 2 CPU" in workers.greeting
            assert "sesame" not in server.log() + workers.log()
        assert (workers.process.returncode, server.process.returncode) == (0, 0)
        assert not is_healthy()
        with start("server", "--port", port):
            paused = client.status(job)
            assert paused["state"] == "queued"  # Not left running, as by a worker that was killed.
            with start("worker"):
                short = client.submit("annuli_1d", {"train.max_steps": 3})
                assert client.wait(short, timeout=90)["step"] == 3
                wait_for(lambda: client.status(job)["step"] > paused["step"])
