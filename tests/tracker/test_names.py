"""Slices and own values get stable names, and stay bounded whatever a job brings."""

import json
import pickle
import warnings

import pytest
import torch

from rlmetrics import MaskedStats, RLTracker
from rlmetrics.metrics._limiter import MAX_NAMES
from rlmetrics.metrics._rewards.open_groups import MAX_GROUPS
from tests.support.data import DATA, computed
from tests.support.ranks import on_ranks


def sliced(logs, key="reward", axis="env"):
    found = {
        k.split("/")[1]: v
        for k, v in logs.items()
        if k.startswith(f"by_{axis}/") and k.endswith(f"/{key}")
    }
    return found


def step(tracker, labels):
    tracker.record_rewards(list(range(len(labels))), by={"env": labels})
    return sliced(tracker.step())


def test_values_that_look_alike_never_share_a_name():
    labels = ["a/b", "a_b", "a=b", "other", 1, "1", "数学", "物理", "", "..", "x" * 500, "x" * 501]
    found = step(RLTracker(prefix=""), labels)
    assert sorted(found.values()) == list(range(len(labels)))
    assert (found["a_b"], found["1"]) == (0, 4) and "other" not in found
    assert all(name.isascii() and len(name) < 80 for name in found)


def test_the_first_values_keep_their_places_also_after_a_resume():
    tracker = RLTracker(prefix="", max_slices=3)
    assert step(tracker, ["z", None]) == {"z": 0}
    with pytest.warns(UserWarning, match="more than 3 values") as caught:
        assert step(tracker, ["d", "c/", "b", 10]) == {"10": 3, "b": 2, "other": 0.5}
        assert step(tracker, ["a", "z"]) == {"other": 0, "z": 1}
    assert len(caught) == 1
    resumed = RLTracker(prefix="", max_slices=3)
    resumed.load_state_dict(json.loads(json.dumps(tracker.state_dict())))
    assert resumed.summary() == tracker.summary()
    with pytest.warns(UserWarning, match="pooled"):
        assert step(resumed, ["a", "z", 10, "10"]) == {"other": 1.5, "z": 1, "10": 2}


@pytest.mark.filterwarnings("ignore:rlmetrics")
def test_the_saved_state_of_format_2_loads_whole():
    state = json.loads((DATA / "tracker_state_v2.json").read_text())
    tracker = RLTracker(prefix="", max_slices=3)
    tracker.load_state_dict(state)
    assert tracker.state_dict().items() >= (state | {"format_version": 3}).items()
    assert step(tracker, ["a_b", "a/b", 7, "new"]) == {
        "a_b": 1,
        "a_b_b3123f": 0,
        "7": 2,
        "other": 3,
    }


@pytest.mark.parametrize(
    "change", [{"names": 3}, {"names": [["slices", "env", [[None, "a"]]]]}, {"slices": [1]}]
)
def test_a_damaged_state_of_format_2_is_refused(change):
    state = json.loads((DATA / "tracker_state_v2.json").read_text())
    with pytest.raises(ValueError, match=next(iter(change))):
        RLTracker().load_state_dict(state | change)


def test_rename_applies_in_slices_and_wins_over_our_keys():
    rename = {"reward": "return_mean", "by_env/b/reward_std": None, "reward_part/f": "format"}
    tracker = RLTracker(rename=rename)
    tracker.record_rewards([1, 3], parts={"f": [0, 1]}, by={"env": ["a", "b"]})
    tracker.record_critic([[0.0], [0.0]], [[9.0], [9.0]], by={"env": ["a", "b"]})
    with pytest.warns(UserWarning, match="hides rlmetrics' own 'return_mean'") as caught:
        logs = tracker.step()
    assert len(caught) == 1
    keys = "return_mean", "by_env/b/return_mean", "format", "by_env/b/format", "by_env/a/reward_std"
    assert [logs[f"train/{key}"] for key in keys] == [2, 3, 0.5, 1, 0]
    assert not {"train/by_env/b/reward_std", "train/by_env/a/reward"} & logs.keys()


def _slice_by_prompt(rank, size):
    tracker, sizes, keys = RLTracker(prefix=""), [], set()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for index in range(4):
            for call in range(20):
                ids = torch.arange(500) + 500 * (call + 20 * (rank + 2 * index))
                tracker.record_rewards(torch.ones(500), by={"prompt": ids})
                tracker.record("x", torch.ones(500), stats=["count"], by={"prompt": ids})
            held = len(pickle.dumps(tracker))
            logs = tracker.step()
            keys |= logs.keys()
            assert sum(sliced(logs, "x_count", "prompt").values()) == 20_000
            sizes.append((held, tracker._exchange._envelopes[1].size))
    return sizes, len(keys), len(caught)


def test_slicing_by_prompt_id_stays_bounded_and_is_warned_of_once():
    for rank, (sizes, keys, warned) in enumerate(on_ranks(2, _slice_by_prompt)):
        assert all(held < 2_000_000 and envelope == 72 * 1024 for held, envelope in sizes)
        assert keys < 65 * 3 + 20 and warned == 1 - rank


def test_an_admitted_slice_stays_exact_while_thousands_of_others_are_pooled():
    tracker = RLTracker(prefix="", max_slices=1)
    step(tracker, ["z"])
    for call in range(30):
        labels = ["z", *(f"{call}-{index}" for index in range(999))]
        tracker.record("x", torch.ones(1000), stats=["count"], by={"env": labels})
    with pytest.warns(UserWarning, match="pooled"):
        assert sliced(tracker.step(), "x_count") == {"z": 30, "other": 30 * 999}


def test_names_built_from_a_counter_stay_bounded():
    tracker, keys = RLTracker(prefix=""), set()
    with pytest.warns(UserWarning) as caught:
        for index in range(3):
            for call in range(3000 if index == 1 else 10):
                tracker.record(f"loss_{index}_{call}", 1.0)
                tracker.record("kept", 1.0, stats=["count"], by={f"axis_{index}_{call % 50}": 0})
            logs = tracker.step()
            keys |= logs.keys()
            assert logs["kept_count"] == call + 1
    assert sum("loss" in key for key in keys) == MAX_NAMES - 1
    assert sum(key.startswith("by_") for key in keys) == 32
    assert sorted(str(w.message)[33:47] for w in caught) == ["1,024 own valu", "32 axes in `by"]


def test_past_the_limit_of_groups_their_keys_are_absent():
    tracker = RLTracker(prefix="")
    for groups, expected in ((MAX_GROUPS, 1), (MAX_GROUPS + 1, None), (2, 1)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for ids in torch.arange(groups).chunk(3):
                tracker.record_rewards(torch.ones(len(ids)), group_ids=ids)
            tracker.record_rewards([1.0], group_size=1)
            logs = tracker.step()
        assert (logs.get("pass_at_1"), logs["reward"]) == (expected, 1)
        assert len(caught) == (expected is None)


def test_a_metrics_state_stays_bounded():
    stats = MaskedStats(["count"], max_slices=4)
    for call in range(300):
        stats.update(torch.ones(100), by={"prompt": torch.arange(100) - 100 * call})
    assert max(map(len, stats.metric_state.values())) < 10_000
    with pytest.warns(UserWarning, match="pooled"):
        found = sliced(computed(stats, []), "count", "prompt")
    assert found == {**{str(index - 29_900): 1 for index in range(4)}, "other": 29_996}
