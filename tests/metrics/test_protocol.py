"""What torchmetrics users expect, for every family."""

import math
import pickle

import matplotlib.pyplot as plt
import pytest
import torch
from torchmetrics import MetricCollection

import rlmetrics
from tests.support.data import METRICS, arguments, assert_same, computed, numbers, rollout, take
from tests.support.ranks import Collectives, on_ranks, run_python

every_family = pytest.mark.parametrize("family", METRICS)
BATCH = rollout()
HEAD, TAIL = take(BATCH, slice(8)), take(BATCH, slice(8, None))


def fed(family, *batches):
    metric = METRICS[family]()
    for batch in batches:
        metric.update(**arguments(family, batch))
    return metric


def assert_holds(metric, family, batch):
    assert_same(numbers(metric.compute()), numbers(fed(family, batch).compute()))


@every_family
@pytest.mark.parametrize("seed", range(4))
def test_any_micro_batching_gives_the_same_result(family, seed):
    batch = rollout(seed)
    cuts = (torch.randint(7, (4,), generator=torch.manual_seed(seed)) * 4).sort().values
    parts = [take(batch, rows) for rows in torch.arange(24).tensor_split(cuts)]
    assert_holds(fed(family, *reversed(parts)), family, batch)


@every_family
def test_forward_returns_the_batch_and_keeps_the_total(family):
    metric = fed(family, HEAD)
    assert_same(numbers(metric(**arguments(family, TAIL))), numbers(fed(family, TAIL).compute()))
    assert_holds(metric, family, BATCH)
    assert metric.update_count == 2


@every_family
def test_reset_merge_clone_and_pickle(family):
    metric = fed(family, HEAD)
    metric.compute()
    copies = [metric.clone(), pickle.loads(pickle.dumps(metric))]
    metric.merge_state(fed(family, TAIL))
    assert_holds(metric, family, BATCH)
    for copy in copies:
        copy.update(**arguments(family, TAIL))
        assert_holds(copy, family, BATCH)
    metric.reset()
    metric.merge_state(fed(family, TAIL).metric_state)
    assert_holds(metric, family, TAIL)


@every_family
def test_a_persistent_state_is_saved_and_loaded(family):
    saved, loaded = fed(family, HEAD), METRICS[family]()
    saved.persistent(True)
    loaded.load_state_dict(saved.state_dict())
    loaded.update(**arguments(family, TAIL))
    assert_holds(loaded, family, BATCH)


@every_family
@pytest.mark.parametrize("call", ["update", "forward"])
def test_a_refused_call_changes_nothing(family, call):
    metric = fed(family, HEAD)
    with pytest.raises(ValueError, match="sample_mask"):
        getattr(metric, call)(**arguments(family, TAIL), sample_mask=torch.ones(3))
    assert metric.update_count == 1
    assert_holds(metric, family, HEAD)


@every_family
def test_casts_and_fresh_memory_do_not_touch_the_state(family):
    metric = fed(family, HEAD)
    torch.nn.Sequential(metric).to(torch.bfloat16).half().to_empty(device="cpu")
    metric.set_dtype(torch.float16).update(**arguments(family, TAIL))
    assert_holds(metric, family, BATCH)


@every_family
def test_meta_initialisation(family):
    with torch.device("meta"):
        built_there = METRICS[family]()
    for metric in (built_there, METRICS[family]().to("meta")):
        metric.to_empty(device="cpu").update(**arguments(family, BATCH))
        assert_holds(metric, family, BATCH)


@every_family
def test_inference_mode_autocast_and_a_half_default_dtype(family):
    torch.set_default_dtype(torch.bfloat16)
    try:
        metric = METRICS[family]()
        with torch.inference_mode(), torch.autocast("cpu"):
            metric.reset()
            metric.update(**arguments(family, HEAD))
        metric.update(**arguments(family, TAIL))
        found = numbers(metric.compute())
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(found, numbers(fed(family, BATCH).compute()))


