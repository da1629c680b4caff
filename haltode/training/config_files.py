"""Reading a config: from a file, a shipped name or a request body, with overrides."""

import json
import re
from collections.abc import Hashable, Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from haltode.choices import fold, suggest
from haltode.errors import ConfigError
from haltode.training.config import Config
from haltode.training.files import decode_text

MOST_BYTES = 1 << 20
_MOST_ALIASES = 32  # Each can double the size of the document.


class _Loader(yaml.SafeLoader):
    """Safe YAML that reads `1e-3` as a number, and refuses a repeated key instead of losing one."""

    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > _MOST_ALIASES:
            raise _unreadable(f"it has more than {_MOST_ALIASES} aliases. Write the values out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        if isinstance(node, yaml.MappingNode):
            _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def _unreadable(why: str) -> ConfigError:
    return ConfigError([("", f"The config cannot be read: {why}.")])


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise _unreadable(f"the key {key!r} appears twice in one section. Remove one")
        mapping[key] = value
    return mapping


def parse(raw: bytes) -> Any:
    """The data in a JSON or YAML document."""
    if len(raw) > MOST_BYTES:
        raise _unreadable(f"it is larger than {MOST_BYTES:,} bytes")
    try:
        text = decode_text(raw)
        try:
            return json.loads(text, object_pairs_hook=_unique)
        except json.JSONDecodeError:
            # A no-break space, pasted from a web page, looks like indentation and is meant as it.
            return yaml.load(text.replace("\N{NO-BREAK SPACE}", " "), _Loader)
    except ConfigError:
        raise
    except UnicodeDecodeError:
        raise _unreadable("it is not text. Save it as UTF-8") from None
    except RecursionError:
        raise _unreadable("it is nested too deeply") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        advice = "Fix the YAML or JSON there or just above; a title or a note must start with #"
        if "\\t" in str(error.problem):
            advice = "Use spaces, not tabs"
        raise _unreadable(f"{where}{error.problem}. {advice}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        # PyYAML lets the last three escape from values such as `2024-13-45` or `!!bool maybe`.
        raise _unreadable(" ".join(str(error).split())) from None


def shipped() -> list[str]:
    entries = files("haltode.configs").iterdir()
    return sorted(e.name.removesuffix(".yaml") for e in entries if e.name.endswith(".yaml"))


def load(source: str, overrides: Sequence[str] = (), *, here: bool = True) -> Config:
    """The config at a path or with a shipped name, after `section.key=value` overrides."""
    path, name = Path(source), source.removeprefix("configs/").removesuffix(".yaml")
    try:
        if name in shipped() and not path.is_file():
            raw = (files("haltode.configs") / f"{name}.yaml").read_bytes()
        else:
            with path.open("rb") as file:
                raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        text = f"Cannot read {source}: {error.strerror}. Nor is it a shipped config."
        raise ConfigError([("", f"{text} {suggest(name, shipped())}")]) from None
    given = parse(raw)
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key.strip():
            raise ConfigError([("", f"--set {override} should look like train.epochs=3.")])
        try:
            parsed = parse(value.encode(errors="replace"))
        except ConfigError:
            parsed = value  # Text that is not YAML, such as a name with a colon in it.
        given = _with(given, key.split("."), value if fold(key) == "name" else parsed)
    return Config.check(given, here=here)


def _with(node: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    if isinstance(node, str):  # A schedule that was given by its name alone.
        node = {"name": node}
    mapping = node if isinstance(node, dict) else {}
    key = next((key for key in mapping if fold(key) == fold(path[0])), path[0])
    return mapping | {key: _with(mapping.get(key), path[1:], value)}
