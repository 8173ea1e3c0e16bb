"""The snapshots that each release wrote still merge, whole."""

import pytest

from rlmetrics import RLTracker, Snapshot
from tests.stored.calls import Doubt
from tests.stored.files import assert_has, expected, read_bytes, without_passing
from tests.support.runs import page_of, text_of

pytestmark = pytest.mark.filterwarnings("ignore:rlmetrics")

WORKERS = {
    "0.2.0": {"w0": "snapshot_0", 1: "snapshot_1", None: "snapshot_2"},
    "0.3.0": {"w0": "snapshot"},
}


def merged(release, *, is_rewritten=False, **settings):
    """Each snapshot comes twice, as after a retry."""
    tracker = RLTracker(metrics=[Doubt()], on_bad_input="warn", clock=lambda: 0.0, **settings)
    for worker, name in 2 * list(WORKERS[release].items()):
        data = read_bytes(f"{release}/{name}.bin.gz")
        if is_rewritten:
            data = Snapshot.from_bytes(data).to_bytes()
        tracker.merge(Snapshot.from_bytes(data), worker)
    return tracker.step(seconds=10)


def wanted(release):
    """Without the grades, which better checks may give otherwise to random inputs."""
    logs = expected(release)["snapshot"]
    return {key: x for key, x in logs.items() if not key.endswith("_severity")}


@pytest.mark.parametrize("is_rewritten", [False, True])
@pytest.mark.parametrize("release", WORKERS)
def test_they_give_every_key_that_they_gave(release, is_rewritten):
    assert_has(merged(release, is_rewritten=is_rewritten, pass_threshold=0.0), wanted(release))


@pytest.mark.parametrize("release", WORKERS)
def test_those_of_default_settings_merge_under_todays(release):
    assert_has(merged(release), without_passing(wanted(release)))


def test_a_workers_completions_reach_the_report(tmp_path):
    merged("0.3.0", log_dir=tmp_path, keep_samples=True)
    assert "A worker's answer" in text_of(page_of(tmp_path))
