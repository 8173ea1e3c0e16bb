"""A GPU's code paths on a simulated device: their results, and their launches, waits and bytes."""

import pytest
import torch

from rlmetrics import RLTracker
from rlmetrics.functional import logit_divergence
from tests.diagnosis.test_top_tokens import rollout
from tests.support.simulated_device import simulated_device

pytestmark = pytest.mark.filterwarnings("ignore:rlmetrics")


def own_value(n):
    return "record", {"name": "x", "values": torch.rand(())}


def weighted(n):
    return "record", {"name": "x", "values": torch.rand(()), "weight": torch.randint(9, ())}


def tokens(n):
    masks = (torch.arange(size) < torch.randint(1, size, (8, 1)) for size in (32, 64))
    return "record_tokens", dict(
        zip(("prompt_mask", "generation_mask"), map(torch.Tensor.long, masks), strict=True)
    )


def lengths(n):
    given = {name: torch.randint(9, (4,)) for name in ("prompt_lengths", "generation_lengths")}
    flags = {"truncated": torch.rand(4) < 0.5, "sample_mask": torch.rand(4) < 0.8}
    return "record_tokens", given | flags | {"by": {"env": torch.randint(3, (4,))}}


def rewards(n):
    given = {
        "rewards": torch.rand(8).round(),
        "group_ids": [n // 2] * 8,
        "by": {"env": "ab"[n % 2]},
    }
    return "record_rewards", given | {"parts": {name: torch.rand(8) for name in "abc"}}


def adjacent_groups(n):
    given = {"rewards": torch.rand(8, 1).bfloat16(), "passed": torch.rand(8) < 0.5}
    return "record_rewards", given | {"group_size": 4, "by": {"env": list("aaaabbbb")}}


def top_tokens(n):
    return "record_logprobs", rollout(2, 8, seed=n)


def packed(n):
    batch = {name: x.flatten(0, 1) for name, x in rollout(2, 8, seed=n).items()}
    return "record_logprobs", batch | {"cu_seqlens": [0, 5, 14], "by": {"env": ["a", "b"]}}


def run(calls, device=None, **settings):
    """Return the step's values without its times, and the waits before `step()`."""
    tracker = RLTracker(**settings)
    if device:
        calls = device.put(calls)
        device.restart()
    for method, arguments in calls:
        getattr(tracker, method)(**arguments)
    waits = device and device.waits
    timed = ("time", "throughput", "per_sec", "mfu")
    return {k: x for k, x in tracker.step().items() if not any(t in k for t in timed)}, waits


@pytest.mark.parametrize(
    "make,launches",
    [
        (own_value, 4),
        (weighted, 5),
        (tokens, 15),
        (lengths, 15),
        (rewards, 15),
        (adjacent_groups, 15),
    ],
)
@pytest.mark.parametrize("count", [64, 640])
def test_small_calls_are_joined_and_give_the_cpus_values(make, launches, count):
    torch.manual_seed(0)
    calls = [make(n) for n in range(count)]
    expected, _ = run(calls)
    with simulated_device() as device:
        found, waits = run(calls, device)
        assert found == pytest.approx(expected, rel=1e-12)
        assert device.launches <= launches * count and waits == 0 and device.waits <= 6


def test_a_mean_agrees_with_float64_and_the_caller_may_overwrite_its_tensor():
    values = torch.rand(20)
    with simulated_device() as device:
        tracker, buffer = RLTracker(), device.put(torch.zeros(()))
        for value in device.put(values):
            tracker.record("x", buffer.copy_(value))
        assert tracker.step()["train/x"] == pytest.approx(values.double().mean().item(), rel=1e-14)


@pytest.mark.parametrize(
    "make,name", [(tokens, "generation_mask"), (lengths, "prompt_lengths"), (weighted, "weight")]
)
@pytest.mark.parametrize("bad", [0, 3])
def test_a_bad_call_among_joined_ones_costs_only_itself(make, name, bad):
    torch.manual_seed(0)
    calls = [make(n) for n in range(6)]
    expected, _ = run(calls[:bad] + calls[bad + 1 :])
    calls[bad][1][name][...] = -2
    with simulated_device() as device, pytest.warns(UserWarning, match=name):
        found, _ = run(calls, device, on_bad_input="warn")
    assert found == pytest.approx(expected | {"train/refused_calls": 1})


@pytest.mark.parametrize("make", [top_tokens, packed])
def test_the_likeliest_tokens_give_the_cpus_values_without_a_wait(make):
    calls = [make(n) for n in range(3)]
    expected, _ = run(calls)
    with simulated_device() as device:
        found, waits = run(calls, device)
    assert found == pytest.approx(expected, rel=1e-5) and waits == 0


def test_a_large_batch_takes_little_memory_and_no_more_when_it_grows():
    peaks = []
    for rows in (128, 256):
        sampler = -3 * torch.rand(rows, 8192)
        batch = {"trainer_logprobs": 1.01 * sampler, "sampler_logprobs": sampler}
        batch |= {"mask": sampler < -0.1, "token_ids": torch.randint(9999, sampler.shape)}
        with simulated_device() as device:
            run([("record_logprobs", batch | {"trainer_entropy": 1 - sampler})], device)
            peaks.append(device.peak / 2**20)
            assert device.waits <= 6 and device.launches <= 400 * rows / 128
    assert peaks[0] <= 80 and peaks[1] < 2 * peaks[0]


def evidence(tracker):
    """What the diagnosis keeps, without the tags that tell calls apart."""
    totals = tracker._progress.last.evidence.totals
    kept = {name: totals[name][1:].tolist() for name in ("worst_tokens", "excerpts")}
    return kept | {name: totals[name].tolist() for name in ("token_sample", "js_histogram")}


@pytest.mark.parametrize("rows,length", [(1, 1), (3, 40), (5, 700), (200, 300), (2, 300_000)])
@pytest.mark.parametrize("form", ["padded", "turns", "packed"])
def test_the_device_keeps_the_same_evidence_as_the_host(rows, length, form):
    torch.manual_seed(rows)
    sampler = -3 * torch.rand(rows, length)
    mask = torch.arange(length) < torch.randint(length // 2 + 1, length + 1, (rows, 1))
    mask &= (torch.rand(rows, length) < 0.9) | (form == "padded") | (length == 1)
    batch = {"trainer_logprobs": sampler - torch.rand(rows, length) ** 9, "mask": mask}
    batch |= {"sampler_logprobs": sampler.bfloat16(), "trainer_entropy": 1 - sampler}
    batch["token_ids"] = torch.randint(3, (rows, length))
    if form == "packed":
        batch = {name: x.flatten() for name, x in batch.items()}
        batch["cu_seqlens"] = torch.arange(rows + 1) * length
    on_host, on_device = RLTracker(), RLTracker()
    on_host.record_logprobs(**batch)
    copies = on_host.step()["train/duplicate_sample_fraction"]
    with simulated_device() as device:
        on_device.record_logprobs(**device.put(batch))
        assert on_device.step()["train/duplicate_sample_fraction"] == copies
    found, expected = evidence(on_device), evidence(on_host)
    assert found.pop("js_histogram") == pytest.approx(expected.pop("js_histogram"), abs=2)
    assert found == expected


def costs(calls=2, length=256, slices=2, groups=2):
    torch.manual_seed(0)
    sampler, by = -torch.rand(40, length), {"env": torch.arange(40) % slices}
    logprobs = {"trainer_logprobs": 1.01 * sampler, "sampler_logprobs": sampler, "by": by}
    scores = {"rewards": torch.rand(40), "group_ids": torch.arange(40) % groups, "by": by}
    with simulated_device() as device:
        run([("record_logprobs", logprobs), ("record_rewards", scores)] * calls, device)
        assert device.waits == 1
        return device.launches, device.peak


@pytest.mark.parametrize(
    "what,size,more_launches,more_bytes",
    [("calls", 4, 2, 10), ("length", 256, 1, 10), ("slices", 2, 1, 1), ("groups", 2, 1, 1)],
)
def test_costs_grow_no_faster_than_the_job(what, size, more_launches, more_bytes):
    (launches, peak), tenfold = costs(**{what: size}), costs(**{what: 10 * size})
    assert tenfold[0] <= more_launches * launches and tenfold[1] <= more_bytes * peak


def test_a_large_vocabulary_takes_one_launch_a_token():
    logits = torch.randn(2, 64, 151_936)
    with simulated_device() as device:
        sides = device.put(logits).unbind()
        device.restart()
        found = logit_divergence(*sides).kl
        assert device.launches <= 64 and device.waits == 0
        found = found[:4].cpu()
    trainer, sampler = logits[:, :4].double().log_softmax(-1)
    expected = (sampler.exp() * (sampler - trainer)).sum(-1)
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=0)
