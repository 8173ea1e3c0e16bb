"""The slices that a generation mask's turns give."""

import torch

from rlmetrics import RLTracker


def test_a_sample_without_tokens_has_no_lag_in_a_turn():
    tracker, logprobs = RLTracker(prefix=""), -torch.rand(2, 3)
    mask = torch.tensor([[0, 0, 0], [1, 0, 1]])
    tracker.record_logprobs(logprobs, logprobs, mask, generation_mask=mask, policy_lag=[9, 1])
    assert tracker.step()["by_turn/0/policy_lag_mean"] == 1
