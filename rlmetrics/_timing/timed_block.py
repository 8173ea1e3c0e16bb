"""The block that `phase` and `paused` return."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rlmetrics._compile import never_traced
from rlmetrics._timing.stopwatch import Owner, Stopwatch, current_owner
from rlmetrics._warnings import warn

F = TypeVar("F", bound=Callable[..., Any])


class TimedBlock:
    """Times a `with` or `async with` block, or each call of a function that it decorates."""

    def __init__(self, stopwatch: Callable[[], Stopwatch], label: str) -> None:
        self._stopwatch, self._label = stopwatch, label
        self._entries: list[tuple[Stopwatch, Owner]] = []

    @never_traced
    def __enter__(self) -> None:
        stopwatch = self._stopwatch()
        self._entries.append((stopwatch, stopwatch.enter(self._label)))

    @never_traced
    def __exit__(self, *exception: object) -> None:
        # A generator may be finished by another thread or task than the one that started it.
        owner, entries = current_owner(), self._entries[::-1]
        entry = next((entry for entry in entries if entry[1] == owner), entries[0])
        self._entries.remove(entry)
        entry[0].leave(self._label, entry[1])

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()

    def __call__(self, function: F) -> F:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            warn(
                f"{function!r} is a generator, whose work happens after the call that a decorator "
                "times. Put `with` blocks around the work inside it."
            )

        # Each call gets a block of its own, since calls may overlap.
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            with TimedBlock(self._stopwatch, self._label):
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def timed_coroutine(*args: Any, **kwargs: Any) -> Any:
            with TimedBlock(self._stopwatch, self._label):
                return await function(*args, **kwargs)

        is_async = map(inspect.iscoroutinefunction, (function, type(function).__call__))
        return cast(F, timed_coroutine if any(is_async) else timed)
