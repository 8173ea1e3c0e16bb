"""A large batch is recorded in pieces, which must not change any key. This needs no verl."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlmetrics import RLTracker
from rlmetrics.callbacks.verl import _pieces, compute_metrics
from rlmetrics.callbacks.verl._rollout import from_data_proto
from rlmetrics.callbacks.verl._step import record_rollout

pytestmark = pytest.mark.filterwarnings("ignore:rlmetrics")
ROWS, WIDTH = 24, 700


def batch(seed):
    torch.manual_seed(seed)
    lengths = torch.randint(WIDTH, (ROWS, 1))
    lengths[3], lengths[5] = 0, WIDTH
    attended = torch.arange(WIDTH) < lengths
    generated = attended & (torch.arange(WIDTH) % 200 < 170)
    sampler = -3 * torch.rand(ROWS, WIDTH)
    tensors = {name: torch.rand(ROWS, WIDTH) for name in ("entropys", "advantages", "values")}
    tensors |= {
        "returns": torch.rand(ROWS, WIDTH),
        "responses": torch.randint(99, (ROWS, WIDTH)),
        "attention_mask": torch.cat([torch.ones(ROWS, 5), attended], 1).long(),
        "loss_mask": generated.long(),
        "response_mask": (generated & (torch.rand(ROWS, 1) < 0.8)).long(),
        "rollout_log_probs": sampler,
        "old_log_probs": sampler - 0.1 * torch.rand(ROWS, WIDTH),
        "ref_log_prob": 1.1 * sampler,
        "token_level_scores": (torch.arange(WIDTH) == lengths - 1) * torch.rand(ROWS, 1).round(),
    }
    others = {"uid": np.arange(ROWS) // 4, "data_source": np.arange(ROWS) // 4 % 3}
    return SimpleNamespace(batch=tensors, non_tensor_batch=others)


def results(rollout):
    tracker = RLTracker(prefix="")
    record_rollout(tracker, rollout)
    timed = ("time", "throughput", "per_sec")
    logs = {key: x for key, x in tracker.step().items() if not any(t in key for t in timed)}
    return logs, tracker.diagnose().worst


@pytest.mark.parametrize("lags", [None, 1, np.arange(ROWS) % 3, torch.ones(ROWS, WIDTH)])
@pytest.mark.parametrize("is_jagged", [False, True])
@pytest.mark.parametrize("slots", [100, 3000])
def test_pieces_give_the_whole_batchs_keys_and_worst_tokens(monkeypatch, lags, is_jagged, slots):
    data = batch(slots)
    rollout = from_data_proto(data, None, None, lags, None)
    expected, worst = results(rollout)
    tensors = data.batch
    gaps = tensors["old_log_probs"].double() - tensors["rollout_log_probs"]
    assert expected["logprob_diff_mean"] == pytest.approx(gaps[tensors["loss_mask"] > 0].mean())

    monkeypatch.setattr(_pieces, "PIECE_SLOTS", slots)
    if is_jagged:
        lengths = rollout.response_lengths.tolist()
        rows = {
            name: [row[:length] for row, length in zip(values, lengths, strict=True)]
            for name, values in rollout.tokens.items()
        }
        rollout = replace(rollout, tokens=rows)
    found, found_worst = results(rollout)
    assert found == pytest.approx(expected, rel=1e-5) and found_worst == worst


def test_a_large_batch_still_refuses_what_does_not_fit(monkeypatch):
    monkeypatch.setattr(_pieces, "PIECE_SLOTS", 3000)
    with pytest.raises(ValueError, match="policy_lag"):
        compute_metrics(batch(0), policy_lag=[0] * 4)
    data = batch(0)
    data.batch["ref_log_prob"] = data.batch["ref_log_prob"][:, :-1]
    with pytest.raises(ValueError, match="ref_logprobs"):
        compute_metrics(data)


def test_probabilities_in_bfloat16_are_subtracted_in_float32():
    data = batch(0)
    old = data.batch["old_log_probs"] = data.batch["old_log_probs"].bfloat16()
    sampled = data.batch["rollout_log_probs"] = old.float() - 1e-3 * torch.rand(ROWS, WIDTH)
    gaps = (old.double().exp() - sampled.double().exp())[data.batch["loss_mask"] > 0]
    found = compute_metrics(data)["rlmetrics/prob_abs_diff_max"]
    assert found == pytest.approx(gaps.max().item(), rel=1e-3)
