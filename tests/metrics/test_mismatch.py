import math
import warnings

import numpy as np
import pytest
import torch

import rlmetrics
from rlmetrics import JSDivergence, LogprobMismatch, RLTracker
from tests.support import reference
from tests.support.data import arguments, assert_same, computed, numbers, rollout, take

LN = math.log
JS, BOUNDED, KL = "js_divergence_error", "js_divergence_bounded", "gen_kl_error"


@pytest.mark.parametrize(
    ("t", "s", "expected"),
    [
        ([-110], [-110], {JS: 0, BOUNDED: 0}),
        ([-200], [-201], {JS: 0.12011451, BOUNDED: 0.11094407}),
        (
            [-15],
            [-5],
            {JS: 4.3068982, BOUNDED: 0.6926478, KL: 9.0000454, "policy_kl_error": 22015.466},
        ),
        ([-1 - 2**-13], [-1], {JS: 1.8626451e-9, BOUNDED: 1.8626451e-9, KL: 7.4502774e-9}),
        ([LN(0.5)] * 10, [LN(0.9)] * 9 + [LN(0.1)], {JS: 0.067710347, BOUNDED: 0.10174923}),
        ([LN(0.5)], [LN(0.625)], {"sampling_importance_ratio": 0.8}),
        ([-10] * 99 + [-10 + LN(1000)], [-10] * 100, {"ess_fraction": 0.012076814}),
        ([-1.1] * 2, [-1] * 2, {"chi_square": 0.0090559170}),
    ],
)
def test_known_answers(t, s, expected):
    t, s = (torch.tensor(values, dtype=torch.float32) for values in (t, s))
    found = computed(LogprobMismatch(), t, s)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5, abs=0)
    for estimator, key in (("logcosh", JS), ("bounded", BOUNDED)):
        assert JSDivergence(estimator)(t, s) == pytest.approx(found[key], rel=1e-6, abs=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("gap", [1e-5, 1e-3, 0.3, 20, 500])
@pytest.mark.parametrize("level", [1e-4, 1, 1000])
def test_divergences_match_mpmath(dtype, gap, level):
    high = -level * torch.rand(40, dtype=torch.float64)
    both = torch.stack([high, high - gap * torch.rand(40)]).to(dtype)
    t, s = both.flatten()[20:60], both.flip(0).flatten()[20:60]
    found = computed(LogprobMismatch(), t, s)
    expected = reference.divergences(t, s)
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5, abs=1e-50)
    assert all(map(math.isfinite, found.values()))
    assert found[BOUNDED] <= math.log(2)


def test_the_other_keys_match_their_definitions():
    batch = rollout()
    mask = batch["generation_mask"].numpy()
    rows = (batch["trainer_logprobs"].double() - batch["sampler_logprobs"].double()).numpy()
    t, s = (batch[f"{side}_logprobs"].double().numpy()[mask] for side in ("trainer", "sampler"))
    d, p, q = t - s, np.exp(t), np.exp(s)
    kl, r = np.expm1(d) - d, np.exp(d)
    expected = {
        "compared_tokens": int(mask.sum()),
        "logprob_diff_mean": d.mean(),
        "logprob_abs_diff_max": abs(d).max(),
        "prob_abs_diff_mean": abs(p - q).mean(),
        "prob_pearson": np.corrcoef(p, q)[0, 1],
        "ess_fraction": r.mean() ** 2 / (r**2).mean(),
        "max_seq_mult_prob_error": np.nanmean(np.exp(abs(rows)), axis=1).max(),
        "trainer_log_ppl": -t.mean(),
        "sampler_log_ppl": -s.mean(),
        "gen_kl_by_prob/rare": kl[q < 0.01].mean(),
        "gen_kl_by_prob/mid": kl[(q >= 0.01) & (q < 0.5)].mean(),
        "gen_kl_by_prob/likely": kl[q >= 0.5].mean(),
        "policy_lag_mean": batch["policy_lag"].double().mean().item(),
        "policy_lag_max": 2.0,
    }
    found = computed(LogprobMismatch(), **arguments("logprobs", batch))
    assert_same({key: found[key] for key in expected}, expected, rel=1e-5)


def test_pearson_holds_for_a_converged_policy_and_is_absent_for_a_constant():
    s = -1e-4 * torch.rand(500)
    t = s * (1 + 0.3 * torch.rand(500))
    expected = np.corrcoef(t.double().exp(), s.double().exp())[0, 1]
    assert computed(LogprobMismatch(), t, s)["prob_pearson"] == pytest.approx(expected, rel=1e-4)
    assert "prob_pearson" not in computed(LogprobMismatch(), t, torch.full_like(s, -0.3))


def test_a_tiny_gap_between_probabilities_keeps_its_digits():
    s = -1e-3 * torch.rand(100)
    t = s - 1e-7
    expected = (t.double().exp() - s.double().exp()).abs().mean().item()
    found = computed(LogprobMismatch(), t, s)["prob_abs_diff_mean"]
    assert found == pytest.approx(expected, rel=1e-5, abs=0)


