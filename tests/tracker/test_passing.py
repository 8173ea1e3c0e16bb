"""The keys about passing appear only where it is known what passing means."""

import json

import pytest
import torch

from rlmetrics import RewardStats, RLTracker, Snapshot
from rlmetrics.extend import Run
from tests.support.data import computed
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("error:rlmetrics")

BINARY, SIGNED, SHAPED = [1, 0, 0, 0], [1, -1, -1, -1], [1.1, 0.1, 0.1, 0.1]
PASSED = [True, False, False, False]
# Of two groups of two, one has one pass. The standard errors are those of (0.5, 0) and (1, 0).
KEYS = {"pass_at_1": 0.25, "pass_at_2": 0.5, "pass_at_1_stderr": 0.25, "pass_at_2_stderr": 0.5}
KEYS |= {"all_pass_group_fraction": 0, "all_fail_group_fraction": 0.5}


def passing(logs):
    return {key: x for key, x in logs.items() if "pass" in key or "all_fail" in key}


def step(tracker, rewards, **arguments):
    tracker.record_rewards(rewards, group_size=2, **arguments)
    return passing(tracker.step())


@pytest.mark.parametrize("groups", [{"group_size": 2}, {"group_ids": ["a", "a", "b", "b"]}])
@pytest.mark.parametrize(
    ("rewards", "threshold", "passed", "expected"),
    [
        (BINARY, None, None, KEYS),
        (SIGNED, None, None, KEYS),
        (torch.tensor(PASSED), None, None, KEYS),
        (SHAPED, 0.5, None, KEYS),
        ([0.3, 0, 0, 0], 0.0, None, KEYS),
        (SHAPED, None, PASSED, KEYS),
        (SHAPED, None, None, {}),
        ([1, 0, 0.5, 0], None, None, {}),
        ([1, 0, 1e-6, 0], None, None, {}),
        ([1, 0, -1, -1], None, None, {}),
        ([0, 0, -1, -1], None, None, {}),
        ([2, 0, 0, 0], None, None, {}),
    ],
)
def test_they_need_verdicts_a_threshold_or_binary_rewards(
    rewards, threshold, passed, expected, groups
):
    tracker = RLTracker(prefix="", pass_threshold=threshold)
    tracker.record_rewards(rewards, passed=passed, **groups)
    alone = computed(RewardStats(pass_threshold=threshold), rewards, passed=passed, **groups)
    for logs in (tracker.step(), alone):
        assert passing(logs) == pytest.approx(expected) and "group_reward_std" in logs


def test_rewards_that_are_left_out_are_not_shaped_ones():
    rewards, kept = [*BINARY, 0.3, torch.nan], [1, 1, 1, 1, 0, 1]
    with pytest.warns(UserWarning, match="NaN"):
        assert step(RLTracker(prefix=""), rewards, sample_mask=kept) == pytest.approx(KEYS)


@pytest.mark.parametrize("low", [0, -1])
def test_one_shaped_reward_shows_among_a_million_from_many_calls(low):
    stats = RewardStats()
    rewards = torch.where(torch.rand(500, 2000) < 0.3, 1.0, low)
    for call in rewards:
        stats.update(call, group_size=4)
    assert stats.compute()["pass_at_1"] == pytest.approx((rewards == 1).double().mean())
    stats.update([0.99], group_size=1)
    assert not passing(stats.compute())


@pytest.mark.parametrize("earlier", [SHAPED, SIGNED])
def test_a_run_remembers_its_rewards_also_after_a_resume(earlier):
    tracker, resumed = RLTracker(prefix=""), RLTracker(prefix="")
    step(tracker, earlier)
    resumed.load_state_dict(json.loads(json.dumps(tracker.state_dict())))
    for each in (tracker, resumed):
        assert step(each, BINARY, by={"env": "math"}) == {}
        assert step(each, BINARY, passed=PASSED) == pytest.approx(KEYS)


def test_a_damaged_memory_is_refused():
    with pytest.raises(ValueError, match="`keys`"):
        RLTracker().load_state_dict(RLTracker().state_dict() | {"keys": {"train": 3}})


