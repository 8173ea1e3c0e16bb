"""The rewards' standard errors, against their definitions."""

import math

import numpy as np
import pytest
import torch

from rlmetrics import RewardStats, RLTracker
from tests.support.data import computed


@pytest.mark.parametrize("seed", range(6))
def test_standard_errors_over_groups_in_any_cut(seed):
    random, tracker = np.random.default_rng(seed), RLTracker(prefix="")
    ids, passed = random.integers(12, size=90), random.random(90) < 0.4
    rewards = 1e6 * (seed % 2) + random.normal(size=90) + ids / 4
    labels = [int(group) if group else None for group in ids]  # group 0 stands for none
    for cut in np.split(np.arange(90), [7, 50]):
        tracker.record_rewards(rewards[cut], group_ids=[labels[i] for i in cut], passed=passed[cut])
    logs = tracker.step()
    groups = [ids == group for group in np.unique(ids) if group]
    sums = [(rewards[g] - rewards.mean()).sum() for g in groups]
    sums += list(rewards[ids == 0] - rewards.mean())
    stderr = math.sqrt(len(sums) / (len(sums) - 1) * np.square(sums).sum()) / 90
    assert logs["reward_stderr"] == pytest.approx(stderr, rel=1e-8)
    sizes = [(g.sum(), (~passed[g]).sum()) for g in groups if g.sum() >= 4]
    chances = [1 - math.comb(fails, 4) / math.comb(size, 4) for size, fails in sizes]
    wanted = np.std(chances, ddof=1) / math.sqrt(len(chances))
    assert logs["pass_at_4_stderr"] == pytest.approx(wanted, rel=1e-9)


def test_standard_errors_of_plain_cases():
    rewards = torch.tensor([0.0, 1.0, 1.0, 1.0])
    assert computed(RewardStats(), rewards)["reward_stderr"] == pytest.approx(0.25)
    paired = computed(RewardStats(), rewards[:, None], group_size=2, parts={"a": rewards[:, None]})
    assert (paired["reward_stderr"], paired["pass_at_1_stderr"]) == pytest.approx((0.25, 0.25))
    assert computed(RewardStats(), [0.1] * 9, group_size=3)["reward_stderr"] == 0
    assert not any("stderr" in key for key in computed(RewardStats(), rewards, group_size=4))
