"""What `on_alarm` does in a loop of one's own."""

import pickle
import subprocess
import sys
import threading

import pytest

import rlmetrics
from rlmetrics import RLTracker, RunStopped
from rlmetrics._tracker import alarms
from rlmetrics.extend import Check
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:rlmetrics")


def is_high(rows):
    return rows["x"][-1] > 0 and "It is high."


HIGH = Check("high", is_high, needs=["x"], severity="error", for_rows=1, clear_rows=1)


def stops_in(tracker, values):
    stops = []
    for value in values:
        tracker.record("x", value)
        try:
            tracker.step()
        except RunStopped as stop:
            stops.append(stop)
    return stops


def test_stop_ends_the_step_and_raises_once_for_an_incident(tmp_path):
    tracker = RLTracker(on_alarm="stop", checks=[HIGH], log_dir=tmp_path)
    first, second = stops_in(tracker, [0, 1, 2, 3, 0, 0, 4, 5])
    assert (first.finding.since_step, first.logs["train/x"]) == (1, 1)
    assert (second.finding.since_step, second.logs["train/health_severity"]) == (6, 2)
    assert [row["x"] for row in rlmetrics.load_run(tmp_path)] == [0, 1, 2, 3, 0, 0, 4, 5]
    copy = pickle.loads(pickle.dumps(first))
    assert (copy.logs, copy.finding) == (first.logs, first.finding)
    assert str(copy) == "high (error) since step 1: It is high."


def test_an_error_that_stood_at_the_checkpoint_does_not_stop_the_resumed_run():
    tracker, resumed = (RLTracker(on_alarm="stop", checks=[HIGH]) for _ in range(2))
    assert len(stops_in(tracker, [1])) == 1
    resumed.load_state_dict(tracker.state_dict())
    assert stops_in(resumed, [1, 1]) == [] and resumed.health().severity == "error"


def test_a_warning_and_a_muted_error_stop_nothing():
    mild = Check("mild", is_high, needs=["x"], for_rows=1)
    tracker = RLTracker(on_alarm="stop", checks=[HIGH, mild], mute=["high"])
    assert stops_in(tracker, [1, 1]) == [] and tracker.health().severity == "warning"


def _stop_and_block(rank, size):
    (stop,) = stops_in(RLTracker(on_alarm="stop", checks=[HIGH]), [0, rank, rank])
    alarms.WAIT_SECONDS, never = 0.1, threading.Event()
    blocked = RLTracker(on_alarm=lambda _: never.wait(), checks=[HIGH])
    stops_in(blocked, [1, 0, 1, 1])
    never.set()
    return stop.finding, stop.logs["train/x"], blocked.state_dict()["steps"]


@pytest.mark.slow
def test_all_ranks_stop_together_and_none_waits_for_a_function_that_blocks():
    first, second = on_ranks(2, _stop_and_block)
    assert first == second and first[1:] == (0.5, 4)


def test_a_slow_function_gets_every_finding_in_order(monkeypatch):
    monkeypatch.setattr(alarms, "WAIT_SECONDS", 0.01)
    heard, may_go_on, is_done = [], threading.Event(), threading.Event()

    def notify(finding):
        may_go_on.wait()
        heard.append((finding.since_step, finding.until_step))
        if len(heard) == 3:
            is_done.set()

    tracker = RLTracker(on_alarm=notify, checks=[HIGH])
    with pytest.warns(UserWarning, match="has not returned.*It is high") as shown:
        stops_in(tracker, [1, 0, 1])
    assert len(shown) == 1 and heard == []
    may_go_on.set()
    assert is_done.wait(30) and heard == [(0, None), (0, 1), (2, None)]


def test_an_async_function_is_awaited():
    heard = []

    async def notify(finding):
        heard.append(finding.cause)

    stops_in(RLTracker(on_alarm=notify, checks=[HIGH]), [1])
    assert heard == ["high"]


def test_a_function_may_end_the_program():
    with pytest.raises(SystemExit):
        stops_in(RLTracker(on_alarm=lambda _: sys.exit(3), checks=[HIGH]), [1])


@pytest.mark.slow
def test_an_alarm_of_the_last_step_is_delivered_before_the_program_exits():
    program = """
import time, rlmetrics
from rlmetrics._tracker import alarms
alarms.WAIT_SECONDS = 0
tracker = rlmetrics.RLTracker(on_alarm=lambda finding: (time.sleep(0.5), print(finding.cause)))
tracker.record_rewards([float("nan")])
tracker.step()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, b"nonfinite\n")
