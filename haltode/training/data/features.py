"""From a table's columns to a model's inputs, in the same way for training and for predicting."""

import math
import reprlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from haltode.errors import DataError
from haltode.spelling import suggest
from haltode.training.config.sections import DataConfig
from haltode.training.data.places import Places, by_place, places_of_inputs
from haltode.training.data.quantities import NOT_A_NUMBER
from haltode.training.data.remarks import Remarks, known_extent
from haltode.training.data.signature import Feature, Numbers, Scale, Signature
from haltode.training.data.table import Table, most_categories, spelling

_STRAY = ".,;:!*'\""
THE_MODEL = "The model"


def vocabulary(
    tables: Sequence[Table], name: str, case_sensitive: bool, notices: list[str]
) -> list[str]:
    """The different values of a text column, sorted, each in its most common spelling."""
    spellings: dict[str, Counter[str]] = {}
    for table in tables:
        values, codes = table.text(table.find(name, tables[0].source))
        for value, count in zip(values, np.bincount(codes), strict=True):
            if value not in table.no_text:
                key = spelling(value, case_sensitive)
                spellings.setdefault(key, Counter())[value] += int(count)
    if mixed := [list(counts) for counts in spellings.values() if len(counts) > 1]:
        notices.append(
            f"In {name!r}, {' and '.join(map(repr, mixed[0]))} are taken as the same. To tell "
            "letter case apart, set data.case_sensitive."
        )
    words = {key: spellings[key].most_common(1)[0][0] for key in sorted(spellings)}
    if stray := [key for key in words if key != (bare := key.strip(_STRAY)) and bare in words]:
        pair = f"{words[stray[0].strip(_STRAY)]!r} and {words[stray[0]]!r}"
        notices.append(f"In {name!r}, {pair} are taken as different. If they are not, correct one.")
    if marks := [word for word in words.values() if word in ("<NA>", "\\N")]:
        notices.append(
            f"In {name!r}, {marks[0]} is taken as text. If it marks a missing value, list it in "
            "data.na_values."
        )
    return list(words.values())


def codes_in(
    table: Table, name: str, words: Sequence[str], case_sensitive: bool
) -> NDArray[np.intp]:
    """Each row's index in `words`, or −1 where it has no value."""
    places = {spelling(word, case_sensitive): i for i, word in enumerate(words)}
    text, found, problems = table.text(name), [], dict[int, str]()
    for i, value in enumerate(text.values):
        found.append(-1 if value in table.no_text else places.get(spelling(value, case_sensitive)))
        if found[-1] is None:
            hint = suggest(value, words) if max(len(words), len(problems)) <= 30 else ""
            problems[i] = f"{reprlib.repr(value)} was not in the training data. {hint}".strip()
            found[-1] = -1
    table.refuse(name, text.codes, problems, "Correct it,")
    return np.array(found, np.intp)[text.codes]


def describe_feature(
    config: DataConfig, tables: Sequence[Table], name: str, categorical: bool, notices: list[str]
) -> Feature:
    table = tables[0]
    if not categorical and table.is_numeric(name):
        return Feature(name=name, width=math.prod(table.shape(name)))
    words = vocabulary(tables, name, config.case_sensitive, notices)
    if len(words) > most_categories(sum(map(len, tables))):
        raise DataError(
            f"The column {name!r} of {table.source} has {len(words):,} different pieces of text, "
            f"such as {reprlib.repr(words[0])}, which is too many for categories. List it in "
            "data.ignore, or write it as plain numbers."
        )
    return Feature(name=name, width=len(words), categories=words)


def read_feature(table: Table, feature: Feature, case_sensitive: bool, complete: bool) -> Numbers:
    """A matrix of the feature's width. A missing value is NaN, or an error if `complete` is set."""
    name = table.find(feature.name, THE_MODEL)
    if feature.categories is None:
        values = table.numbers(name)
    else:
        codes = codes_in(table, name, feature.categories, case_sensitive)[:, None]
        values = np.where(codes < 0, np.nan, codes == np.arange(feature.width))
    if values.shape[1] != feature.width:
        raise DataError(
            f"{name!r} in {table.source} has {values.shape[1]} numbers in a row, and the "
            f"training data had {feature.width}."
        )
    if complete:
        require_values(table, name, values)
    return values


def places(features: Sequence[Feature]) -> list[slice]:
    """Where each feature's numbers are among a sample's inputs."""
    ends = accumulate((feature.width for feature in features), initial=0)
    return [slice(start, end) for start, end in pairwise(ends)]


def require_values(table: Table, name: str, values: Numbers) -> None:
    if (missing := np.isnan(values).any(axis=1)).any():
        advice = "Fill it in,"
        if table.reading.for_training:
            advice += (
                " set `data.missing: drop` to train without such rows, set `data.missing: mean` "
                "to fill in features,"
            )
        if missing.sum() > 1:
            advice = f"{missing.sum():,} rows have none. {advice}"
        table.refuse(name, missing, {True: "the value is missing."}, advice)


