"""What haltode offers to programs, as a list of short facts about each name, command and route.

To freeze a release, run this in its checkout, and keep the files of earlier releases:

    python tests/support/surface.py > tests/stored/surface-VERSION.json
"""

import argparse
import inspect
import json
import re
import tempfile
from contextlib import closing
from pathlib import Path

import torch

import haltode
from haltode import errors
from haltode.cli.arguments import parser
from haltode.service.api.app import create_app
from haltode.service.api.dependencies import Service
from haltode.service.store.database import Database
from haltode.service.store.jobs import Store
from haltode.training.config.documents import shipped
from haltode.training.config.limits import Limits
from haltode.training.config.schema import json_schema

REQUIRES = "requires "  # Adding a fact of this kind breaks callers, and dropping one does not.

_MODEL = Path(__file__).parents[1] / "stored" / "model-v1-points.safetensors"
_CLIENT_ERRORS = (
    *("ConfigError", "JobError", "DataError", "ServiceError"),
    *("UnreachableError", "AccessError", "NotFoundError", "ConflictError"),
)


def collect():
    """A mapping from each subject, such as `solve()` or `GET /v1/jobs`, to its facts."""
    parts = (_library(), _commands(), _routes(), _config_keys(json_schema(), "config"), _others())
    return {subject: list(facts) for part in parts for subject, facts in part}


def signature_facts(function):
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"takes {p.kind.description} arguments"
            continue
        if p.kind != p.KEYWORD_ONLY:
            yield f"{p.name} at position {place}"
        if p.kind != p.POSITIONAL_ONLY:
            yield f"{p.name} by keyword"
        default = p.default.__name__ if inspect.isfunction(p.default) else repr(p.default)
        yield REQUIRES + p.name if p.default is p.empty else f"{p.name} = {default}"


def _members(name, instance):
    """The attributes and methods that haltode adds to those of a base such as `nn.Module`."""
    own = [cls for cls in type(instance).__mro__ if cls.__module__.startswith("haltode")]
    names = {*vars(instance), *(key for cls in own for key in vars(cls))}
    names |= (
        set(dict(instance.named_children())) if isinstance(instance, torch.nn.Module) else set()
    )
    names -= {"extra_repr", "training"}  # These belong to torch.
    public = sorted(key for key in names if not key.startswith("_") or key == "__call__")
    yield name, public
    for key in public:
        if inspect.ismethod(method := getattr(instance, key)):
            yield f"{name}.{key}()", signature_facts(method)


def _library():
    yield "haltode", haltode.__all__
    for name in sorted(set(haltode.__all__) - {"Status"}):
        yield f"{name}()", signature_facts(getattr(haltode, name))
    yield "Status", (f"{status.name} = {status.value}" for status in haltode.Status)
    for name in ("HaltodeError", "SolveError", *_CLIENT_ERRORS):
        kind = getattr(errors, name)
        bases = (f"is a {base.__name__}" for base in kind.__mro__[1:-2])
        yield f"errors.{name}", [*bases, *vars(kind(""))]

    # Results are reached as users reach them, since the modules that define them are not public.
    x, net = torch.ones(1, 1), torch.nn.Linear(1, 1)
    block = haltode.HaltingODE(net, torch.nn.Softplus())
    solution, model = haltode.solve(lambda t, y: -y, x, t1=1.0), haltode.load(_MODEL)
    instances = {
        "Adjoint": haltode.Adjoint(),
        "Client": haltode.Client(),
        "Event": haltode.Event(lambda t, y: y),
        "FlatParameters": haltode.FlatParameters(net),
        "HaltingODE": block,
        "Interpolant": haltode.Interpolant(torch.arange(2.0), torch.ones(2, 1)),
        "block(x)": block(x),
        "solution": solution,
        "solution.resets": solution.resets,
        "solution.stats": solution.stats,
        "model": model,
        "prediction": model.predict(x),
    }
    for name, instance in instances.items():
        yield from _members(name, instance)


def _commands(command=None, name="haltode"):
    facts, place = [], 0
    for action in (command or parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from _commands(inner, f"{name} {word}")
            continue
        labels = action.option_strings or [f"argument {(place := place + 1)}"]
        for label in labels:
            facts += [label, *(f"{label} may be {choice}" for choice in action.choices or ())]
            if action.required:
                facts.append(REQUIRES + label)
            elif action.default not in (None, [], argparse.SUPPRESS) and action.nargs != 0:
                facts.append(f"{label} = {action.default}")
    yield f"$ {name}", facts


def _routes():
    with tempfile.TemporaryDirectory() as folder, closing(Database(Path(folder))) as database:
        app = create_app(Service(Store(database), print, Limits()), None)
    schema = app.openapi()
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            facts = [f"answers {next(iter(route['responses']))}"]
            facts += (f"takes {kind}" for kind in route.get("requestBody", {}).get("content", ()))
            for given in route.get("parameters", ()):
                label = f"{given['in']} {given['name']}"
                facts += [REQUIRES + label] * given["required"]
                facts += [label, *(f"{label} {fact}" for fact in _values(given["schema"]))]
            yield f"{method.upper()} {path}", facts
    for name, body in schema["components"]["schemas"].items():
        yield f"reply {name}", body["properties"]
    yield "websockets", [app.url_path_for("follow", job_id="ID")]


def _values(schema):
    """The default and the choices of one key of a JSON Schema."""
    if "default" in schema:
        yield f"= {json.dumps(schema['default'])}"
    for form in (schema, *schema.get("anyOf", ())):
        names = form.get("enum") or form.get("examples") or [form.get("const")]
        yield from (f"may be {name}" for name in names if name is not None)


def _config_keys(schema, name):
    yield name, _values(schema)
    for form in (schema, *schema.get("anyOf", ())):
        for key, inner in form.get("properties", {}).items():
            yield from _config_keys(inner, f"{name}.{key}")


def _others():
    source = "".join(path.read_text() for path in Path(haltode.__file__).parent.rglob("*.py"))
    yield "environment variables", sorted(set(re.findall(r'"(HALTODE_[A-Z_]+)"', source)))
    yield "shipped configs", shipped()
    yield "$ haltode serve --limit", vars(Limits())


if __name__ == "__main__":
    lines = (
        f"  {json.dumps(subject)}: {json.dumps(facts)}" for subject, facts in collect().items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")
