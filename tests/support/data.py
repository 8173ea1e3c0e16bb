"""Seeded rollouts, and ways to feed them to every metric."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rlmetrics

DATA = Path(__file__).parents[1] / "data"
GROUP = 4


class Clock:
    """A clock that moves only when told to."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds


def real_rollout(name):
    rollout = load_file(DATA / "rollouts" / f"{name}.safetensors")
    rollout["mask"] = rollout.pop("generation_mask").bool()
    return rollout


def rollout(seed=0, rows=24, length=40):
    """Every input of every family. What lies under the padding is NaN."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float32)

    def lengths(low, high):
        return torch.randint(low, high + 1, (rows, 1), generator=generator)

    mask = torch.arange(length) < lengths(1, length)
    mask[:1] = True
    sampler = -(normal(rows, length) * 1.5).square() - 0.01
    logits = normal(rows, length, 11)

    def near(values, scale):
        moved = (values + scale * normal(rows, length)).clamp(max=0)
        return moved.masked_fill(~mask, torch.nan)

    return {
        "prompt_mask": torch.arange(9) >= lengths(0, 6),
        "generation_mask": mask,
        "env_lengths": lengths(0, 3)[:, 0],
        "truncated": mask[:, -1],
        "trainer_logprobs": near(sampler, 0.05),
        "sampler_logprobs": near(sampler, 0),
        "policy_lag": lengths(0, 2)[:, 0],
        "trainer_logits": logits + 0.1 * normal(rows, length, 11),
        "sampler_logits": logits,
        "logprobs": near(sampler, 0.3),
        "ref_logprobs": near(sampler, 0.1),
        "entropy": -near(sampler, 0.1),
        "advantages": normal(rows),
        "rewards": normal(rows).round(),
    }


def take(batch, rows):
    return {name: values[rows] for name, values in batch.items()}


def arguments(family, batch):
    """The keyword arguments of one family's `update`."""
    names = {
        "tokens": ("prompt_mask", "generation_mask", "env_lengths", "truncated"),
        "js": ("trainer_logprobs", "sampler_logprobs"),
        "logprobs": ("trainer_logprobs", "sampler_logprobs", "prompt_mask", "policy_lag"),
        "logits": ("trainer_logits", "sampler_logits"),
        "policy": ("logprobs", "ref_logprobs", "entropy", "advantages"),
        "rewards": ("rewards",),
    }[family]
    chosen = {name: batch[name] for name in (*names, "sample_mask") if name in batch}
    if family == "rewards":
        return chosen | {"group_size": GROUP}
    if family == "policy":
        chosen["old_logprobs"] = batch["trainer_logprobs"]
    return chosen if family == "tokens" else chosen | {"mask": batch["generation_mask"]}


METRICS = {
    "tokens": rlmetrics.TokenCounts,
    "js": rlmetrics.JSDivergence,
    "logprobs": rlmetrics.LogprobMismatch,
    "logits": rlmetrics.LogitDivergence,
    "policy": rlmetrics.PolicyStats,
    "rewards": rlmetrics.RewardStats,
}
FAMILIES = [family for family in METRICS if family != "js"]


def record(tracker, batch, families=FAMILIES):
    for family in families:
        getattr(tracker, f"record_{family}")(**arguments(family, batch))


def numbers(result):
    """A `compute()` result as a dict of Python numbers."""
    result = result if isinstance(result, dict) else {"value": result}
    return {key: value.item() for key, value in result.items()}


def computed(metric, *args, **kwargs):
    metric.update(*args, **kwargs)
    return numbers(metric.compute())


def assert_same(actual, expected, rel=1e-6):
    """Counts match exactly, and the rest to a relative bound with no absolute slack."""
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        wanted = value if isinstance(value, int) else pytest.approx(value, rel=rel, abs=0)
        assert actual[key] == wanted, key


def without_times(logs):
    timed = ("time", "throughput", "per_sec", "imbalance", "slowest", "memory")
    return {key: value for key, value in logs.items() if not any(word in key for word in timed)}
