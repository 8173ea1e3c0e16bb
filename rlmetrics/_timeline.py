"""Splits elapsed time among labels, without waiting for the GPU until it is read."""

import time
from collections.abc import Callable
from typing import Any

import torch

from rlmetrics._compile import never_traced


class Timeline:
    """Bills every moment to the label that was current. Time under the label `None` is dropped.

    The host runs ahead of a GPU, so with the default clock on CUDA each switch records an event,
    and the times between events are read later.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        if not callable(clock):
            raise ValueError(f"`clock` must be a function that returns seconds, got {clock!r}.")
        self._clock = clock
        self._label: str | None = None
        self._seconds: dict[str, float] = {}
        self._stream: Any = None
        self._spans: list[tuple[str, Any, Any]] = []
        self._last: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """Events cannot be pickled, and no clock's reading holds in another process."""
        return {**self.__dict__, "_stream": None, "_spans": [], "_last": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._last = None if self._label is None else self._now()

    def restart(self, label: str | None) -> None:
        """Forget all times, and go on under `label`."""
        self._stream = torch.cuda.current_stream() if self._on_cuda() else None
        self._seconds, self._spans = {}, []
        self._label, self._last = label, self._now()

    @never_traced
    def switch(self, label: str | None) -> None:
        now = self._now()
        if self._label is not None:
            if self._stream is None:
                self._bill(self._label, now - self._last)
            else:
                self._spans.append((self._label, self._last, now))
        self._label, self._last = label, now

    def read(self) -> dict[str, float]:
        """Return the seconds per label up to now. On CUDA, this waits for the queued work."""
        if self._stream is None and self._on_cuda():  # only since the restart, so without events
            torch.cuda.current_stream().synchronize()
        self.switch(self._label)
        if self._stream is not None:
            self._last.synchronize()
            for label, start, end in self._spans:
                self._bill(label, start.elapsed_time(end) / 1000)
            self._spans = []
        return dict(self._seconds)

    def _on_cuda(self) -> bool:
        return self._clock is time.perf_counter and torch.cuda.is_initialized()

    def _bill(self, label: str, seconds: float) -> None:
        self._seconds[label] = self._seconds.get(label, 0.0) + seconds

    def _now(self) -> Any:
        if self._stream is None:
            return self._clock()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))
