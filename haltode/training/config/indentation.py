"""Finding the line of a config that is wrongly indented.

A parser stops where the text can no longer be YAML, which is often a line or more after the slip.
So each line near there is moved in turn, and the move that gives the best config is the answer.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import yaml

from haltode.spelling import fold
from haltode.training.config import sections
from haltode.training.config.values import ConfigSection
from haltode.training.records import counted

_SECTIONS: dict[str, type[ConfigSection]] = {
    "data": sections.DataConfig,
    "model": sections.ModelConfig,
    "solver": sections.SolverConfig,
    "loss": sections.LossConfig,
    "optimizer": sections.OptimizerConfig,
    "train": sections.TrainConfig,
}
_KEYS = {key for section in _SECTIONS.values() for key in section.model_fields}
_ENTRY = re.compile(r" *(- |[^\s#:][^#:]*:(\s|$))")  # A key, or an item of a list.
_LINES_BEFORE, _LINES_AFTER = 16, 2
_MOST_CHARACTERS = 100_000  # that all the tries together may parse


class Slip(NamedTuple):
    line: int  # counted from 0
    advice: str


def find_slip(text: str, stop: int) -> Slip | None:
    """The one line whose move mends a document that could not be read at line `stop`."""
    lines = text.splitlines()
    filled = [i for i, line in enumerate(lines) if line.strip()[:1] not in ("", "#")]
    if stop not in filled or not _ENTRY.match(lines[stop]):
        return None
    place = filled.index(stop)
    suspects = [i for i in filled[place::-1][:_LINES_BEFORE] if _ENTRY.match(lines[i])]
    # The rest is cut off, since it may have slips of its own.
    del lines[filled[: place + _LINES_AFTER + 1][-1] + 1 :]
    tries = _MOST_CHARACTERS // len("\n".join(lines))
    if tries < 2:
        return None
    moves = [(i, spaces) for i in suspects for spaces in _levels(lines, filled, i)]
    fewest, best = _faults(lines), None
    for suspect, spaces in moves[:tries]:
        moved = lines.copy()
        moved[suspect] = " " * spaces + lines[suspect].lstrip(" ")
        if (faults := _faults(moved)) < fewest:
            fewest, best = faults, Slip(suspect, _advice(lines[suspect], spaces))
    return best


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip(" "))


def _levels(lines: list[str], filled: list[int], suspect: int) -> list[int]:
    """The indents that a line might have been meant to have, likeliest first."""
    above = [_indent(lines[i]) for i in filled if i < suspect][::-1]
    below = [_indent(lines[i]) for i in filled if suspect < i < len(lines)]
    deeper = [indent + 2 for indent in above[:1]]
    levels = dict.fromkeys([*above[:1], *below[:1], *deeper, *above, 0])
    return [level for level in levels if level != _indent(lines[suspect])]


def _advice(line: str, spaces: int) -> str:
    now = _indent(line)
    found = f"is indented by {counted(now, 'space')}" if now else "is not indented"
    mend = f"Indent it by {spaces}" if spaces else "Move it to the margin"
    return f"this line {found}. {mend}: the keys of a section line up, to the right of its name"


def _faults(lines: list[str]) -> float:
    """How far these lines are from a config: infinite unless they are YAML."""
    try:
        root = yaml.compose("\n".join(lines), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):
        return float("inf")
    assert root is not None  # The lines have a key or an item.
    keys = list(_keys(root, None, set()))
    steps = {key.start_mark.column - parent.start_mark.column for key, parent, _ in keys if parent}
    misplaced = sum(not _belongs(key, parent, earlier) for key, parent, earlier in keys)
    untidy = len(steps) + root.start_mark.column  # This decides only between equals.
    return misplaced + untidy / 100


def _keys(
    node: yaml.Node, parent: yaml.Node | None, seen: set[yaml.Node]
) -> Iterator[tuple[yaml.Node, yaml.Node | None, list[str]]]:
    """Each key in or under `node`, with the key above it and the names of those before it."""
    if not isinstance(node, yaml.MappingNode) or node in seen:
        return
    seen.add(node)  # An alias may lead back to it.
    names = [_name(key) for key, _ in node.value]
    for place, (key, value) in enumerate(node.value):
        yield key, parent, names[:place]
        yield from _keys(value, key, seen)


def _name(key: yaml.Node | None) -> str:
    return fold(key.value) if isinstance(key, yaml.ScalarNode) else ""


def _belongs(key: yaml.Node, parent: yaml.Node | None, earlier: list[str]) -> bool:
    name, section = _name(key), _name(parent)
    if name in earlier:
        return False
    if section in _SECTIONS:
        return name in _SECTIONS[section].model_fields
    if section in ("", "config"):  # A sweep has its config under that key.
        if name == "name":  # Further down, it has more likely slipped out of a section.
            return not earlier
        return name in _SECTIONS or not (name in _KEYS or "." in name or section)
    if section in ("grid", "ranges"):
        return "." in name
    return name == "name" or not (name in _KEYS or name in _SECTIONS)
