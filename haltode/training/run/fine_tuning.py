"""Starting a run from the weights that `train.init_from` names."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from haltode.errors import ModelError, TrainingError
from haltode.models.equations.model import Equations
from haltode.training import allowed
from haltode.training.artifacts import model_file
from haltode.training.building import build
from haltode.training.config.documents import JOB, UPLOAD
from haltode.training.config.schema import Config
from haltode.training.data.signature import Scale, Signature
from haltode.training.data.splits import Dataset, Split
from haltode.training.records import MODEL_FILE
from haltode.training.run.context import RunContext

_HALTING_UNIT = "block.halting."
_SEGMENT_STARTS = "starts"  # A trajectory's, which belong to its training data.
_MOST_LISTED = 3


def read_source(name: str, context: RunContext) -> model_file.Contents:
    path, allowed_folders = Path(name).expanduser(), context.allowed_folders
    for prefix, folder in ((JOB, context.starts), (UPLOAD, context.uploads)):
        if name.startswith(prefix):
            if folder is None:
                raise TrainingError(
                    f"train.init_from is {name}, which is on a server. Submit the config there, "
                    "or give the path of a model."
                )
            path, allowed_folders = folder / name.removeprefix(prefix), None
    file = str(path / MODEL_FILE if path.is_dir() else path)
    with allowed.pinned(file, allowed_folders) as place:
        try:
            return model_file.read(Path(place))
        except ModelError as error:
            problem = str(error).replace(place, file)
            advice = "Name a model file, a checkpoint, or the folder of a finished run."
            raise TrainingError(f"train.init_from: {problem} {advice}") from None


def adapted(data: Dataset, source: model_file.Contents, config: Config) -> Dataset:
    """The data as the source's weights expect it, with notices of what has changed."""
    old, new = source.signature, data.signature
    notices = [f"The weights start from {config.train.init_from}."]
    if old.equations or new.equations:  # They work in the data's own units.
        return data.noting(*notices)
    if old.features and new.features and old.features != new.features:
        names = [feature.name for feature in old.features]
        if sorted(names) == sorted(feature.name for feature in new.features):
            for was, now in zip(old.features, new.features, strict=True):
                if was.name != now.name:
                    problem = f"takes its columns in another order. List them so: {names}"
                    raise TrainingError(f"The model in train.init_from {problem}.")
                if was != now:
                    raise TrainingError(
                        f"The model in train.init_from takes {was.name!r} as "
                        f"{was.categories or was.width}, and the data has "
                        f"{now.categories or now.width}. Make them agree, or train from the start."
                    )
        notices.append("They were trained on other columns, so these are standardised afresh.")
    if (old.labels, old.targets) != (new.labels, new.targets):
        notices.append("They were trained to predict other labels or targets.")
    if config.model.has_halting_unit and not source.config.model.has_halting_unit:
        notices.append("They have no halting unit, so that is new.")
    if (activation := source.config.model.activation) != config.model.activation:
        notices.append(f"They were trained with model.activation {activation}.")
    if change := _change_of_split(data, source, config):
        notices.append(
            f"The data is not split as it was for them, since {change}. Any rows that they were "
            "trained on may now be held out, and would flatter the scores."
        )
    return in_units_of(data, old).noting(*notices)


def _change_of_split(data: Dataset, source: model_file.Contents, config: Config) -> str | None:
    """Why the held-out rows may not be the source's, if the data has the same columns."""
    before, now = source.config.data, config.data
    old, new = source.signature, data.signature
    if old.features is None or new.features is None:
        return None
    if [feature.name for feature in old.features] != [feature.name for feature in new.features]:
        return None
    draws_test = not now.test_path and not data.tests_on_train
    if not draws_test and data.validation is None:
        return None
    if now.seed not in (None, source.data_seed):
        return f"data.seed was {source.data_seed}"
    # With one seed, a smaller share of the same rows is a part of the larger one.
    if draws_test and now.test_fraction > before.test_fraction:
        return f"data.test_fraction was {before.test_fraction}"
    if now.validation_fraction > before.validation_fraction:
        return f"data.validation_fraction was {before.validation_fraction}"
    counts = ["test_samples"]
    if new.clock is None:  # The count of a series' segments changes with their length.
        counts += ["train_samples", "validation_samples"]
    described = json.loads(source.metadata["data"]), data.describe()
    if len({sum(own.get(key, 0) for key in counts) for own in described}) > 1:
        return "it has other rows"
    return None


