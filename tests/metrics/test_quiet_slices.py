"""Slices, groups, turns and own values are recorded without waiting for the device."""

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import rlmetrics
from tests.metrics.test_quiet import NoBlockingCopies
from tests.support import dashboard
from tests.support.dashboard import FORMS, PASS_K, as_logs, calls, differences, expected, make_step

pytestmark = pytest.mark.filterwarnings("ignore:rlmetrics")
NAMES = ("tokens", "rewards", "logprobs", "policy", "critic", "wide", "latency", "loss")


def meta(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="meta")


def record_quietly(found):
    """Record the calls in a tracker and in the standalone metrics. Return the tracker."""
    tracker, metrics = rlmetrics.RLTracker(), dashboard.standalone_metrics()
    with NoBlockingCopies():
        for method, name, arguments in found:
            dashboard.record(tracker, method, name, arguments)
            metrics[name or method].update(**arguments)
    return tracker


def assert_still_on_the_device(tracker):
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        tracker.step()  # the first to read, and a meta tensor has nothing to give


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", NAMES)
def test_seeded_batches(family, form):
    found = [
        (method, name, tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments))
        for batch in make_step(1, batches=3) + make_step(2, batches=1)
        for method, name, arguments in calls(batch, form)
        if (name or method) == family
    ]
    assert_still_on_the_device(record_quietly(found))


LABELS = {
    "int64 tensor": meta(4, dtype=torch.int64),
    "int32 tensor": meta(4, dtype=torch.int32),
    "one label in a tensor": meta(dtype=torch.int64),
    "host tensor": torch.tensor([1, 1, 2, 3]),
    "strings": ["a", "b", None, "a"],
    "array of strings": np.array(["a", "b", "b", "a"]),
    "one string": "a",
}


@pytest.mark.parametrize("labels", LABELS)
def test_every_kind_of_label_in_every_family(labels):
    rows, mask, flags = meta(4, 6), meta(4, 6, dtype=torch.bool), meta(4, dtype=torch.bool)
    common = {"by": {"env": LABELS[labels], "level": meta(4).long()}, "sample_mask": flags}
    counts = {"prompt_lengths": meta(4).long(), "generation_mask": mask}
    rewards = {"rewards": meta(4), "parts": {"a": meta(4), "b": [1, None, 0, 1]}, "passed": flags}
    sides = {"trainer_logprobs": rows, "sampler_logprobs": rows, "mask": mask}
    found = [
        ("tokens", None, counts),
        ("tokens", None, counts | {"stage": "trained"}),
        ("rewards", None, rewards | {"group_size": 2}),
        ("rewards", None, rewards | {"group_ids": LABELS[labels]}),
        ("logprobs", None, sides | {"generation_mask": mask, "policy_lag": rows.long()}),
        ("logprobs", None, sides | {"policy_lag": [1, None, 0, 2]}),
        ("policy", None, {"entropy": rows, "mask": mask}),
        ("critic", None, {"values": rows, "returns": rows, "mask": mask}),
        ("own", "wide", {"values": rows, "mask": mask}),
        ("own", "latency", {"values": meta(4)}),
    ]
    tracker = record_quietly([(method, name, given | common) for method, name, given in found])
    with NoBlockingCopies():
        tracker.record_logits(meta(4, 6, 3), meta(4, 6, 3), mask, **common)
    assert_still_on_the_device(tracker)


IDS = meta(4, dtype=torch.int64)
HOST = [0.0, 1.0, 1.0, 0.5]
MIXED = {
    "ids": ("rewards", None, {"rewards": HOST, "group_ids": IDS}),
    "ids beside a tensor": ("rewards", None, {"rewards": torch.tensor(HOST), "group_ids": IDS}),
    "labels": ("rewards", None, {"rewards": HOST, "group_size": 2, "by": {"level": IDS}}),
    "parts": ("rewards", None, {"rewards": HOST, "parts": {"format": meta(4)}}),
    "passed": ("rewards", None, {"rewards": HOST, "group_size": 2, "passed": IDS.bool()}),
    "own labels": ("own", "latency", {"values": HOST, "by": {"level": IDS}}),
    "weight": ("own", "loss", {"values": 0.5, "weight": meta().long()}),
    "value": ("own", "loss", {"values": meta(), "weight": 3}),
    "token labels": (
        "tokens",
        None,
        {"prompt_lengths": [1] * 4, "generation_lengths": [2] * 4, "by": {"level": IDS}},
    ),
}


@pytest.mark.parametrize("on_the_device", MIXED)
def test_host_values_beside_one_argument_on_the_device(on_the_device):
    tracker = record_quietly([MIXED[on_the_device]] * 2)
    assert_still_on_the_device(tracker)


def overwrite(arguments):
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            leaf[...] = 1
    for given in (*arguments.values(), *arguments["by"].values()):
        if isinstance(given, list):
            given.clear()


@pytest.mark.parametrize("form", FORMS)
def test_the_caller_may_overwrite_its_inputs(form):
    step, metrics = make_step(1), dashboard.standalone_metrics()
    tracker = rlmetrics.RLTracker(prefix="", pass_k=PASS_K, pass_threshold=dashboard.PASS_THRESHOLD)
    for batch in step:
        for index in range(len(calls(batch, form))):
            method, name, arguments = calls(batch, form)[index]  # calls share their tensors
            dashboard.record(tracker, method, name, arguments)
            metrics[name or method].update(**arguments)
            overwrite(arguments)
    wanted = as_logs(expected(step))
    values = as_logs({name: metric.compute() for name, metric in metrics.items()})
    assert differences(tracker.step(), wanted) == {}
    assert differences({key: value.item() for key, value in values.items()}, wanted) == {}
