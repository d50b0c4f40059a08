"""The names, signatures and flags of the releases stay. More may be added."""

import json
from pathlib import Path

import pytest
from release import surface

# The last release was tested to keep all of the one before.
RELEASED = json.loads(Path(__file__).with_name("surface-452db06.json").read_text())
del RELEASED["names"]["tm.PulseWarning"]  # What it warned of is now done right, or refused.


def public(name):
    prefix, _, name = name.partition(".")
    assert name in surface.MODULES[prefix].__all__
    return getattr(surface.MODULES[prefix], name)


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_keeps_its_signatures(name):
    old, value = RELEASED["names"][name], public(name)
    new = surface.describe(value)
    breaks = surface.signature_breaks(old.get("parameters", []), new.get("parameters", []))
    for member, parameters in old.get("members", {}).items():
        if parameters is not None:
            now = surface.parameters(getattr(value, member))
            breaks += [f"{member}: {text}" for text in surface.signature_breaks(parameters, now)]
        elif member not in new["members"]:
            breaks.append(f"{member} is gone")
    assert breaks == []
    assert set(old.get("bases", [])) <= set(new.get("bases", []))
    assert old.get("values", {}).items() <= new.get("values", {}).items()


@pytest.mark.parametrize("name", surface.PASSED_ON)
def test_options_that_were_passed_on_are_still_taken(name):
    kinds = {each: kind for each, kind, _ in surface.parameters(public(name))}
    spelled_out = {each for each, kind in kinds.items() if kind in surface.BY_KEYWORD}
    assert "VAR_KEYWORD" in kinds.values() or set(surface.PASSED_ON[name].split()) <= spelled_out


def test_subclasses_keep_their_defaults():
    assert RELEASED["hook defaults"].items() <= surface.hook_defaults().items()


def test_objects_keep_their_attributes():
    assert set(RELEASED["attributes"]) <= set(surface.attributes())


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_flags(command):
    assert surface.flag_breaks(RELEASED["commands"][command], surface.commands()[command]) == []


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda a, b=1, *, c=2, **options: None, False),
        (lambda a, b=1, more=0, *, d=3, c=2, workers=None: None, False),
        (lambda a=0, b=1, c=2: None, False),
        (lambda a, *, c=2: None, True),
        (lambda x, b=1, *, c=2: None, True),
        (lambda a, more=0, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, /, b=1, *, c=2: None, True),
        (lambda a, b=1, *, c=3: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_additions_are_told_from_breaks(changed, is_break):
    old = surface.parameters(lambda a, b=1, *, c=2, **options: None)
    assert bool(surface.signature_breaks(old, surface.parameters(changed))) == is_break