def test_a_row_of_a_million_tokens():
    s = torch.full((1, 1_000_003), -1.0)
    found = computed(LogprobMismatch(), s - 0.013, s)
    expected = reference.divergences(s[0, :1] - 0.013, s[0, :1])
    expected["max_seq_mult_prob_error"] = expected["token_mult_prob_error"]
    assert_same({key: found[key] for key in expected}, expected, rel=1e-5)
    assert JSDivergence()(s - 0.013, s) == pytest.approx(expected[JS], rel=1e-5, abs=0)


GAPS = {
    "normal": lambda n: 0.02 * torch.randn(n),
    "tiny": lambda n: 1e-6 * torch.randn(n),
    "heavy-tailed": lambda n: 1e-3 * (2 * torch.randn(n)).exp(),
    "constant": lambda n: torch.full((n,), 0.1),
    "two close values": lambda n: 0.1 + 0.004 * (torch.rand(n) < 0.01),
    "one outlier": lambda n: torch.cat([torch.tensor([900.0]), 1e-4 * torch.randn(n - 1)]),
    "mostly zero": lambda n: (torch.rand(n) < 0.004).float(),
}


@pytest.mark.parametrize("kind", GAPS)
@pytest.mark.parametrize("tail_ratio", [0.001, 0.01, 0.5, 0.99])
@pytest.mark.parametrize("tokens", [30, 5000])
def test_tail_and_bulk_are_within_5_percent_of_a_sort(kind, tail_ratio, tokens):
    s = torch.full((tokens,), -1e-7)
    t = s - GAPS[kind](tokens).abs()
    half = (t.double() - s.double()).abs().sort(descending=True).values / 2
    js = torch.log1p(2 * torch.sinh(half / 2) ** 2)
    in_tail = (tail_ratio * tokens - torch.arange(tokens, dtype=torch.float64)).clamp(0, 1)
    found = computed(LogprobMismatch(tail_ratio), t, s)
    for key, weights in (("js_tail_mean", in_tail), ("js_bulk_mean", 1 - in_tail)):
        assert found[key] == pytest.approx(float(js @ weights / weights.sum()), rel=0.05, abs=1e-17)
    mixed = tail_ratio * found["js_tail_mean"] + (1 - tail_ratio) * found["js_bulk_mean"]
    assert mixed == pytest.approx(found[JS], rel=1e-9, abs=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("hidden", [-1e10, math.nan, math.inf, -math.inf])
def test_what_lies_under_the_mask_is_not_read(hidden):
    found = computed(LogprobMismatch(), [-1, 0], [-1, hidden], [1, 0])
    assert (found[JS], found["compared_tokens"], found["invalid_logprob_tokens"]) == (0, 1, 0)


@pytest.mark.parametrize("bad", [-math.inf, math.nan, -9999, 0.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_invalid_tokens_are_left_out_counted_and_warned_of_once(bad, dtype):
    metric, t = LogprobMismatch(), torch.tensor([-1, bad], dtype=dtype)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = computed(metric, t, [-1, -2], [1, 1])
        metric.compute()
    assert (found[JS], found["compared_tokens"], found["invalid_logprob_tokens"]) == (0, 1, 1)
    assert ["invalid_logprob_tokens" in str(w.message) for w in caught] == [True]


def test_no_tokens_give_no_divergence():
    found = computed(LogprobMismatch(), [-1.0], [-2.0], [0])
    assert found == {"compared_tokens": 0, "invalid_logprob_tokens": 0}
    assert JSDivergence()([-1.0], [-2.0], [0]).isnan()


@pytest.mark.parametrize("tail_ratio", [0, 1, math.nan, -0.1, "0.1", True])
def test_bad_tail_ratios(tail_ratio):
    with pytest.raises(ValueError, match="tail_ratio"):
        LogprobMismatch(tail_ratio)


def test_an_unknown_estimator():
    with pytest.raises(ValueError, match=r"estimator.*'bounded'"):
        JSDivergence("exact")


@pytest.mark.parametrize("length", [512, 1001])
def test_skipping_empty_tiles_changes_nothing(length):
    batch = rollout(rows=300, length=length)
    batch["generation_mask"][:, 100:300] = False
    by_rows = LogprobMismatch()
    for rows in torch.arange(300).split(4):  # too few tiles for any to be skipped
        by_rows.update(**arguments("logprobs", take(batch, rows)))
    found = computed(LogprobMismatch(), **arguments("logprobs", batch))
    assert_same(found, numbers(by_rows.compute()))


@pytest.mark.parametrize("shape", [(4096, 50), (20_000, 8)])
def test_rounded_or_reordered_logprobs_are_no_copies(shape):
    torch.manual_seed(0)
    sampler = -torch.rand(shape)
    sampler[1] = sampler[0].flip(0)
    found = computed(LogprobMismatch(), (1.01 * sampler).bfloat16(), sampler.bfloat16())
    assert found["duplicate_sample_fraction"] == 0


@pytest.mark.filterwarnings("ignore:rlmetrics")
def test_underflow_is_no_error_where_the_users_numpy_raises():
    sampler, tracker = -3 * torch.rand(16, 300), RLTracker()
    sampler[0] -= 800
    with np.errstate(all="raise"):
        for _ in range(2):
            tracker.record_logprobs(1.01 * sampler, sampler)
        assert tracker.step()["train/compared_tokens"] == 2 * sampler.numel()
        assert rlmetrics.diagnose(1.01 * sampler, sampler).cause == tracker.diagnose().cause
