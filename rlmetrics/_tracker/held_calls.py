"""Holds small calls back, so that the maths is done once for many.

A step's first call of each kind is measured at once, so a step of single calls copies nothing.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from rlmetrics._devices import current_stream, on_stream
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.joining import own_tensors, shape_if_small
from rlmetrics._locks import Lock
from rlmetrics.metrics._spec import MetricSpec

_MAX_CALLS = 1024
_MAX_SLOTS = 1 << 19  # of one joined argument, with the padding that joining adds
_MAX_ENTRIES_OF_ALL = 1 << 22
_MAX_CALLS_OF_ALL = 1 << 14
_MAX_KINDS = 2048


class Backlog:
    """Held calls of one kind. `names` has the user's own names for their arguments."""

    def __init__(
        self, spec: MetricSpec, names: Mapping[str, str], device: torch.device, stream: Any
    ) -> None:
        self.spec, self.names, self.device, self.stream = spec, names, device, stream
        self.clear()

    def clear(self) -> None:
        self.calls: list[Call] = []
        self.samples = self.width = self.entries = 0


class HeldCalls:
    """An open step's small calls. Any thread may use it, and a call that it took is in the step
    that closes next.

    Args:
        measure: Records a backlog's calls, and clears it in the same moment.
    """

    def __init__(self, measure: Callable[[Backlog], None]) -> None:
        self._measure, self._lock = measure, Lock()
        self._backlogs: dict[Hashable, Backlog] = {}
        self._calls = self._entries = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_backlogs": {}}  # it has been flushed, and streams do not pickle

    def hold(self, spec: MetricSpec, call: Call, names: Mapping[str, str]) -> bool:
        """Keep a small call, unless it is the step's first of its kind."""
        if (shape := shape_if_small(call)) is None:
            return False
        stream = current_stream(call.device)
        kind = id(spec), shape.kind, stream, *names.items()
        with self._lock:
            if (backlog := self._backlogs.get(kind)) is None:
                if len(self._backlogs) < _MAX_KINDS:
                    self._backlogs[kind] = Backlog(spec, names, call.device, stream)
                return False
            slots = (backlog.samples + call.count) * max(backlog.width, shape.width)
            if len(backlog.calls) >= _MAX_CALLS or slots > _MAX_SLOTS:
                self._flush(backlog)
            if self._entries > _MAX_ENTRIES_OF_ALL or self._calls > _MAX_CALLS_OF_ALL:
                self.flush()
            own_tensors(call)
            self._calls, self._entries = self._calls + 1, self._entries + shape.entries
            backlog.entries += shape.entries
            backlog.samples += call.count
            backlog.width = max(backlog.width, shape.width)
            backlog.calls.append(call)
            return True

    def flush(self, *, only: MetricSpec | None = None, ends_step: bool = False) -> None:
        """Measure the calls of all metrics, or `only` of one."""
        with self._lock:
            for backlog in list(self._backlogs.values()):
                if only is None or only is backlog.spec:
                    self._flush(backlog)
            if ends_step:
                self._backlogs, self._calls, self._entries = {}, 0, 0

    def _flush(self, backlog: Backlog) -> None:
        calls, entries = len(backlog.calls), backlog.entries
        if calls:
            with on_stream(backlog.device, backlog.stream):
                self._measure(backlog)
        self._calls, self._entries = self._calls - calls, self._entries - entries
