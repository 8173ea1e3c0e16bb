"""Which phase a moment belongs to, on one rank and across ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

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


def reduce_times(by_rank: Mapping[str, Any]) -> tuple[float, dict[str, float]]:
    """Return the step time and its split, from each label's seconds per rank (NaN if unused)."""
    seconds = {label: np.fmax(times, 0) for label, times in by_rank.items()}
    paused = seconds.pop(PAUSED)
    active: Any = sum(seconds.values())
    step_time = float(active.max())
    # Ranks drift apart while they fetch and generate. The others then wait for the straggler
    # inside a later phase, so only the straggler's own phases are free of waiting.
    drift = seconds.get("data", 0 * active) + seconds.get("generation", 0)
    straggler = np.lexsort((active, drift))[-1]
    own = {label: float(by_rank[label][straggler]) for label in seconds if label != OTHER}
    split = {label: time for label, time in own.items() if time >= 0}
    split[OTHER] = max(0.0, step_time - sum(split.values()))
    if (by_rank[PAUSED] >= 0).any():
        # Whatever of the longest rank's wall time is not step time, so that the two add up.
        split[PAUSED] = float((active + paused).max()) - step_time
    return step_time, split
