"""Small dashboards with known answers."""

import enum
import math
import uuid

import numpy as np
import pytest
import torch

from rlmetrics import CriticStats, LogprobMismatch, MaskedStats, RewardStats, RLTracker, TokenCounts
from tests.stored.calls import make_metric
from tests.stored.files import read_tensors
from tests.support.data import Clock, computed
from tests.support.ranks import on_ranks


def picked(logs, *keys):
    return [logs.get(key) for key in keys]


def _two_ranks(rank, size):
    tracker = RLTracker(prefix="")
    envs = {"math": ([1, 1, 1, 0], 20), "code": ([0, 0, 0, 0], 200)}
    for env in list(envs)[:: -1 if rank else 1]:
        rewards, length = envs[env]
        lengths = {"prompt_lengths": [1] * 4, "generation_lengths": [length] * 4}
        tracker.record_tokens(**lengths, by={"env": env})
        tracker.record_rewards(rewards, by={"env": [env] * 4})
    sliced = tracker.step()
    tracker.record_rewards([1, 0, 1, 0] * 2, group_ids=list("abcd") * 2)
    grouped = tracker.step()

    clock = Clock()
    tracker = RLTracker(prefix="", clock=clock)
    tracker.record_tokens(prompt_lengths=[0], generation_lengths=[100])
    tracker.record_tokens(prompt_lengths=[0], generation_lengths=[30 * rank], stage="trained")
    return sliced, grouped, tracker.step()["token_imbalance"]


def test_slices_groups_and_trained_tokens_over_two_ranks():
    for sliced, grouped, imbalance in on_ranks(2, _two_ranks):
        keys = "reward", "mean_gen_tokens_per_sample"
        assert [sliced[f"by_env/{e}/{k}"] for e in ("math", "code") for k in keys] == [
            0.75,
            20,
            0,
            200,
        ]
        assert picked(grouped, "zero_variance_group_fraction", "pass_at_4") == [1, 0.5]
        assert imbalance == 2


def test_groups_of_different_sizes():
    ids = [0] * 3 + [1] * 5 + [2] * 4
    found = computed(RewardStats(), [0.1] * 3 + [0.7] * 5 + [0] * 4, group_ids=torch.tensor(ids))
    assert picked(found, "zero_variance_group_fraction", "group_reward_std") == [1, 0]


def test_a_shaped_reward_with_parts_and_verdicts():
    correct = torch.arange(8) == 0
    parts = {"correct": correct, "format": [0.1] * 7 + [None], "unused": [math.nan] * 8}
    found = computed(RewardStats(), correct + 0.1, group_size=8, parts=parts, passed=correct)
    assert picked(found, "reward_part/correct", "pass_at_1") == [0.125, 0.125]
    assert found["reward_part/format"] == pytest.approx(0.1)
    assert [key for key in found if "unused" in key or "format_" in key] == []


def test_generated_and_trained_tokens_have_their_own_rates():
    clock = Clock()
    tracker = RLTracker(prefix="", clock=clock, flops_per_token=1, peak_flops=1000)
    with tracker.phase("generation"):
        clock.wait(4)
    with tracker.phase("training"):
        clock.wait(1)
    lengths = {"prompt_lengths": [20] * 16, "generation_lengths": [80] * 16}
    tracker.record_tokens(**lengths)
    tracker.record_tokens(**lengths, sample_mask=torch.arange(16) < 4, stage="trained")
    logs = tracker.step()
    keys = "generation_throughput_per_gpu", "training_throughput_per_gpu", "trained_fraction", "mfu"
    assert picked(logs, *keys) == [320, 400, 0.25, 0.4]
    assert picked(logs, "num_trained_samples", "cumulative_tokens") == [4, 1600]
    counts = TokenCounts()
    counts.update(**lengths)
    assert computed(counts, **lengths, stage="trained")["trained_fraction"] == 1


