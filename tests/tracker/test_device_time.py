"""Times and memory beside a device whose queue runs behind the host."""

import time

import pytest
import torch

from rlmetrics import RLTracker, StepTime
from rlmetrics.callbacks import RLMetricsCallback
from tests.support.fitting import tokens
from tests.support.queued_device import QueuedDevice


@pytest.mark.parametrize("name", ["cuda", "xpu"])
@pytest.mark.parametrize("clock", [time.perf_counter, time.monotonic])
def test_queued_work_is_billed_to_the_phase_that_queued_it(monkeypatch, name, clock):
    device, tracker = QueuedDevice(monkeypatch, name), RLTracker(prefix="", clock=clock)
    with tracker.phase("generation"):
        device.queue(0.3)
    with tracker.phase("training"):
        device.queue(0.1)
    assert time.perf_counter() < device.free_at, "a phase waited"
    logs = tracker.step()
    assert logs["step_time"] >= 0.4 and logs["peak_memory_gib"] == 1
    assert (logs["time/generation"], logs["time/training"]) == pytest.approx((0.3, 0.1), abs=0.05)


def test_a_clock_of_ones_own_is_read_after_the_wait(monkeypatch):
    device, tracker = QueuedDevice(monkeypatch), RLTracker(clock=lambda: time.perf_counter())
    device.queue(0.3)
    assert tracker.step()["train/step_time"] >= 0.3


def test_measure_leaves_out_work_that_was_queued_before(monkeypatch):
    device, step_time = QueuedDevice(monkeypatch), StepTime()
    device.queue(0.5)
    with step_time.measure():
        device.queue(0.2)
    assert step_time.compute() == pytest.approx(0.2, abs=0.1)


def test_building_touches_no_device(monkeypatch):
    device = QueuedDevice(monkeypatch)
    RLMetricsCallback(), RLTracker(), StepTime()
    assert device.calls == 0


def test_phases_that_the_device_could_not_time_are_absent(monkeypatch):
    QueuedDevice(monkeypatch, "xpu")
    monkeypatch.delattr(torch.xpu, "Event")
    tracker = RLTracker(prefix="")
    with pytest.warns(UserWarning, match="cannot be split into phases") as caught:
        for _ in range(2):
            with tracker.phase("training"):
                tracker.record_tokens(**tokens(5))
            logs = tracker.step()
    assert len(caught) == 1 and logs["throughput"] > 0
    assert not {"time/training", "time/other", "training_throughput_per_gpu"} & logs.keys()


def test_an_allocator_without_statistics_gives_no_peak_memory(monkeypatch):
    def unsupported():
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")

    QueuedDevice(monkeypatch)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", unsupported)
    assert RLTracker(prefix="").step().keys() == {"step_time", "time/other"}
