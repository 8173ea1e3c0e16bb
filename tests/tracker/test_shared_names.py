"""Where the user names something like a key of ours, the logs have theirs and the checks ours."""

import json
import warnings

import pytest
import torch

import rlmetrics
from rlmetrics import RLTracker
from rlmetrics.extend import Key, MetricSpec, Run, Sum, read_batch
from tests.support.data import Clock
from tests.support.fitting import tokens


class Total(MetricSpec):
    fields = (Sum("total"),)

    def __init__(self, key, name="total", cumulative=False):
        self.name = name
        self.keys = (Key(key, "the sum", lambda t: t["total"], cumulative=cumulative),)

    def measure(self, values):
        batch = read_batch({"values": values})
        return self.reduce(batch, total=batch.values["values"])


def train(steps, record_own=None, **settings):
    """A steady run. Return its tracker, each step's logs, and the warnings."""
    clock, rows = Clock(), []
    tracker = RLTracker(prefix="", clock=clock, **settings)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(steps):
            with tracker.phase("generation"):
                clock.wait(2)
            by = {"env": "math"}
            tracker.record_tokens(prompt_lengths=[1] * 8, generation_lengths=[4] * 8)
            tracker.record_rewards([1, 0, 1, 1] * 16, group_size=4, by=by)
            tracker.record_policy(entropy=torch.ones(8, 4))
            if record_own:
                record_own(tracker, step)
            rows.append(tracker.step())
    return tracker, rows, [str(warning.message) for warning in caught]


def collapsing(step):
    return 2.0 if step < 30 else 0.001


@pytest.mark.parametrize(
    "name",
    [
        *("reward", "entropy", "total_num_tokens", "health_severity", "cumulative_tokens"),
        *("step_time", "time/generation", "by_env/math/reward"),
    ],
)
def test_an_own_value_wins_in_the_logs_and_changes_nothing_else(name, tmp_path):
    plain, expected, _ = train(45)
    tracker, rows, (message,) = train(
        45, lambda tracker, step: tracker.record(name, collapsing(step)), log_dir=tmp_path
    )
    assert f"{name!r} hides" in message
    assert rows == [row | {name: collapsing(step)} for step, row in enumerate(expected)]
    assert tracker.summary() == plain.summary() and not tracker.health().findings
    assert not rlmetrics.check(tmp_path, names={"loss": "grad_norm"}).findings  # which replays it
    last = rlmetrics.load_run(tmp_path)[-1]
    assert (last[name], last[f"own/{name}"]) == (expected[-1][name], 0.001)


@pytest.mark.parametrize("cumulative", [False, True])
def test_so_does_a_key_of_the_users_metric(cumulative, tmp_path):
    _, rows, (message,) = train(
        2,
        lambda tracker, _: tracker.record_metric("total", [7.0]),
        metrics=[Total("reward", cumulative=cumulative)],
        log_dir=tmp_path,
    )
    last = rlmetrics.load_run(tmp_path)[-1]
    assert rows[-1]["reward"] == last["own/reward"] == (14 if cumulative else 7)
    assert last["reward"] == 0.75 and "'reward' hides" in message


def test_so_does_a_new_name(tmp_path):
    _, rows, (message,) = train(2, rename={"reward_max": "reward"}, log_dir=tmp_path)
    assert rows[-1]["reward"] == 1 and "reward_max" not in rows[-1] and "'reward' hides" in message
    assert rlmetrics.load_run(tmp_path)[-1]["reward"] == 0.75


@pytest.mark.filterwarnings("ignore:rlmetrics")
def test_any_key_of_ours_can_be_a_new_name():
    for key in RLTracker()._naming.keys:
        tracker = RLTracker(prefix="", rename={"reward": key})
        tracker.record_rewards([5, 7], group_size=2)
        assert tracker.step()[key] == 6


