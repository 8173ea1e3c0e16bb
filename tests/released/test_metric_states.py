"""The states that release 0.1.0's metrics saved still load, compute, grow and merge."""

import pytest

from tests.released.compare import assert_keeps
from tests.released.programs import (
    METRICS,
    REFUSED,
    arguments,
    holder,
    make_metric,
    read_json,
    read_tensors,
    updated,
)

VALUES = read_json("metric_values")
# torchmetrics does not save its count of updates, so it takes a loaded metric for an empty one.
pytestmark = pytest.mark.filterwarnings("ignore:The ``compute`` method")


@pytest.fixture
def states():
    return read_tensors("metric_states")


@pytest.fixture(params=["load_state_dict", "merge_state"])
def restore(request):
    def restored(case, state):
        metric = make_metric(case)
        metric.persistent(True)
        getattr(metric, request.param)(state)
        return metric

    return restored


def assert_goes_on(metric, case):
    assert_keeps(metric.compute(), VALUES["saved"][case])
    metric.update(**arguments(case, 2))
    assert_keeps(metric.compute(), VALUES["continued"][case])


@pytest.mark.parametrize("case", METRICS)
def test_a_state_computes_and_goes_on(states, restore, case):
    assert_goes_on(restore(case, states["alone"][case]), case)


@pytest.mark.parametrize("case", METRICS)
def test_an_empty_state_adds_nothing(states, restore, case):
    metric = restore(case, states["empty"][case])
    for index in (0, 1):
        metric.update(**arguments(case, index))
    assert_goes_on(metric, case)


@pytest.mark.parametrize("case", METRICS)
def test_a_state_merges_into_other_data(states, case):
    metric = updated(case, 2)
    metric.merge_state(states["alone"][case])
    assert_keeps(metric.compute(), VALUES["continued"][case])


@pytest.mark.parametrize("case", METRICS)
def test_loading_replaces_other_data(states, case):
    metric = updated(case, 2)
    metric.load_state_dict(states["alone"][case])
    assert_goes_on(metric, case)


@pytest.mark.parametrize("persistent", [True, False])
def test_states_inside_a_model_load_strictly(states, persistent):
    metrics = {case: make_metric(case) for case in METRICS}
    for metric in metrics.values():
        metric.persistent(persistent)
    holder(metrics).load_state_dict(states["nested"], strict=True)
    for case, metric in metrics.items():
        assert_goes_on(metric, case)


@pytest.mark.parametrize("case", REFUSED)
def test_a_refused_call_is_reported_once_and_the_rest_is_kept(states, restore, case):
    metric = restore(case, states["refused"][case])
    with pytest.raises(ValueError, match=f"`{REFUSED[case]}`"):
        metric.compute()
    assert_goes_on(metric, case)


@pytest.mark.parametrize("rollout", VALUES["diagnosed"])
def test_a_state_keeps_its_diagnosis(states, restore, rollout):
    diagnosis = restore("LogprobMismatch", states["diagnosed"][rollout]).diagnose()
    assert [diagnosis.cause, diagnosis.severity] == VALUES["diagnosed"][rollout]
