"""Each recorded call counts once, whatever interrupts it and whoever else is at work."""

import contextlib
import linecache
import multiprocessing
import random
import shutil
import sys
import threading
import time
import warnings

import pytest
import torch

import rlmetrics
from rlmetrics import RLTracker
from rlmetrics.callbacks import RLMetricsCallback
from rlmetrics.extend import Run
from tests.support.fitting import Scripted, fit, tokens
from tests.support.ranks import on_ranks
from tests.support.runs import page_of, text_of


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
        batches = tracker._run.training._held._backlogs.values()
        largest = max(largest, sum(len(batch.calls) for batch in batches))
    assert largest * prompt.numel() <= 2**19 and tracker.step()["compared_tokens"] == 1200


@contextlib.contextmanager
def interrupted_after(lines):
    """Press Ctrl-C once the library has begun so many lines. The list gets how many it ran."""
    ran, folder = [0], rlmetrics.__path__[0]

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(folder):
            return None
        # Python never handles a signal between the end of a `with` block and its `__exit__`,
        # which a trace sees as a second visit of that line.
        if event == "line" and not _is_exit(frame):
            ran[0] += 1
            if ran[0] == lines:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield ran
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)


def _is_exit(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


def _calls(tracker, worker):
    logprobs, by = -torch.rand(2, 3), {"env": ["a", "b"]}
    worker.record_tokens(prompt_lengths=[0, 0], generation_lengths=[3, 3], by=by)
    snapshot = worker.drain()
    return [
        lambda: tracker.record_tokens(prompt_lengths=[0, 0], generation_lengths=[3, 3], by=by),
        lambda: tracker.record_logprobs(logprobs, logprobs, by=by),
        lambda: tracker.record("x", logprobs, stats=["count", "p50"], by=by),
        lambda: tracker.merge(snapshot, "w"),
    ]


_COUNTS = ("total_num_tokens", "compared_tokens", "x_count")


@pytest.mark.parametrize("seed", range(4))
def test_ctrl_c_in_a_step_loses_nothing(seed, tmp_path):
    draw, tracker, worker = random.Random(seed), RLTracker(prefix="", log_dir=tmp_path), RLTracker()
    lines = None
    for step in range(1, 26):
        for call in 3 * _calls(tracker, worker):
            call()
        logs = None
        with interrupted_after(lines and draw.randint(1, lines)) as ran:
            logs = tracker.step()
        lines, logs = lines or ran[0], logs or tracker.step()
        assert [logs.get(key) for key in _COUNTS] == [24, 18, 18]
        assert (logs["cumulative_tokens"], tracker.state_dict()["steps"]) == (24 * step, step)
    assert "25 steps" in text_of(page_of(tmp_path))


@pytest.mark.parametrize("seed", range(4))
def test_an_interrupted_call_counts_whole_or_not_at_all(seed):
    draw, tracker, worker = random.Random(seed), RLTracker(prefix=""), RLTracker()
    for _ in range(25):
        calls, earlier = _calls(tracker, worker), draw.randrange(3)
        call = draw.choice(calls[:3])
        for _ in range(earlier):
            call()
        with interrupted_after(int(2 ** draw.uniform(0, 10))):
            call()
        call()
        logs = tracker.step()
        key = _COUNTS[calls.index(call)]
        assert logs[key] in (6 * (earlier + 1), 6 * (earlier + 2)) and "refused_calls" not in logs
        assert logs[f"by_env/a/{key}"] == logs[f"by_env/b/{key}"] == logs[key] / 2


def _fail_before_the_gather(rank, size):
    is_broken = [False]

    def clock():
        if is_broken[0] and rank == 1:
            raise OSError("the clock is gone")
        return time.perf_counter()

    tracker = RLTracker(prefix="", clock=clock)
    tracker.record_tokens(**tokens(5))
    is_broken[0] = True
    with pytest.raises(Exception, match="the clock is gone") as caught:
        tracker.step()
    is_broken[0] = False
    return caught.type.__name__, str(caught.value), tracker.step()["total_num_tokens"]


@pytest.mark.slow
def test_a_rank_that_fails_before_the_gather_keeps_nobody_waiting():
    first, second = on_ranks(2, _fail_before_the_gather, timeout=60)
    assert first == ("RankFailedError", "Rank 1 failed with OSError: the clock is gone", 10)
    assert second == ("OSError", "the clock is gone", 10)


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
            tracker.merge(rlmetrics.Snapshot.from_bytes(queue.get(timeout=30)))
    finally:
        stop.append(True)
        thread.join()
    assert tracker.step()["total_num_tokens"] == 1035


def test_a_deleted_record_begins_anew(tmp_path):
    tracker = RLTracker(log_dir=tmp_path)
    for step in range(8):
        if step == 5:
            shutil.rmtree(tmp_path / "rlmetrics")
        tracker.record_tokens(**tokens(100))
        tracker.step()
    assert "800" in text_of(page_of(tmp_path))


@pytest.mark.parametrize("name", ["idle_fraction", "generation_throughput"])
def test_a_workers_own_value_keeps_its_name(name):
    worker, tracker = RLTracker(), RLTracker(prefix="")
    with worker.phase("generation"):
        worker.record_tokens(**tokens(5))
    worker.record(name, 123.0)
    tracker.merge(worker.drain(), "w")
    assert tracker.step()[f"by_worker/w/{name}"] == 123


def test_each_tracker_warns_of_its_own_faults():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        for _ in range(2):
            tracker = RLTracker(on_bad_input="warn")
            for _ in range(2):
                tracker.record_rewards("bad")
    assert len(shown) == 2


def test_a_sample_without_tokens_has_no_lag_in_a_turn():
    tracker, logprobs = RLTracker(prefix=""), -torch.rand(2, 3)
    mask = torch.tensor([[0, 0, 0], [1, 0, 1]])
    tracker.record_logprobs(logprobs, logprobs, mask, generation_mask=mask, policy_lag=[9, 1])
    assert tracker.step()["by_turn/0/policy_lag_mean"] == 1


def test_none_is_an_adapters_default_for_bad_input():
    assert Run(on_bad_input=None).settings["on_bad_input"] == "warn"


@pytest.mark.filterwarnings("ignore:rlmetrics")
def test_refused_calls_are_saved_and_reset_with_the_totals():
    def step(module, batch):
        return tokens(batch) | {"rewards": "bad" if batch == 2 else [1.0]}

    first, resumed = RLMetricsCallback(), RLMetricsCallback()
    fit([1, 2, 2], first, module=Scripted(step))
    resumed.load_state_dict(first.state_dict())
    assert "2 of the calls" in resumed.tracker.summary()
    fit([1, 1], first, module=Scripted(step))
    assert "of the calls" not in first.tracker.summary()
