"""The tracker that a module gets when its Trainer lacks the callback."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from rlmetrics._tracking.tracker import RLTracker


class _IdleTracker(RLTracker):
    """Accepts every call, and records nothing."""

    def _record(self, family: str, arguments: Mapping[str, Any]) -> None:
        pass

    def phase(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()

    def paused(self) -> AbstractContextManager[None]:
        return nullcontext()

    def step(self) -> dict[str, int | float]:
        return {}


_trackers: WeakKeyDictionary[Any, RLTracker] = WeakKeyDictionary()


def idle_tracker(module: Any) -> RLTracker:
    if module not in _trackers:
        _trackers[module] = _IdleTracker()
    _trackers[module]._warn(
        "idle",
        f"{type(module).__name__} has no Trainer with an RLMetricsCallback, so nothing is "
        "recorded. Add the callback, and call `get_tracker` in a hook or step, not in `__init__`.",
    )
    return _trackers[module]
