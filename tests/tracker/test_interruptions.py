"""Each recorded call counts once, whatever interrupts it or its step."""

import contextlib
import linecache
import os
import random
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import rlmetrics
from rlmetrics import RLTracker
from tests.support.fitting import tokens
from tests.support.ranks import on_ranks
from tests.support.runs import page_of, text_of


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


def test_ctrl_c_in_the_last_lines_of_a_step_counts_it_once():
    """These lines hold the assignment with which the step counts."""
    tracker = RLTracker(prefix="")
    for step in range(120):
        tracker.record_tokens(**tokens(5))
        with interrupted_after(None) as ran:
            tracker.step()
        tracker.record_tokens(**tokens(5))
        with interrupted_after(ran[0] - 3 * step):
            tracker.step()
        assert tracker.step()["cumulative_tokens"] == 10 * (step + 1)


def _press_ctrl_c_while_waiting(rank, size):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tracker, first = RLTracker(prefix=""), [os.getpid()]
    dist.broadcast_object_list(first)
    tracker.record_tokens(**tokens(5))
    if rank == 0:
        with pytest.raises(KeyboardInterrupt):
            tracker.step()
    else:
        time.sleep(1)  # until the first rank waits in the collective
        os.kill(first[0], signal.SIGINT)
    counts = [tracker.step()["cumulative_tokens"]]
    tracker.record_tokens(**tokens(1))
    return [*counts, tracker.step()["cumulative_tokens"]]


@pytest.mark.slow
def test_ctrl_c_on_a_rank_that_waits_for_the_others_keeps_them_in_step():
    assert on_ranks(2, _press_ctrl_c_while_waiting, timeout=90) == [[10, 12]] * 2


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
