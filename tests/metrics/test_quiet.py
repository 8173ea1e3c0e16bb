"""Recording never waits for the device. Meta tensors have no values, so any wait would raise."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import rlmetrics
from tests.support.data import FAMILIES, METRICS, arguments, record, rollout


class NoBlockingCopies(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        from_host = func in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) or (
            func is torch.Tensor.to and args[0].device.type == "cpu"
        )
        assert not (from_host and result.is_meta) or kwargs.get("non_blocking"), func
        return result


def on_meta(mask_dtype=torch.bool):
    batch = rollout() | {"sample_mask": torch.ones(24, dtype=torch.bool)}
    return {
        name: values.to("meta", mask_dtype if values.dtype == torch.bool else values.dtype)
        for name, values in batch.items()
    }


def test_the_guard_notices_a_copy():
    with pytest.raises(AssertionError), NoBlockingCopies():
        torch.tensor(1.0, device="meta")


@pytest.mark.parametrize("family", METRICS)
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_update(family, mask_dtype, start):
    metric, inputs = METRICS[family]().to(start), arguments(family, on_meta(mask_dtype))
    with NoBlockingCopies():
        metric.update(**inputs)
        metric.update(**inputs)
    assert all(state.is_meta for state in metric.metric_state.values())


def test_the_tracker_with_packed_rows_lists_and_lengths_on_the_host():
    tracker, batch = rlmetrics.RLTracker(), on_meta()
    row = torch.zeros(10, device="meta")
    packed = {
        "cu_seqlens": torch.empty(4, dtype=torch.int32, device="meta"),
        "sample_mask": [1, 1, 0],
    }
    layer = torch.nn.Linear(2, 2, device="meta")
    layer(row[:2]).sum().backward()
    with NoBlockingCopies(), tracker.phase("training"):
        tracker.record_tokens(prompt_lengths=[1], generation_lengths=[2])
        record(tracker, batch)
        tracker.record_tokens(prompt_lengths=torch.ones(3), generation_mask=row, **packed)
        tracker.record_logprobs(row, row, row, policy_lag=1, prompt_mask=[[1]] * 3, **packed)
        tracker.record_policy(entropy=row, advantages=[1.0, 2.0, 3.0], **packed)
        tracker.record_logprobs(row.view(2, 5), [[-1.0], [-1.0, None]], row.view(2, 5))
        tracker.record_gradients(layer, loss_scale=row[0])
    piles = tracker._training._own._data.open.piles
    assert {pile.name.metric for pile in piles if pile.device.type == "meta"} > {
        *FAMILIES,
        "gradients",
    }


def test_times_on_the_device():
    seconds = torch.ones((), device="meta")
    step_time, throughput = rlmetrics.StepTime(), rlmetrics.Throughput()
    with NoBlockingCopies():
        step_time.update(seconds)
        throughput.update(seconds.long(), 2.0)
    assert step_time._state.is_meta and throughput._state.is_meta


@pytest.mark.parametrize("packed", [False, True])
def test_a_batch_of_several_blocks(packed):
    metric = rlmetrics.LogprobMismatch()
    values = torch.zeros((1, 3_000_000) if packed else (600, 5000), device="meta")
    bounds = torch.zeros(601, dtype=torch.int64, device="meta") if packed else None
    with NoBlockingCopies():
        metric.update(values, values, values, cu_seqlens=bounds, prompt_mask=values.view(600, -1))
    assert metric._state.is_meta
