"""A user's metric gets all that ours have. These tests use public names only."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torchmetrics import MetricCollection

from rlmetrics import RewardStats, RLTracker, Snapshot
from rlmetrics.callbacks import RLMetricsCallback, get_tracker
from rlmetrics.extend import Detector, Key, MetricSpec, Min, StandaloneMetric, Sum, read_batch
from tests.extend.surprise import Surprise
from tests.support.data import numbers, real_rollout
from tests.support.fitting import Scripted, fit
from tests.support.ranks import Collectives, on_ranks


def rows(seed):
    random = np.random.default_rng(seed)
    return [(-random.exponential(size=random.integers(1, 9))).astype("f4") for _ in range(4)]


def tracker_with(*metrics):
    return RLTracker(prefix="", metrics=metrics or [Surprise()])


def record(tracker, seed):
    tracker.record_metric("surprise", rows(seed), by={"env": ["a", "b", "a", "b"]})


def assert_right(logs, seeds):
    every = [row for seed in seeds for row in rows(seed)]
    nats, of_b = (-np.concatenate(each).astype("f8") for each in (every, every[1::2]))
    wanted = {"surprise": nats.mean(), "surprise_std": nats.std(), "surprise_max": nats.max()}
    wanted |= {"by_env/b/surprise": of_b.mean(), "by_env/b/surprise_max": of_b.max()}
    assert {key: logs[key] for key in wanted} == pytest.approx(wanted, rel=1e-12)


def test_calls_workers_and_a_resume():
    tracker, worker, resumed = tracker_with(), tracker_with(), tracker_with()
    record(tracker, 0)
    record(worker, 1)
    tracker.merge(Snapshot.from_bytes(worker.drain().to_bytes()), "w")
    logs = tracker.step()
    assert_right(logs, [0, 1])
    assert logs["by_worker/w/surprise_max"] == -np.concatenate(rows(1)).min()
    resumed.load_state_dict(tracker.state_dict())
    record(resumed, 2)
    assert resumed.step()["surprise_tokens"] == sum(len(row) for s in range(3) for row in rows(s))


def _one_step(rank, size):
    tracker = tracker_with()
    record(tracker, rank)
    tracker.record_rewards([float(rank)])
    with Collectives() as collectives:
        return tracker.step(), collectives.count


def test_it_rides_in_the_one_collective():
    (first, count), (second, _) = on_ranks(2, _one_step)
    assert first == second and first["reward"] == 0.5 and count == 1
    assert_right(first, [0, 1])


def test_in_the_callback():
    def step(module, batch):
        record(get_tracker(module), batch)

    callback = RLMetricsCallback(prefix="", metrics=[Surprise()], every_n_steps=2)
    assert_right(fit([0, 1], callback, module=Scripted(step)).logger.rows[-1], [0, 1])


class Later(Surprise):
    """The same metric after its author has added a field in front."""

    fields = (Min("smallest"), Sum("new"), *Surprise.fields)
    keys = (*Surprise.keys, Key("surprise_min", "", lambda t: t["smallest"]))


def test_a_field_that_was_added_since_loads_as_empty():
    worker, tracker = tracker_with(), tracker_with(Later())
    record(worker, 0)
    tracker.merge(Snapshot.from_bytes(worker.drain().to_bytes()))
    logs = tracker.step()
    assert_right(logs, [0])
    assert "surprise_min" not in logs
    earlier, later = StandaloneMetric(Surprise()), StandaloneMetric(Later())
    for metric in (earlier, later):
        metric.persistent(True)
    earlier.update(rows(0), by={"env": ["a", "b", "a", "b"]})
    later.load_state_dict(earlier.state_dict())
    assert numbers(later.compute()) == numbers(earlier.compute())


class BrokenKey(Surprise):
    keys = (*Surprise.keys, Key("broken", "", lambda t: t["misspelt"]))


def test_a_failing_metric_costs_a_warning_and_no_other_key():
    tracker = tracker_with(BrokenKey())
    record(tracker, 0)
    tracker.record_rewards([1.0])
    with pytest.warns(UserWarning, match="The metric 'surprise' failed with TypeError"):
        tracker.record_metric("surprise", rows(1), unknown=3)
    with pytest.warns(UserWarning, match="`broken` is left out.*misspelt"):
        logs = tracker.step()
    assert_right(logs, [0])
    assert (logs["reward"], logs["refused_calls"]) == (1, 1)


@dataclass(frozen=True)
class Above(MetricSpec):
    limit: float = 1.0
    sums_itself: bool = False

    name = "above"
    fields = (Sum("above"),)
    keys = (Key("above", "", lambda t: t["above"], cumulative=True),)

    def measure(self, values):
        batch = read_batch({"values": values})
        is_above = batch.values["values"] > self.limit
        return self.reduce(batch, above=is_above.sum() if self.sums_itself else is_above)


@pytest.mark.filterwarnings("ignore:rlmetrics")
def test_a_newcomers_mistakes_give_no_wrong_number():
    first, resumed = tracker_with(Above()), tracker_with(Above(3.0))
    first.record_metric("above", [[None, 2.0, 4.0]])
    assert first.step().items() >= {"above": 2, "invalid_above": 1}.items()
    resumed.load_state_dict(first.state_dict())
    resumed.record_metric("above", [[2.0, 4.0]])
    assert resumed.step()["above"] == 1
    with pytest.raises(ValueError, match="Leave summing to `reduce`"):
        StandaloneMetric(Above(sums_itself=True)).update([[2.0, 4.0]])


def test_detectors_in_a_tracker():
    mine, broken = Detector("mine", lambda _: "It is so."), Detector("broken", lambda _: 1 / 0)
    tracker = RLTracker(prefix="", detectors=[broken, mine])
    tracker.record_logprobs(**real_rollout("exact__fp32"))
    with pytest.warns(UserWarning) as shown:
        logs = tracker.step()
    assert "the detector 'broken' failed" in str(shown[0].message)
    assert (logs["mismatch_severity"], tracker.diagnose().cause) == (1, "mine")


def test_an_evaluation_in_a_plain_loop():
    tracker = tracker_with()
    record(tracker, 0)
    with tracker.evaluate("aime") as aime:
        record(tracker, 1)
        aime.record_rewards(torch.ones(2))
        aime.record_logprobs(**real_rollout("shifted__early"))
        with pytest.raises(RuntimeError, match="after its `with` block"):
            aime.diagnose()
    assert aime.diagnose().cause == "shifted"
    assert_right({key.removeprefix("aime/"): x for key, x in aime.logs.items()}, [1])
    logs = tracker.step()
    assert_right(logs, [0])
    assert aime.logs["aime/reward"] == 1 and "reward" not in logs and "time/paused" in logs


def test_a_collection_passes_a_users_metric_the_arguments_that_it_names():
    class Named(Surprise):
        def measure(self, logprobs, mask=None):
            return super().measure(logprobs, mask)

    metrics = MetricCollection([RewardStats(), StandaloneMetric(Named())])
    metrics.update(rewards=[0.0, 1.0], logprobs=[[-1.0, -3.0]])
    found = numbers(metrics.compute())
    assert (found["reward"], found["surprise"]) == (0.5, 2)
