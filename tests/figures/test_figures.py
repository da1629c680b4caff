"""The figures of `haltode plot`."""

import itertools
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from support.runs import POINTS, run

from haltode.cli import main
from haltode.figures import curves, halting, panels, working
from haltode.training.artifacts.history import History, read_history


@pytest.fixture(scope="module")
def points(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("a $\\x$ run"), *POINTS)
    return folder


@pytest.mark.slow
def test_plot_writes_each_figure_or_one_sheet(points, tmp_path, capsys, monkeypatch):
    # Matplotlib warns when a legend with no `loc` takes it a second to place, as on a busy machine.
    slow = SimpleNamespace(perf_counter=itertools.count(step=2).__next__)
    monkeypatch.setattr("matplotlib.legend.time", slow)
    assert main(["plot", str(points), "--out", str(tmp_path), "--format", "svg"]) == 0
    names = [
        "curves",
        "confusion-matrix",
        "halting-over-training",
        "halting-by-class",
        "halting-map",
    ]
    assert capsys.readouterr().out.split() == [str(tmp_path / f"{name}.svg") for name in names]
    assert ElementTree.parse(tmp_path / "halting-map.svg").getroot().tag.endswith("svg")
    assert points.name in (tmp_path / "curves.svg").read_text()
    assert main(["plot", str(points), str(points), "--out", str(tmp_path / "both.PNG")]) == 0
    assert (tmp_path / "both.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("places", [[4], [2, 2]])
def test_a_sample_is_worked_out_in_layers_whose_mistakes_stand_out(places):
    def rows(*values):
        return np.reshape(values, (-1, places[-1])).tolist()

    answers = [{"time": 2, "values": rows(1, 1, 0, 0), "wrong": rows(0, 1, 0, 0)}]
    given, truth = ({"name": name, "values": rows(1, 0, 0, 0)} for name in ("x", "y"))
    sample = {"stop": 2, "places": places, "inputs": [given], "answers": answers, "truth": truth}
    working.worked_out(figure := Figure(), {"last": sample})
    colours = np.vstack([axes.images[0].get_array().reshape(-1, 4) for axes in figure.axes])
    assert len(colours) == 12
    assert np.flatnonzero(colours[:, 0] > colours[:, 2] + 0.2).tolist() == [5]


def test_overlaid_curves_keep_a_spike_and_are_named_by_how_their_configs_differ():
    records = [{"type": "step", "step": n, "loss": 1 + 6 * (n == 777)} for n in range(100_000)]
    runs = [History("_run", {"loss": {"w": w, "same": 1}}, records, None) for w in (0.1, 0.2)]
    curves.curves(figure := Figure(), runs)
    losses = figure.axes[0].lines[0].get_ydata()
    assert (max(losses), len(losses) <= 2000) == (7, True)
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["_run  loss.w = 0.1", "_run  loss.w = 0.2"]


def test_histograms_with_bins_of_their_own_land_on_one_axis():
    spreads = [{"low": 0, "high": 1, "counts": [4, 0]}, {"low": 2, "high": 4, "counts": [1, 2]}]
    steps = [
        {"step": n + 1, "halt_time_mean": 1, "halt_histogram": h} for n, h in enumerate(spreads)
    ]
    halting.history(figure := Figure(), steps)
    expected = np.repeat([[1, 0], [0, 0], [0, 0], [0, 0], [0, 0.5], [0, 0.5], [0, 1], [0, 1]], 6, 0)
    assert np.allclose(figure.axes[0].collections[0].get_array(), expected)


def test_a_sweeps_figure_has_a_mark_for_each_point_that_succeeded():
    metrics = {"accuracy": {"mean": 0.9, "std": None}, "evaluations_mean": {"mean": 20, "std": 2}}
    table = [{"values": {"a.b": 1}, "metrics": {}}, {"values": {"a.b": 2}, "metrics": metrics}]
    panels.of_sweep(table)[0].draw(figure := Figure())
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[20, 0.9]]
    assert [text.get_text() for text in figure.legends[0].texts] == ["a.b = 2"]


