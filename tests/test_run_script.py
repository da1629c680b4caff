"""What `./run` installs and runs. A copy of it runs among stubs, so nothing is installed."""

import os
import re
import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from support import ROOT

TESTED = re.search(r"^TORCH=(.*)$", (ROOT / "run").read_text(), re.MULTILINE)[1]


def run_among_stubs(folder, *arguments, **bodies):
    """The exit status, and each call of a stub. `bodies` are shell code for some of them."""
    names = ("uname", "nvidia-smi", "python", "pip", "haltode", "pytest")
    names += ("ruff", "clang-format", "mypy", "lint-imports")
    programs, log = folder / ".venv" / "bin", folder / "log"
    programs.mkdir(parents=True)
    for name in names:
        body = bodies.get(name.replace("-", "_"), "")
        (programs / name).write_text(f"#!/bin/sh\necho {name} \"$*\" >>'{log}'\n{body}\n")
        (programs / name).chmod(0o755)
    for name in ("run", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    for name in ("haltode", "tests"):
        (folder / name).symlink_to(ROOT / name)
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    status = subprocess.run([folder / "run", *arguments], env={"PATH": path}).returncode
    return status, log.read_text()


def arguments_of(program, calls):
    return re.search(rf"^{program} (.*)", calls, re.MULTILINE)[1].split()


def torch_asked_for(folder, system, has_gpu, has_torch=False):
    status, calls = run_among_stubs(
        folder,
        "config",
        uname=f"echo {system}",
        nvidia_smi=f"exit {int(not has_gpu)}",
        python=f'[ "$3" != show ] || exit {int(not has_torch)}',
    )
    assert status == 0
    return re.findall(r"pip install -q (torch\S*)", calls)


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


@pytest.mark.parametrize(
    ("command", "is_whole"),
    [
        ("test", False),
        ("test --all", True),
        ("gpu", True),
        ("gpu short", True),
        ("drill schema", True),
    ],
)
def test_only_the_plain_test_command_leaves_out_the_slow_tests(tmp_path, command, is_whole):
    status, calls = run_among_stubs(tmp_path, *command.split())
    assert (status, "--all" in arguments_of("pytest", calls)) == (0, is_whole)


@pytest.mark.parametrize("name", ["specialists", "bari"])
def test_only_their_own_benchmark_installs_the_specialised_solvers(tmp_path, name):
    status, calls = run_among_stubs(tmp_path, "bench", name, "hires")
    assert status == 0
    assert calls.endswith(f"benchmarks/{name}.py hires\n")
    assert ("[specialists]" in calls) == (name == "specialists")


@pytest.mark.parametrize("verdict", [0, 1])
def test_lint_has_clang_formats_verdict_on_all_the_cpp(tmp_path, verdict):
    status, calls = run_among_stubs(tmp_path, "lint", clang_format=f"exit {verdict}")
    files = [x for folder in ("haltode", "tests") for x in (ROOT / folder).rglob("*")]
    sources = {str(x.relative_to(ROOT)) for x in files if x.suffix in (".h", ".cpp")}
    assert set(arguments_of("clang-format", calls)) == {"--dry-run", "--Werror", *sources}
    assert status == verdict
