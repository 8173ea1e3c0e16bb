"""Stands in for an accelerator's queue, which a machine without one cannot have."""

import time

import torch


class QueuedDevice:
    """Patches `torch.cuda` or its like. Work is queued at once, and done in real time."""

    def __init__(self, monkeypatch, name="cuda"):
        self.free_at, self.calls, self.is_broken = 0.0, 0, False
        module = getattr(torch, name)
        monkeypatch.setattr(module, "is_initialized", lambda: True)
        monkeypatch.setattr(module, "current_stream", lambda *_: self._touch())
        monkeypatch.setattr(module, "Event", lambda enable_timing: _Event())
        monkeypatch.setattr(module, "max_memory_allocated", lambda: self._touch() and 2**30)

    def queue(self, seconds):
        self.free_at = max(self.free_at, time.perf_counter()) + seconds

    def record_event(self, event):
        event.time = max(self._touch().free_at, time.perf_counter())
        return event

    def synchronize(self):
        time.sleep(max(0, self._touch().free_at - time.perf_counter()))

    def _touch(self):
        self.calls += 1
        if self.is_broken:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return self


class _Event:
    time = 0.0

    def synchronize(self):
        time.sleep(max(0, self.time - time.perf_counter()))

    def elapsed_time(self, later):
        assert later.time <= time.perf_counter(), "the event is not done"
        return 1000 * (later.time - self.time)
