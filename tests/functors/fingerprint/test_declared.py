"""The tables in pkg/upgrade give the entries that release 5be12cd recorded."""

import contextlib
import functools
import importlib.metadata
import json

import fingerprint_jobs
import pandas as pd
import pytest
from release import cpu

import trainmap as tm
from trainmap.functors.fingerprint.entries import differences, examine, fingerprint
from trainmap.upgrade.declared import OMITTED, StandIn, declare
from trainmap.upgrade.fingerprints import changes, first_set, old_fingerprint
from trainmap.upgrade.parameters import PARAMETERS


def fingerprinted(*entries, **options):
    return lambda owner: declare(owner, *entries, **options) or owner


RECORDED = json.loads(fingerprint_jobs.RECORDED.read_text())
# These analyses run other reducers now. tests/release has what becomes of their checkpoints.
CHANGED = ("scan", "integrate", "photon_list", "xpcs")
RECORDED_PYFAI = "2026.9.0"
WITH_PYFAI = ("Rings", "Azimuthal", "Azimuthal, as a recipe", "integrate")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("jobs")):
        yield fingerprint_jobs.jobs()


@pytest.mark.parametrize("name", [name for name in RECORDED if name not in CHANGED])
def test_entries_are_those_of_the_release(jobs, name):
    if name in WITH_PYFAI and importlib.metadata.version("pyFAI") != RECORDED_PYFAI:
        pytest.skip(f"its entries hold objects and tables of pyFAI {RECORDED_PYFAI}")
    if name == "Azimuthal":
        cpu.skip_with_avx512()
    entries = fingerprint_jobs.portable(first_set(old_fingerprint(jobs[name])))
    # A raised revision refuses old work on purpose.
    entries = {label: text for label, text in entries.items() if "(revision)" not in label}
    assert differences(RECORDED[name], entries, most=20) == []


def test_ordinary_jobs_need_no_version(jobs):
    assert examine(jobs).unseen == []


def test_each_job_has_a_recipe_of_its_own_which_use_leaves_alone(jobs):
    before = {name: fingerprint(job) for name, job in jobs.items()}
    for name, job in jobs.items():
        if isinstance(job, tm.Functor):
            job.peek(1)
        assert differences(before[name], fingerprint(job)) == [], name
        assert not [label for label in before[name] if label.endswith("as it is now")], name


def test_every_job_is_recorded(jobs):
    assert jobs.keys() == RECORDED.keys()


def thing(attributes, **declaration):
    """An object of a class of the project's own."""
    kind = type("Renamed", (), {"__module__": "trainmap.things"})
    made = fingerprinted("Thing", "size", **declaration)(kind)()
    vars(made).update(attributes)
    return made


OLD = {"value": "Thing", "Thing.size": "3"}


@pytest.mark.parametrize(
    ("attributes", "declaration"),
    [
        ({"length": 3}, {"found": {"size": "length"}}),
        ({"half": 1.5}, {"found": {"size": lambda thing: 3, "more": lambda thing: OMITTED}}),
        ({"size": 3, "table": 1}, {"derived": "table"}),
        ({"size": 3, "extra": 1}, {"added": "extra"}),
        ({"size": 3, "on": None}, {"options": {"on": None}}),
        ({"size": 3}, {"revision": lambda thing: 0}),
        ({}, {"counts_as": lambda thing: StandIn("Thing", {"size": 3})}),
    ],
)
def test_an_old_file_matches_after_a_refactor(attributes, declaration):
    assert differences(OLD, first_set(old_fingerprint(thing(attributes, **declaration)))) == []


@pytest.mark.parametrize(
    "declaration", [{"options": {"on": None}}, {"derived": "on", "revision": 1}]
)
def test_an_old_file_does_not_match_a_new_option_or_revision(declaration):
    assert first_set(old_fingerprint(thing({"size": 3, "on": "pulse"}, **declaration))) != OLD


def test_a_file_of_the_last_release_is_asked_for_the_second_set():
    one, two = (thing({"size": 3, "extra": n}, added="extra") for n in (1, 2))
    assert changes(old_fingerprint(one), two, examine(two)) == ["Thing.extra changed from 1 to 2"]


def test_keywords_of_a_recipe_can_be_renamed():
    def old(size): ...

    def new(length): ...

    fingerprinted("step", "size")(old)
    fingerprinted("step", "size", found={"size": "length"})(new)
    assert old_fingerprint(functools.partial(old, size=3))["partial.size"] == "3"
    assert old_fingerprint(functools.partial(new, length=3))["partial.size"] == "3"


def test_an_attribute_that_a_built_in_class_has_gained_does_not_count():
    assert old_fingerprint(thing({"size": 3, "_new": 1})) == old_fingerprint(thing({"size": 3}))


def test_the_units_of_a_series_by_train_do_not_count_for_an_old_file():
    plain = pd.Series([4.0, 2.0], [11, 13])
    with_units = plain.copy()
    with_units.attrs["units"] = "uJ"
    old = old_fingerprint({"source": tm.trains(plain)})
    assert old_fingerprint({"source": tm.trains(with_units)}) == old


def test_an_old_file_refuses_a_new_argument_and_a_raised_revision(monkeypatch):
    job = {"reducers": {"mean": tm.MeanStd(ddof=1), "sum": tm.Sum()}}
    stored = old_fingerprint(job) | {"trainmap": "0.1.0"}
    assert changes(stored, job, examine(job)) == []
    monkeypatch.setattr(tm.Sum, "revision", 7, raising=False)
    assert changes(stored, job, examine(job)) == ["Sum.(revision) is new"]
    monkeypatch.setitem(PARAMETERS, "MeanStd", "field by where weights")
    assert changes(stored, job, examine(job)) == ["MeanStd.ddof is new"]
