"""The limit on the time between a job's steps, against a clock that the test turns."""

import threading
from itertools import count
from queue import SimpleQueue
from unittest import mock

from support.servers import opened, stand_in

from haltode.service.workers import supervision
from haltode.training.config.limits import Limits


def test_a_job_is_timed_from_its_latest_step_and_not_from_its_start(tmp_path, monkeypatch):
    clock, looks = mock.Mock(), count(1)
    clock.monotonic.return_value = 0
    trainer = mock.Mock(records=SimpleQueue())
    trainer.memory.return_value = 0
    trainer.ended.is_set.return_value = False

    def wait(_):
        """Half of the limit passes. Each of the first five steps takes all of it."""
        look = next(looks)
        assert look < 100, "the job was never stopped"
        clock.monotonic.return_value = look * Limits.step_seconds / 2
        if look <= 10 and look % 2 == 0:
            trainer.records.put({"type": "step", "step": look // 2})

    trainer.ended.wait = wait
    monkeypatch.setattr(supervision, "time", clock)
    monkeypatch.setattr(supervision.children, "send", mock.Mock())
    with opened(tmp_path) as store:
        job = stand_in(store)
        supervision.Supervisor(store, job, trainer, threading.Event()).run("cpu")
        ended = store.get(job.id)
    assert (ended.state, ended.step) == ("failed", 5)
    assert clock.monotonic() == 6.5 * Limits.step_seconds
