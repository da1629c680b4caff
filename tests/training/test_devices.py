"""`auto` takes a GPU only if torch can run on it."""

import pytest
import torch
from support import cards
from support.cards import AMPERE, HOPPER, PASCAL
from support.runs import configure, run

import haltode
from haltode.solvers.fused.gpu import nvrtc
from haltode.training.run.group import ProcessGroup
from haltode.training.run.preparing import device_for


def chosen(name="auto", engine="auto", rank=0, size=1):
    config = configure("annuli_2d", f"solver.engine={engine}")
    return str(device_for(config, name, ProcessGroup(rank, size)))


def test_auto_trains_and_predicts_on_the_cpu_beside_a_card_that_is_too_old(tmp_path, monkeypatch):
    cards.pretend(monkeypatch.setattr, [PASCAL])
    notice = r"takes the CPU: torch \S+ cannot run on cuda \(.*no kernel image.*device\); to use"
    with pytest.warns(UserWarning, match=notice):
        (step,), _ = run(tmp_path, "annuli_2d", "train.device=auto", "train.max_steps=1")
    assert step["run"]["device"] == "cpu"
    with pytest.warns(UserWarning, match=notice):
        haltode.load(tmp_path, device="auto").predict(torch.zeros(3, 2))


def test_naming_such_a_card_is_an_error_that_says_why(monkeypatch):
    cards.pretend(monkeypatch.setattr, [AMPERE, PASCAL])
    assert chosen("cuda:0") == "cuda:0"
    with pytest.raises(haltode.HaltodeError, match=r"is cuda:1, but .*no kernel image.*or cpu"):
        chosen("cuda:1")


def test_a_card_that_is_only_full_is_still_taken(monkeypatch):
    cards.pretend(monkeypatch.setattr, [PASCAL], "CUDA error: out of memory")
    assert chosen() == "cuda"


@pytest.mark.parametrize("rank", [0, 1])
def test_all_ranks_take_the_cpu_if_one_has_no_usable_card(monkeypatch, rank):
    cards.pretend(monkeypatch.setattr, [AMPERE, PASCAL])
    with pytest.warns(UserWarning, match="cannot run on cuda:1"):
        assert chosen(rank=rank, size=2) == "cpu"


def test_a_rank_leaves_the_other_cards_of_its_kind_alone(monkeypatch):
    tried = cards.pretend(monkeypatch.setattr, [AMPERE, AMPERE, HOPPER])
    assert (chosen(rank=1, size=3), tried) == ("cuda:1", [1, 2])


def test_auto_takes_the_gpu_for_the_fused_engine_if_that_can_run_there(monkeypatch):
    cards.pretend(monkeypatch.setattr, [AMPERE])
    monkeypatch.setattr(nvrtc, "why_not", lambda device: None)
    assert chosen(engine="fused") == "cuda"
    monkeypatch.setattr(nvrtc, "why_not", lambda device: "emitted code needs an NVIDIA GPU")
    assert chosen(engine="auto") == "cuda"
    with pytest.warns(UserWarning, match="takes the CPU: emitted code needs"):
        assert chosen(engine="fused") == "cpu"
