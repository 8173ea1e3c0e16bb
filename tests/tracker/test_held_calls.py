"""Small calls that are held back count like any other, and take little memory."""

import torch

from rlmetrics import RLTracker


def test_held_calls_count_under_autocast():
    tracker, logprobs = RLTracker(prefix=""), -torch.rand(2, 8).bfloat16()
    with torch.autocast("cpu", torch.float16):
        for _ in range(5):
            tracker.record_logprobs(logprobs, logprobs)
            tracker.record_policy(entropy=-logprobs)
            tracker.record("x", logprobs, stats=["count"])
        logs = tracker.step()
    assert (logs["compared_tokens"], logs["x_count"]) == (80, 80) and "refused_calls" not in logs


def test_a_missing_value_with_a_weight_is_no_refusal():
    tracker = RLTracker(prefix="")
    for _ in range(3):
        tracker.record("kl", None, weight=2)
    tracker.record("kl", 0.5, weight=1)
    logs = tracker.step()
    assert logs["kl"] == 0.5 and "refused_calls" not in logs


def test_held_calls_stay_small_beside_a_long_prompt():
    tracker, logprobs = RLTracker(prefix=""), -torch.rand(1, 4)
    prompt, largest = torch.ones(1, 32_768, dtype=torch.bool), 0
    for _ in range(300):
        tracker.record_logprobs(logprobs, logprobs, prompt_mask=prompt)
        batches = tracker._training._held._backlogs.values()
        largest = max(largest, sum(len(batch.calls) for batch in batches))
    assert largest * prompt.numel() <= 2**19 and tracker.step()["compared_tokens"] == 1200
