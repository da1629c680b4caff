"""What is wrong with written equations is named at its line, with the likely fix."""

import pytest
from support.runs import load

from haltode.errors import ConfigError
from haltode.training.config.documents import lines_of, overridden, parse
from haltode.training.config.schema import Config

SIR = """\
data: {name: 1978_influenza}
model:
  kind: equations
  parameters:
    beta: 1
    gamma: 0.1
  states:
    S: 762
    I: 1
  derivatives:
    S: -beta * S * I / 763
    I: beta * S * I / 763 - gamma * I
  observe:
    in_bed: I
"""


def refusals(text):
    """Each problem's message, by its line."""
    with pytest.raises(ConfigError) as refusal:
        Config.check(parse(text.encode()))
    lines = lines_of(text.encode(), dict(refusal.value.problems))
    return {lines[field]: message for field, message in refusal.value.problems}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("-beta", "-betta", {11: "Unknown name 'betta'. Did you mean 'beta'?"}),
        ("gamma * I", "gama * I", {6: "not used", 12: "Did you mean 'gamma'?"}),
        ("gamma * I", "gamma * i", {12: "Did you mean 'I'?"}),
        ("gamma * I", "gamma * day", {12: "the column of the time. Write t"}),
        ("gamma * I", "gamma * in_bed", {12: "the column of a target"}),
        ("gamma * I", "gamma * exp", {12: "Write exp(…)"}),
        ("gamma * I", "gamma I", {12: "Write a product with *"}),
        ("    S: -beta * S * I / 763\n", "", {8: "Add `S: …` to model.derivatives"}),
        ("S: -beta", "dS: -beta", {8: "'dS' may be meant", 11: "Did you mean 'S'?"}),
        ("S: -beta", "dS/dt: -beta", {11: "letters, digits and underscores"}),
        ("    I: 1\n", "    I: 1\n    i: 1\n", {10: "i has no derivative"}),
        ("    gamma: 0.1\n", "    gamma: 0.1\n    mu: 1\n", {7: "mu is not used"}),
        ("    gamma: 0.1\n", "    gamma: 0.1\n    S: 1\n", {9: "Rename one, as in S0"}),
        ("    gamma: 0.1\n", "    gamma: 0.1\n    t: 1\n", {7: "t is the time"}),
        ("I: 1", "I: I", {9: "add a parameter I0"}),
        ("I: 1", "I: net(S)", {9: "Fit it as a parameter"}),
        ("I: 1", "I: NO", {9: "Quote a name"}),
        ("I: 1", "I:", {9: "no expression"}),
        ("I: 1", "I: [1]", {9: "a number or an expression"}),
        ("beta: 1", "beta: {start: 1, mn: 0}", {5: "Did you mean 'min'?"}),
        ("beta: 1", "beta: {start: 1, min: 2}", {5: "outside its bounds"}),
        ("beta: 1", "beta: {min: 2}", {5: "required"}),
        ("beta: 1", "beta: 1,5", {5: "decimals with a point"}),
        ("beta: 1", "beta: {start: 1, each_series: true}", {5: "data.series"}),
        ("in_bed: I", "in_bead: I", {14: "Did you mean 'in_bed'?"}),
        ("  observe:\n    in_bed: I\n", "", {7: "Say what it measures in model.observe"}),
        ("  observe:\n    in_bed: I", "  observe: {in_bed: max(I, 0)}", {13: "in quotes"}),
        ("  observe:", "  doses: {I: dose}\n  observe:", {13: "no one column 'dose'"}),
        ("  observe:", "  errors: proportionl\n  observe:", {13: "Did you mean 'proportional'?"}),
        ("  observe:", "  definitions: {a: b, b: a}\n  observe:", {13: "defined by itself"}),
        ("in_bed: I", "in_bed: net(I)\noptimizer: {name: least_squares}", {15: "choose adam"}),
        ("in_bed: I", "in_bed: " + "net(I) + " * 17 + "1", {14: "16 nets"}),
    ],
    ids=lambda x: None if isinstance(x, dict) else x.strip()[:24],
)
def test_a_slip_is_found_at_its_line(old, new, expected):
    found = refusals(SIR.replace(old, new))
    assert found.keys() == expected.keys()
    assert all(expected[line] in found[line] for line in found), found


def test_other_kinds_have_neither_least_squares_nor_a_method_of_their_choice():
    with pytest.raises(ConfigError) as refusal:
        load("pendulum", ["solver.method=auto", "optimizer.name=least_squares"])
    assert dict(refusal.value.problems).keys() == {"solver.method", "optimizer.name"}


def test_a_setting_tells_letter_case_apart_and_keeps_a_start():
    settings = ["model.parameters.beta.min=0", "model.parameters.Beta=2", "model.states.I=Beta"]
    parameters = Config.check(overridden(parse(SIR.encode()), settings)).model.parameters
    assert [(x.start, x.min) for x in parameters.values()] == [(1, 0), (0.1, None), (2, None)]


def test_a_jobs_document_is_short_and_takes_the_defaults_of_a_net_that_is_added():
    stored = Config.check(load("influenza").model_dump(mode="json"))
    document = parse(stored.as_yaml().encode())
    assert list(document) == ["name", "data", "model"]
    assert Config.check(document) == stored
    assert (stored.optimizer.name, stored.data.test_fraction) == ("least_squares", 0)
    with_net = Config.check(overridden(document, ["model.derivatives.R=net(I)"]))
    assert (with_net.optimizer.name, with_net.train.epochs) == ("adam", 1000)