def test_mistakes_are_explained_and_a_line_being_written_is_not_one(
    points, tmp_path, capsys, monkeypatch
):
    def refusal(*arguments):
        assert main(list(map(str, arguments))) == 1
        return capsys.readouterr().err

    assert "has no metrics.jsonl" in refusal("plot", tmp_path)
    assert "neither the folder" in refusal("plot", tmp_path / "absent")
    assert "is not" in refusal("export", points / "model.safetensors")
    lines = (points / "metrics.jsonl").read_text().splitlines()
    (cut := tmp_path / "cut.jsonl").write_text(
        "\r\n".join([*lines[:3], "", lines[3][:20]]), "utf-16"
    )
    assert len(read_history(cut).records) == 3
    cut.write_text("\n".join([lines[0], "Model: here", lines[1]]))
    assert "line 2, is not a record" in refusal("export", cut)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert "pip install mlflow" in refusal("export", points, "--to", "mlflow")


def confused(labels):
    """The history of an `mlp`, which has no ponder loss, halting time or solver steps."""
    step = {"type": "step", "step": 1, "loss": 1, "accuracy": 0}
    step |= dict.fromkeys(["ponder_loss", "halt_time_mean", "solver_steps_mean"], 0.0)
    base = {"name": "the commonest class", "accuracy": 0.25}
    matrix = {"rows": labels, "columns": labels, "counts": np.full([len(labels)] * 2, 120).tolist()}
    fit = {"step": 1, "samples": 1, "failed": 0, "confusion": matrix}
    return History(labels[0], {}, [step, step | {"type": "eval", "baseline": base}], None, fit)


def drawn(panel):
    with matplotlib.rc_context(panels._STYLE):
        panel.draw(figure := Figure((panel.width, panel.height), layout="constrained"))
        figure.draw_without_rendering()
    return figure


def test_the_baseline_is_drawn_and_a_term_that_the_model_lacks_is_not():
    over_training, matrix = map(drawn, panels.of_runs([confused(["a", "b"])]))
    assert [axes.get_title() for axes in over_training.axes] == ["Total loss", "Accuracy"]
    assert over_training.axes[1].lines[-1].get_ydata() == [0.25, 0.25]
    assert over_training.legends[0].texts[-1].get_text() == "baseline: the commonest class"
    assert matrix.get_suptitle().splitlines() == [
        "Confusion matrix: 1 sample at step 1",
        "Accuracy 0.00%, against 25.00% for the commonest class",
    ]


def test_a_sweep_of_errors_is_headed_so_and_has_its_baseline():
    means = {"rmse": 1, "evaluations_mean": 20, "baseline_rmse": 3}
    metrics = {name: {"mean": mean, "std": None} for name, mean in means.items()}
    (axes,) = drawn(panels.of_sweep([{"values": {}, "metrics": metrics}])[0]).axes
    assert (axes.get_title(), axes.lines[-1].get_ydata()) == ("RMSE against compute", [3, 3])


def test_many_long_labels_leave_a_confusion_matrix_room_for_its_counts():
    labels = [
        f"Disorders of the circulatory system, not elsewhere classified, {n}" for n in range(21)
    ]
    axes = drawn(panels.of_runs([confused(labels)])[1]).axes[0]
    assert len({label.get_text() for label in axes.get_yticklabels()}) == 21
    for texts in (axes.get_yticklabels(), axes.texts[:21]):
        boxes = [text.get_window_extent() for text in texts]
        assert not any(one.overlaps(other) for one, other in itertools.pairwise(boxes))


@pytest.mark.filterwarnings("error")  # Matplotlib's warning of a glyph has the character in it.
def test_a_control_character_in_a_label_is_spelled_out(tmp_path):
    panels.save(panels.of_runs([confused(["a\x1b[2Jb", "c"])]), path := tmp_path / "one.svg")
    assert ElementTree.parse(path).getroot().tag.endswith("svg")
    assert r"a\x1b[2Jb" in path.read_text()
