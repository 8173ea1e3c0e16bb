"""Recording and timing from threads and asyncio tasks."""

import asyncio
import heapq
import inspect
import itertools
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from rlmetrics import RLTracker
from rlmetrics.callbacks import RLMetricsCallback, get_tracker
from tests.support.data import Clock
from tests.support.fitting import Scripted, fit, loader, make_trainer, tokens
from tests.support.queued_device import QueuedDevice
from tests.support.ranks import on_ranks


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result(60)


def test_each_call_counts_once_and_whole_in_one_step(eager_switching):
    tracker, worker, rows = RLTracker(prefix=""), RLTracker(), []

    def produce(index):
        for count in range(150):
            with tracker.phase("generation"):
                target = worker if count % 3 == 0 else tracker
                target.record_tokens(**tokens(3), by={"thread": [index]})
                target.record("x", 1.0, stats=["count", "p50"])
            if count % 10 == 0:
                tracker.merge(worker.drain())

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(produce, index) for index in range(4)]
        while not all(job.done() for job in jobs):
            rows.append(tracker.step())
        [job.result() for job in jobs]
    tracker.merge(worker.drain())
    rows.append(tracker.step())
    assert sum("num_samples" in row for row in rows) > 3
    assert [sum(row.get(key, 0) for row in rows) for key in ("num_samples", "x_count")] == [
        600,
        600,
    ]
    assert rows[-1]["cumulative_tokens"] == 1800
    for row in rows:
        in_slices = sum(row.get(f"by_thread/{index}/num_samples", 0) for index in range(4))
        assert in_slices == row.get("num_samples", 0) and ("x_p50" in row) == ("x_count" in row)


class Timeline:
    """Runs tasks against a clock that jumps to the next one's time whenever all of them sleep."""

    def __init__(self):
        self.clock, self.sleepers, self.order = Clock(), [], itertools.count()
        self.tracker = RLTracker(prefix="", clock=self.clock)

    async def sleep(self, seconds):
        woken = asyncio.Event()
        heapq.heappush(self.sleepers, (self.clock.now + seconds, next(self.order), woken))
        await woken.wait()

    async def spend(self, phase, seconds):
        async with self.tracker.phase(phase):
            await self.sleep(seconds)

    def run(self, *coroutines):
        async def main():
            together = asyncio.gather(*coroutines)
            while not together.done():
                for _ in range(10):
                    await asyncio.sleep(0)
                if self.sleepers:
                    self.clock.now, _, woken = heapq.heappop(self.sleepers)
                    woken.set()
            return together.result()

        return asyncio.run(main())

    def times(self, *coroutines):
        self.run(*coroutines)
        return {key.removeprefix("time/"): value for key, value in self.tracker.step().items()}


def test_phases_of_two_tasks_overlap():
    line = Timeline()

    async def train():
        await line.sleep(1)
        await line.spend("training", 8)
        await line.sleep(3)

    found = line.times(line.spend("generation", 10), train())
    assert found == {"step_time": 12, "generation": 10, "training": 8, "other": 2}


def test_concurrent_requests_count_wall_time():
    line = Timeline()

    @line.tracker.phase("generation")
    async def generate(seconds):
        await line.sleep(seconds)

    async def episode(seconds):
        await generate(seconds)
        await line.spend("reward", 2)

    assert inspect.iscoroutinefunction(generate) and generate.__name__ == "generate"
    found = line.times(*map(episode, (2, 4, 6, 8)))
    assert found == {"step_time": 10, "generation": 8, "reward": 8, "other": 0}


def test_a_pause_stops_the_step_only_in_the_task_that_steps():
    line = Timeline()

    async def other():
        async with line.tracker.phase("generation"):
            await line.sleep(4)
            await line.tracker.paused()(line.sleep)(3)

    async def stepper():
        await line.sleep(1)
        async with line.tracker.paused():
            await line.sleep(2)
        await line.sleep(5)
        return line.tracker.step()

    _, logs = line.run(other(), stepper())
    assert logs == {"step_time": 6, "time/generation": 4, "time/other": 4, "time/paused": 2}


def test_a_cancelled_task_leaves_its_phase():
    line = Timeline()

    async def cancel():
        task = asyncio.ensure_future(line.spend("generation", 3))
        await line.sleep(1)
        task.cancel()
        await line.sleep(4)

    assert line.times(cancel()) == {"step_time": 5, "generation": 1, "other": 4}


def test_a_pause_in_a_background_thread_leaves_the_step_running():
    clock = Clock()
    tracker = RLTracker(prefix="", clock=clock)
    in_a_thread(tracker.phase("generation")(tracker.paused()(clock.wait)), 1)
    assert tracker.step() == {"step_time": 1, "time/generation": 0, "time/other": 1}


def test_times_measured_elsewhere():
    clock = Clock()
    tracker = RLTracker(prefix="", clock=clock)
    tracker.record_time("generation", 4)
    tracker.record_time("generation", 2)
    tracker.record_tokens(**tokens(600))
    logs = tracker.step(seconds=10)
    keys = (
        "step_time",
        "time/generation",
        "time/other",
        "throughput",
        "generation_throughput_per_gpu",
    )
    assert [logs[key] for key in keys] == [10, 6, 4, 60, 100]
    for call in (
        lambda: tracker.record_time("data", -1),
        lambda: tracker.step(seconds=float("nan")),
    ):
        with pytest.raises(ValueError, match="`seconds`"):
            call()
    with pytest.raises(ValueError, match="not declared"):
        tracker.record_time("rollout", 1)


