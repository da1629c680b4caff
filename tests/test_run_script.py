"""Which torch `./run` asks for. A copy of it runs among stubs, so nothing is installed."""

import os
import re
import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from support import ROOT

TESTED = re.search(r"^TORCH=(.*)$", (ROOT / "run").read_text(), re.MULTILINE)[1]


def torch_asked_for(folder, system, has_gpu, has_torch=False):
    stubs = {
        "uname": f"echo {system}",
        "nvidia-smi": f"exit {int(not has_gpu)}",
        "python": f'echo "$*"; [ "$3" != show ] || exit {int(not has_torch)}',
        "pip": "",
        "haltode": "",
    }
    programs, log = folder / ".venv" / "bin", folder / "log"
    programs.mkdir(parents=True)
    for name, body in stubs.items():
        (programs / name).write_text(f"#!/bin/sh\n[ {name} != python ] || exec >>'{log}'\n{body}\n")
        (programs / name).chmod(0o755)
    for name in ("run", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    (folder / "haltode").symlink_to(ROOT / "haltode")
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([folder / "run", "config"], env={"PATH": path}, check=True)
    return re.findall(r"pip install -q (torch\S*)", log.read_text())


@pytest.mark.parametrize(
    ("system", "has_gpu", "build"),
    [("Linux", False, "+cpu"), ("Linux", True, ""), ("Darwin", False, "")],
)
def test_every_machine_gets_the_tested_torch(tmp_path, system, has_gpu, build):
    assert torch_asked_for(tmp_path, system, has_gpu) == [f"torch=={TESTED}{build}"]


def test_a_torch_that_the_user_has_installed_stays(tmp_path):
    assert torch_asked_for(tmp_path, "Linux", has_gpu=True, has_torch=True) == []


def test_the_image_has_the_same_torch_and_the_package_takes_no_untried_one():
    assert set(re.findall(r"torch==([\d.]+)", (ROOT / "Dockerfile").read_text())) == {TESTED}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (torch,) = (x for x in map(Requirement, project["dependencies"]) if x.name == "torch")
    assert TESTED in torch.specifier
    assert "2.99" not in torch.specifier
