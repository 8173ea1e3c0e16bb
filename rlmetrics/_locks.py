"""The lock that keeps state whole between threads."""

from _thread import RLock
from typing import Any


class Lock(RLock):  # type: ignore[misc]
    """A lock for objects that are pickled and copied. A copy is a new, open lock.

    It is re-entrant, because the garbage collector may end a generator's phase at any moment.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()
