"""Dividing a machine among its workers: a GPU each, or a share of the CPU's threads."""

import json
import os
import shutil
import subprocess
import sys
from typing import NamedTuple

from loky import cpu_count

from haltode.errors import ServiceError

_TRY_GPUS = """
import json, torch
from haltode.training.devices import why_unusable

count = torch.cuda.device_count() if torch.cuda.is_available() else 0
print(json.dumps([why_unusable(torch.device("cuda", index)) for index in range(count)]))
"""


class Slot(NamedTuple):
    gpus: int
    environment: dict[str, str]
    notices: tuple[str, ...] = ()  # of the machine's GPUs that no worker can have


def plan(workers: int | None, device: str = "auto", gpus_per_job: int = 1) -> list[Slot]:
    """Give each worker its GPUs or threads. The default is as many as the GPUs hold, or one."""
    found = {} if device == "cpu" or workers == 0 else visible_gpus()
    gpus = [name for name, obstacle in found.items() if obstacle is None]
    notices = tuple(f"GPU {name} is left out: {why}." for name, why in found.items() if why)
    capacity = len(gpus) // gpus_per_job
    if workers is None:
        workers = max(capacity, 1)
    gpu_workers_needed = workers if device == "cuda" else int(workers > 0 and gpus_per_job > 1)
    if capacity < gpu_workers_needed:
        refusal = (
            f"That takes {workers * gpus_per_job} GPUs, and torch can use {len(gpus)} here. Check "
            "nvidia-smi and the build of torch, or lower --workers or --gpus-per-job, or use "
            "--device cpu."
        )
        raise ServiceError(" ".join([refusal, *notices]))
    cores = cpu_count()  # It heeds a container's CPU quota, which torch does not.
    is_shared = workers > 1 or cores < (os.cpu_count() or 1)
    slots = []
    for first in range(0, workers * gpus_per_job, gpus_per_job):
        own = gpus[: capacity * gpus_per_job][first : first + gpus_per_job]
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(own)}
        if is_shared and "OMP_NUM_THREADS" not in os.environ:
            environment["OMP_NUM_THREADS"] = str(max(1, cores // workers))
        slots.append(Slot(len(own), environment, notices))
    return slots


def visible_gpus() -> dict[str, str | None]:
    """Each GPU as CUDA_VISIBLE_DEVICES names it, and why torch cannot use it, if it cannot.

    A child asks torch, which is large.
    """
    if not shutil.which("nvidia-smi"):
        return {}
    answer = subprocess.run([sys.executable, "-P", "-c", _TRY_GPUS], capture_output=True, text=True)
    obstacles = json.loads(answer.stdout.splitlines()[-1]) if answer.returncode == 0 else []
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = named.split(",") if named else map(str, range(len(obstacles)))
    return dict(zip(map(str.strip, names), obstacles, strict=False))
