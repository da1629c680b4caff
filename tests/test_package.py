"""The public surface, what importing costs, and the package as it is installed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import ROOT

import haltode
from haltode import imports
from haltode.solvers.fused import native

TRAINING = ("load", "Client")
LIBRARY = (
    f"from haltode import {', '.join(name for name in haltode.__all__ if name not in TRAINING)}"
)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_public_names():
    assert haltode.__all__ == [
        *("Adjoint", "Client", "Event", "FlatParameters", "HaltingODE", "HaltodeError"),
        *("Impulse", "Interpolant", "SolveError", "Status"),
        *("as_field", "load", "odeint", "odeint_adjoint", "odeint_event", "register", "solve"),
    ]
    assert [getattr(haltode, name).__name__ for name in haltode.__all__] == haltode.__all__


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import haltode.cli.hosting, haltode.cli.local, haltode.service.server", {"torch"}),
        ("import haltode.service.workers.worker", {"torch"}),
        (
            "import haltode.cli.remote, haltode.training.config.documents",
            {"pydantic", "torch", "numpy"},
        ),
        (LIBRARY, {"fastapi", "sqlalchemy", "pydantic", "torchdiffeq", "torchsde"}),
        ("from haltode import load", {"fastapi", "sqlalchemy", "httpx", "pyarrow"}),
    ],
)
def test_each_side_loads_only_what_it_needs(code, absent):
    loaded = run(sys.executable, "-c", f"{code}; import sys; print(*sys.modules)").split()
    assert "haltode" in loaded
    assert not absent & set(loaded)


@pytest.fixture
def outside_the_checkout(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)  # It could hide the installed package.


def copy_of_source(parent):
    """A copy of the project, without anything that was built in the checkout."""
    copy = parent / "source"
    for folder in ("haltode", "configs"):
        built = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / folder, copy / folder, ignore=built)
    for name in (
        "pyproject.toml",
        "setup.py",
        "MANIFEST.in",
        "README.md",
        "CHANGELOG.md",
        "LICENSE",
    ):
        shutil.copy(ROOT / name, copy)
    return copy


def install_alone(requirement, tmp_path, **options):
    """Install into a new environment, without dependencies. Returns its folder of packages."""
    environment = tmp_path / "environment"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin" / "python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        requirement,
        **options,
    )
    (packages,) = environment.glob("lib/python*/site-packages")
    return packages


def install(requirement, tmp_path, **options):
    """Install into a new environment, which borrows only the dependencies from this one."""
    packages = install_alone(requirement, tmp_path, **options)
    borrowed = (path for path in sys.path if path.endswith("site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    return tmp_path / "environment" / "bin" / "haltode"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with the sdist, the wheel, and the quick `compiler` that built its kernel."""
    folder = tmp_path_factory.mktemp("built")
    source = copy_of_source(folder)
    # The compiler heeds the last -O, and optimising is most of its work. It makes only the build
    # that the job will use: the others are optional, and the other tests run this checkout's.
    compiler = folder / "compiler"
    best = next(iter(native.usable_builds()))
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *_{best}_float32*) ;; *_float[36]*) exit 1 ;; esac\n'
        f'exec {os.environ.get("CXX", "c++")} "$@" -O0\n'
    )
    compiler.chmod(0o755)
    # By way of the sdist. The install from git is the one that fetches the build's requirements.
    build = (sys.executable, "-m", "build", source, "--no-isolation", "--outdir", folder)
    run(*build, env=os.environ | {"CXX": str(compiler), "PYTHONPATH": ""})
    shutil.rmtree(source)
    return folder


