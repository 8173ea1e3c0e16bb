"""What stands behind an `RLTracker`: where its calls go, and who ends its steps."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from rlmetrics._compile import never_traced
from rlmetrics._diagnosis.result import Diagnosis
from rlmetrics._timing.stopwatch import Owner, Stopwatch, current_owner
from rlmetrics._timing.timesheet import OTHER, PAUSED
from rlmetrics._tracking.recorder import Recorder
from rlmetrics._tracking.reporter import Reporter

P = ParamSpec("P")
T = TypeVar("T")


class Loop:
    """A user's own loop: one recorder, whose steps the user ends. A `Run` has its own kind.

    Attributes:
        group_size: The default of `record_rewards`.
    """

    group_size: int | None = None

    def __init__(self, reporter: Reporter, recorder: Recorder) -> None:
        self.reporter, self._recorder = reporter, recorder

    def recorder(self) -> Recorder:
        """The recorder that takes the calling thread's data at this moment."""
        return self._recorder

    @never_traced
    def record(self, family: str, /, **arguments: Any) -> None:
        self.recorder().record(family, arguments)

    def phase(self, name: str) -> "TimedBlock":
        phases = self.reporter.settings.phases
        if name in phases:
            return TimedBlock(self, name)
        error = ValueError(
            f"The phase {name!r} is not declared. Use one of {phases}, or add it to `phases` on "
            "every rank."
        )
        self.recorder().refuse(error, {"phase": 1})
        return TimedBlock(self, OTHER)

    def paused(self) -> "TimedBlock":
        return TimedBlock(self, PAUSED)

    def step(self) -> dict[str, int | float]:
        return self.reporter.training_logs(self.reporter.end_training_step(self._recorder))

    def diagnose(self) -> Diagnosis:
        return self.reporter.last.diagnosis

    def summary(self) -> str:
        return self.reporter.summary()

    def load_state(self, state: Mapping[str, Any]) -> None:
        self.reporter.load_state(state)
        self._recorder.stopwatch.restart()


class TimedBlock:
    """Times a `with` block, or each call of a function that it decorates."""

    def __init__(self, loop: Loop, label: str) -> None:
        self._loop, self._label = loop, label
        self._entries: list[tuple[Stopwatch, Owner]] = []

    @never_traced
    def __enter__(self) -> None:
        stopwatch = self._loop.recorder().stopwatch
        self._entries.append((stopwatch, stopwatch.enter(self._label)))

    @never_traced
    def __exit__(self, *exception: object) -> None:
        # A generator may be finished by another thread or task than the one that started it.
        owner, entries = current_owner(), self._entries[::-1]
        entry = next((entry for entry in entries if entry[1] == owner), entries[0])
        self._entries.remove(entry)
        entry[0].leave(self._label, entry[1])

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def timed(*args: P.args, **kwargs: P.kwargs) -> T:
            with TimedBlock(self._loop, self._label):
                return function(*args, **kwargs)

        return timed
