"""`drain` and `merge`: the same data gives the same logs, by whatever way it came."""

import multiprocessing
import pickle
import random
import threading
import warnings

import numpy as np
import pytest
import torch

from rlmetrics import RLTracker, Snapshot
from rlmetrics.callbacks import RLMetricsCallback, get_tracker
from tests.support.data import Clock, assert_same, record, rollout
from tests.support.fitting import Scripted, fit, tokens
from tests.support.ranks import Collectives, on_ranks

WAYS = [
    lambda s: s,
    lambda s: pickle.loads(pickle.dumps(s)),
    lambda s: Snapshot.from_bytes(s.to_bytes()),
]


def record_episodes(tracker, seed, **by):
    rng, batch = np.random.default_rng(seed), rollout(seed, rows=8)
    by["env"] = rng.choice(["math", "code", "web", "games"], 8)
    mask = batch["generation_mask"] & (torch.arange(40) % 9 > 0)
    tracker.record_tokens(prompt_mask=batch["prompt_mask"], generation_mask=mask, by=by)
    # In float32, joined calls would round their sums in another order than separate ones.
    logprobs = batch["trainer_logprobs"].double(), batch["sampler_logprobs"].double(), mask
    tracker.record_logprobs(*logprobs, policy_lag=batch["policy_lag"], by=by)
    tracker.record_policy(entropy=batch["entropy"].double(), mask=mask, by=by)
    ids, parts = rng.integers(5, size=8), {"format": rng.random(8)}
    tracker.record_rewards(batch["rewards"], group_ids=ids, parts=parts, by=by)
    tracker.record(f"latency_{seed % 2}", rng.exponential(size=8), stats=["mean", "p90"], by=by)


def untimed(logs):
    timed = "time", "throughput", "per_sec", "idle"
    return {key: value for key, value in logs.items() if not any(word in key for word in timed)}


@pytest.mark.filterwarnings("ignore:rlmetrics.*pooled")
@pytest.mark.parametrize("seed", range(8))
def test_any_tree_of_workers_gives_the_logs_of_one_tracker(seed):
    rng = random.Random(seed)
    single, trainer = (RLTracker(max_slices=3 if seed % 2 else 64) for _ in range(2))
    seeds = iter(range(1000 * seed, 1000 * seed + 999))

    def grow(tracker, name, depth):
        """`name` is the nearest that anyone gives this tracker's data."""
        for _ in range(rng.randrange(1, 3)):
            record_episodes(tracker, episodes := next(seeds))
            record_episodes(single, episodes, worker=name)
        snapshots = []
        for _ in range(rng.randrange(2, 4) if depth else 0):
            child, given = RLTracker(), rng.choice([None, "a", "b", 3, "d"])
            grow(child, name if given is None else given, depth - 1)
            snapshots.append((rng.choice(WAYS)(child.drain()), given))
        for snapshot, given in rng.sample(snapshots * 2, 2 * len(snapshots)):
            tracker.merge(snapshot, worker=given)

    grow(trainer, None, 2)
    assert_same(untimed(trainer.step()), untimed(single.step()), rel=1e-9)
    assert trainer.diagnose().cause == single.diagnose().cause


def generating(count, seconds, idle=0):
    clock = Clock()
    worker = RLTracker(clock=clock)
    with worker.phase("generation"):
        clock.wait(seconds)
        worker.record_tokens(**tokens(count))
    clock.wait(idle)
    return worker.drain()


@pytest.mark.filterwarnings("ignore:rlmetrics.*pooled")
@pytest.mark.parametrize(("devices", "expected"), [(0, 100), (8, 25)])
@pytest.mark.parametrize("names", [("w1", "w2"), (None, None), ("w1", None)])
def test_two_workers_side_by_side(devices, expected, names):
    clock = Clock()
    tracker = RLTracker(prefix="", clock=clock, num_sampler_devices=devices, max_slices=1)
    for name in names:
        tracker.merge(generating(1000, 10, idle=30), worker=name)
    clock.wait(4)
    logs = tracker.step()
    assert logs["generation_throughput_per_gpu"] == expected
    assert {k: v for k, v in logs.items() if "time" in k} == {"step_time": 4, "time/other": 4}
    keys = "by_worker/w1/generation_throughput", "by_worker/w1/idle_fraction"
    assert [logs.get(key) for key in keys] == ([100, 0.75] if names[0] else [None, None])


def test_a_workers_drains_add_up_and_those_of_a_node_run_side_by_side():
    tracker, node = RLTracker(prefix=""), RLTracker()
    for count, seconds in ((100, 1), (100, 9)):
        tracker.merge(generating(count, seconds), worker="one")
        node.merge(generating(count, seconds))
    tracker.merge(node.drain(), worker="node")
    logs = tracker.step()
    rates = [logs[f"by_worker/{name}/generation_throughput"] for name in ("one", "node")]
    assert logs["by_worker/node/idle_fraction"] == 0
    assert rates == pytest.approx([20, 100 + 100 / 9])
    assert logs["generation_throughput_per_gpu"] == pytest.approx(sum(rates) / 3)


def test_a_phase_that_spans_a_drain_is_split_and_a_silent_worker_costs_nothing_else():
    clock, tracker = Clock(), RLTracker(prefix="")
    worker, rates = RLTracker(clock=clock), []
    with worker.phase("generation"):
        for seconds in (2, 5):
            clock.wait(seconds)
            worker.record_tokens(**tokens(10))
            tracker.merge(worker.drain(), worker="w")
            rates.append(tracker.step()["by_worker/w/generation_throughput"])
        worker.record_tokens(**tokens(999))  # and it is never heard from again
    tracker.merge(generating(1, 1), worker="other one")
    logs = tracker.step()
    assert rates == [5, 2] and logs["cumulative_tokens"] == 21
    assert not any(key.startswith("by_worker/w/") for key in logs)


