"""What a tracker says of bad input, bad settings and bad states, and where it says it."""

import inspect
import linecache
import math
import warnings

import pytest
import torch
from torchmetrics.wrappers import Running

from rlmetrics import JSDivergence, RewardStats, RLTracker, TokenCounts
from tests.support.data import METRICS, Clock, arguments, assert_same, computed, numbers, rollout
from tests.support.fitting import tokens
from tests.support.operators import Operators
from tests.support.ranks import Collectives, on_ranks


def test_warn_leaves_the_call_out_counts_it_and_speaks_once_per_cause():
    tracker = RLTracker(prefix="", on_bad_input="warn")
    with pytest.warns(UserWarning) as caught:
        for size in (2, 3):
            tracker.record_tokens(**tokens(10))
            tracker.record_logprobs(torch.zeros(2, 9), torch.zeros(2, size))
            tracker.record_policy(entropy=[[1.0]], mask=[[0.5]])
            with tracker.phase("rollout"):
                pass
            logs = tracker.step()
            assert (logs["refused_calls"], logs["total_num_tokens"]) == (3, 10)
            assert not {"compared_tokens", "entropy"} & logs.keys()
    assert len(caught) == 3
    assert "refused_calls" not in tracker.step()


def test_a_failure_to_read_the_device_costs_the_steps_calls():
    tracker = RLTracker(prefix="", on_bad_input="warn")
    tracker.record_rewards(torch.ones(2, device="meta"))  # nothing can be copied out of it
    with pytest.warns(UserWarning, match="Recording failed with NotImplementedError"):
        assert tracker.step()["refused_calls"] == 1
    tracker.record_rewards([1.0])
    assert tracker.step()["reward"] == 1


def test_warnings_point_at_the_users_line():
    tracker = RLTracker(on_bad_input="warn")
    with pytest.warns(UserWarning) as caught:
        tracker.record_rewards([[1.0, 0.0]])
        tracker.record_rewards([math.nan])
        tracker.step()
        JSDivergence()([-1.0], [math.nan])
    lines = [linecache.getline(w.filename, w.lineno).strip() for w in caught]
    assert lines == [
        "tracker.record_rewards([[1.0, 0.0]])",
        "tracker.step()",
        "JSDivergence()([-1.0], [math.nan])",
    ]


def test_a_rate_that_cannot_be_true_comes_with_a_warning():
    clock = Clock()
    tracker = RLTracker(clock=clock, flops_per_token=6, peak_flops=10)
    with tracker.phase("training"):
        clock.wait(1)
    tracker.record_tokens(**tokens(5))
    with pytest.warns(UserWarning, match="`mfu` is 3, and cannot be above 1"):
        assert tracker.step()["train/mfu"] == 3


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"prompt_mask": [[1, 1, 1, 1, 0]]}, "`prompt_mask` and `generation_mask` overlap in 2"),
        (
            {"prompt_lengths": [2], "env_mask": [[0, 0, 0, 1, 0]]},
            "`generation_mask` and `env_mask` overlap in 1",
        ),
    ],
)
def test_masks_of_one_sequence_that_overlap_are_warned_of(masks, message):
    with pytest.warns(UserWarning, match=message):
        computed(TokenCounts(), generation_mask=[[0, 0, 1, 1, 0]], **masks)


