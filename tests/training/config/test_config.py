"""Reading and checking configs."""

import json

import jsonschema
import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st
from support.runs import load

from haltode.cli import main
from haltode.errors import ConfigError
from haltode.training.config import documents
from haltode.training.config.documents import parse, shipped
from haltode.training.config.schema import Config

CLEAN = "data:\n  name: mnist\nsolver:\n  method: rk4\n  dt: 1e-2\ntrain:\n  max_steps: 1e3\n"


def read(raw):
    return Config.check(parse(raw if isinstance(raw, bytes) else raw.encode()))


def problems(raw):
    with pytest.raises(ConfigError) as caught:
        read(raw)
    return dict(caught.value.problems)


def test_the_twins_of_the_main_experiment_differ_only_where_they_should():
    def without_name(config):
        return config.model_dump(exclude={"name"})

    assert {"ait_mnist", "annuli_1d", "annuli_2d"} < set(shipped())
    fashion = ["data.name=fashion_mnist", "data.fallback=null"]
    other = ["solver.engine=torchdiffeq", "solver.adjoint=quadrature"]
    for dim in "12":
        halting = ["model.kind=halting", "model.halting_hidden=[64]", "model.h_min=1"]
        twin = load(f"annuli_{dim}d_fixed", [*halting, "loss.ponder_weight=1e-3"])
        assert without_name(twin) == without_name(load(f"annuli_{dim}d"))
    assert load("fashion_mnist_long").model == load("ait_mnist").model
    for name, changes in (("ait_fashion_mnist", fashion), ("ait_mnist_torchdiffeq", other)):
        assert without_name(load(name)) == without_name(load("ait_mnist", changes))


@pytest.mark.parametrize(
    "raw",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        ("# café\n" + CLEAN).encode("cp1252"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("  ", "\N{NO-BREAK SPACE}" * 2),
        CLEAN.upper().replace("_", "-"),
        "---\n" + CLEAN + "loss:\n",
        json.dumps(yaml.safe_load(CLEAN) | {"train": {"max_steps": 1000}}, indent="\t"),
    ],
    ids=lambda raw: repr(raw[:16]),
)
def test_a_config_as_people_save_it_reads_like_a_clean_one(raw):
    config = read(raw)
    assert (config.solver.method, config.solver.dt, config.train.max_steps) == ("rk4", 0.01, 1000)
    assert config == read(CLEAN)


@pytest.mark.parametrize(
    ("extra", "field", "words"),
    [
        ("solvr: {}", "solvr", "Did you mean 'solver'"),
        ("loss: {ponder_wieght: 1}", "loss.ponder_wieght", "Did you mean 'ponder_weight'"),
        ("train: {lr: 0.1}", "train.lr", "Did you mean optimizer.lr"),
        ("solver: {method: tsit}", "solver.method", "Did you mean 'tsit5'"),
        ("solver: {method: rk4}", "solver.dt", "fixed steps"),
        ("solver: {engine: fused, adjoint: backsolve}", "solver.adjoint", "no backsolve adjoint"),
        ("solver: {engine: fused}\ntrain: {device: mps}", "train.device", "CPU and on CUDA"),
        ("solver: {engine: fused, checkpoint_every: 8}", "solver.checkpoint_every", "auto"),
        ("solver: {method: radau5, engine: torchdiffeq}", "solver.engine", "explicit"),
        ("solver: {adjoint: backprop, adjoint_rtol: 1e-3}", "solver.adjoint_rtol", "Remove"),
        ("model: {noise: 0.1}", "solver.dt", "fixed steps"),
        ("model: {noise: 1}\nsolver: {method: rk4, dt: 1}", "solver.method", "'euler'"),
        ("model: {diffusion_hidden: [8]}", "model.noise", "its scale"),
        ("model: {field: cnv}", "model.field", "Did you mean 'conv'"),
        ("model: {field: conv, stem: linear}", "model.field", "as an image"),
        ("model: {field_options: {width: 3}}", "model.field_options", "model.field_hidden"),
        ("model: {field_options: {day: 2026-01-01}}", "model.field_options", "finite numbers"),
        ("model: {kind: trajectory}", "data.time", "column of times"),
        ("model: {kind: mlp}\nloss: {kinetic_weight: 1}", "loss.kinetic_weight", "Set it to 0"),
        ("loss: {task: {mse: 1, hubber: 2}}", "loss.task", "Did you mean 'huber'"),
        ("loss: {task: [mse, huber]}", "loss.task", "gives each loss a weight"),
        ("loss: {task: {mse: -1}}", "loss.task", "zero or more"),
        ("loss: {ponder_schedule: step}", "loss.ponder_schedule.milestones", "lists the steps"),
        ("optimizer: {schedule: cosin}", "optimizer.schedule.name", "Did you mean 'cosine'"),
        ("optimizer: {schedule: {warmup: 3}}", "optimizer.schedule.warmup", "'warmup_steps'"),
        ("optimizer: {warmup_steps: 3}", "optimizer.warmup_steps", "optimizer.schedule.warmup"),
        ("optimizer: {schedule: exponential}", "optimizer.schedule.final", "last factor"),
        ("optimizer: {momentum: 0.9}", "optimizer.momentum", "for sgd"),
        ("train: {patience: 3}", "train.patience", "data.validation_fraction"),
        ("optimizer: {lr: .nan}", "optimizer.lr", "finite"),
        ("optimizer:\n  lr: 0,001", "optimizer.lr", "decimals with a point"),
        ("train: {epochs: 0}", "train.epochs", "greater than or equal to 1"),
        ("train: {epochs: yes}", "train.epochs", "should be a number"),
        ("train: {device: gpu}", "train.device", "cuda"),
        ("model: {field_hidden: [64, -1]}", "model.field_hidden.1", "but it is -1"),
        ("model: 3", "model", "must be a mapping"),
        ('name: "a\\e[2J"', "name", "printable"),
        ("data: {name: annuli}", "", "'data' appears twice"),
        ("Data: {name: annuli}", "", "'data' appears twice"),
        ("train:\n\tepochs: 1", "", "line 3, column 1"),
        ("train: !!python/object/apply:os.getcwd []", "", "could not determine a constructor"),
        ("a: &a 1\nb: [" + "*a," * 40 + "]", "", "aliases"),
        ("name: " + "[" * 2000, "", "nested more than 32 deep"),
        ("name: 2026-13-45", "", "month"),
    ],
    ids=lambda value: value[:30],
)
def test_a_problem_names_its_field_and_the_way_out(extra, field, words):
    assert words in problems("data: {name: mnist}\n" + extra)[field]


