"""A server's job reads only inside its allowed folders, wherever links lead by then."""

from pathlib import Path

import pytest
from support.runs import configure, flowers, run, write_cifar, write_csv

from haltode.training import allowed
from haltode.training.config.limits import Limits
from haltode.training.run.context import RunContext
from haltode.training.run.outcome import run_to_the_end

ONE_STEP = {"max_steps": 1}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """It has the same files in `inside`, which is allowed, and in `inside-out`, which is not."""
    root = tmp_path_factory.mktemp("allowed")
    for folder in (root / "inside", root / "inside-out"):
        write_cifar(folder / "images")
        table = write_csv(folder / "table.csv", flowers())
        run(folder / "run", {"data": {"path": str(table), "targets": "species"}, "train": ONE_STEP})
    return root


@pytest.mark.parametrize(
    ("key", "link", "target"),
    [
        ("data.path", "", "table.csv"),
        ("data.test_path", "", "table.csv"),
        ("data.path", "", "images"),
        ("data.path", "cifar-10-batches-bin", "images"),
        ("train.init_from", "", "run"),
        ("train.init_from", "", "run/model.safetensors"),
        ("train.init_from", "model.safetensors", "run/model.safetensors"),
    ],
)
def test_a_link_is_followed_only_into_an_allowed_folder(root, tmp_path, key, link, target):
    named = tmp_path / "named"
    (named / link).parent.mkdir(exist_ok=True)
    data = {"path": str(root / "inside/table.csv"), "targets": "species"}
    given = {"data": data, "train": dict(ONE_STEP)}
    if target == "images":
        given["data"] = {"name": "cifar10"}
        given["model"] = {"kind": "mlp", "hidden": [2]}
    section, name = key.split(".")
    given[section][name] = str(named)
    context = RunContext(limits=Limits(folders=[str(root / "inside"), str(tmp_path)]))

    def outcome(folder):
        (named / link).unlink(missing_ok=True)
        (named / link).symlink_to(root / folder / target)
        *_, last = run_to_the_end(configure(given), tmp_path / folder, context=context)
        return last

    assert outcome("inside") == {"type": "state", "state": "succeeded"}
    assert "leads outside the folders that this server may read" in outcome("inside-out")["error"]


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")
def test_a_link_that_changes_after_its_check_does_not_divert_the_reading(tmp_path):
    (inside := tmp_path / "inside").mkdir()
    (inside / "file").write_text("inside")
    (tmp_path / "file").write_text("outside")
    (link := inside / "link").symlink_to(inside / "file")
    with allowed.pinned(str(link), [str(inside)]) as place:
        link.unlink()
        link.symlink_to(tmp_path / "file")
        assert Path(place).read_text() == "inside"