@pytest.mark.parametrize(
    "setting",
    [
        {"pass_k": (2**21,)},
        {"pass_k": range(1, 10**12)},
        {"phases": map(str, range(10**12))},
        {"on_bad_input": "ignore"},
    ],
)
def test_settings_past_a_limit_are_refused_at_once(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        RLTracker(**setting)


@pytest.mark.parametrize("group_size", [2, 2000])
def test_a_large_k_costs_memory_by_the_input(group_size):
    rewards = (torch.arange(100_000) % 2000 < 2).float()
    with Operators() as operators:
        found = computed(RewardStats(pass_k=(1024,)), rewards, group_size=group_size)
    assert operators.largest <= 2 * len(rewards)
    expected = 1 - math.comb(1998, 1024) / math.comb(2000, 1024)
    assert found.get("pass_at_1024") == (None if group_size == 2 else pytest.approx(expected, 1e-9))


@pytest.mark.parametrize(
    "change",
    [
        {"steps": None},
        {"steps": -1},
        {"cumulative_tokens": "7"},
        {"samples": 1.5},
        {"step_seconds": math.nan},
        {"device_seconds": None},
        {"phase_seconds": None},
        {"phase_seconds": {"data": None}},
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(change):
    tracker = RLTracker()
    tracker.step()
    before = tracker.state_dict()
    with pytest.raises(ValueError, match=next(iter(change))):
        tracker.load_state_dict(before | change)
    assert tracker.state_dict() == before


@pytest.mark.parametrize("family", METRICS)
def test_the_running_wrapper_gives_the_last_updates(family):
    running, expected = Running(METRICS[family](), window=2), METRICS[family]()
    for seed in range(3):
        running.update(**arguments(family, rollout(seed)))
    for seed in (1, 2):
        expected.update(**arguments(family, rollout(seed)))
    assert_same(numbers(running.compute()), numbers(expected.compute()))


@pytest.mark.parametrize("family", METRICS)
@pytest.mark.parametrize("way", ["merge_state", "load_state_dict"])
def test_a_vector_of_the_wrong_size_or_type_is_refused(family, way):
    metric = METRICS[family]()
    ((name, vector),) = metric.metric_state.items()
    for wrong in (vector[:-1], vector.repeat(2), vector[None], vector.float(), vector[:0]):
        with pytest.raises(ValueError, match="not a state"):
            getattr(metric, way)({name: wrong})
    assert metric.metric_state[name] is vector


DIFFERENT = {
    "phases": ["a", "b", "c"],
    "pass_k": (1, 1024),
    "kl_bands": (0.1, 0.2),
    "prefix": "other/",
    "rename": {"reward": "x" * 50_000},
    "on_bad_input": "warn",
}


def _disagree(rank, size):
    messages = {}
    for name, value in DIFFERENT.items():
        tracker = RLTracker(**{name: value} if rank else {})
        tracker.record_rewards([1.0])
        with pytest.raises(ValueError) as error:
            tracker.step()
        messages[name] = str(error.value)
    with pytest.raises(ValueError, match="RewardStats"):
        computed(RewardStats(pass_k=range(1, 2 + 900 * rank)), [1.0])
    same = RLTracker(pass_k=[2, 1] if rank else (1, 2), pass_threshold=0 if rank else 0.0)
    return messages, same.step().keys() >= {"train/step_time"}


def test_ranks_that_disagree_on_a_setting_are_told_which():
    (messages, agreed), other = on_ranks(2, _disagree)
    assert other == (messages, True) and agreed
    settings = inspect.signature(RLTracker).parameters
    for name, message in messages.items():
        assert [setting for setting in settings if f"`{setting}`" in message] == [name]


def _refuse_on_the_second_rank(rank, size):
    tracker = RLTracker(prefix="", on_bad_input="warn")
    with warnings.catch_warnings(record=True) as caught, Collectives() as collectives:
        warnings.simplefilter("always")
        for _ in range(2):
            tracker.record_rewards([1.0] * (2 + rank), group_size=2)
            logs = tracker.step()
    return logs["refused_calls"], collectives.count, [str(w.message)[:40] for w in caught]


def test_the_first_rank_warns_of_another_ranks_refusal():
    first, second = on_ranks(2, _refuse_on_the_second_rank)
    assert first == (1, 2, ["rlmetrics: On rank 1: `rewards` has 3 sa"])
    assert second == (1, 2, [])


def test_each_tracker_warns_of_its_own_faults():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(2):
            tracker = RLTracker(on_bad_input="warn")
            for _ in range(2):
                tracker.record_rewards("bad")
    assert len(shown) == 2
