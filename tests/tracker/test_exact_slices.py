"""Own values, slices, turns and groups equal NumPy's, however the data is cut or given."""

import io

import numpy as np
import pytest
import torch

import rlmetrics
from tests.support import dashboard
from tests.support.dashboard import FORMS, PASS_K, as_logs, calls, differences, expected, make_step
from tests.support.ranks import Collectives, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:rlmetrics")
RANK_SEEDS = (20, 21, 22)


def new_tracker(**settings):
    return rlmetrics.RLTracker(
        prefix="", pass_k=PASS_K, pass_threshold=dashboard.PASS_THRESHOLD, **settings
    )


def record(tracker, batches, form):
    for batch in batches:
        for call in calls(batch, form):
            dashboard.record(tracker, *call)


def logs_of(tracker, batches, form="padded"):
    record(tracker, batches, form)
    return tracker.step()


def updated(batches, form, **settings):
    metrics = dashboard.standalone_metrics(**settings)
    for batch in batches:
        for method, name, arguments in calls(batch, form):
            metrics[name or method].update(**arguments)
    return metrics


def computed(metrics):
    values = {name: metric.compute() for name, metric in metrics.items()}
    return {key: value.item() for key, value in as_logs(values).items()}


def assert_exact(found, step, admitted=None):
    wrong = differences(found, as_logs(expected(step, admitted)))
    assert not wrong, f"(found, wanted): {wrong}"


def first_labels(steps, limit):
    """The labels of each axis that keep their names: by step, and within a step sorted."""
    admitted = {"env": [], "level": [], "worker": []}
    for step in steps:
        for axis, labels in admitted.items():
            seen = {sample.labels[axis] for sample in dashboard.kept_samples(step)}
            labels += sorted(seen - {None, *labels})[: limit - len(labels)]
    return admitted


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(4))
def test_the_tracker(seed, form):
    step = make_step(seed)
    assert_exact(logs_of(new_tracker(), step, form), step)


@pytest.mark.parametrize("form", FORMS)
def test_small_steps_in_a_row_leave_nothing_behind(form):
    tracker = new_tracker()
    for seed in range(100, 108):
        step = make_step(seed, batches=1)
        assert_exact(logs_of(tracker, step, form), step)


@pytest.mark.parametrize("seed", range(8, 11))
def test_the_standalone_metrics(seed):
    step = make_step(seed)
    assert_exact(computed(updated(step, FORMS[seed % 3])), step)


@pytest.mark.parametrize("seed", range(14, 16))
def test_merged_metrics(seed):
    step = make_step(seed)
    metrics = updated(step[4:], "padded")
    for others in (
        updated(step[:1], "packed"),
        updated([], "packed"),
        updated(step[1:4], "ragged"),
    ):
        for name, metric in metrics.items():
            metric.merge_state(others[name])
    assert_exact(computed(metrics), step)


@pytest.mark.parametrize("seed", range(17, 19))
def test_metrics_that_were_saved_halfway(seed):
    step, restored = make_step(seed), dashboard.standalone_metrics()
    for name, metric in updated(step[:3], "padded").items():
        metric.persistent(True)
        torch.save(metric.state_dict(), file := io.BytesIO())
        restored[name].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for batch in step[3:]:
        for method, name, arguments in calls(batch, "packed"):
            restored[name or method].update(**arguments)
    assert_exact(computed(restored), step)


@pytest.mark.parametrize("seed", range(30, 32))
def test_later_labels_are_pooled_also_after_a_resume(seed):
    steps = [make_step(seed, batches=1), make_step(seed + 10), make_step(seed + 20)]
    tracker = new_tracker(max_slices=2)
    for index, step in enumerate(steps):
        logs = logs_of(tracker, step, FORMS[index])
        assert_exact(logs, step, first_labels(steps[: index + 1], 2))
        state, tracker = tracker.state_dict(), new_tracker(max_slices=2)
        tracker.load_state_dict(state)
    assert "by_env/other/reward" in logs


