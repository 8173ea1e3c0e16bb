"""Every call that release 0.1.0 accepted still means the same."""

import dataclasses
import functools
import importlib

import pytest

import rlmetrics
from tests.released.interface import breaks, flags, parameters
from tests.released.programs import make_metric, read_json

INTERFACE = read_json("interface")
NAMES = [(module, name) for module, names in INTERFACE["modules"].items() for name in names]


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_names_and_signatures(module, name):
    if module.endswith("trl"):
        pytest.importorskip("trl")
    released, module = INTERFACE["modules"][module][name], importlib.import_module(module)
    assert name.partition(".")[0] in module.__all__
    found = functools.reduce(getattr, name.split("."), module)
    if released is None:
        assert not callable(found)
    else:
        assert breaks(released, parameters(found)) == []


@pytest.mark.parametrize("case", INTERFACE["attributes"])
def test_attributes(case):
    instance = rlmetrics.RLTracker() if case == "RLTracker" else make_metric(case)
    released = INTERFACE["attributes"][case]
    assert {name: repr(getattr(instance, name)) for name in released} == released


def test_the_fields_of_a_diagnosis():
    released = INTERFACE["diagnosis_fields"]
    names = [field.name for field in dataclasses.fields(rlmetrics.Diagnosis)]
    assert names[: len(released)] == released


@pytest.mark.parametrize("example", INTERFACE["flags"])
def test_the_flags_of_the_examples(example):
    if package := {"grpo_hf.py": "transformers", "grpo_trl.py": "trl"}.get(example):
        pytest.importorskip(package)
    current = flags(example)
    assert [flag for flag, entry in current.items() if entry["required"]] == []
    for flag, released in INTERFACE["flags"][example].items():
        assert current[flag]["default"] == released["default"], flag
        assert set(current[flag]["choices"]) >= set(released["choices"]), flag


@pytest.mark.parametrize(
    ("later", "is_compatible"),
    [
        (lambda a, b=1, new=0, *, newer=0, c=2, **rest: None, True),
        (lambda a, new=0, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
        (lambda a, b=1, *, c=3: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
    ids=["added", "moved", "required", "default", "kind", "removed"],
)
def test_the_comparison_allows_only_additions(later, is_compatible):
    released = parameters(lambda a, b=1, *, c=2: None)
    assert (breaks(released, parameters(later)) == []) == is_compatible
