"""Things that happen in ordinary runs, and that must give neither a wrong alarm nor a bare "ok"."""

import pytest
import torch

import rlmetrics
from rlmetrics import RLTracker
from rlmetrics.extend import Check

pytestmark = pytest.mark.filterwarnings("ignore:.*pass@k")


def passes(chance, count=128):
    return (torch.rand(count) < chance).float()


def run(steps, arguments, seed=0, **settings):
    torch.manual_seed(seed)
    tracker, rows = RLTracker(**{"on_alarm": "ignore"} | settings), []
    for step in range(steps):
        tracker.record_rewards(**arguments(step), group_size=8)
        rows.append(tracker.step())
    return tracker.health(), rows


def dip(step):
    return {"rewards": passes(0.1 if 30 <= step < 45 else 0.7)}


@pytest.mark.parametrize("seed", range(4))
def test_a_recovery_is_no_hack_and_no_trend(seed):
    told = []
    health, rows = run(100, dip, seed, on_alarm=lambda finding: told.append(str(finding)))
    assert [finding.cause for finding in health.findings] == ["reward_collapse"]
    assert (health.severity, health.trend) == ("ok", "flat")
    assert ["cleared at step" in line for line in told] == [False, True]
    assert rlmetrics.check(rows).findings[0].where == health.findings[0].where


def test_learning_only_the_format_does_not_solve_the_task():
    def arguments(step):
        form = 0.1 * passes(0.3 + step / 20)
        return {"rewards": form, "parts": {"accuracy": 0 * form, "format": form}}

    health, _ = run(45, arguments)
    assert (health.severity, health.findings[0].cause) == ("error", "no_signal")


def test_a_format_that_is_always_met_is_only_noted():
    def arguments(step):
        parts = {"accuracy": passes(0.3 + step / 200), "format": torch.full((128,), 0.1)}
        return {"rewards": sum(parts.values()), "parts": parts}

    assert [(f.cause, f.severity) for f in run(80, arguments)[0].findings] == [("dead_part", "ok")]


def test_rewards_that_stop_coming_are_named_as_unchecked():
    health, _ = run(
        80, lambda step: {"rewards": passes(0.6), "sample_mask": torch.full((128,), step < 30)}
    )
    assert health.unchecked["reward_collapse"] == "reward after step 29"


def mixed(easy, hard, hard_chance):
    rewards = torch.cat([passes(0.8, easy), passes(hard_chance, hard)])
    return {"rewards": rewards, "by": {"env": ["easy"] * easy + ["hard"] * hard}}


@pytest.mark.parametrize("seed", range(3))
def test_a_new_mix_of_environments_is_no_collapse(seed):
    health, _ = run(80, lambda step: mixed(*((96, 32) if step < 40 else (32, 96)), 0.2), seed)
    assert health.findings == ()


def test_the_alarm_of_a_removed_environment_clears():
    health, _ = run(90, lambda step: mixed(96, 32 * (step < 45), 0.8 if step < 30 else 0.05))
    assert health.severity == "ok" and health.findings[0].where["env"] == "hard"


def test_a_check_that_fails_has_not_passed():
    with pytest.warns(UserWarning, match="'mine' failed"):
        health, _ = run(3, dip, checks=[Check("mine", lambda _: True, needs=["reward"])])
    assert health.unchecked["mine"] == "a test that does not fail"


def test_groups_that_are_spread_over_workers_have_a_signal():
    by = {"worker": [f"w{row % 8}" for row in range(128)]}
    assert run(20, lambda _: {"rewards": passes(0.5), "by": by})[0].findings == ()


def test_the_unluckiest_of_many_small_slices_is_no_collapse():
    by = {"worker": [f"w{row % 64}" for row in range(128)]}
    health, _ = run(100, lambda _: {"rewards": torch.rand(128).round(), "by": by}, seed=6)
    assert not health.findings
