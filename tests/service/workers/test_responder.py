"""The limits on the processes that read and predict for the server."""

import gzip
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.servers import responders, wait_for

from haltode.service.workers.responder import Responder, TooBusy, TooMuchWork
from haltode.training.config.limits import Limits


def responder(module, **limits):
    return closing(Responder(module, Limits(**limits), "Reading the file", "Send less"))


@pytest.mark.slow
def test_reading_is_stopped_at_its_memory_and_the_next_request_is_answered(tmp_path):
    def preview(name):
        request = {"question": "preview", "data": {"name": "file", "path": f"upload:{name}"}}
        return reader.ask(request | {"folder": str(tmp_path), "names": {}, "allowed": []})

    zeros = pa.chunked_array([np.zeros(1_000_000)] * 50)
    parquet.write_table(pa.table({"x": zeros}), tmp_path / "large", write_statistics=False)
    (tmp_path / "small").write_text("x,y\n" + "1,2\n" * 4)
    with responder("inspecting", request_memory=300_000_000) as reader:
        with pytest.raises(TooMuchWork, match=r"allows 300,000,000.*--limit request_memory=N"):
            preview("large")
        assert preview("small")["answer"]["rows"] == 4


def test_long_work_is_blamed_on_the_request_and_a_long_wait_is_not(tmp_path, monkeypatch):
    (endless := tmp_path / "endless").write_bytes(gzip.compress(bytes(1 << 24)) * 1000)
    os.mkfifo(stalled := tmp_path / "stalled")  # Opening it waits, and takes none of the CPU.
    with responder("measuring", request_seconds=0.5) as measurer:
        with monkeypatch.context() as patch:
            patch.setattr("haltode.service.workers.responder._PATIENCE", 100)
            with pytest.raises(TooMuchWork, match="--limit request_seconds=N"):
                measurer.ask({"path": str(endless), "most": 1 << 40})
            assert not responders(os.getpid())
            measurer.ask({"path": str(endless), "most": 1})
        (process,) = responders(os.getpid())
        assert process.nice() == psutil.Process().nice()
        with pytest.raises(TooBusy, match=r"got only 0\.0 seconds of the CPU"):
            measurer.ask({"path": str(stalled), "most": 1})


@pytest.mark.filterwarnings("ignore:A worker stopped")  # It may idle just as it is asked.
def test_the_process_ends_when_idle_and_comes_back(monkeypatch):
    monkeypatch.setattr("haltode.service.workers.responder._IDLE_SECONDS", 0.2)
    with responder("measuring") as measurer:
        for _ in range(2):
            assert measurer.ask({"path": __file__, "most": 1}) == {"bytes": 0}
            wait_for(lambda: not responders(os.getpid()))


def test_closing_ends_a_request_and_its_process_which_had_no_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("HALTODE_TOKEN", "sesame")
    os.mkfifo(stalled := tmp_path / "stalled")
    with ThreadPoolExecutor(1) as pool, responder("measuring") as measurer:
        with pytest.raises(TooMuchWork, match="crashed"):
            measurer.ask({"unknown": 1})
        measurer.ask({"path": __file__, "most": 1})
        (process,) = responders(os.getpid())
        assert "sesame" not in process.environ().values()
        reply = pool.submit(measurer.ask, {"path": str(stalled), "most": 1})
        wait_for(measurer._lock.locked)
    with pytest.raises(TooBusy, match="stopping"):
        reply.result()
    assert not responders(os.getpid())
