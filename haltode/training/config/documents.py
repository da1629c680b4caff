"""A config as plain data, before it is checked: from a file, a shipped name or a request's body."""

import json
import os
import re
from collections.abc import Hashable, Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from haltode.errors import ConfigError
from haltode.spelling import fold, suggest
from haltode.training.files import decode_text

UPLOAD = "upload:"  # A path of the form upload:ID names a file that was sent to a server.
JOB = "job:"  # In train.init_from, job:ID names the model of a job on a server.
MOST_BYTES = 1 << 20
PATH_KEYS = (("data", "path"), ("data", "test_path"), ("train", "init_from"))
_OF_NAMES = ("parameters", "states", "derivatives", "definitions", "doses")
_MOST_ALIASES, _MOST_DEPTH, _MOST_VALUES = 32, 32, 50_000
_TOO_DEEP = f"it is nested more than {_MOST_DEPTH} deep. Flatten it"
_TOO_LARGE = (
    f"with its aliases written out, it has more than {_MOST_VALUES:,} values or {MOST_BYTES:,} "
    "characters. Put data in a file, and name that in data.path"
)


class _Loader(yaml.SafeLoader):
    """Safe YAML that reads `1e-3` as a number, and refuses a repeated key instead of losing one.

    It counts values as it goes, since each alias can double them before there is data to check.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._aliases, self._values = 0, 0
        self._values_in: dict[object, int] = {}
        self._runaway: yaml.ScalarToken | None = None  # The latest scalar of several lines.

    def scan_plain(self) -> yaml.ScalarToken:
        begins_line = not self.buffer[self.pointer - self.column : self.pointer].strip()
        token = super().scan_plain()
        return self._noted(token) if begins_line else token

    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        return self._noted(super().scan_flow_scalar(style))

    def _noted(self, token: yaml.ScalarToken) -> yaml.ScalarToken:
        start, end = token.start_mark, token.end_mark
        if start and end and end.line > start.line:
            self._runaway = token
        return token

    def place_of(self, error: yaml.MarkedYAMLError) -> Any:
        """Where the slip is. After a missing colon, quote or bracket, the parser stops later."""
        stop = error.problem_mark
        runaway = self._runaway
        if stop and runaway and runaway.end_mark and runaway.end_mark.line == stop.line:
            return runaway.start_mark
        was_unclosed = re.search("simple key|quoted scalar|flow (seq|map)", error.context or "")
        return error.context_mark if was_unclosed else stop

    def compose_node(self, parent: Any, index: Any) -> Any:
        before, is_alias = self._values, self.check_event(yaml.AliasEvent)
        self._aliases += is_alias
        if self._aliases > _MOST_ALIASES:
            raise _unreadable(f"it has more than {_MOST_ALIASES} aliases. Write the values out")
        node = super().compose_node(parent, index)
        if is_alias and node not in self._values_in:
            raise _unreadable("an alias is inside what it stands for. Write the values out")
        self._values += self._values_in[node] if is_alias else 1
        self._values_in[node] = self._values - before
        if self._values > _MOST_VALUES:
            raise _unreadable(_TOO_LARGE)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        if isinstance(node, yaml.MappingNode):
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            _unique((key.value, key) for key in keys)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Writes a list on one line, and quotes text such as `1e3` that `_Loader` reads as a number."""

    def represent_list(self, data: Iterable[Any]) -> yaml.SequenceNode:
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)


_Dumper.add_representer(list, _Dumper.represent_list)
_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, "-+.0123456789")


