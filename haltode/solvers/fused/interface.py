"""The kernel's enums, constants and structs, read from the headers that define them."""

import ctypes
import pathlib
import re
from typing import Any

SOURCES = pathlib.Path(__file__).with_name("csrc")
_SCALARS: dict[str, Any] = {
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "double": ctypes.c_double,
}


def _without_comments(name: str) -> str:
    return re.sub(r"//.*", "", (SOURCES / name).read_text(encoding="utf-8"))


def _read_constants(header: str) -> dict[str, int]:
    found = {name: int(x) for name, x in re.findall(r"constexpr int (\w+) = (\d+);", header)}
    for body in re.findall(r"enum \w+ \{(.*?)\};", header, re.DOTALL):
        found |= {name: value for value, name in enumerate(re.findall(r"\w+", body))}
    return found


def _read_structs(header: str) -> dict[str, Any]:
    types = dict(_SCALARS)
    for struct, body in re.findall(r"struct (\w+) \{(.*?)\};", header, re.DOTALL):
        fields = []
        for kind, name, length in re.findall(r"\s*(.+) (\w+)(?:\[(\w+)\])?;", body):
            one = ctypes.c_void_p if "*" in kind else types[kind]
            fields.append((name, one * CONSTANTS[length] if length else one))
        # With no `__dict__`, a keyword that is not a field is an error.
        types[struct] = type(struct, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    return types


_HEADER = _without_comments("interface.h")
CONSTANTS = _read_constants(_HEADER)
_STRUCTS = _read_structs(_HEADER)
OPCODES = {
    name: code
    for code, name in enumerate(re.findall(r"X\((\w+),", _without_comments("operations.h")))
}


def __getattr__(name: str) -> Any:
    """A struct, as a `ctypes.Structure` whose pointers are addresses."""
    if name not in _STRUCTS:
        raise AttributeError(name)
    globals()[name] = _STRUCTS[name]
    return _STRUCTS[name]


def constant(name: str) -> int:
    """The value of `kFirstChange`, given "first_change"."""
    return CONSTANTS["k" + name.title().replace("_", "")]


def signature() -> int:
    """What `haltode_signature` returns in a library that was built from these headers."""
    names = "Program", "ProgramSpec", "ProblemSpec", "PassSpec", "Points"
    sizes = sum(ctypes.sizeof(_STRUCTS[name]) for name in names)
    return (sizes * 1000 + len(OPCODES)) * 1000 + constant("routines")
