"""The states that each release's metrics saved still load, compute, grow and merge."""

import functools

import pytest
from torch import nn

import rlmetrics
from tests.stored.calls import make_metric, update
from tests.stored.files import assert_has, expected, plain, read_tensors, without_passing

FILES = {"0.1.0": "pt", "0.2.0": "pt.gz", "0.3.0": "pt.gz"}
# torchmetrics does not save its count of updates, so it takes a loaded metric for an empty one.
pytestmark = pytest.mark.filterwarnings("ignore:The ``compute`` method", "ignore:rlmetrics")
both_ways = pytest.mark.parametrize("method", ["load_state_dict", "merge_state"])


@functools.cache
def states(release):
    found = read_tensors(f"{release}/metric_states.{FILES[release]}")
    if release == "0.1.0":  # its file is laid out a little differently
        masks = {"RewardStats": "sample_mask", "TokenCounts": "generation_mask"}
        found["saved"] = found.pop("alone")
        found["refused"] = {
            case: {"argument": masks.get(case, "mask"), "state": state}
            for case, state in found["refused"].items()
        }
    return found


def each_case(kind):
    cases = [(release, case) for release in FILES for case in states(release)[kind]]
    return pytest.mark.parametrize(("release", "case"), cases)


def values(release, kind, case):
    return expected(release)["metrics"][kind][case]


def restored(case, method, state):
    metric = make_metric(case)
    getattr(metric, method)(state)
    return metric


def assert_goes_on(metric, release, case):
    """The expected values are from metrics that took all batches, and were never saved."""
    assert_has(metric.compute(), values(release, "saved", case))
    update(metric, release, case, 2)
    assert_has(metric.compute(), values(release, "continued", case))


@each_case("saved")
def test_loading_replaces_other_data_and_the_metric_goes_on(release, case):
    metric = make_metric(case)
    update(metric, release, case, 2)
    metric.load_state_dict(states(release)["saved"][case])
    assert_goes_on(metric, release, case)


@each_case("saved")
def test_merging_adds_to_other_data(release, case):
    metric = make_metric(case)
    update(metric, release, case, 2)
    metric.merge_state(states(release)["saved"][case])
    assert_has(metric.compute(), values(release, "continued", case))


@each_case("saved")
def test_a_loaded_state_can_be_saved_again(release, case):
    state = restored(case, "load_state_dict", states(release)["saved"][case]).state_dict()
    assert_has(restored(case, "load_state_dict", state).compute(), values(release, "saved", case))


@each_case("empty")
def test_an_empty_state_adds_nothing(release, case):
    metric = restored(case, "load_state_dict", states(release)["empty"][case])
    update(metric, release, case, 0, 1)
    metric.merge_state(states(release)["empty"][case])
    assert_has(metric.compute(), values(release, "saved", case))


@both_ways
@each_case("refused")
def test_a_refused_call_is_raised_once_and_the_rest_is_kept(release, case, method):
    refused = states(release)["refused"][case]
    metric = restored(case, method, refused["state"])
    with pytest.raises(ValueError, match=f"`{refused['argument']}`"):
        metric.compute()
    assert_goes_on(metric, release, case)


@pytest.mark.parametrize("persistent", [True, False])
def test_states_inside_a_model_load_strictly(persistent):
    metrics = {case: make_metric(case) for case in states("0.1.0")["saved"]}
    for metric in metrics.values():
        metric.persistent(persistent)
    model = nn.ModuleDict({"layer": nn.Linear(2, 1), "metrics": nn.ModuleDict(metrics)})
    model.load_state_dict(states("0.1.0")["nested"], strict=True)
    for case, metric in metrics.items():
        assert_goes_on(metric, "0.1.0", case)


@both_ways
@pytest.mark.parametrize(
    ("release", "case", "tells_who_passes"),
    [
        ("0.1.0", "RewardStats", False),
        ("0.2.0", "RewardStats-plain", False),
        ("0.3.0", "RewardStats-shaped", False),
        ("0.3.0", "RewardStats-binary", True),
    ],
)
def test_rewards_saved_under_default_settings_load_under_todays(
    release, case, tells_who_passes, method
):
    metric, wanted = rlmetrics.RewardStats(), values(release, "saved", case)
    metric.persistent(True)
    getattr(metric, method)(states(release)["saved"][case])
    assert_has(metric.compute(), wanted if tells_who_passes else without_passing(wanted))


@both_ways
@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_a_state_keeps_its_diagnosis_and_worst_tokens(release, method):
    diagnosis = restored("LogprobMismatch", method, states(release)["shifted"]).diagnose()
    assert (diagnosis.cause, diagnosis.severity) == ("shifted", "error")
    for token, wanted in zip(
        diagnosis.worst[:3], expected(release)["metrics"]["worst"], strict=True
    ):
        assert_has(vars(token), wanted)


@pytest.mark.parametrize("rollout", states("0.1.0")["diagnosed"])
def test_a_state_without_tokens_is_graded_by_the_size_of_its_gap(rollout):
    metric = restored("LogprobMismatch", "load_state_dict", states("0.1.0")["diagnosed"][rollout])
    cause, kl = values("0.1.0", "diagnosed", rollout)[0], metric.compute()["gen_kl_error"]
    diagnosis, grade = metric.diagnose(), "error" if kl > 0.02 else "warning"
    wanted = ("exact", "ok") if cause == "exact" else ("unknown", grade)
    assert (diagnosis.cause, diagnosis.severity) == wanted


def test_new_tokens_without_a_gap_do_not_hide_that_of_a_state_without_tokens():
    state = states("0.1.0")["diagnosed"]["shifted__early"]
    metric = restored("LogprobMismatch", "load_state_dict", state)
    update(metric, "0.1.0", "LogprobMismatch", 0, 1)
    assert metric.diagnose().severity == "error"


@both_ways
@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_a_state_that_has_passed_through_two_releases(release, method):
    first = restored("LogprobMismatch", method, states("0.1.0")["diagnosed"]["shifted__early"])
    metric = restored("LogprobMismatch", method, read_tensors(f"{release}/resaved_mismatch.pt.gz"))
    assert plain(metric.compute()) == plain(first.compute())
    assert metric.diagnose().severity == "error"
