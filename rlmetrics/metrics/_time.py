"""Step time and throughput."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from rlmetrics import _checks, _transport
from rlmetrics._families.rates import StepTimeFamily, ThroughputFamily
from rlmetrics._families.reading import Reading
from rlmetrics._families.values import Values
from rlmetrics._timing.stopwatch import Stopwatch
from rlmetrics.metrics._base import ScalarMetric


class StepTime(ScalarMetric):
    """Mean seconds per step on the slowest rank.

    Args:
        clock: What `measure` reads, in seconds.

    >>> step_time = StepTime()
    >>> step_time.update(1.0)
    >>> step_time.update(3.0)
    >>> float(step_time.compute())
    2.0
    """

    higher_is_better = False
    plot_lower_bound = 0.0

    def __init__(self, *, clock: Callable[[], float] = time.perf_counter, **kwargs: Any) -> None:
        super().__init__(StepTimeFamily(), **kwargs)
        self._clock = _checks.clock(clock)

    def update(self, seconds: float | Tensor) -> None:
        """Add one step."""
        self._record(seconds=seconds)

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Time the block as one step. On a GPU, its end waits for the work that it queued."""
        stopwatch = Stopwatch(self._clock, running=False)
        stopwatch.enter("step")
        yield
        lap, _ = stopwatch.lap()
        self.update(lap.active)


class Throughput(ScalarMetric):
    """Tokens per second and device: all ranks' tokens / the slowest rank's time / devices.

    Args:
        num_devices: The devices of all ranks together. By default, one per rank.

    >>> throughput = Throughput(num_devices=8)
    >>> throughput.update(num_tokens=8000, seconds=10.0)
    >>> float(throughput.compute())
    100.0
    """

    higher_is_better = True
    plot_lower_bound = 0.0

    def __init__(self, num_devices: int | None = None, **kwargs: Any) -> None:
        super().__init__(ThroughputFamily(), **kwargs)
        self.num_devices = (
            None if num_devices is None else _checks.count("num_devices", num_devices)
        )

    def update(self, num_tokens: int | Tensor, seconds: float | Tensor) -> None:
        """Add this rank's tokens and the time that they took."""
        self._record(num_tokens=num_tokens, seconds=seconds)

    def _values(self, reading: Reading) -> Values:
        totals, _ = reading.whole[ThroughputFamily.name]
        if self.num_devices is not None:
            # A state that was not synced holds one rank's tokens, made by that rank's devices.
            all_ranks = max(totals["ranks"], _transport.world_size(self.process_group))
            totals = totals | {"devices": self.num_devices * totals["ranks"] / all_ranks}
        return self._family.values(totals)