def test_without_data_of_ours_the_checks_read_the_own_value(tmp_path):
    tracker = RLTracker(log_dir=tmp_path, on_alarm="ignore")
    for step in range(45):
        tracker.record("reward", 0.8 if step < 30 else 0.1)
        tracker.step()
    for health in (tracker.health(), rlmetrics.check(tmp_path)):
        assert [finding.cause for finding in health.findings] == ["reward_collapse"]


@pytest.mark.filterwarnings("ignore:rlmetrics")
def test_neither_side_fills_the_others_gaps_even_after_a_resume(tmp_path):
    first, tracker = (RLTracker(prefix="", log_dir=tmp_path) for _ in range(2))
    first.record_rewards([1.0])
    first.record("reward", 5.0)
    first.step()
    tracker.load_state_dict(json.loads(json.dumps(first.state_dict())))
    tracker.record_rewards([1.0])
    assert "reward" not in tracker.step()
    tracker.record("reward", 5.0)
    assert tracker.step()["reward"] == 5
    rows = rlmetrics.load_run(tmp_path)
    assert [(r.get("reward"), r.get("own/reward")) for r in rows] == [(1, 5), (1, None), (None, 5)]


@pytest.mark.filterwarnings("ignore:rlmetrics")
def test_an_evaluation_has_names_of_its_own(tmp_path):
    tracker, _, _ = train(1, lambda tracker, _: tracker.record("reward", 5.0), log_dir=tmp_path)
    for own, expected in ((None, 1), (9.0, 9)):
        with tracker.evaluate() as val:
            tracker.record_rewards([1.0])
            if own:
                tracker.record("reward", own)
        assert val.logs["val/reward"] == expected
    (path,) = tmp_path.glob("rlmetrics/*.steps.jsonl")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    keys = [key for line in lines for key in line.get("keys", ())]
    kept = dict(zip(keys, lines[-1]["values"], strict=True))
    assert (kept["reward"], kept["own/reward"]) == (1, 9)


def test_with_ours_renamed_both_are_logged_without_a_warning():
    _, (row,), messages = train(
        1, lambda tracker, _: tracker.record("reward", 5.0), rename={"reward": "score"}
    )
    assert (row["score"], row["reward"], messages) == (0.75, 5, [])


def test_renaming_a_declared_value_leaves_ours_its_name():
    run = Run(prefix="", values=["reward"], rename={"reward": "mine"})
    run.start()
    run.end_batch({"rewards": [1.0, 0.0], "reward": 5.0})
    logs = run.end_step()
    assert (logs["reward"], logs["mine"]) == (0.5, 5)


def test_two_of_the_users_own_names_may_not_be_equal():
    for settings in (
        {"rename": {"reward": "x", "entropy": "x"}},
        {"rename": {"reward": "x"}, "metrics": [Total("x")]},
        {"metrics": [Total("x"), Total("x", "other")]},
    ):
        with pytest.raises(ValueError, match=r"x'"):
            RLTracker(**settings)
    tracker = RLTracker(rename={"reward": "score"}, metrics=[Total("x")])
    for name in ("score", "x", "reward_part/format"):
        with pytest.raises(ValueError, match="clashes"):
            tracker.record(name, 1.0)
    tracker.record("y", 1.0, by={"env": "a"})
    tracker.record("by_env/a/y", 2.0)
    with pytest.warns(UserWarning, match="two of your values have the key 'by_env/a/y'"):
        tracker.step()


@pytest.mark.filterwarnings("ignore:rlmetrics. your name")
@pytest.mark.parametrize("name", ["idle_fraction", "generation_throughput"])
def test_a_workers_own_value_keeps_its_name(name):
    worker, tracker = RLTracker(), RLTracker(prefix="")
    with worker.phase("generation"):
        worker.record_tokens(**tokens(5))
    worker.record(name, 123.0)
    tracker.merge(worker.drain(), "w")
    assert tracker.step()[f"by_worker/w/{name}"] == 123
