"""The commands, run as a user runs them."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
from contextlib import suppress

import psutil
import pytest
from support.postgres import free_port
from support.servers import ENDLESS, HALTODE, haltode, have_ended, opened

from haltode.service.store.listing import JobQuery

SHORT = ("annuli_2d", "--set", "train.max_steps=3")


def test_train_prints_records_keeps_them_and_never_overwrites_a_model(tmp_path):
    listing_imports = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = haltode("train", *SHORT, "--out", tmp_path, "--json", env=listing_imports)
    assert "torch.optim" in result.stderr
    assert "torch._dynamo" not in result.stderr  # It takes as long to load as torch.
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(r["seq"], r["type"]) for r in records] == list(
        enumerate(["step", "step", "step", "eval", "state"], 1)
    )
    assert "annuli, 3,000 training and 3,000 test samples" in result.stderr
    assert (tmp_path / "metrics.jsonl").read_text() == result.stdout

    model = (tmp_path / "model.safetensors").read_bytes()
    again = haltode("train", *SHORT, "--set", "train.seed=1", "--out", tmp_path)
    assert (again.returncode, "holds a model already" in again.stderr) == (1, True)
    assert (tmp_path / "model.safetensors").read_bytes() == model


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar_with_the_three_losses(tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "PYTHONUTF8": "1"}
    command = [*HALTODE, "train", *SHORT]
    screen = b""
    with subprocess.Popen(command, stdout=theirs, cwd=tmp_path, env=environment) as process:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert process.returncode == 0
    assert re.search(r"3/3  loss [\d.]+  task [\d.]+  ponder [\d.]+ .*━", screen.decode())
    assert len(list(tmp_path.glob("runs/annuli_2d-*/model.safetensors"))) == 1


@pytest.mark.slow
def test_interrupting_the_demo_cancels_its_job_and_leaves_no_process(tmp_path):
    command = [*HALTODE, "demo", "annuli_2d", "--set", ENDLESS, "--out", str(tmp_path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as demo:
        demo.stdout.readline()
        children = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(signal.SIGTERM)
        assert b"Traceback" not in demo.communicate(timeout=60)[1]
    assert demo.returncode == 130
    assert children
    assert have_ended(children)
    with opened(tmp_path / "server") as store:
        assert [job.state for job in store.find(JobQuery(), 5)] == ["cancelled"]


def test_a_client_command_loads_nothing_that_is_slow():
    listing_imports = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = haltode(
        "submit", "annuli_2d", "--server", f"127.0.0.1:{free_port()}", env=listing_imports
    )
    loaded = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert loaded & {"httpx", "torch", "numpy", "pydantic", "rich", "asyncio"} == {"httpx"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("train ait_mnist --set solver.metod=rk4", 2, "solver.metod: Unknown key. Did you mean"),
        ("train missing.yaml", 2, "Cannot read missing.yaml"),
        ("demo --set train.epochs=-1", 2, "train.epochs"),
        ("train ait_mnist --set data.path=nowhere", 1, "nowhere is not a folder"),
        ("submit ait_mnist --server 127.0.0.1:{port}", 3, "Start one with `haltode serve`"),
        ("config anuli_2d", 2, "Did you mean 'annuli_2d'"),
        ("serve --limit size=1", 2, "not one of parameters"),
        ("worker --device cuda --workers 99", 1, "takes 99 GPUs"),
        ("serve --port {port}", 1, "Choose another --port"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(tmp_path, arguments, code, words):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))  # Ours, and never listening.
        result = haltode(*arguments.format(port=taken.getsockname()[1]).split(), cwd=tmp_path)
    assert result.returncode == code
    assert words in result.stderr
    assert "Traceback" not in result.stderr
