"""Workers get only the GPUs that torch can run on."""

import os

import pytest
from support import ROOT
from support.cards import AMPERE, PASCAL
from support.servers import Host

from haltode.errors import ServiceError
from haltode.service.workers import slots

pytestmark = pytest.mark.slow


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    """Gives these cards to every `python -c` from now on, which is how a host asks torch."""

    def install(*capabilities):
        (tmp_path / "nvidia-smi").touch(0o755)
        (tmp_path / "sitecustomize.py").write_text(
            "import runpy, sys\n"
            "if sys.argv == ['-c']:\n"
            f"    cards = runpy.run_path({str(ROOT / 'tests/support/cards.py')!r})\n"
            f"    cards['pretend'](setattr, {capabilities})\n"
        )
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return install


def test_a_card_that_is_too_old_gets_no_worker(machine_with, monkeypatch):
    machine_with(AMPERE, PASCAL, AMPERE)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, 5, 7")
    assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in slots.plan(None)] == ["2", "7"]
    with pytest.raises(ServiceError, match=r"can use 2 here.*GPU 5 is left out.*no kernel image"):
        slots.plan(3, "cuda")


def test_a_host_with_only_such_a_card_works_on_the_cpu_and_logs_why(machine_with, tmp_path):
    machine_with(PASCAL)
    with Host("worker", "--data-dir", tmp_path / "data") as host:
        assert "1 CPU and 0 CUDA workers" in host.greeting
        assert "GPU 0 is left out: torch" in host.log()