@pytest.mark.parametrize("adjoint", ["gauss", "quadrature"])
@pytest.mark.parametrize("where", ["auto", "cpu", "cuda", "cuda:1"])
def test_the_fused_engine_takes_both_its_adjoints_on_both_its_devices(adjoint, where):
    changes = ["solver.engine=fused", f"solver.adjoint={adjoint}", f"train.device={where}"]
    config = load("ait_mnist", changes)
    assert (config.solver.adjoint, config.train.device) == (adjoint, where)


def test_the_json_schema_takes_what_the_check_takes_and_describes_every_key(capsys):
    assert main(["schema"]) == 0
    jsonschema.Draft7Validator.check_schema(schema := json.loads(capsys.readouterr().out))
    is_valid = jsonschema.Draft7Validator(schema).is_valid
    for name in documents.shipped():
        assert is_valid(documents.read(name))
        assert is_valid(load(name).model_dump())
    assert is_valid(
        {"data": {"path": "a.csv", "targets": "y"}, "optimizer": {"schedule": "cosine"}}
    )
    for wrong in (
        "solver.method=tsit",
        "train.epochs=0",
        "train.epocs=1",
        "optimizer.lr=-1",
        "data={}",
    ):
        assert not is_valid(documents.read("annuli_2d", [wrong]))
    for section, keys in load("ait_mnist").model_dump(exclude={"name"}).items():
        described = schema["properties"][section]["properties"]
        assert [key for key in keys if not described[key].get("description")] == []


def test_every_problem_is_reported_at_once():
    assert set(problems("solver: {rtol: -1}\nlos: {}")) == {"data", "solver.rtol", "los"}
    assert problems("") == {"data": "This is required."}
    assert "must start with #" in problems("My experiment\n" + CLEAN)[""]


def test_overrides_are_typed_and_need_no_section_in_the_file(tmp_path):
    path = tmp_path / "small.yaml"
    path.write_text("Data: {Name: mnist}")
    changes = ["data.name=mnist_5k", "optimizer.lr=1e-2", "model.field_hidden=[8, 8]", "name=a: #1"]
    config = load(str(path), changes)
    assert (config.data.name, config.optimizer.lr, config.name) == ("mnist_5k", 0.01, "a: #1")
    assert config.model.field_hidden == [8, 8]
    with pytest.raises(ConfigError, match="should look like"):
        load(str(path), ["train.epochs"])


def test_a_shipped_config_is_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load("configs/ait_mnist.yaml") == load("ait_mnist")
    with pytest.raises(ConfigError, match="Did you mean 'ait_mnist'"):
        load("ait_mnsit")


keys = st.sampled_from([*Config.model_fields, "method", "dt", "fallback", "path"]) | st.text()
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
)


@given(st.binary() | values.map(lambda value: json.dumps(value).encode()))
def test_garbage_is_a_config_error_and_nothing_else(raw):
    assert all(problems(raw).values())


@given(values)
@example("nonsense")
@example({"a": [1]})
@example([2, 0.5])
def test_any_value_of_any_key_is_refused_or_survives_being_stored(value):
    for section, keys in read(CLEAN).model_dump(exclude={"name"}).items():
        for key in keys:
            raw = {"data": {"name": "mnist"}}
            raw.setdefault(section, {})[key] = value
            try:
                config = Config.check(raw)
            except ConfigError:
                continue
            assert read(config.model_dump_json()) == config


@pytest.mark.parametrize("line", [2, 3])
@pytest.mark.parametrize(
    "slip", ["epochs:100", "rtol 1e-3", "device: 'cpu", 'device: "cpu', "sizes: [1, 2", "a: {b: 1"]
)
def test_a_slip_in_yaml_is_marked_on_its_own_line(slip, line):
    lines = ["train:", "  seed: 1", "  steps: 2", "model:", "  kind: mlp  # It's small.", "name: x"]
    lines.insert(line - 1, f"  {slip}")
    with pytest.raises(ConfigError) as caught:
        parse("\n".join(lines).encode())
    assert caught.value.lines == {"": line}


def test_a_trajectory_is_refused_a_device_without_float64():
    with pytest.raises(ConfigError, match="MPS lacks"):
        Config.check(documents.read("oscillator", ["train.device=mps"]), here=False)


@pytest.mark.parametrize("name", shipped())
def test_a_config_is_written_without_its_defaults_and_reads_back_the_same(name):
    config = Config.check(documents.read(name, ["name=1e3", "solver.method=euler", "solver.dt=1"]))
    stored = Config.check(config.model_dump(mode="json"))
    assert Config.check(parse(stored.as_yaml().encode())) == config
    assert "max_steps: 10000" not in stored.as_yaml()