def in_units_of(data: Dataset, old: Signature) -> Dataset:
    """Standardise the columns that `old` also has by its statistics, which its weights assume."""
    new = data.signature
    if (old.task == "trajectory") != (new.task == "trajectory") or new.equations:
        return data
    kept: dict[str, object] = {}
    inputs = targets = None
    if old.scale and new.scale and old.features == new.features:
        kept["scale"], inputs = old.scale, (new.scale, old.scale)
        if old.clock and new.clock:  # The time is the first input of a trajectory.
            ratio = old.clock.seconds / new.clock.seconds  # data.time_unit may have changed.
            times = {"origin": ratio * old.clock.origin, "unit": ratio * old.clock.unit}
            kept["clock"] = new.clock.model_copy(update=times)
            inputs = _with_time(new), _with_time(new.model_copy(update=kept))
    if old.target_scale and new.target_scale and old.targets == new.targets:
        kept["target_scale"], targets = old.target_scale, (new.target_scale, old.target_scale)

    def convert(split: Split) -> Split:
        states = {name: getattr(split, name, None) for name in ("targets", "known", "naive")}
        changes = {name: _rescaled(x, targets) for name, x in states.items() if x is not None}
        return replace(split, inputs=_rescaled(split.inputs, inputs), **changes)

    return replace(
        data,
        signature=new.model_copy(update=kept),
        train=convert(data.train),
        test=convert(data.test),
        validation=None if data.validation is None else convert(data.validation),
        starts=None if data.starts is None else _rescaled(data.starts, targets),
    )


def _with_time(signature: Signature) -> Scale:
    clock, scale = signature.clock, signature.scale
    assert clock is not None and scale is not None
    return Scale(mean=[clock.origin, *scale.mean], std=[clock.unit, *scale.std])


def _rescaled(values: Tensor, scales: tuple[Scale, Scale] | None) -> Tensor:
    """Convert values that the first scale standardised to the second."""
    if scales is None or scales[0] == scales[1]:
        return values
    given, wanted = scales
    return torch.tensor(wanted.apply(given.undo(np.asarray(values, np.float64)))).to(values)


def copy_weights(source: model_file.Contents, model: nn.Module) -> None:
    """The two must have the same tensors, except that only one may have a halting unit."""
    if isinstance(model, Equations) and source.signature.equations is not None:
        _copy_estimates(source, model)
        return
    saved, own = source.weights, model.state_dict()
    both_halt = all(any(name.startswith(_HALTING_UNIT) for name in x) for x in (saved, own))
    names = [
        name
        for name in own | saved
        if name != _SEGMENT_STARTS and (both_halt or not name.startswith(_HALTING_UNIT))
    ]

    def shape(tensors: dict[str, Tensor], name: str) -> str:
        return str(tuple(tensors[name].shape)) if name in tensors else "absent"

    if differences := [
        f"{name} is {shape(saved, name)} there and {shape(own, name)} here"
        for name in names
        if shape(saved, name) != shape(own, name)
    ]:
        more = len(differences) - _MOST_LISTED
        listed = "; ".join(differences[:_MOST_LISTED]) + f"; and {more} more differ" * (more > 0)
        raise TrainingError(
            f"The weights in train.init_from do not fit this model: {listed}. Use the `model` "
            "section that they were trained with, and data with as many inputs and outputs."
        )
    model.load_state_dict({name: saved[name] for name in names}, strict=False)


def _copy_estimates(source: model_file.Contents, model: Equations) -> None:
    """Equations take the typical values of the same names, and the nets at the same places."""
    with torch.random.fork_rng(devices=[]):
        earlier = build(source.config, source.signature)
    assert isinstance(earlier, Equations)
    earlier.load_state_dict(source.weights)
    values = earlier.named.values(earlier.named.typical).tolist()
    estimates, named = dict(zip(earlier.named.names, values, strict=True)), model.named
    nets = [
        name
        for name, call in model.specification.nets.items()
        if earlier.specification.nets.get(name) == call
    ]
    if not nets and not estimates.keys() & set(named.names):
        raise TrainingError(
            "The model in train.init_from has none of these parameters and nets. Remove it."
        )
    named.start_at(named.coordinates_of([estimates.get(x.name, x.start) for x in named.listed]))
    for name in nets:
        try:
            model.terms[name].load_state_dict(earlier.terms[name].state_dict())
        except RuntimeError:
            widths = source.config.model.field_hidden
            raise TrainingError(
                f"The nets in train.init_from have model.field_hidden {widths}. Use the same."
            ) from None
