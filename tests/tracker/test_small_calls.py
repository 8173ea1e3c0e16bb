"""Small calls are joined, which must change nothing but the time that they take."""

import copy
import pickle
import random
import threading

import numpy as np
import pytest
import torch

from rlmetrics import RLTracker
from rlmetrics._tracker import held_calls as batching
from tests.diagnosis.test_cases import disturbed, simulated
from tests.extend.surprise import Surprise
from tests.metrics.test_quiet import NoBlockingCopies
from tests.support.data import without_times
from tests.support.operators import Operators
from tests.support.simulated_device import simulated_device

pytestmark = pytest.mark.filterwarnings("ignore:rlmetrics")
ENVS = ["math", "code", None, 7]


def tensor_call(rng, options):
    """One micro-batch's arguments for the metrics that take tensors, a few of them bad."""
    count, width = rng.randint(1, 4), rng.randint(6, 40)
    shape = (1, width) if options["packed"] else (count, width)
    shape = shape[1:] if options["packed"] and rng.random() < 0.5 else shape
    sampler = -3 * torch.rand(shape)
    trainer = (sampler + 0.1 * torch.randn(shape)).clamp(max=0).requires_grad_()
    is_bad = iter(lambda: rng.random() < 0.04, None)
    shared = {}
    if options["mask"]:
        mask = (torch.rand(shape) < 0.8).to(options["mask"])
        if options["mask"] != torch.bool and next(is_bad):
            mask.view(-1)[rng.randrange(mask.numel())] = 2
        shared["mask"] = mask
    if options["packed"]:
        ends = sorted(rng.randint(0, width) for _ in range(count))
        offsets = (
            [0, *ends]
            if not next(is_bad)
            else rng.choice([[1, *ends], [0, *ends[:-1], 99], [0] + [-3] * count])
        )
        shared["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32)
    if options["filler"]:
        shared["sample_mask"] = [rng.choice((1, 1, 0)) + 2 * next(is_bad) for _ in range(count)]
    shared["by"] = {
        None: None,
        "one": {"env": rng.choice(ENVS)},
        "list": {"env": rng.choices(ENVS, k=count), "level": 3},
        "tensor": {"env": torch.randint(3, (count,))},
    }[options["by"]]
    hints = {}
    if options["hints"]:
        lag = -1 if next(is_bad) else rng.choice((0, 2))
        hints = {
            "policy_lag": lag if options["filler"] else torch.full((count,), lag),
            "prompt_mask": (torch.rand(count, rng.randint(1, 5)) < 0.8).long() + 2 * next(is_bad),
            "token_ids": torch.randint(50, shape),
            "trainer_entropy": 1 + torch.rand(shape),
            "generation_mask": torch.rand(shape) < 0.9,
        }
    advantages = torch.randn(rng.choice((shape, (count,), (count, 1))))
    return [
        (
            "record_logprobs",
            {"trainer_logprobs": trainer, "sampler_logprobs": sampler, **hints, **shared},
        ),
        (
            "record_policy",
            {"logprobs": trainer, "old_logprobs": sampler, "advantages": advantages, **shared},
        ),
        ("record_critic", {"values": trainer, "returns": sampler, **shared}),
        ("record_metric", {"logprobs": sampler, **shared}),
    ]


def number_calls(rng):
    count = rng.choice((1, 1, 2))
    by = rng.choice((None, {"env": rng.choice(ENVS)}, {"env": rng.choices(ENVS, k=count)}))

    def some(*values):
        return rng.choices(values, [20] * (len(values) - 1) + [1], k=count)

    lengths = {"prompt_lengths": some(3, 8, -1), "generation_lengths": some(0, 40, 900, 1.5)}
    groups = rng.choice(({}, {"group_ids": rng.choice(("a", "b", 3))}, {"group_size": 2}))
    rewards = {"rewards": some(0, 1.0, 0.25, np.nan), "parts": {"format": some(1, 0, None)}}
    return [
        (
            "record_tokens",
            {
                **lengths,
                "truncated": some(True, False, 2),
                "by": by,
                "stage": rng.choice(("generated", "trained")),
            },
        ),
        ("record_rewards", {**rewards, **groups, "passed": some(0, 1, 3), "by": by}),
        (
            "record",
            {"name": "a", "values": some(1, 2.5, None), "stats": ("mean", "std", "p50"), "by": by},
        ),
        (
            "record",
            {"name": "b", "values": some(0.5, 3, np.inf)[0], "weight": some(0, 2, 5, -1)[0]},
        ),
    ]


def replay(calls, **settings):
    tracker = RLTracker(prefix="", on_bad_input="warn", metrics=[Surprise()], **settings)
    for method, arguments in calls:
        arguments = copy.deepcopy(
            {k: v.detach() if torch.is_tensor(v) else v for k, v in arguments.items()}
        )
        name = ["surprise"] if method == "record_metric" else []
        getattr(tracker, method)(*name, **arguments)
        for value in [*arguments.values(), *(arguments.get("by") or {}).values()]:
            if torch.is_tensor(value):
                value.fill_(1)
            elif isinstance(value, list):
                value.clear()
    logs, diagnosis = without_times(tracker.step()), tracker.diagnose()
    evidence = tracker._progress.last.evidence
    return (
        logs,
        diagnosis.worst,
        evidence and [column.tolist() for column in evidence.tokens.facts[:8]],
    )


@pytest.mark.parametrize("seed", range(16))
def test_joined_calls_give_what_single_ones_give(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    options = {name: rng.random() < 0.5 for name in ("packed", "filler", "hints")}
    options["mask"] = rng.choice((None, torch.bool, torch.int64, torch.float32))
    options["by"] = rng.choice((None, "one", "list", "tensor"))
    calls = [call for _ in range(24) for call in (*tensor_call(rng, options), *number_calls(rng))]
    monkeypatch.setattr(batching, "_MAX_CALLS", rng.choice((1, 5, 1024)))
    logs, *details = replay(calls)
    monkeypatch.setattr(batching, "shape_if_small", lambda _: None)
    expected, *expected_details = replay(calls)
    assert logs == pytest.approx(expected, rel=1e-5, abs=1e-7)
    assert details == expected_details


FORMS = {
    "lists": lambda x: x.tolist(),
    "nested lists": lambda x: [x.tolist()],
    "arrays": lambda x: x.numpy(),
    "listed tensors": lambda x: [x],
    "listed scalars": lambda x: list(x.numpy()),
    "tensors": lambda x: x,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_an_episode_in_any_container(form, monkeypatch):
    batch, calls = simulated(), []
    for row in range(16):
        tokens = {name: value[row, : 30 + row] for name, value in batch.items()}
        tokens["mask"] = tokens["mask"] * (2 if row == 5 else 1)
        one = torch.tensor([row])
        calls += [
            ("record_logprobs", {name: form(value) for name, value in tokens.items()}),
            ("record_tokens", {"prompt_lengths": form(one), "generation_lengths": form(one - 1)}),
            ("record_rewards", {"rewards": form(one / 10), "group_ids": form(one // 4)}),
            ("record_rewards", {"rewards": form(one.double()), "parts": {"a": form(one / 3)}}),
            ("record", {"name": "x", "values": form(one / 7), "weight": torch.tensor(row)}),
        ]
    logs, *details = replay(calls, pass_threshold=0.1, pass_k=[1])
    monkeypatch.setattr(batching, "shape_if_small", lambda _: None)
    expected, *expected_details = replay(calls, pass_threshold=0.1, pass_k=[1])
    assert logs == pytest.approx(expected, rel=1e-5, abs=1e-7) and details == expected_details
    assert logs["refused_calls"] >= 2


def test_joined_packs_keep_their_first_samples():
    batch, tracker = simulated(32, trainer=disturbed(torch.arange(32) % 4 > 0)), RLTracker()
    for start in range(0, 32, 4):
        pack = {name: value[start : start + 4].flatten() for name, value in batch.items()}
        tracker.record_logprobs(**pack, cu_seqlens=torch.arange(5) * 48)
    tracker.step()
    assert tracker.diagnose().cause == "packing"


def test_a_bad_call_among_joined_ones_is_raised_and_costs_only_itself():
    tracker, row = RLTracker(), torch.full((1, 8), -1.0)
    for mask in (1, 1, 2, 1):
        tracker.record_logprobs(row, row, torch.full((1, 8), mask))
    with pytest.raises(ValueError, match="has shape"):
        tracker.record_logprobs(row, row[:, :4], torch.ones(1, 8).long())
    with pytest.raises(ValueError, match="`mask` held values"):
        tracker.step()
    assert tracker.step()["train/compared_tokens"] == 24


@pytest.mark.parametrize("packed", [False, True])
def test_joining_never_waits_and_takes_few_operator_calls(packed):
    tracker, rng = RLTracker(), random.Random(0)
    options = {"packed": packed, "filler": True, "hints": True, "mask": torch.int64, "by": "list"}
    calls = [tensor_call(rng, options)[0][1] for _ in range(256)]
    calls = [{k: v.to("meta") if torch.is_tensor(v) else v for k, v in c.items()} for c in calls]
    calls = [call for call in calls if call["mask"].ndim == 2]
    with NoBlockingCopies(), Operators() as operators:
        for call in calls:
            tracker.record_logprobs(**call)
        tracker._training.flush()
    assert operators.calls < 60 * len(calls)  # views count here; a call on its own takes over 400
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        tracker.step()


def test_a_users_metric_is_joined_too():
    def launches(calls):
        tracker = RLTracker(metrics=[Surprise()])
        with simulated_device() as device:
            logprobs = device.put(-torch.rand(2, 9))
            device.restart()
            for _ in range(calls):
                tracker.record_metric("surprise", logprobs, by={"env": ["a", "b"]})
            tracker.step()
            return device.launches

    assert launches(64) / 64 < launches(1) / 4


def test_held_calls_are_bounded_and_reach_copies_and_snapshots():
    tracker, row = RLTracker(), torch.full((1, 4096), -1.0)
    for _ in range(300):
        tracker.record_logprobs(row, row)
        tracker.record("x", 1, stats=("count",))
    batches = tracker._training._held._backlogs.values()
    assert 0 < max(batch.samples * batch.width for batch in batches) <= 1 << 19
    merger = RLTracker()
    for other in (copy.deepcopy(tracker), pickle.loads(pickle.dumps(tracker)), merger):
        if other is merger:
            merger.merge(tracker.drain())
        logs = other.step()
        assert (logs["train/compared_tokens"], logs["train/x_count"]) == (300 * 4096, 300)


def test_no_call_is_lost_between_threads_and_steps():
    tracker = RLTracker()

    def episodes():
        for _ in range(3000):
            tracker.record_tokens(prompt_lengths=[1], generation_lengths=[2])

    threads, samples = [threading.Thread(target=episodes) for _ in range(3)], 0
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        samples += tracker.step().get("train/num_samples", 0)
    assert samples + tracker.step().get("train/num_samples", 0) == 9000
