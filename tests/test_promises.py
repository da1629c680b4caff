"""What a release offered to programs is still offered, and what it pickled still runs."""

import json
import re

import pytest
import torch
from support import ROOT, STORED, pickles, surface
from torch.testing import assert_close

import haltode


def broken_promises(released, current):
    for subject, facts in released.items():
        if subject not in current:
            yield f"{subject} is gone"
            continue
        for fact in set(facts).symmetric_difference(current[subject]):
            if fact.startswith(surface.REQUIRES) == (fact not in facts):
                yield f"{subject} {'lost' if fact in facts else 'now'}: {fact}"


def test_the_changelog_begins_with_this_version_and_names_each_release_once():
    versions = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert versions[0] == haltode.__version__
    assert len(set(versions)) == len(versions)


@pytest.mark.parametrize("file", sorted(STORED.glob("surface-*.json")), ids=lambda file: file.name)
def test_everything_that_a_release_offered_is_still_offered(file):
    assert not sorted(broken_promises(json.loads(file.read_text()), surface.collect()))


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda a, b=1, new=0, *, c=2, other=0: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=3: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_a_signature_may_only_grow(function, compatible):
    released = {"f()": list(surface.signature_facts(lambda a, b=1, *, c=2: None))}
    current = {"f()": list(surface.signature_facts(function))}
    assert any(broken_promises(released, current)) != compatible


@pytest.mark.parametrize("file", sorted(STORED.glob("blocks-*.pt")), ids=lambda file: file.name)
@pytest.mark.parametrize("name", ["defaults", "time_dependent", "sde"])
def test_a_block_that_a_release_pickled_gives_the_same_outputs_and_gradients(file, name):
    block, x, expected = torch.load(file, weights_only=False)[name]
    assert_close(pickles.results(block, x), expected, rtol=10 * block.rtol, atol=10 * block.rtol)
    block.t_max = 0.1  # The settings that were cached in the file must not hide a later change.
    assert_close(block(x, seed=7).time, torch.full((len(x),), 0.1))