def test_ids_are_fresh_under_any_seed_and_the_last_1024_are_remembered():
    worker, tracker, snapshots = RLTracker(), RLTracker(prefix=""), []
    for _ in range(1025):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        worker.record("x", 1, stats=["count"])
        snapshots.append(worker.drain())
        tracker.merge(snapshots[-1])
    assert random.random() == random.Random(0).random() and tracker.step()["x_count"] == 1025
    for snapshot in snapshots[1:]:
        tracker.merge(snapshot)
    assert "x_count" not in tracker.step()


@pytest.mark.parametrize(
    "setting", [{"clip_low": 0.1}, {"pass_k": [3]}, {"pass_threshold": 1}, {"ratio_bounds": (0, 9)}]
)
def test_sums_with_another_meaning_are_refused(setting):
    worker, tracker = RLTracker(**setting, prefix="w/", tail_ratio=0.5), RLTracker(prefix="")
    record(worker, rollout())
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}`"):
        tracker.merge(worker.drain())
    worker.record_tokens(**tokens(5))
    tracker.merge(worker.drain())
    assert tracker.step()["total_num_tokens"] == 5
    with pytest.raises(TypeError, match="from_bytes"):
        tracker.merge(worker.drain().to_bytes())


@pytest.mark.filterwarnings("ignore:rlmetrics.*generation_lengths")
def test_a_workers_bad_call_raises_at_its_drain_or_is_passed_on_as_a_count():
    strict, lenient, tracker = RLTracker(), RLTracker(on_bad_input="warn"), RLTracker(prefix="")
    for worker in (strict, lenient):
        worker.record_tokens(**tokens(-1))
        worker.record_tokens(**tokens(5))
    with pytest.raises(ValueError, match="generation_lengths"):
        strict.drain()
    tracker.merge(strict.drain())
    tracker.merge(lenient.drain())
    with pytest.warns(UserWarning, match="generation_lengths"):
        logs = tracker.step()
    assert (logs["total_num_tokens"], logs["refused_calls"]) == (10, 1)


def test_a_slice_that_a_worker_had_to_pool_is_not_logged_in_part():
    tracker, worker = RLTracker(prefix="", max_slices=2), RLTracker()
    tracker.record("x", [1, 1], stats=["count"], by={"id": [5, 5000]})
    tracker.step()
    tracker.record("x", [1, 1], stats=["count"], by={"id": [5, 5000]})
    worker.record("x", torch.ones(6000), stats=["count"], by={"id": torch.arange(6000)})
    tracker.merge(worker.drain())
    with pytest.warns(UserWarning, match="pooled"):
        logs = tracker.step()
    assert {k: v for k, v in logs.items() if "by_" in k} == {
        "by_id/5/x_count": 2,
        "by_id/other/x_count": 6000,
    }


def _on_a_replica(rank, size):
    worker, tracker = RLTracker(), RLTracker(prefix="", is_replica=rank == 1)
    tracker.record_tokens(**tokens(10))
    if rank == 1:  # alone, although both trackers lie in a process group
        with Collectives() as collectives:
            worker.record_tokens(**tokens(500))
            tracker.merge(worker.drain(), worker="w")
        assert collectives.count == 0
    logs = tracker.step()
    return [logs[key] for key in ("total_num_tokens", "token_imbalance", "by_worker/w/num_samples")]


def test_merged_data_counts_on_a_replica_and_stays_out_of_the_imbalance():
    assert on_ranks(2, _on_a_replica) == [[510, 1, 1]] * 2


def test_under_lightning_rows_cover_several_drains_and_a_bad_snapshot_costs_itself():
    def step(module, seconds):
        get_tracker(module).merge(generating(100, seconds) if seconds else b"", worker="w")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        callback = RLMetricsCallback(every_n_steps=3, rename={"idle_fraction": "idle"})
        (row,) = fit([1, 0, 9], callback, module=Scripted(step)).logger.rows
    keys = "generation_throughput_per_gpu", "refused_calls", "by_worker/w/idle", "cumulative_tokens"
    assert [row[f"train/{key}"] for key in keys] == [20, 1, 0, 200]
    assert sum("rlmetrics" in str(w.message) for w in caught) == 1
    with pytest.raises(RuntimeError, match="belongs to a trainer"):
        callback.tracker.drain()


def test_a_rollouts_snapshot_is_small():
    worker, batch = RLTracker(), rollout(rows=128, length=2048)
    record(worker, batch, ["tokens", "rewards"])
    assert len(pickle.dumps(worker.drain())) < 4000
    record(worker, batch, ["tokens", "rewards", "logprobs"])
    assert len(worker.drain().to_bytes()) < 64_000


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_starts_empty():
    tracker, context, stop = RLTracker(prefix=""), multiprocessing.get_context("fork"), []
    tracker.record_tokens(**tokens(1000))

    def keep_recording():
        while not stop:
            tracker.record("x", 1.0)

    def work(queue):
        tracker.record_tokens(**tokens(7))
        queue.put(tracker.drain().to_bytes())

    (thread := threading.Thread(target=keep_recording)).start()
    try:
        for _ in range(5):
            queue = context.Queue()
            context.Process(target=work, args=[queue], daemon=True).start()
            tracker.merge(Snapshot.from_bytes(queue.get(timeout=30)))
    finally:
        stop.append(True)
        thread.join()
    assert tracker.step()["total_num_tokens"] == 1035
