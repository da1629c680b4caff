"""Writes config.md and http.md from the code. A test fails if either is out of date."""

import json
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from haltode.service.api.app import create_app
from haltode.service.api.dependencies import Service
from haltode.service.store.database import Database
from haltode.service.store.jobs import Store
from haltode.training.config.limits import Limits
from haltode.training.config.schema import json_schema

Schema = dict[str, Any]

NOTICE = "<!-- Written by docs/generate.py. Change the code, and run that. -->"
SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
WORDS = {"string": "text", "boolean": "`true`, `false`", "object": "mapping", "null": ""}


def values(schema: Schema) -> str:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2].removesuffix("View")
        return f"[{name}](#{name.lower()})"
    if (
        names := schema.get("enum")
        or schema.get("examples")
        or [schema.get("const")] * ("const" in schema)
    ):
        return ", ".join(f"`{name}`" for name in names) + ", or your own" * ("examples" in schema)
    if "anyOf" in schema:
        return "; or ".join(filter(None, map(values, schema["anyOf"])))
    if isinstance(kind := schema.get("type", "any"), list):
        return "a column, or a list"
    if kind == "array":
        return f"list of {values(schema['items'])}"
    if kind == "object" and isinstance(inner := schema.get("additionalProperties"), dict):
        return f"mapping to {values(inner)}"
    bounds = [
        f"{sign} {schema[key]:,.0f}" for key, sign in SIGNS.items() if schema.get(key, 1e9) < 1e9
    ]
    return " ".join([schema.get("format") or WORDS.get(kind, kind), ", ".join(bounds)]).strip()


def table(properties: Schema, head: str, defaults: bool = True) -> list[str]:
    lines = [
        f"| {head} | Values | {'Default | ' * defaults}Meaning |",
        "|---" * (3 + defaults) + "|",
    ]
    for name, key in properties.items():
        default = key.get("default")
        text = default if isinstance(default, str) else json.dumps(default)
        cells = [f"`{name}`", values(key), *["" if default is None else f"`{text}`"] * defaults]
        lines.append(f"| {' | '.join([*cells, ' '.join(key.get('description', '').split())])} |")
    return [*lines, ""]


def config_page() -> list[str]:
    sections = json_schema()["properties"]
    lines = [
        "# Config reference",
        "",
        "Every key of a config. [Experiments](experiments.md), [Data](data.md),",
        "[Trajectory fitting](trajectories.md) and [Equations](equations.md) explain them.",
        "A key with no default is unset.",
        "[A trajectory](trajectories.md#defaults) and [equations](equations.md#how-it-is-fitted)",
        "have some defaults of their own.",
        "",
        f"`name`: {sections.pop('name')['description']}",
        "",
    ]
    schedule = sections["optimizer"]["properties"]["schedule"]["anyOf"][1]
    for name, section in sections.items():
        lines += [f"## `{name}`", "", section["description"], ""]
        lines += table(section["properties"], "Key")
    parameter = sections["model"]["properties"]["parameters"]["additionalProperties"]["anyOf"][1]
    lines += ["## A parameter", "", "It is its start alone, or a mapping of these.", ""]
    lines += table(parameter["properties"], "Key")
    lines += ["## A schedule", "", "It is a name alone, or a mapping of these.", ""]
    return lines + table(schedule["properties"], "Key")


def http_page() -> list[str]:
    with tempfile.TemporaryDirectory() as folder, closing(Database(Path(folder))) as database:
        schema = create_app(Service(Store(database), print, Limits()), None).openapi()
    lines = [
        "# HTTP reference",
        "",
        "A server gives this as OpenAPI, with examples, at `/openapi.json`.",
        "[Service](service.md#http) has the websocket and the records.",
        "Any route may answer with a [Refusal](#refusal).",
        "",
    ]
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            status, reply = next(iter(route["responses"].items()))
            forms = (
                values(about["schema"]) if kind == "application/json" else f"`{kind}`"
                for kind, about in reply.get("content", {}).items()
            )
            lines += [f"### `{method.upper()} {path}`", "", route["description"], ""]
            if body := route.get("requestBody"):
                lines.append(f"- Body: {', '.join(f'`{kind}`' for kind in body['content'])}")
            for given in route.get("parameters", []):
                if given["in"] != "path":
                    default = given["schema"].get("default")
                    facts = values(given["schema"]) + f"; by default `{str(default).lower()}`" * (
                        default is not None
                    )
                    where = f"{given['in'].capitalize()} `{given['name']}`"
                    lines.append(f"- {where}: {facts}. {given.get('description', '')}".rstrip())
            lines += [f"- Reply {status}: {'; or '.join(forms) or 'empty'}", ""]
    lines += ["## Bodies", "", "A field that does not apply, or not yet, is null.", ""]
    for name, body in schema["components"]["schemas"].items():
        lines += [
            f"### {name.removesuffix('View')}",
            "",
            *table(body["properties"], "Field", False),
        ]
    return lines


def pages() -> dict[str, str]:
    made = {"config.md": config_page(), "http.md": http_page()}
    return {name: "\n".join([NOTICE, "", *lines]) for name, lines in made.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text)