def test_each_evaluation_is_judged_by_its_own_rewards():
    def evaluate(name, rewards):
        with tracker.evaluate(name) as evaluation:
            tracker.record_rewards(rewards, group_size=2)
        return evaluation.logs.get(f"{name}/pass_at_1")

    tracker = RLTracker(prefix="")
    assert evaluate("judge", SHAPED) is None and step(tracker, BINARY) == pytest.approx(KEYS)
    assert step(tracker, SHAPED) == {} and evaluate("aime", BINARY) == 0.25
    assert evaluate("judge", BINARY) is None


def test_a_row_of_several_steps_needs_all_of_them_to_be_judged():
    run = Run(prefix="")
    run.start()
    rows = []
    for steps in ([BINARY, BINARY], [BINARY, SHAPED], [BINARY, BINARY]):
        for rewards in steps:
            run.tracker.record_rewards(rewards, group_size=2)
            run.end_step()
        rows.append(run.take_row().get("pass_at_1"))
    assert rows == [0.25, None, None]


def test_where_only_some_calls_have_verdicts_only_their_slices_get_the_keys():
    tracker = RLTracker(prefix="", pass_k=[1])
    for _ in range(10):  # so that the calls are joined
        tracker.record_rewards(SHAPED, group_size=2, passed=PASSED, by={"env": "math"})
        tracker.record_rewards(SHAPED, group_size=2, by={"env": "chat"})
        tracker.record_rewards(BINARY, group_size=2, by={"env": "code"})
    assert passing(tracker.step()) == {"by_env/math/pass_at_1": 0.25}


def test_a_workers_shaped_rewards_count_as_the_runs():
    tracker, worker = RLTracker(prefix="", pass_k=[1]), RLTracker(pass_k=[1])
    for name, passed in (("graded", PASSED), ("ungraded", None)):
        worker.record_rewards(SHAPED, group_size=2, passed=passed)
        tracker.merge(worker.drain(), worker=name)
    assert passing(tracker.step()) == {"by_worker/graded/pass_at_1": 0.25}
    assert step(tracker, BINARY) == {}


def _shaped_on_one_rank(rank, size):
    tracker = RLTracker(prefix="")
    steps = (BINARY, SHAPED if rank else BINARY, BINARY)
    return [step(tracker, rewards).get("pass_at_1") for rewards in steps]


def test_one_ranks_shaped_rewards_count_on_all():
    assert on_ranks(2, _shaped_on_one_rank) == [[0.25, None, None]] * 2


@pytest.mark.parametrize(
    ("threshold", "passed", "rate"), [(None, None, None), (0.0, None, 0.25), (None, PASSED, 0.25)]
)
def test_the_checks_get_a_pass_rate_only_if_the_user_said_what_passes(
    threshold, passed, rate, tmp_path
):
    step(RLTracker(pass_threshold=threshold, log_dir=tmp_path), BINARY, passed=passed)
    (path,) = tmp_path.glob("rlmetrics/*.steps.jsonl")
    _, names, row = map(json.loads, path.read_text().splitlines())
    assert dict(zip(names["keys"], row["values"], strict=True)).get("health/pass_rate") == rate


@pytest.mark.parametrize(("rewards", "expected"), [(BINARY, KEYS), (SIGNED, KEYS), (SHAPED, {})])
def test_data_of_the_former_default_threshold_serves_the_default(rewards, expected):
    stats, worker = RewardStats(pass_threshold=0.0, max_slices=9), RLTracker(pass_threshold=0.0)
    stats.persistent(True)
    stats.update(rewards, group_size=2)
    worker.record_rewards(rewards, group_size=2)
    loaded, merged = RewardStats(max_slices=9), RewardStats(max_slices=9)
    loaded.load_state_dict(stats.state_dict())
    merged.merge_state(stats.state_dict())
    tracker = RLTracker(prefix="")
    tracker.merge(Snapshot.from_bytes(worker.drain().to_bytes()))
    for found in (loaded.compute(), merged.compute(), tracker.step()):
        assert passing(found) == pytest.approx(expected) and found["reward_max"] == rewards[0]


def test_data_without_a_threshold_does_not_pass_for_that_of_one():
    worker = RLTracker()
    worker.record_rewards(SHAPED, group_size=2)
    with pytest.raises(ValueError, match="pass_threshold"):
        RLTracker(pass_threshold=0.0).merge(worker.drain())
