"""Holds small calls back, so that the maths is done once for many.

A step's first call of each kind is measured at once, which raises whatever is wrong with the kind
itself. So a step of single calls copies nothing.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from rlmetrics._devices import current_stream, on_stream
from rlmetrics._families.base import Family
from rlmetrics._inputs.small_calls import SmallCall
from rlmetrics._locks import Lock

_MOST_CALLS = 1024
_MOST_SLOTS = 1 << 19  # of a batch, with the padding that joining adds
_MOST_SLOTS_OF_ALL = 1 << 21
_MOST_CALLS_OF_ALL = 1 << 14
_MOST_KINDS = 2048


class _Batch:
    def __init__(self, family: Family, call: SmallCall, names: Mapping[str, str] | None) -> None:
        self.family, self.names, self.device = family, names, call.device
        self.stream = current_stream(call.device)
        self.calls: list[SmallCall] = []
        self.rows = self.width = 0

    def has_room_for(self, call: SmallCall) -> bool:
        slots = (self.rows + call.rows) * max(self.width, call.width)
        return slots <= _MOST_SLOTS and len(self.calls) < _MOST_CALLS


Measure = Callable[[Family, list[SmallCall], Mapping[str, str] | None], None]


class Batches:
    """Any thread may use it. A call that has returned is in the step that closes next.

    Args:
        measure: Records a family's calls, given the user's names for their arguments.
    """

    def __init__(self, measure: Measure) -> None:
        self._measure, self._lock = measure, Lock()
        self._batches: dict[Hashable, _Batch] = {}
        self._calls = self._slots = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_batches": {}}  # it has been flushed, and streams do not pickle

    def hold(self, key: Hashable, call: SmallCall) -> Family | None:
        """Keep a copy of the call, and return its family, if one of its kind has been measured."""
        with self._lock:
            batch = self._batches.get((key, current_stream(call.device)))
            if batch is None:
                return None
            if not batch.has_room_for(call):
                self._flush(batch)
            if self._slots > _MOST_SLOTS_OF_ALL or self._calls > _MOST_CALLS_OF_ALL:
                self.flush()
            batch.calls.append(call.copied())
            batch.rows, batch.width = batch.rows + call.rows, max(batch.width, call.width)
            self._calls, self._slots = self._calls + 1, self._slots + call.rows * call.width
            return batch.family

    def admit(
        self, key: Hashable, call: SmallCall, family: Family, names: Mapping[str, str] | None
    ) -> None:
        """Hold later calls of the kind of this one, which has been measured."""
        with self._lock:
            if len(self._batches) < _MOST_KINDS:
                batch = _Batch(family, call, names)
                self._batches.setdefault((key, batch.stream), batch)

    def flush(self, *, only: str | None = None, ends_step: bool = False) -> None:
        """Measure the calls of all families, or `only` of one."""
        with self._lock:
            for batch in list(self._batches.values()):
                if only in (None, batch.family.name):
                    self._flush(batch)
            if ends_step:
                self._batches = {}

    def clear(self) -> None:
        with self._lock:
            self._batches, self._calls, self._slots = {}, 0, 0

    def _flush(self, batch: _Batch) -> None:
        calls, batch.calls, batch.rows, batch.width = batch.calls, [], 0, 0
        self._calls -= len(calls)
        self._slots -= sum(call.rows * call.width for call in calls)
        if calls:
            with on_stream(batch.device, batch.stream):
                self._measure(batch.family, calls, batch.names)