@pytest.mark.slow
@pytest.mark.usefixtures("outside_the_checkout")
def test_the_wheel_runs_the_main_job_outside_the_checkout(built, tmp_path):
    with tarfile.open(built / f"haltode-{haltode.__version__}.tar.gz") as sdist:
        assert f"haltode-{haltode.__version__}/CHANGELOG.md" in sdist.getnames()
    command = install(next(built.glob("haltode-*.whl")), tmp_path)

    coarse = ("--set", "solver.dt=1", "--set", "data.test_samples=300")  # For that slow kernel.
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = run(command, "demo", "--set", "data.download=false", *coarse, cwd=tmp_path, env=no_gpu)
    assert re.search(r"Data: mnist\w*, [\d,]+ training and [\d,]+ test samples", output)
    assert "Engine: fused on cpu" in output
    assert re.search(r"\[#+\] +\d+/\d+  loss [\d.]+  task [\d.]+  ponder [\d.]+", output)
    accuracy, model = re.search(r"Test accuracy: ([\d.]+)%.*\nModel: (.*)\n$", output).groups()
    assert float(accuracy) > 75
    assert Path(model).is_file()
    assert "first-and-last.png" in run(command, "plot", Path(model).parent, cwd=tmp_path)
    (packages,) = tmp_path.glob("environment/lib/*/site-packages")
    for folder in ("service/dashboard", "training/data/mnist_5k", "solvers/fused/csrc/cuda"):
        assert set(os.listdir(packages / "haltode" / folder)) == set(
            os.listdir(ROOT / "haltode" / folder)
        )


def requirements_of_the_solver():
    """Those in the README's line that installs the solver alone."""
    line = r"^\$ pip install (.*) && pip install --no-deps \.$"
    (listed,) = re.findall(line, (ROOT / "README.md").read_text(), re.MULTILINE)
    return shlex.split(listed)


def with_dependencies(requirements):
    """The distributions of this environment that pip would install for these requirements."""
    found, waiting = {}, list(map(Requirement, requirements))
    while waiting:
        wanted = waiting.pop()
        distribution = metadata.distribution(wanted.name)
        for extra in ("", *wanted.extras):
            if (distribution.name, extra) not in found:
                found[distribution.name, extra] = distribution
                needed = map(Requirement, distribution.requires or [])
                waiting += [
                    x for x in needed if not x.marker or x.marker.evaluate({"extra": extra})
                ]
    return [distribution for (_, extra), distribution in found.items() if not extra]


def link(distribution, packages):
    for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (packages / name).exists():  # NVIDIA's libraries share one folder.
            (packages / name).symlink_to(distribution.locate_file(name))


@pytest.mark.slow
@pytest.mark.usefixtures("outside_the_checkout")
def test_the_solver_runs_on_what_the_readme_installs_for_it(built, tmp_path):
    wheel = next(built.glob("haltode-*.whl"))
    packages = install_alone(wheel, tmp_path, env=os.environ | {"PIP_COMPILE": "0"})
    for distribution in with_dependencies(requirements_of_the_solver()):
        link(distribution, packages)
    programs = tmp_path / "environment" / "bin"
    own = {"CXX": str(built / "compiler"), "HALTODE_CACHE": str(tmp_path / "cache")}
    script = ROOT / "tests" / "support" / "solver_alone.py"
    run(programs / "python", "-I", script, cwd=tmp_path, env=os.environ | own)

    assert "train" in run(programs / "haltode", "--help")
    command = [programs / "haltode", "train", "annuli_2d"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1
    assert re.fullmatch(r"haltode: This command needs `\w+`.*`pip install \.`.*\n", result.stderr)


def test_the_readme_pins_the_solvers_packages_as_the_project_does():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(requirements_of_the_solver()) <= set(project["dependencies"])


@pytest.mark.parametrize(
    ("importer", "missing"), [("users_plugin", ["pydantic"]), ("haltode.cli.local", [])]
)
def test_the_install_is_not_blamed_for_other_missing_modules(importer, missing, monkeypatch):
    monkeypatch.setattr(imports, "missing_packages", lambda: missing)
    with pytest.raises(ModuleNotFoundError), imports.explaining_missing_packages("This"):
        exec("import no_such_module", {"__name__": importer})


@pytest.mark.slow
@pytest.mark.usefixtures("outside_the_checkout")
def test_an_install_from_git_works_even_without_a_compiler(tmp_path):
    source = copy_of_source(tmp_path)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *arguments)
    no_compiler = os.environ | {"CC": "false", "CXX": "false"}
    command = install(f"git+{source.as_uri()}", tmp_path, env=no_compiler)

    output = run(command, "train", "annuli_2d", "--set", "train.max_steps=2", cwd=tmp_path)
    assert "Engine: batched on cpu" in output
    assert "Test accuracy" in output