def dump(data: Any) -> str:
    """The YAML that `parse` reads back as this data."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def _unreadable(why: str, line: int | None = None) -> ConfigError:
    error = ConfigError([("", f"The config cannot be read: {why}.")])
    error.lines = {} if line is None else {"": line + 1}
    return error


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise _unreadable(
                f"the key {key!r} appears twice in one section. Remove one",
                value.start_mark.line if isinstance(value, yaml.Node) else None,
            )
        mapping[key] = value
    return mapping


def parse(raw: bytes) -> Any:
    """The data in a JSON or YAML document."""
    level, values, characters = [data := _decode(raw)], 0, 0
    for _ in range(_MOST_DEPTH + 1):
        values += len(level)
        characters += sum(len(value) for value in level if isinstance(value, str))
        if values > _MOST_VALUES or characters > MOST_BYTES:
            raise _unreadable(_TOO_LARGE)
        if not (level := [inner for value in level for inner in _inside(value)]):
            return data
    raise _unreadable(_TOO_DEEP)


def _inside(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return (*value, *value.values())
    return value if isinstance(value, list | tuple) else ()


def _decode(raw: bytes) -> Any:
    if len(raw) > MOST_BYTES:
        raise _unreadable(f"it is larger than {MOST_BYTES:,} bytes")
    try:
        text = decode_text(raw).text
        try:
            return json.loads(text, object_pairs_hook=_unique)
        except json.JSONDecodeError:
            # A no-break space, pasted from a web page, looks like indentation and is meant as it.
            return _load_yaml(text.replace("\N{NO-BREAK SPACE}", " "))
    except ConfigError:
        raise
    except UnicodeError:
        raise _unreadable("it is not text. Save it as UTF-8") from None
    except RecursionError:
        raise _unreadable(_TOO_DEEP) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML raises those built-in errors for values such as `2024-13-45` or `!!bool maybe`.
        raise _unreadable(" ".join(str(error).split())) from None


def _load_yaml(text: str) -> Any:
    loader = _Loader(text)
    try:
        return loader.get_single_data()
    except ConfigError as error:  # A key may be repeated because it has slipped out of its section.
        if not error.lines:
            raise
        raise _wrongly_indented(text, error.lines[""] - 1) or error from None
    except yaml.MarkedYAMLError as error:
        mark = loader.place_of(error)
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        advice = (
            "Check its indentation, colons, quotes and brackets; a title or a note must start "
            "with #"
        )
        if "\\t" in str(error.problem):
            advice = "Use spaces, not tabs"
        as_parsed = _unreadable(f"{where}{error.problem}. {advice}", mark and mark.line)
        raise (mark and _wrongly_indented(text, mark.line)) or as_parsed from None


def _wrongly_indented(text: str, stop: int) -> ConfigError | None:
    # It loads the schema, which a command that only sends a config need not wait for.
    from haltode.training.config.indentation import find_slip

    slip = find_slip(text, stop)
    return _unreadable(f"line {slip.line + 1}: {slip.advice}", slip.line) if slip else None


def lines_of(raw: bytes, fields: Iterable[str]) -> dict[str, int]:
    """The line number of each dotted key in a document, or of its section if the key is absent."""
    try:
        root = yaml.compose(decode_text(raw).text.replace("\N{NO-BREAK SPACE}", " "), _Loader)
    except (yaml.YAMLError, ConfigError):  # JSON with tabs is not valid YAML.
        return {}
    lines = {}
    for field in fields:
        node, rest = root, f"{field}."
        while isinstance(node, yaml.MappingNode):
            own = (  # In equations, k and K are two names.
                pair
                for spelled in (str, fold)
                for pair in node.value
                if spelled(rest).startswith(f"{spelled(pair[0].value)}.")
            )
            key, node = next(own, (None, None))
            if key is not None:
                lines[field], rest = key.start_mark.line + 1, rest[len(fold(key.value)) + 1 :]
    return lines


def shipped() -> list[str]:
    entries = files("haltode.configs").iterdir()
    return sorted(e.name.removesuffix(".yaml") for e in entries if e.name.endswith(".yaml"))


def shipped_text(name: str) -> bytes:
    return (files("haltode.configs") / f"{name}.yaml").read_bytes()


def read(source: str, overrides: Sequence[str] = ()) -> Any:
    """Parse a config file or a shipped config, and apply `section.key=value` overrides."""
    path, name = Path(source), source.removeprefix("configs/").removesuffix(".yaml")
    try:
        if name in shipped() and not path.is_file():
            raw = shipped_text(name)
        else:
            with path.expanduser().open("rb") as file:
                raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        text = f"Cannot read {source}: {error.strerror}. Nor is it a shipped config."
        raise ConfigError([("", f"{text} {suggest(name, shipped())}")]) from None
    return overridden(parse(raw), overrides)


def overridden(given: Any, overrides: Sequence[str]) -> Any:
    for override in overrides:
        key, value = setting(override, "--set", "train.epochs=3")
        given = with_key(given, key.split("."), value)
    return given


def setting(text: str, flag: str, example: str, listed: bool = False) -> tuple[str, Any]:
    """Parse a flag's `key=value`. With `listed`, the value is a comma-separated list."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ConfigError([("", f"{flag} {text} should look like {example}.")])
    try:
        parsed = parse((f"[{value}]" if listed else value).encode(errors="replace"))
    except ConfigError:
        parsed = value  # It is plain text, such as a name with a colon in it.
    return key, value if fold(key) == "name" and not listed else parsed


def absolute_paths(given: Any) -> Any:
    """A copy of a parsed config with the paths of its data and first weights made absolute."""
    for section, keys in given.items() if isinstance(given, dict) else ():
        for key, path in keys.items() if isinstance(keys, dict) else ():
            is_path = (fold(section), fold(key)) in PATH_KEYS and isinstance(path, str) and path
            if is_path and not path.startswith((UPLOAD, JOB)):
                absolute = str(Path(os.path.expanduser(path)).absolute())
                given = with_key(given, [section, key], absolute)
    return given


def with_key(node: Any, path: list[str], value: Any, exactly: bool = False) -> Any:
    """A copy of parsed data, with `value` set at the nested keys in `path`.

    Args:
        exactly: The first key is a name in equations, whose letter case matters.
    """
    if not path:
        return value
    if isinstance(node, str):  # A schedule that was given by its name alone.
        node = {"name": node}
    elif isinstance(node, int | float):  # A parameter that was given by its start alone.
        node = {"start": node}
    mapping = node if isinstance(node, dict) else {}
    alike = (key for key in mapping if fold(key) == fold(path[0]) and not exactly)
    key = path[0] if path[0] in mapping else next(alike, path[0])
    return mapping | {key: with_key(mapping.get(key), path[1:], value, fold(key) in _OF_NAMES)}
