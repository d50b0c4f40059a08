"""Fingerprints stay those of release 5be12cd, and every attribute is accounted for."""

import contextlib
import functools
import gc
import importlib.metadata
import json
from types import FunctionType, ModuleType

import fingerprint_jobs
import numpy as np
import pytest
from release import cpu

import trainmap as tm
from trainmap.functors.fingerprint.entries import differences, fingerprint, first_set
from trainmap.functors.fingerprint.objects import declared_attributes
from trainmap.functors.runtime.declared import OMITTED, StandIn, declaration_of, declare


def fingerprinted(*entries, **options):
    return lambda owner: declare(owner, *entries, **options) or owner


RECORDED = json.loads(fingerprint_jobs.RECORDED.read_text())
RECORDED_PYFAI = "2026.9.0"
WITH_PYFAI = ("Rings", "Azimuthal", "Azimuthal, as a recipe", "integrate")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("jobs")):
        yield fingerprint_jobs.jobs()


@pytest.mark.parametrize("name", RECORDED)
def test_entries_are_those_of_the_release(jobs, name):
    if name in WITH_PYFAI and importlib.metadata.version("pyFAI") != RECORDED_PYFAI:
        pytest.skip(f"its entries hold objects and tables of pyFAI {RECORDED_PYFAI}")
    if name in ("Azimuthal", "integrate"):
        cpu.skip_with_avx512()
    entries = fingerprint_jobs.portable(first_set(fingerprint(jobs[name])))
    changes = differences(RECORDED[name], entries, most=20)
    assert not changes, "Stored work no longer matches:\n  " + "\n  ".join(changes)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_ordinary_jobs_draw_no_warning(jobs):
    assert fingerprint(jobs, warn_for="cache")


def test_every_job_is_recorded(jobs):
    assert jobs.keys() == RECORDED.keys()


def held_by(root):
    """The objects that a job holds, without going into classes, functions or other libraries."""
    todo, seen = [root], {}
    while todo:
        value = todo.pop()
        if id(value) not in seen and not isinstance(value, type | FunctionType | ModuleType):
            seen[id(value)] = value
            if type(value).__module__.partition(".")[0] in ("trainmap", "builtins", "functools"):
                todo += gc.get_referents(value)
    return seen.values()


def undeclared(value):
    owner = value.func if isinstance(value, functools.partial) else type(value)
    if declaration_of(owner) is None:
        return set()
    names = set(declared_attributes(value).undeclared)
    if hasattr(owner, "__fingerprint__"):
        methods = [vars(base).get("__fingerprint__") for base in owner.__mro__]
        names -= {name for method in methods if method for name in method.__code__.co_names}
    return {
        f"{owner.__qualname__}.{name}"
        for name in names
        if not isinstance(getattr(owner, name, None), functools.cached_property)
    }


def test_every_attribute_of_a_declared_class_is_declared(jobs):
    bound = [job._bind() for job in jobs.values() if isinstance(job, tm.Functor)]
    names = sorted(set().union(*map(undeclared, held_by([jobs, bound]))))
    assert not names, f"List these in @fingerprinted, as options=, added= or derived=: {names}"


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
    assert differences(OLD, fingerprint(thing(attributes, **declaration))) == []


@pytest.mark.parametrize(
    "declaration", [{"options": {"on": None}}, {"derived": "on", "revision": 1}]
)
def test_an_old_file_does_not_match_a_new_option_or_revision(declaration):
    assert differences(OLD, fingerprint(thing({"size": 3, "on": "pulse"}, **declaration)))


@pytest.mark.parametrize("declaration", [{"added": "extra"}, {}])
def test_a_new_file_is_asked_for_the_second_set(declaration):
    one, two = (fingerprint(thing({"size": 3, "extra": n}, **declaration)) for n in (1, 2))
    assert differences(one, two) == ["Thing.extra changed from 1 to 2"]
    assert differences(fingerprint(thing({"size": 3})), two) == ["Thing.extra is new"]


def test_keywords_of_a_recipe_can_be_renamed():
    def old(size): ...

    def new(length): ...

    fingerprinted("step", "size")(old)
    fingerprinted("step", "size", found={"size": "length"})(new)
    assert fingerprint(functools.partial(old, size=3))["partial.size"] == "3"
    assert fingerprint(functools.partial(new, length=3))["partial.size"] == "3"


@fingerprinted("Scale", added="factor")
class Scale(tm.Step):
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, data):
        return data * self.factor


def test_caches_and_checkpoints_honour_the_second_set(tmp_path):
    def total(source, **options):
        return int(tm.reduce({"s": tm.Sum()}, source, backend="serial", **options)["s"]["sum"])

    twice, thrice = (tm.trains(np.arange(4)).apply_frames(Scale(factor)) for factor in (2, 3))
    assert [total(source.cache(tmp_path / "cache")) for source in (twice, thrice)] == [12, 18]
    total(twice, checkpoint=tmp_path / "job.ckpt")
    with pytest.raises(tm.CheckpointError, match=r"Scale\.factor changed from 2 to 3"):
        total(thrice, checkpoint=tmp_path / "job.ckpt")


def test_the_release_number_is_not_compared():
    assert differences({"trainmap": "0.1", "seed": "0"}, {"trainmap": "0.2", "seed": "0"}) == []
