"""Users' own models and their parts, losses, metrics and datasets, by name.

A config holds names alone. Code arrives only from an installed package's entry point, or from a
module that whoever started the process named.
"""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from importlib import import_module, metadata
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from haltode.errors import PluginError
from haltode.spelling import check_choice, fold, suggest

PluginKind = Literal["field", "halting", "stem", "model", "loss", "metric", "dataset"]
Maker = TypeVar("Maker", bound=Callable[..., Any])

NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
SERIES_KINDS = ("trajectory", "equations")  # the models that are fitted to time series
BUILT_IN: dict[PluginKind, tuple[str, ...]] = {
    "field": ("mlp", "conv", "oscillator"),
    "halting": ("auto", "mlp", "conv"),
    "stem": ("auto", "conv", "linear", "none"),
    "model": ("halting", "fixed_time", "residual", "pondernet", "mlp", *SERIES_KINDS),
    "metric": (),
    "loss": ("auto", "cross_entropy", "mse", "huber", "binary_cross_entropy", "kl_divergence"),
    "dataset": (
        *("mnist", "mnist_5k", "fashion_mnist", "cifar10"),
        *("annuli", "spirals", "cosine", "pendulum", "file"),
        # A new name must be one that `NAME` refuses, or a user's own could clash.
        *("2d_twist", "1978_influenza", "24_patients", "2_species", "32_bit_sums"),
    ),
}
_GROUPS: dict[PluginKind, str] = {
    "field": "haltode.fields",
    "halting": "haltode.halting_units",
    "stem": "haltode.stems",
    "model": "haltode.models",
    "loss": "haltode.losses",
    "metric": "haltode.metrics",
    "dataset": "haltode.datasets",
}
_VARIABLE = "HALTODE_PLUGINS"

_registered: dict[tuple[PluginKind, str], Callable[..., Any]] = {}


@overload
def register(kind: PluginKind, name: str) -> Callable[[Maker], Maker]: ...
@overload
def register(kind: PluginKind, name: str, function: Maker) -> Maker: ...
def register(kind: PluginKind, name: str, function: Any = None) -> Any:
    """Let configs pick `function` as `name`. Without `function`, this is a decorator.

    Args:
        kind: "field", "halting", "stem" or "model", for a function or class that makes an
            `nn.Module`; "loss" or "metric", for `function(outputs, targets)`; or "dataset", for a
            function that returns the data.
    """
    check_choice("kind", kind, PluginKind)
    if not isinstance(name, str) or not NAME.fullmatch(name := fold(name)):
        raise ValueError(f"`name` must be letters, digits and underscores, not {name!r}.")
    if name in BUILT_IN[kind]:
        raise ValueError(f"The {kind} {name!r} is built in. Choose another name.")
    if function is None:
        return partial(register, kind, name)
    if not callable(function):
        raise TypeError(f"The {kind} {name!r} must be a function or a class, not {function!r}.")
    if kind not in ("loss", "metric") and _is_module(function):
        raise TypeError(
            f"Each run makes its own {kind} from its seed, so register a class or a function that "
            "makes the module, as in `lambda dim: nn.Linear(dim, dim)`."
        )
    # The same definition may come again, as when a notebook's cell is run twice.
    if (earlier := _origin(_registered.get((kind, name), function))) != _origin(function):
        raise ValueError(f"The {kind} {name!r} is {earlier} already. Choose another name.")
    _registered[kind, name] = function
    return function


def _is_module(thing: object) -> bool:
    return not isinstance(thing, type) and hasattr(thing, "forward")


def _origin(function: Any) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"


def use_plugins(modules: Iterable[str]) -> None:
    """Import these modules and those in `HALTODE_PLUGINS`, here and in the processes to come."""
    named = [*os.environ.get(_VARIABLE, "").split(os.pathsep), *modules]
    if found := [_locate(module) for module in dict.fromkeys(named) if module]:
        os.environ[_VARIABLE] = os.pathsep.join(found)
    _import_plugins()


def _locate(module: str) -> str:
    """Make a local module's name an absolute path, since workers do not import from here."""
    for path in (Path(module).expanduser(), Path(f"{module}.py")):
        if (path.suffix == ".py" and path.is_file()) or (path / "__init__.py").is_file():
            return str(path.absolute())
    return module


def _import_plugins() -> None:
    for module in filter(None, os.environ.get(_VARIABLE, "").split(os.pathsep)):
        _import(_locate(module))


@cache
def _import(module: str) -> None:
    path = Path(module)
    if not path.is_absolute() and module.endswith(".py"):
        raise PluginError(f"The plugin {module} is not a file. Check the path.")
    if path.is_absolute() and str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        imported = import_module(path.stem if path.is_absolute() else module)
    except Exception as error:
        raise PluginError(f"The plugin {module} cannot be imported: {error!r}.") from error
    source = Path(getattr(imported, "__file__", None) or "").resolve()
    if path.is_absolute() and not source.is_relative_to(path.resolve()):
        raise PluginError(f"The plugin {module} has the name of an installed module. Rename it.")


def _entry_points(kind: PluginKind) -> dict[str, metadata.EntryPoint]:
    return {fold(entry.name): entry for entry in metadata.entry_points(group=_GROUPS[kind])}


def why_unknown(kind: PluginKind, name: str) -> str | None:
    """The error message for an unknown `name`, or None if it exists. No entry point is imported."""
    if name in BUILT_IN[kind]:
        return None
    _import_plugins()
    own = {*(known for of, known in _registered if of == kind), *_entry_points(kind)}
    if name in own:
        return None
    known = [*BUILT_IN[kind], *sorted(own)]
    return (
        f"Unknown {kind} {name!r}. {suggest(name, known) if known else 'There are none.'} For one "
        "of your own, import the module that registers it, or name that with --plugin."
    )


def find(kind: PluginKind, name: str) -> Callable[..., Any]:
    """The user's function of this name."""
    if problem := why_unknown(kind, name):
        raise PluginError(problem)
    if (kind, name) in _registered:
        return _registered[kind, name]
    entry = _entry_points(kind)[name]
    try:
        return register(kind, name, entry.load())
    except Exception as error:
        text = f"The {kind} {name!r} cannot be loaded from {entry.value}: {error!r}."
        raise PluginError(text) from error


def signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if _is_module(function) else function)
    except ValueError:  # A function written in C may have no signature.
        return inspect.signature(lambda *_, **__: None)


def make(
    function: Callable[..., Any], key: str, options: Mapping[str, object], **offered: object
) -> Any:
    """Call `function` with the config's `options`, and those of `offered` that it accepts."""
    wanted = signature(function)
    given = {name: x for name, x in offered.items() if name in wanted.parameters} | {**options}
    try:
        wanted.bind(**given)
    except TypeError as error:
        own = ", ".join(name for name in wanted.parameters if name not in offered) or "none"
        raise PluginError(f"{key} does not fit: {error}. The options are: {own}.") from None
    return function(**given)
