"""Users' labels and our captions, as text that a figure can show."""

import re
from typing import Any

from haltode.training.records import Record

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_LONGEST_LABEL = 32


def printable(content: Any) -> Any:
    """A copy of JSON data whose control characters are spelled out, as in `\\x1b`.

    A font lacks them, XML forbids them, and Matplotlib's warning would send them to the terminal.
    """
    if isinstance(content, str):
        return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], content)
    if isinstance(content, dict):
        return {printable(key): printable(value) for key, value in content.items()}
    return list(map(printable, content)) if isinstance(content, list) else content


def shortened(label: str) -> str:
    """Long labels tend to differ at one end or the other, so it is the middle that goes."""
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[:half]}…{label[1 - half :]}"


def against_baseline(result: Record) -> str:
    """A second line for a title, with an evaluation's score beside its baseline's."""
    base = result.get("baseline", {})
    for key, name, form in (("accuracy", "Accuracy", ".2%"), ("rmse", "RMSE", ".4g")):
        if base.get(key) is not None and result.get(key) is not None:
            return f"\n{name} {result[key]:{form}}, against {base[key]:{form}} for {base['name']}"
    return ""