def standardise(
    values: Numbers, fill: list[float] | None, scale: Scale | None, out: NDArray[np.float32]
) -> None:
    """This uses up `values`. Taking one feature at a time saves holding them all in float64."""
    if fill is not None:
        np.copyto(values, fill, where=np.isnan(values))
    if scale is not None:
        values -= scale.mean
        values /= scale.std
    with np.errstate(over="ignore"):  # A value beyond float32 fails its own row's solve.
        out[:] = values


def read_images(table: Table, name: str, shape: Sequence[int] | None = None) -> Tensor:
    """Read images as (rows, channels, height, width). The input may have channels last, or none."""
    images = table.columns[name]
    assert isinstance(images, np.ndarray)
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and list(images.shape[1:]) != shape and images.shape[3] <= 4:
        images = images.transpose(0, 3, 1, 2) if shape or images.shape[1] > 4 else images
    if shape is not None and list(images.shape[1:]) != shape:
        raise DataError(
            f"{table.source} has samples of shape {table.shape(name)}, and the model takes "
            f"{tuple(shape)}. The first axis must count the samples, even if there is one."
        )
    if images.dtype != np.uint8:
        images = images.astype(np.float32)
        if (bad := ~np.isfinite(images).all((1, 2, 3))).any():
            raise table.error(name, bad.argmax(), "a pixel is not a finite number. Correct it.")
    return torch.tensor(np.ascontiguousarray(images))


def _features_in(table: Table, trained: list[Feature] | None) -> list[Feature]:
    """Match the model's features to columns: by name if both have names, and otherwise in order."""
    if trained is None or not (table.named or len(trained) == len(table.columns) > 1):
        if any(feature.categories for feature in trained or ()):
            wanted = [feature.name for feature in trained or ()]
            raise DataError(
                f"The model has text among its features, so name the columns: {wanted}."
            )
        found = [Feature(name=name, width=math.prod(table.shape(name))) for name in table.columns]
        arrays = [feature for feature in found if feature.width > 1]
        return arrays if len(arrays) == 1 else found
    names = (table.find(f.name, THE_MODEL) for f in trained) if table.named else table.columns
    return [f.model_copy(update={"name": name}) for f, name in zip(trained, names, strict=True)]


def inputs_for(
    signature: Signature, table: Table, case_sensitive: bool, remarks: Remarks | None = None
) -> Tensor:
    """Turn a table into the standardised inputs of a trained model.

    With `remarks`, a row that cannot be used is entered there, and is no error.
    """
    if signature.place_axes:
        return _inputs_by_place(signature, table, case_sensitive, remarks)
    features, complete = _features_in(table, signature.features), signature.fill is None
    if signature.images and len(table.shape(features[0].name)) > 1:
        return read_images(table, features[0].name, signature.shape)
    if (width := sum(feature.width for feature in features)) != math.prod(signature.shape):
        raise DataError(
            f"{table.source} has {width:,} numbers for each of {len(table):,} samples, and the "
            f"model takes {math.prod(signature.shape):,}. Give it a row for each sample, with "
            "the inputs alone."
        )
    lenient = table if remarks is None else replace(table, reasons=remarks.reasons)
    inputs, scale, fill = np.empty((len(table), width), np.float32), signature.scale, signature.fill
    extent = known_extent(signature.extent, scale)
    for feature, place in zip(features, places(features), strict=True):
        values = read_feature(lenient, feature, case_sensitive, complete)
        if remarks is not None:
            remarks.filled_in(feature.name, values, "with the training mean")
            if extent is not None and feature.categories is None:
                remarks.check(feature.name, values, extent.low[place], extent.high[place])
        standardise(values, fill and fill[place], scale and scale.part(place), inputs[:, place])
    if remarks is not None and len(remarks.reasons) == len(table):
        inputs_for(signature, table, case_sensitive)  # It raises the first of the reasons.
    if remarks is not None and table.separator and NOT_A_NUMBER in remarks.reasons.get(0, ""):
        inputs_for(signature, table.without(table.rows[1:]), case_sensitive)  # It may be units.
    return torch.from_numpy(inputs).view(-1, *signature.shape)


def places_for(signature: Signature, table: Table) -> Places:
    """The size of the table's sequences or grids, if the model answers place by place."""
    if not signature.place_axes:
        return ()
    names = [feature.name for feature in _features_in(table, signature.features)]
    return places_of_inputs(table, names, signature.place_axes)


def _inputs_by_place(
    signature: Signature, table: Table, case_sensitive: bool, remarks: Remarks | None
) -> Tensor:
    sizes = places_for(signature, table)
    of_a_place = signature.model_copy(update={"place_axes": 0})
    unfolded = by_place(table, sizes)
    on_places = None if remarks is None else Remarks(unfolded)
    inputs = inputs_for(of_a_place, unfolded, case_sensitive, on_places)
    if remarks is not None and on_places is not None:
        remarks.take_over(on_places, math.prod(sizes))
    return inputs.unflatten(0, (-1, *sizes))
