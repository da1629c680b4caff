"""A model as one file: its weights, its config, and what it takes and gives."""

import json
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from haltode.errors import ConfigError, ModelError
from haltode.training.building import Model, build
from haltode.training.config.schema import Config
from haltode.training.data.signature import Signature
from haltode.training.data.splits import Dataset

FORMAT, FORMAT_VERSION = "haltode-model", "2"
_READABLE = ("1", "2")
_TRAINING = "training."  # This prefixes the names of the tensors that only resuming needs.


class Contents(NamedTuple):
    config: Config
    signature: Signature
    metadata: dict[str, str]
    weights: dict[str, Tensor]
    training: dict[str, Tensor]

    @property
    def data_seed(self) -> int:
        """The seed that split its data. A fine-tune's config does not show that."""
        return int(self.metadata.get("data_seed", self.config.data_seed))


class Saved(NamedTuple):
    model: Model
    config: Config
    signature: Signature
    metadata: dict[str, str]  # with which to save it again


def describe(config: Config, data: Dataset, data_seed: int) -> dict[str, str]:
    """The metadata that all the files of a run share."""
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "config": config.model_dump_json(),
        "data": json.dumps(data.describe()),
        "data_seed": str(data_seed),
        "signature": data.signature.model_dump_json(),
    }


def encode(
    weights: dict[str, Tensor], metadata: dict[str, str], training: dict[str, Tensor]
) -> bytes:
    tensors = weights | {_TRAINING + name: x for name, x in training.items()}
    # Copy the tensors, because safetensors refuses tied weights.
    layout = torch.contiguous_format
    copies = {name: x.to("cpu", copy=True, memory_format=layout) for name, x in tensors.items()}
    return safetensors.torch.save(copies, metadata)


def read(path: Path) -> Contents:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {k: file.get_tensor(k) for k in file.keys()}  # noqa: SIM118
    except (OSError, safetensors.SafetensorError) as error:
        raise ModelError(f"{path} cannot be read as a model: {error}.") from None
    if metadata.get("format") != FORMAT:
        raise ModelError(f"{path} holds tensors, but haltode did not write it.")
    if metadata.get("format_version") not in _READABLE:
        raise ModelError(f"{path} was written by a newer haltode. Upgrade to read it.")
    try:
        config = Config.check(json.loads(metadata["config"]), here=False)
        # Version 1 had classifiers only, whose shape and classes are in the data's description.
        signature = Signature.model_validate_json(metadata.get("signature") or metadata["data"])
    except (ConfigError, KeyError, ValueError) as error:
        raise ModelError(f"The description in {path} is damaged: {error}") from None
    names = [name for name in tensors if name.startswith(_TRAINING)]
    training = {name.removeprefix(_TRAINING): tensors.pop(name) for name in names}
    return Contents(config, signature, metadata, tensors, training)


def load(path: Path) -> Saved:
    """Load a model to predict on any machine: uncompiled, and on whichever engine can run."""
    config, signature, metadata, tensors, _ = read(path)
    engine = config.solver.engine
    portable = config.with_keys(
        "solver", engine="auto" if engine == "fused" else engine, compile=False
    )
    with torch.random.fork_rng(devices=[]):
        model = build(portable.with_keys("train", skip_failed=True), signature)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise ModelError(
            f"The weights in {path} do not fit its model. If that has registered parts, "
            f"use the code that it was trained with. {error}"
        ) from None
    kept = {key: text for key, text in metadata.items() if key not in ("progress", "records")}
    kept |= {"format_version": FORMAT_VERSION, "signature": signature.model_dump_json()}
    return Saved(model.eval(), config, signature, kept)
