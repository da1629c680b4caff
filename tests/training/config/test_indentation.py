"""A wrongly indented line of a config is the line that is blamed."""

import textwrap

import pytest

from haltode.errors import ConfigError
from haltode.training.config.documents import lines_of, parse, shipped_text
from haltode.training.config.schema import Config

SWEEP = """name: rates
grid:
  optimizer.lr: [0.1, 0.2]
  solver.method:
    - tsit5
    - bosh3
config:
  data:
    name: annuli
    dim: 2
  optimizer:
    schedule:
      name: cosine
      warmup_steps: 2
    lr: 0.1
seeds: 3
"""


def blamed(text):
    """The first line that is blamed, counted from 0, and what is said of it."""
    try:
        Config.check(parse(text.encode()))
    except ConfigError as error:
        lines = error.lines or lines_of(text.encode(), dict(error.problems))
        return min((lines[key] - 1, said) for key, said in error.problems if key in lines)
    return None


def moved(text, number, spaces):
    lines = text.splitlines()
    lines[number] = " " * spaces + lines[number].lstrip()
    return "\n".join(lines)


def slips(text, indents):
    for number, line in enumerate(text.splitlines()):
        for spaces in indents:
            if not line.startswith("#") and spaces != len(line) - len(line.lstrip()):
                yield number, moved(text, number, spaces)


@pytest.mark.slow
def test_each_line_of_a_config_is_blamed_wherever_it_slips_to():
    for number, text in slips(shipped_text("annuli_1d").decode(), (0, 1, 2, 4)):
        line, said = blamed(text)
        assert (line, "ndent" in said) == (number, True), (text, said)


@pytest.mark.parametrize(
    ("number", "spaces", "advice"),
    [
        (2, 0, "is not indented. Indent it by 2"),
        (3, 1, "by 1 space. Indent it by 2"),
        (5, 3, "Indent it by 4"),
        (6, 1, "Move it to the margin"),
        (7, 3, "Indent it by 2"),
        (8, 2, "Indent it by 4"),
        (12, 8, "Indent it by 6"),
        (14, 5, "Indent it by 4"),
    ],
)
def test_a_slip_in_a_sweep_is_told_its_indent(number, spaces, advice):
    line, said = blamed(moved(SWEEP, number, spaces))
    assert (line, advice in said) == (number, True), said


def test_the_first_of_two_slips_is_blamed_past_comments_and_in_windows_lines():
    text = """\
        train:
            epochs: 100
        max_steps: 5

            # A note.
            batch_size: 2
            seed: 1
            device: cpu
        data:
        name: annuli
            dim: 2
    """
    line, said = blamed(textwrap.dedent(text).replace("\n", "\r\n"))
    assert (line, "Indent it by 4" in said) == (2, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train:\n  epochs: 1\n  epochs: 2", "appears twice"),
        ("data:\n  name: annuli\n  name: twist", "appears twice"),
        ("name: a\nname: b\ndata:\n  name: twist", "appears twice"),
        ("train:\n  epochs:1\n  seed: 2", "colons"),
        ("train:\n  epochs: 1\n  device: a: b", "colons"),
    ],
)
def test_another_fault_is_not_taken_for_a_slip_of_indentation(text, cause):
    assert cause in blamed(text)[1]
