"""Runs that release 0.1.0 saved go on where they stopped."""

import shutil

import pytest

import rlmetrics
from tests.released.programs import RELEASED, fit_lightning, read_json, track_step, trl_trainer
from tests.support.data import Clock
from tests.support.tiny_model import save_tiny_model

CUMULATIVE = "train/cumulative_tokens"


def released_column(program, key):
    return [row[key][1] for row in read_json("logs")[program] if key in row]


def test_the_tracker():
    clock, saved = Clock(), read_json("tracker_state")
    tracker = rlmetrics.RLTracker(clock=clock)
    tracker.load_state_dict(read_json("tracker_state"))
    for index in range(3):
        logs = track_step(tracker, clock, index)
    # The saved run took these same three steps, so every total doubles.
    assert logs[CUMULATIVE] == 2 * released_column("tracker", CUMULATIVE)[-1]
    state = tracker.state_dict()
    for name in ("steps", "cumulative_tokens", "samples", "step_seconds", "device_seconds"):
        assert state[name] == 2 * saved[name], name
    for phase, seconds in saved["phase_seconds"].items():
        assert state["phase_seconds"][phase] == 2 * seconds, phase


def test_a_lightning_fit():
    trainer = fit_lightning(max_epochs=2, ckpt_path=RELEASED / "lightning.ckpt")
    first_epoch = released_column("lightning", CUMULATIVE)
    assert trainer.logger.steps(CUMULATIVE) == [3, 4, 5]
    assert trainer.logger.column(CUMULATIVE) == [first_epoch[-1] + n for n in first_epoch]
    state = trainer.callbacks[0].tracker.state_dict()
    assert (state["steps"], state["samples"], state["step_seconds"]) == (6, 96, 42)


@pytest.mark.filterwarnings("ignore:.*experimental", "ignore:.*pin_memory")
def test_a_trl_run(tmp_path):
    pytest.importorskip("trl")
    model, ours = save_tiny_model(tmp_path / "model"), "rlmetrics/train/"
    trl_trainer(model, max_steps=2).train()
    shutil.copyfile(RELEASED / "trainer_state.json", "out/checkpoint-2/trainer_state.json")
    saved = read_json("trainer_state")["stateful_callbacks"]["rlmetrics"]

    trainer = trl_trainer(model, max_steps=3)
    trainer.train(resume_from_checkpoint="out/checkpoint-2")
    rows = [row for row in trainer.state.log_history if ours + "step_time" in row]
    assert [row["step"] for row in rows] == [1, 2, 3]
    total = saved["cumulative_tokens"] + rows[-1][ours + "total_num_tokens"]
    assert rows[-1][ours + "cumulative_tokens"] == total
    state = trainer.rl_tracker.state_dict()
    assert (state["steps"], state["samples"], state["step_seconds"]) == (3, 12, 3)
