"""The accelerator that this process uses, if any: its queue of work, and its peak memory."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch


def accelerator() -> Any:
    """Return `torch.cuda` or its like, if the process has started it. Asking never starts one."""
    for name in ("cuda", "xpu", "mtia", torch._C._get_privateuse1_backend_name()):
        module: Any = vars(torch).get(name)
        if hasattr(module, "is_initialized") and module.is_initialized():
            return module
    return None


def peak_memory() -> float:
    """The most bytes that were allocated at once, or 0 if that is not known."""
    with contextlib.suppress(Exception):  # a pluggable allocator keeps no statistics
        return float(module.max_memory_allocated()) if (module := accelerator()) else 0
    return 0


def _uses_mps() -> bool:
    return _HAS_MPS and torch.mps.current_allocated_memory() > 0


_HAS_MPS = torch.backends.mps.is_available()


class DeviceQueue:
    """Finds out, afterwards, when the device reached given points of the host's program.

    The host runs ahead of the device, so its own clock would bill queued work to a later phase.
    No method raises: after a device-side assert, the user's own error is the one to see.

    Attributes:
        failed: Some point could not be timed.
    """

    def __init__(self) -> None:
        self._stream: Any = None
        self.failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceQueue, ()

    def mark(self) -> Any:
        """Put an event in the queue, and return it. Without a device, return `None`."""
        try:
            if module := accelerator():
                if self._stream is None:
                    self._stream = module.current_stream()
                return self._stream.record_event(module.Event(enable_timing=True))
            if _uses_mps():  # it has no streams, and recording waits for it anyway
                torch.mps.synchronize()
        except Exception:
            self.failed = True
        return None

    def wait(self, *, timed: bool) -> Callable[[Any], float | None]:
        """Wait for the queued work. Return a function that gives an event's age at that moment."""
        last = self.mark() if timed else None
        try:
            if last is not None:
                last.synchronize()
            if module := accelerator():
                self._stream = module.current_stream()
                self._stream.synchronize()
        except Exception:
            self.failed = True

        def age(event: Any) -> float | None:
            try:
                return float(event.elapsed_time(last)) / 1000
            except Exception:
                self.failed = True
                return None

        return age