def test_a_standalone_metric_pools_labels():
    step = make_step(35)
    assert_exact(computed(updated(step, "padded", max_slices=2)), step, first_labels([step], 2))


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("calls", [1, 3])
def test_sequence_ratios_far_beyond_the_range_of_floats(sign, calls):
    low = -2 - torch.rand(6, 2000) / 100
    sides = (low + 1.5 + torch.randn(6, 2000) / 50, low)[::sign]
    sums = (sides[0].double() - sides[1].double()).sum(1).tolist()
    tracker = new_tracker()
    for trainer, sampler in zip(*(side.chunk(calls) for side in sides), strict=True):
        tracker.record_logprobs(trainer, sampler)
    wanted = dashboard.sequence_ess(sums)
    assert min(map(abs, sums)) > 2900 and 0.2 < wanted < 0.95
    assert tracker.step()["seq_ess_fraction"] == pytest.approx(wanted, rel=1e-4)


def share(step, seed, rank, size):
    """Uneven shares, each in its own order. With an odd seed, one of several ranks has nothing."""
    rng = np.random.default_rng(seed)
    busy = rng.permutation(size)[: max(1, size - seed % 2)]
    owners = rng.choice(busy, len(step))
    return [step[index] for index in rng.permutation(len(step)) if owners[index] == rank]


def counted(function, *args):
    with Collectives() as collectives:
        result = function(*args)
    return result, collectives.count


def record_released_calls(tracker, rank):
    lengths = torch.arange(1, 2001) * (1 + 16 * rank)
    sampler = -torch.rand(64, 64) * 10
    trainer = sampler - 10 ** torch.empty(64, 64).uniform_(-7, 1)
    mask, layer = torch.rand(64, 64) < 0.7, torch.nn.Linear(2, 2)
    layer(torch.ones(2)).sum().backward()
    with tracker.phase("generation"):
        tracker.record_tokens(prompt_lengths=lengths, generation_lengths=lengths)
    tracker.record_logprobs(trainer, sampler, mask, prompt_mask=mask, policy_lag=1)
    tracker.record_logits(torch.randn(2, 3, 5), torch.randn(2, 3, 5))
    tracker.record_policy(
        logprobs=trainer,
        old_logprobs=sampler,
        ref_logprobs=sampler,
        advantages=sampler[:, 0],
        entropy=-sampler,
    )
    tracker.record_rewards(torch.rand(2000), group_size=8)
    tracker.record_gradients(layer)


def record_many_names(tracker, rank):
    for index in range(40 * rank, 40 * rank + 60):
        values = 1.03 ** torch.arange(200.0)
        tracker.record(f"tool{index}", values, stats=("mean", "p50"))


def job(rank, size):
    found = {"logs": [], "pooled": [], "metrics": [], "costs": []}
    tracker, pooling = new_tracker(), new_tracker(max_slices=2)
    for seed in RANK_SEEDS:
        batches, form = share(make_step(seed), seed, rank, size), FORMS[(rank + seed) % 3]
        found["logs"].append(logs_of(tracker, batches, form))
        if seed in RANK_SEEDS[:2]:
            found["pooled"].append(logs_of(pooling, batches, form))
            if size == 2:
                found["metrics"].append(computed(updated(batches, form)))

    batches = share(make_step(20, batches=3), 20, rank, size)
    for fill in (
        record_released_calls,
        record_many_names,
        lambda t, _: record(t, batches, "padded"),
    ):
        tracker = rlmetrics.RLTracker()
        steps = [(counted(fill, tracker, rank)[1], counted(tracker.step)[1]) for _ in range(2)]
        found["costs"].append(steps)
    return found


@pytest.fixture(scope="module", params=[1, 2, 3])
def ranks(request):
    return on_ranks(request.param, job, timeout=120)


def test_ranks_agree_with_numpy_and_with_each_other(ranks):
    for name in ("logs", "pooled", "metrics"):
        assert all(found[name] == ranks[0][name] for found in ranks)
    steps = [make_step(seed) for seed in RANK_SEEDS]
    for index, step in enumerate(steps):
        assert_exact(ranks[0]["logs"][index], step)
    for index, logs in enumerate(ranks[0]["pooled"]):
        assert_exact(logs, steps[index], first_labels(steps[: index + 1], 2))
    for index, values in enumerate(ranks[0]["metrics"]):
        assert_exact(values, steps[index])


def test_the_cost_in_collectives(ranks):
    one = int(len(ranks) > 1)
    for found in ranks:
        released, *growing = found["costs"]
        assert released == [(0, one), (0, one)]
        for (recording, first_step), again in growing:
            assert recording == 0 and one <= first_step <= 3 * one
            assert again == (0, one)
        assert growing[0][0][1] >= 2 * one, "the names were meant to outgrow the envelope"
