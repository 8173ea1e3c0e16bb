"""The `keys` setting chooses what is logged."""

import pytest

from rlmetrics import RLTracker


@pytest.mark.parametrize(
    ("globs", "wanted"),
    [
        (["reward*", "!reward_m*", "!*_std*"], {"score"}),
        (["score", "by_*/reward"], {"score", "by_env/a/score"}),
        (["!*", "reward_max"], {"reward_max"}),
        ([], set()),
    ],
)
def test_globs_choose_the_keys(globs, wanted):
    tracker = RLTracker(keys=globs, rename={"reward": "score"})
    tracker.record_rewards([0.0, 1.0], by={"env": "a"})
    assert set(tracker.step()) == {f"train/{key}" for key in wanted}


def test_globs_that_only_leave_out_and_bad_ones():
    logs = RLTracker(keys=["!time/*"]).step()
    assert "train/step_time" in logs and "train/time/other" not in logs
    for bad in ("reward*", ["train/reward"], [""], [3]):
        with pytest.raises(ValueError, match="`keys`"):
            RLTracker(keys=bad)
