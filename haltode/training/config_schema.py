"""The JSON Schema of a config, which gives editors completion and OpenAPI its request body."""

from typing import Any

from haltode.registry import BUILT_IN
from haltode.training.config import Config

Schema = dict[str, Any]


def json_schema() -> Schema:
    """It has the short forms too, but no key in other letter case, and no rule between keys."""
    generated = Config.model_json_schema()
    schema = _written_out(generated, generated.pop("$defs"))
    keys = {name: part.get("properties", {}) for name, part in schema["properties"].items()}
    data = schema["properties"]["data"]
    data["anyOf"] = [{"required": data.pop("required")}, {"required": ["path"]}]
    for key, kind in (
        (keys["data"]["name"], "dataset"),
        (keys["model"]["field"], "field"),
        (keys["model"]["halting"], "halting"),
        (keys["loss"]["task"], "loss"),
    ):
        key["examples"] = list(BUILT_IN[kind])  # type: ignore[index]
    for name in ("targets", "features", "ignore", "categorical", "inputs"):
        keys["data"][name] |= {
            "type": ["array", "string", "integer"],
            "items": {"type": ["string", "integer"]},
        }
    for schedule in (keys["optimizer"]["schedule"], keys["loss"]["ponder_schedule"]):
        whole = {key: schedule.pop(key) for key in ("type", "properties", "additionalProperties")}
        schedule["default"] = whole["properties"]["name"]["default"]
        schedule["anyOf"] = [{"enum": whole["properties"]["name"]["enum"]}, whole]
    return schema | {"title": "A haltode experiment"}


def _written_out(node: Any, parts: dict[str, Schema]) -> Any:
    """Without references, which OpenAPI would look up in the wrong place, or made-up titles."""
    if isinstance(node, list):
        return [_written_out(value, parts) for value in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        node = parts[node["$ref"].rpartition("/")[2]] | node
    if "properties" in node:  # Its keys have their own defaults.
        node = {key: value for key, value in node.items() if key != "default"}
    return {
        _KEYWORDS.get(key, key): _written_out(value, parts)
        for key, value in node.items()
        if key not in ("$ref", "title")
    }


_KEYWORDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
