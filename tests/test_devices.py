"""Where sums are kept, and how tensors get there."""

from types import SimpleNamespace

import pytest
import torch

from rlmetrics import LogitDivergence
from rlmetrics._devices import move, state_device
from rlmetrics.functional import logit_divergence
from tests.support.operators import Operators

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["cpu", "cuda:1", "meta"])
def test_sums_stay_on_devices_with_float64(name):
    assert state_device(torch.device(name)) == torch.device(name)


@pytest.mark.parametrize("name", ["mps", "hpu", "xla", "mtia", "privateuseone"])
def test_sums_leave_any_other_device(name):
    assert state_device(torch.device(name)) == CPU


@pytest.mark.parametrize(
    ("properties", "expected"),
    [({"has_fp64": True}, "xpu"), ({"has_fp64": False}, "cpu"), ({}, "cpu")],
)
def test_an_xpu_keeps_sums_only_if_it_has_float64(monkeypatch, properties, expected):
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: SimpleNamespace(**properties))
    assert state_device(torch.device("xpu")).type == expected


@pytest.mark.parametrize(
    ("source", "target", "non_blocking"),
    [
        ("cpu", "hpu", False),
        ("cpu", "mps", False),
        ("mps", "cpu", False),
        ("cuda", "cpu", False),
        ("xla", "cuda", False),
        ("cuda:0", "cuda:1", True),
    ],
)
def test_a_copy_blocks_unless_a_stream_orders_it(source, target, non_blocking):
    tensor = SimpleNamespace(device=torch.device(source), to=lambda _, non_blocking: non_blocking)
    assert move(tensor, torch.device(target)) is non_blocking


@pytest.mark.parametrize("target", ["cuda", "xpu"])
def test_a_transfer_that_runs_later_does_not_read_the_callers_buffer(monkeypatch, target):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *args, pin_memory, **more: empty(*args, **more))
    monkeypatch.setattr(torch.Tensor, "to", lambda source, *_, **__: source)
    buffer = torch.ones(3)
    read_later = move(buffer, torch.device(target))
    buffer.zero_()
    assert read_later.tolist() == [1, 1, 1]


@pytest.mark.parametrize("devices", [("meta", "cpu"), ("cpu", "meta")])
@pytest.mark.parametrize("through", ["metric", "function"])
def test_logits_on_the_host_are_copied_block_by_block(devices, through):
    shape = 4, 64, 1 << 15
    trainer, sampler = (torch.zeros(1, device=device).expand(shape) for device in devices)
    with Operators() as seen:
        if through == "metric":
            metric = LogitDivergence()
            metric.update(trainer, sampler)
        result = metric._state if through == "metric" else logit_divergence(trainer, sampler).js
    assert result.is_meta
    assert sum(seen.transfers) >= trainer.numel()
    assert seen.largest <= trainer.numel() // 4