def test_one_row_per_turn():
    tracker = RLTracker(prefix="")
    is_last = [1, 1, 0, 0, 1, 0, 0, 1]
    tracker.record_tokens(prompt_lengths=[5] * 8, generation_lengths=[5] * 8)
    tracker.record_rewards([1, 1, 0, 0, 0, 0, 0, 0], sample_mask=is_last)
    assert picked(tracker.step(), "reward", "total_num_tokens") == [0.5, 80]


def test_a_lag_per_token_and_an_unknown_one():
    logprobs, lag = -torch.ones(2, 10), torch.zeros(2, 10)
    lag[0, :2] = 3
    keys = "policy_lag_mean", "policy_lag_max", "compared_tokens"
    found = computed(LogprobMismatch(), logprobs, logprobs, policy_lag=lag)
    assert picked(found, *keys) == [0.3, 3, 20]
    found = computed(LogprobMismatch(), logprobs, logprobs, policy_lag=[None, 2])
    assert picked(found, *keys) == [2, 2, 20]


def test_a_lag_per_token_counts_in_its_own_turn():
    logprobs, mask = -torch.ones(2, 5), [[1, 1, 0, 1, 1], [1, 1, 1, 0, 0]]
    lag = [[4, 4, 0, 0, 0], [0] * 5]
    found = computed(LogprobMismatch(), logprobs, logprobs, mask, policy_lag=lag)
    assert [found[f"{at}policy_lag_mean"] for at in ("", "by_turn/0/", "by_turn/1/")] == [1, 2, 0]


def test_columns_enums_and_uuids_as_people_hold_them():
    pandas = pytest.importorskip("pandas")
    kinds, tracker = enum.Enum("Kind", {"MATH": "math", "CODE": 1.5}), RLTracker(prefix="")
    by = {"kind": [kinds.MATH, kinds.CODE, None], "level": pandas.Series([1, None, 1])}
    tracker.record("x", pandas.Series([1, 3, None], dtype="Int64"), by=by)
    tracker.record("wait", pandas.Series(pandas.to_timedelta([1000, 3000], unit="ms")))
    tracker.record_rewards([0, 1, 1], group_ids=[uuid.UUID(int=i) for i in (0, 1, 0)])
    logs = tracker.step()
    keys = "x", "x_invalid", "by_kind/math/x", "by_kind/CODE/x", "by_level/1/x", "wait", "pass_at_1"
    assert picked(logs, *keys) == [2, None, 1, 3, 1, 2, 0.75]


def test_means_that_were_already_taken():
    tracker = RLTracker(prefix="")
    for mean, tokens in ((1.0, 1), (0.0, 9), (math.nan, 0)):
        tracker.record("loss", torch.tensor(mean), weight=torch.tensor(tokens))
    tracker.record("loss", [], stats=("max", "p50", "count"))
    assert {k: v for k, v in tracker.step().items() if "loss" in k} == {"loss": 0.1}


def test_a_stat_that_only_some_calls_asked_for_is_exact_or_absent():
    tracker = RLTracker(prefix="")
    tracker.record("x", [1, 2], stats=("p50", "max"))
    tracker.record("x", [9, None, math.inf])
    with pytest.warns(UserWarning, match="`x_invalid`"):
        logs = tracker.step()
    assert {k: v for k, v in logs.items() if k[0] == "x"} == {"x": 4, "x_max": 9, "x_invalid": 1}


@pytest.mark.parametrize("sign", [1, -1])
def test_quantiles_hold_over_their_whole_range(sign):
    sizes = np.geomspace(1e-9, 1e12, 300)
    for size in sizes:
        values = [-1e13, sign * size, 1e13]
        found = computed(MaskedStats(("p50", "p99")), values)
        assert found == {"p50": pytest.approx(sign * size, rel=0.01, abs=0)}
    assert computed(MaskedStats(("p50",)), [-1, 0, 1]) == {"p50": 0}


