"""Which phase a moment belongs to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rlmetrics._timeline import Timeline

OTHER = "other"
PAUSED = "paused"


class Stopwatch:
    """Bills time to a pause if there is one, else to the innermost phase, else to the background.

    The background is what an adapter knows the loop to be doing. While it is `None`, only phases
    and pauses are counted.
    """

    def __init__(self, clock: Callable[[], float], background: str | None) -> None:
        self._timeline = Timeline(clock)
        self._background = background
        self._phases: list[str] = []
        self.restart()

    def restart(self) -> None:
        """Forget all times. Open phases stay open."""
        self._timeline.restart(self._label())

    def read(self) -> dict[str, float]:
        return self._timeline.read()

    def set_background(self, label: str | None) -> None:
        self._background = label
        self._timeline.switch(self._label())

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._phases.append(name)
        self._timeline.switch(self._label())
        try:
            yield
        finally:
            # Not pop(): a generator may hold its phase open while other phases come and go.
            del self._phases[-1 - self._phases[::-1].index(name)]
            self._timeline.switch(self._label())

    def _label(self) -> str | None:
        if PAUSED in self._phases or self._background == PAUSED:
            return PAUSED
        return self._phases[-1] if self._phases else self._background
