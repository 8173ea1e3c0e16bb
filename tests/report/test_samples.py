"""`record_samples`, and the completions that the record keeps."""

import json
from pathlib import Path

import pytest
import torch

from rlmetrics import RLTracker
from rlmetrics.callbacks import RLMetricsCallback
from tests.support.fitting import Scripted, fit, tokens
from tests.support.ranks import on_ranks
from tests.support.runs import kept_samples, page_of, text_of


def record(tracker, rewards):
    texts = [f"answer {reward}" + "!" * (reward == 2) for reward in rewards]
    tracker.record_samples(["question"] * len(texts), texts, rewards)


def winners(samples):
    return {kind: each["completion"] for each in samples for kind in each["kinds"]}


def on_a_rank(rank, size, folder):
    tracker = RLTracker(log_dir=folder)
    record(tracker, [[0, 1], [2, 3]][rank])
    tracker.step()


def test_the_extremes_of_all_ranks_are_kept(tmp_path):
    on_ranks(2, on_a_rank, tmp_path)
    expected = {"worst": "answer 0", "longest": "answer 2!", "best": "answer 3"}
    assert winners(kept_samples(tmp_path)[0]).items() >= expected.items()


def test_a_workers_samples_come_with_its_name(tmp_path):
    tracker, worker = RLTracker(log_dir=tmp_path), RLTracker()
    record(tracker, [0, 1])
    record(worker, [5])
    snapshot = worker.drain()
    tracker.merge(type(snapshot).from_bytes(snapshot.to_bytes()), worker="w1")
    tracker.step()
    (best,) = (each for each in kept_samples(tmp_path)[0] if "best" in each["kinds"])
    assert (best["completion"], best["by"]) == ("answer 5", {"worker": "w1"})


def test_intervals_grow_and_an_incident_is_shown_from_both_sides(tmp_path):
    tracker = RLTracker(log_dir=tmp_path, on_alarm="ignore")
    for step in range(200):
        tracker.record_rewards(torch.full((8,), 0.9 if step < 170 else 0.1))
        tracker.record_samples(["q"], [[{"role": "assistant", "content": f"said at {step}"}]])
        tracker.step()
    assert len(kept_samples(tmp_path)) < 25
    text = text_of(page_of(tmp_path))
    assert "Step 168, before reward_collapse" in text and "assistant: said at 17" in text


@pytest.mark.parametrize("keep", [None, True, False])
def test_the_callback_keeps_text_only_if_asked(tmp_path, keep):
    module = Scripted(lambda _, batch: tokens(batch) | {"prompts": ["p"], "completions": ["c"]})
    fit([1], RLMetricsCallback(log_dir=tmp_path, keep_samples=keep), module=module)
    assert bool(kept_samples(tmp_path)) == bool(keep)


@pytest.mark.parametrize(
    "arguments,cause",
    [
        ((["p"], "text"), "must be a list"),
        ((["p"], [[1, 2]]), "Decode token ids"),
        ((["p"], ["a", "b"]), "`prompts` has 1 entries"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        RLTracker().record_samples(*arguments)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_costs_a_warning(tmp_path):
    tracker = RLTracker(log_dir=tmp_path)
    record(tracker, [0])
    tracker.step()
    (file,) = tmp_path.glob("_rlmetrics/*.samples.jsonl")
    assert json.loads(file.read_text())["step"] == 0
    file.unlink()
    file.symlink_to("/dev/full")
    record(tracker, [0])
    tracker.record_rewards([1.0])
    with pytest.warns(UserWarning, match="No space"):
        assert tracker.step()["train/reward"] == 1
    file.unlink()
    assert "record has no text" in text_of(page_of(tmp_path))