def test_a_background_threads_phase_is_not_timed_by_the_trainers_queue(monkeypatch):
    device, tracker = QueuedDevice(monkeypatch), RLTracker(prefix="")
    with tracker.phase("training"):
        device.queue(0.5)
    in_a_thread(tracker.phase("generation")(time.sleep), 0.2)
    logs = tracker.step()
    assert logs["time/generation"] >= 0.2 and logs["time/training"] >= 0.5


def test_a_producer_does_not_wait_for_the_device(monkeypatch):
    device, tracker = QueuedDevice(monkeypatch), RLTracker(prefix="")
    waiting, produced = threading.Event(), threading.Event()

    def synchronize():
        waiting.set()
        assert produced.wait(30), "the producer is stuck behind the wait"

    def produce():
        waiting.wait(30)
        with tracker.phase("generation"):
            tracker.record_tokens(**tokens(5))
        produced.set()

    device.synchronize = synchronize
    threading.Thread(target=produce).start()
    assert "time/generation" in tracker.step() and produced.is_set()
    assert tracker.step()["total_num_tokens"] == 5


def _produce_beside_a_slow_rank(rank, size):
    clock, signal = Clock(), dist.new_group(backend="gloo")
    tracker = RLTracker(prefix="", clock=clock)

    def produce():
        time.sleep(0.5)  # until this rank is in the collective
        with tracker.phase("generation"):
            clock.wait(7)
            tracker.record_tokens(**tokens(5))
        dist.barrier(signal)

    if rank == 0:
        producer = threading.Thread(target=produce)
        producer.start()
    else:
        dist.barrier(signal)  # so this rank steps only once the other's producer is done
    return [tracker.step(), tracker.step()]


def test_a_producer_goes_on_while_its_rank_waits_in_the_collective():
    rows = on_ranks(2, _produce_beside_a_slow_rank, timeout=60)[0]
    assert [
        sum(row.get(key, 0) for row in rows) for key in ("total_num_tokens", "time/generation")
    ] == [5, 7]


def test_threads_under_lightning_record_into_the_loop_that_their_handle_is_from():
    class Module(Scripted):
        def on_validation_start(self):
            self.earlier = getattr(self, "latest", self.from_training)
            self.latest = get_tracker(self)

        def on_train_start(self):
            self.from_training = get_tracker(self)

    def step(module, count):
        if not module.training:
            in_a_thread(lambda: module.from_training.record_tokens(**tokens(1)))
            in_a_thread(lambda: module.earlier.record_tokens(**tokens(10)))
            in_a_thread(lambda: module.latest.record_tokens(**tokens(100)))
            module.from_training.record_tokens(**tokens(1000))
        elif hasattr(module, "latest"):
            in_a_thread(lambda: module.latest.record_tokens(**tokens(10_000)))
        return {"rewards": [1.0]}

    logger = fit([1], module=Module(step), val=[[1]], max_epochs=3).logger
    assert logger.column("val/total_num_tokens") == [1100] * 3
    assert logger.column("train/total_num_tokens") == [10_011] * 2


def test_another_threads_calls_do_not_hide_the_steps_dict():
    def step(module, count):
        in_a_thread(lambda: get_tracker(module).record_tokens(**tokens(7)))
        return tokens(count)

    assert fit([100], module=Scripted(step)).logger.column("train/total_num_tokens") == [107]


def test_a_threads_pause_holds_for_its_task_that_steps():
    line = Timeline()

    async def iteration():
        await line.sleep(1)
        return line.tracker.step()

    with line.tracker.paused():
        line.clock.wait(10)
    assert line.run(iteration()) == [{"step_time": 1, "time/other": 1, "time/paused": 10}]


def test_decorating_a_generator_is_warned_of():
    with pytest.warns(UserWarning, match="is a generator"):
        assert list(RLTracker().phase("generation")(lambda: (yield 1))()) == [1]


def test_without_a_fit_every_thread_records_into_the_evaluation():
    callback = RLMetricsCallback()
    handle, trainer = callback.tracker, make_trainer(callback)
    module = Scripted(lambda _, count: in_a_thread(lambda: handle.record_tokens(**tokens(count))))
    trainer.validate(module, loader([5]), verbose=False)
    assert trainer.logger.column("val/total_num_tokens") == [5]


def test_tasks_inside_a_lightning_step_are_not_also_training_time():
    line = Timeline()

    def step(module, count):
        line.tracker = get_tracker(module)
        line.run(line.spend("generation", 3), line.spend("generation", 2))
        line.clock.wait(1)
        return tokens(count)

    (row,) = fit([1], RLMetricsCallback(clock=line.clock), module=Scripted(step)).logger.rows
    assert (row["train/time/generation"], row["train/time/training"]) == (3, 1)


def test_an_evaluations_handle_stays_with_its_tracker_in_a_pickle():
    tracker = RLTracker(prefix="")
    with tracker.evaluate() as val:
        val.record_rewards([0.0])
    tracker, val = pickle.loads(pickle.dumps((tracker, val)))
    val.record_rewards([1.0])
    assert (val.logs["val/reward"], tracker.step()["reward"]) == (0, 1)