@every_family
def test_inputs_are_left_alone_and_no_graph_is_kept(family):
    batch = {n: v.clone().requires_grad_(v.is_floating_point()) for n, v in BATCH.items()}
    metric = METRICS[family]()
    metric(**arguments(family, batch))
    assert not any(state.requires_grad for state in metric.metric_state.values())
    torch.testing.assert_close(batch, BATCH, rtol=0, atol=0, equal_nan=True)


@every_family
def test_plot(family):
    metric = fed(family, BATCH)
    for figure, _ in (metric.plot(), metric.plot([metric.compute()] * 2)):
        assert all(ax.has_data() for ax in figure.axes)
        plt.close(figure)


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
@pytest.mark.parametrize("name", ["JSDivergence", "StepTime", "Throughput", "GradNorm"])
def test_an_empty_scalar_is_nan(name):
    assert math.isnan(getattr(rlmetrics, name)().compute())


def test_a_collection_keeps_settings_apart_even_if_they_agree_at_first():
    collection = MetricCollection(
        {
            "plain": rlmetrics.JSDivergence(),
            "bounded": rlmetrics.JSDivergence("bounded"),
            "all": rlmetrics.LogprobMismatch(),
        }
    )
    collection.update(-torch.ones(1), -torch.ones(1))
    collection.update(torch.tensor([-15.0]), torch.tensor([-5.0]))
    found = collection.compute()
    assert found["plain"] == found["js_divergence_error"] == pytest.approx(4.3068982 / 2)
    assert found["bounded"] == found["js_divergence_bounded"] < math.log(2)


def test_merging_other_settings_is_refused():
    with pytest.raises(ValueError, match="same settings"):
        rlmetrics.PolicyStats(0.1).merge_state(rlmetrics.PolicyStats(0.2))


def test_importing_does_not_import_lightning():
    code = "import sys, rlmetrics.testing, rlmetrics.callbacks; print('lightning' in sys.modules)"
    assert run_python("-c", code).split()[-1] == "False"


def _sync_every_family(rank, size):
    results = {}
    for family in METRICS:
        metric = fed(family, TAIL if rank else HEAD)
        metric.compute()
        if rank == 0:  # a cached result on the other rank would now hang this one
            metric.update(**arguments(family, take(BATCH, slice(0))))
        with Collectives() as collectives:
            results[family] = numbers(metric.compute()), collectives.count

    group = torch.distributed.new_group([0, 1])
    on_step = rlmetrics.LogprobMismatch(process_group=group, dist_sync_on_step=True).clone()
    gaps = torch.zeros(9) if rank else torch.ones(1)
    results["on step"] = numbers(on_step(-1 - gaps, -torch.ones_like(gaps)))
    results["total"] = numbers(on_step.compute())
    results["groups"] = (
        on_step.process_group is group,
        pickle.loads(pickle.dumps(on_step)).process_group,
    )
    results["time"] = computed(rlmetrics.StepTime(), 1 + rank)["value"]
    throughput = rlmetrics.Throughput()
    throughput.update(100, 4 - 3 * rank)
    results["throughput"] = computed(throughput, 200, 1 + 3 * rank)["value"]
    results["local"] = float(rlmetrics.Throughput(num_devices=8)(400, 1.0))
    return results


def test_a_distributed_compute_is_one_collective():
    for results in on_ranks(2, _sync_every_family):
        for family in METRICS:
            values, collectives = results[family]
            assert collectives == 1
            assert_same(values, numbers(fed(family, BATCH).compute()))
        for name in ("on step", "total"):
            assert results[name]["compared_tokens"] == 10
            assert results[name]["logprob_abs_diff_mean"] == pytest.approx(0.1)
        assert results["groups"] == (True, None)
        assert (results["time"], results["throughput"], results["local"]) == (2, 600 / 5 / 2, 100)