def test_length_quantiles_are_exact_when_short_and_within_one_percent_when_long():
    for length in [*range(130), 999, 4096, 131_071]:
        lengths = {"prompt_lengths": [0] * 3, "generation_lengths": [0, length, 10**7]}
        found = computed(TokenCounts(), **lengths)["p50_gen_tokens_per_sample"]
        assert found == pytest.approx(length, rel=0.01 * (length >= 50), abs=0)


def test_a_users_own_turn_axis_replaces_the_automatic_one():
    logprobs, mask = -torch.ones(1, 3), [[1, 0, 1]]
    found = computed(LogprobMismatch(), logprobs, logprobs, mask, by={"turn": 7})
    assert {key.split("/")[1] for key in found if key.startswith("by_turn")} == {"7"}


def test_constant_returns_explain_no_variance():
    assert "value_explained_variance" not in computed(CriticStats(), [0.0, 1.0, 2.0], [0.1] * 3)


@pytest.mark.parametrize(
    ("case", "update", "keys"),
    [
        (
            "TokenCounts",
            {"prompt_lengths": [1], "generation_lengths": [1]},
            ["p50_gen_tokens_per_sample"],
        ),
        ("RewardStats", {"rewards": [1.0], "group_size": 1}, ["all_pass_group_fraction"]),
        (
            "LogprobMismatch",
            {"trainer_logprobs": [-1.0] * 3, "sampler_logprobs": [-2.0] * 3, "mask": [1, 0, 1]},
            ["logprob_diff_std", "seq_ess_fraction", "by_turn/0/compared_tokens"],
        ),
    ],
)
def test_new_keys_are_absent_beside_a_state_that_lacks_their_data(case, update, keys):
    assert None not in picked(computed(make_metric(case), **update), *keys)
    metric = make_metric(case)
    metric.load_state_dict(read_tensors("0.1.0/metric_states.pt")["alone"][case])
    assert picked(computed(metric, **update), *keys) == [None] * len(keys)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.record("reward_part/x", 1), "clashes"),
        (lambda t: t.record("score", 1), "clashes"),
        (lambda t: t.record(7, 1), "`name`"),
        (lambda t: t.record("x", "high"), "`values`"),
        (lambda t: t.record("x", 1, stats="mean"), "`stats`"),
        (lambda t: t.record("x", 1, stats=["median"]), "`stats`"),
        (lambda t: t.record("x", 1, stats=["p101"]), "`stats`"),
        (lambda t: t.record("x", [1, 2], weight=2), "`weight`"),
        (lambda t: t.record("x", 1, weight=2, stats=["max"]), "`weight`"),
        (lambda t: t.record("x", [1, 2], torch.ones(2, 3)), "`mask`"),
        (lambda t: t.record("x", torch.ones(2, 2, 2)), "`values`"),
        (lambda t: t.record("x", [1, 2], by=["env"]), "`by`"),
        (lambda t: t.record("x", [1, 2], by={"env": ["a"]}), "env.*2 samples"),
        (lambda t: t.record("x", [1, 2], by={"env": [0.5, 1]}), "strings or integers"),
        (lambda t: t.record_rewards([1], group_size=1, group_ids=[1]), "got both"),
        (lambda t: t.record_rewards([1], parts={"a": [1, 2]}), r"parts\['a'\]"),
        (lambda t: t.record_rewards([1], parts=[1]), "`parts`"),
        (lambda t: t.record_tokens(stage="kept"), "`stage`"),
        (lambda t: t.record("x", 1, weight=-1) or t.step(), "`weight`"),
        (lambda t: t.record_rewards([1], passed=[2]) or t.step(), "`passed`"),
    ],
)
def test_bad_calls_name_their_cause_and_change_nothing(call, message):
    tracker = RLTracker(rename={"reward": "score"})
    with pytest.raises((TypeError, ValueError), match=message):
        call(tracker)
    assert tracker.step().keys() == {"train/step_time", "train/time/other"}
