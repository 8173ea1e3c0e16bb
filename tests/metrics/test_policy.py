import math

import numpy as np
import pytest
import torch

from rlmetrics import PolicyStats, RLTracker
from tests.support.data import arguments, assert_same, computed, numbers, rollout, take


@pytest.mark.parametrize("form", ["per sample", "column", "per token"])
def test_every_key_matches_its_definition(form):
    inputs = arguments("policy", rollout())
    column = inputs["advantages"][:, None]
    per_token = inputs | {"advantages": column.expand(-1, 40)}
    given = {name: v.double().numpy()[inputs["mask"].numpy()] for name, v in per_token.items()}
    x, y = given["logprobs"] - given["old_logprobs"], given["ref_logprobs"] - given["logprobs"]
    ratio, advantage = np.exp(x), given["advantages"]
    low, high = (ratio < 0.9) & (advantage < 0), (ratio > 1.28) & (advantage > 0)
    expected = {
        "probs_ratio": ratio.mean(),
        "probs_ratio_min": ratio.min(),
        "probs_ratio_max": ratio.max(),
        "ppo_kl": (np.expm1(x) - x).mean(),
        "clip_fraction": (low | high).mean(),
        "clip_fraction_low": low.mean(),
        "clip_fraction_high": high.mean(),
        "ref_kl": (np.expm1(y) - y).mean(),
        "entropy": given["entropy"].mean(),
        **{f"advantage_{s}": getattr(advantage, s)() for s in ("mean", "std", "min", "max")},
    }
    forms = {
        "per sample": inputs,
        "column": inputs | {"advantages": column},
        "per token": per_token,
    }
    assert_same(computed(PolicyStats(0.1, 0.28), **forms[form]), expected, rel=1e-5)


def test_keys_appear_with_their_inputs():
    assert computed(PolicyStats(), entropy=[[1.0, 3.0]]) == {"entropy": 2}
    assert computed(PolicyStats(), logprobs=[-1.0], ref_logprobs=[-1.0]) == {"ref_kl": 0}
    assert computed(PolicyStats(), advantages=[1.0, 3.0])["advantage_std"] == 1
    assert "clip_fraction" not in computed(PolicyStats(), logprobs=[-1.0], old_logprobs=[-2.0])
    flat = computed(PolicyStats(), advantages=[1.0, 3.0, 9.0], mask=[1, 1, 0])
    assert flat["advantage_mean"] == 2


def test_invalid_values_are_left_out_and_counted():
    with pytest.warns(UserWarning, match="invalid_policy_tokens"):
        found = computed(
            PolicyStats(),
            logprobs=[[-1.0, -math.inf, -1.0]],
            old_logprobs=[[-1.0, -1.0, -1.0]],
            advantages=[[2.0, 2.0, math.nan]],
        )
    assert (found["invalid_policy_tokens"], found["probs_ratio"]) == (2, 1)
    assert found["advantage_mean"] == 2


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "nothing to record"),
        ({"old_logprobs": torch.zeros(2, 3)}, "need `logprobs`"),
        ({"entropy": torch.zeros(2, 3), "advantages": torch.zeros(3)}, r"\[3\].*\[2, 3\]"),
    ],
)
def test_bad_calls(inputs, message):
    with pytest.raises(ValueError, match=message):
        PolicyStats().update(**inputs)


def test_a_batch_of_several_blocks():
    batch, by_rows = rollout(rows=40, length=5000), PolicyStats()
    for rows in torch.arange(40).split(10):
        by_rows.update(**arguments("policy", take(batch, rows)))
    assert_same(computed(PolicyStats(), **arguments("policy", batch)), numbers(by_rows.compute()))


def test_the_entropy_comes_from_the_trainers_unless_the_policy_has_one():
    tracker, logprobs = RLTracker(prefix=""), -torch.rand(2, 2)
    given = {"trainer_entropy": [[1.0, math.nan], [2.0, 6.0]], "by": {"env": ["a", "b"]}}
    tracker.record_logprobs(logprobs, logprobs, **given)
    assert tracker.step().items() >= {"entropy": 3, "by_env/b/entropy": 4}.items()
    tracker.record_logprobs(logprobs, logprobs, **given)
    tracker.record_policy(entropy=[[0.5]])
    assert tracker.step()["entropy"] == 0.5


@pytest.mark.parametrize("packed", [False, True])
def test_gspo_clips_whole_samples(packed):
    gaps = torch.tensor([[0.4, -0.4, 0.4, -0.4], [0.4, -0.4, 0.01, 0], [0.4, -0.4, 0, -0.01]])
    given = {"logprobs": gaps - 1, "old_logprobs": -torch.ones(3, 4)}
    if packed:
        given = {name: x.flatten() for name, x in given.items()} | {"cu_seqlens": [0, 4, 8, 12]}
    found = computed(PolicyStats(3e-4, 4e-4, clip_level="sequence"), **given, advantages=[1.0] * 3)
    assert (found["clip_fraction_high"], found["clip_fraction_low"]) == (1 / 3, 0)
    assert (
        computed(PolicyStats(3e-4, 4e-4), **given, advantages=[1.0] * 3)["clip_fraction"] == 5 / 12
    )
