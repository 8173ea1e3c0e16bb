"""A lock for objects that are pickled and copied."""

import threading
from typing import Any


class Lock:
    """A copy is a new, open lock.

    It is re-entrant, because the garbage collector may end a generator's phase at any moment.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()
