"""The manual's code and the examples run, its links work, and its references are current."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
from scipy.optimize import minimize
from support import ROOT
from support.servers import Server

from haltode.training.artifacts.history import read_history
from haltode.training.config.documents import parse
from haltode.training.config.schema import Config

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
RUN = ("python", "sh", "yaml")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("manual")) as server:
        yield server


@pytest.fixture(autouse=True)
def as_a_reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def shell(script):
    result = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script], capture_output=True, text=True
    )
    assert result.returncode == 0, script + result.stdout + result.stderr
    return result.stdout


def pages_with_code():
    """Those with commands are slow, since each command is a new process that imports torch."""
    for page in PAGES:
        kinds = {kind for kind, _ in BLOCK.findall(page.read_text())}
        if kinds.intersection(RUN):
            is_slow = "sh" in kinds or "Client(" in page.read_text()
            yield pytest.param(page, id=page.name, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("page", list(pages_with_code()))
def test_every_block_runs(page, request, monkeypatch):
    blocks = [(kind, code) for kind, code in BLOCK.findall(page.read_text()) if kind in RUN]
    url = "http://127.0.0.1:8000"
    if any(re.search(r"haltode (submit|sweep)|Client\(", code) for _, code in blocks):
        monkeypatch.setenv("HALTODE_SERVER", url := request.getfixturevalue("server").url)
    names = {}
    for kind, code in blocks:
        if file := re.match(r"# (\w+\.\w+)\n", code):
            Path(file[1]).write_text(code)
        elif kind == "yaml":
            Config.check(parse(code.encode()))
        elif kind == "python":
            exec(code, names)
        elif not code.startswith("./run"):  # Those install, and run this very test.
            shell(code.replace("http://127.0.0.1:8000", url))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert {kind for kind, _ in BLOCK.findall(page.read_text())} <= {
        *RUN,
        "console",
        "nginx",
        "text",
        "json",
        "toml",
    }
    for link in re.findall(r"\]\((?!http)([^)]+)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles
            ], link


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "Run docs/generate.py."


def printed(example, capsys):
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return capsys.readouterr().out


def test_the_bouncing_ball_finds_gravity_and_restitution(capsys):
    found = re.findall(r"^\w+ ([\d.]+)", printed("bouncing_ball.py", capsys), re.MULTILINE)
    assert list(map(float, found)) == pytest.approx([9.81, 0.8], rel=3e-3)


def figures_of(example, capsys):
    """The numbers on each line that an example prints, after it has drawn its plot."""
    lines = printed(f"{example}.py", capsys).splitlines()
    plt.close("all")
    assert plt.imread(f"{example}.png").std() > 0.05
    return [list(map(float, re.findall(r"(?<= )-?\d[\d.e+]*", line))) for line in lines]


@pytest.mark.slow
def test_the_latent_ode_is_nearer_the_truth_than_its_data(capsys):
    ((error, noise),) = figures_of("latent_ode", capsys)
    assert error < noise


@pytest.mark.slow
def test_the_neural_cde_finds_the_area(capsys):
    ((error, spread),) = figures_of("neural_cde", capsys)
    assert error < spread / 10


@pytest.mark.slow
def test_the_flow_finds_the_density(capsys):
    ((divergence,),) = figures_of("normalising_flow", capsys)
    assert -0.01 < divergence < 0.03  # The best Gaussian has 0.71.


def test_the_dosing_model_finds_the_kinetics(capsys):
    found, truth = zip(*figures_of("dosing", capsys), strict=True)
    code = runpy.run_path(str(ROOT / "examples/dosing.py"))

    def misfit(x):
        return code["misfit"](code["bateman"](torch.tensor(x), code["sample_times"])).item()

    assert found == pytest.approx(minimize(misfit, truth, method="Nelder-Mead").x, rel=1e-3)
    assert found == pytest.approx(truth, rel=0.1)


@pytest.mark.exhaustive
def test_the_latent_sde_learns_its_drift_and_its_diffusion(capsys):
    (error, size), (found, truth) = figures_of("latent_sde", capsys)
    assert error < size / 3
    assert found == pytest.approx(truth, rel=0.1)


def test_the_stiff_fit_has_the_truth_within_its_standard_errors(capsys):
    for found, error, truth in figures_of("stiff_fit", capsys):
        assert abs(found - truth) < 3 * error < 0.15 * truth


@pytest.mark.slow
def test_the_halting_block_learns_its_task(capsys):
    assert float(printed("halting_block.py", capsys).split()[1]) > 0.95


@pytest.mark.slow
def test_the_custom_loss_teaches_the_deadline(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    shell(
        re.search(r"haltode train .*", (ROOT / "examples/custom_loss.py").read_text())[0]
        + " --out run"
    )
    first, *_, last, _ = read_history(tmp_path / "run").records
    assert first["stats"]["late"] > 0.9 > 0.1 > last["stats"]["late"]
    assert last["accuracy"] > 0.9


@pytest.mark.slow
def test_the_sweep_shows_that_a_dearer_time_is_a_shorter_one(server, capsys, monkeypatch):
    monkeypatch.setenv("HALTODE_SERVER", server.url)
    patient, hasty = map(float, re.findall(r"halting time (.*)", printed("sweep.py", capsys)))
    assert hasty < patient / 2
