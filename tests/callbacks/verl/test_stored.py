"""verl's real `fit()` goes on from the `rlmetrics.json` of earlier releases."""

import json
from pathlib import Path

import pytest

import rlmetrics
from tests.callbacks.verl.fitting import Job, dict_queue
from tests.stored.files import read_bytes, read_json, standing

pytestmark = pytest.mark.filterwarnings("ignore:rlmetrics", "ignore:Disabled critic")


def fit(steps):
    with dict_queue():
        return Job(f"trainer.total_training_steps={steps}", "trainer.test_freq=-1").fit()


def state_file(step):
    return Path(f"checkpoints/global_step_{step}/rlmetrics.json")


def resumed(path, step, until):
    """Return the logs of the steps after `step`, and the state after the last one."""
    fit(step)
    state_file(step).write_bytes(read_bytes(path))
    return fit(until), json.loads(state_file(until).read_text())


def test_the_alarms_stand_and_then_clear():
    logs, state = resumed("0.3.0/rlmetrics.json", 6, 18)
    tokens = read_json("0.3.0/rlmetrics.json")["cumulative_tokens"]
    assert logs[7]["rlmetrics/cumulative_tokens"] == tokens + logs[7]["rlmetrics/total_num_tokens"]
    assert logs[7]["rlmetrics/health_severity"] == 2
    tracker = rlmetrics.RLTracker()
    tracker.load_state_dict(state)
    assert {each.cause for each in tracker.health().findings} >= {"temperature", "nonfinite"}
    assert state["steps"] == 18
    # The job runs on the real clock, so on a busy machine other alarms may stand.
    assert {"temperature", "nonfinite"}.isdisjoint(standing(tracker.health()))


def test_a_step_too_many_in_format_2_is_corrected():
    assert read_json("0.2.0/tracker_state_2.json")["steps"] == 2
    assert resumed("0.2.0/tracker_state_2.json", 1, 2)[1]["steps"] == 2
