"""Warnings that a long run on many ranks should show once."""

import warnings
from typing import Any

from rlmetrics import _sync


class WarnOnce:
    """Warns once per topic, on the first rank of the group."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, topic: str, message: str, group: Any = None) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            if _sync.rank(group) == 0:
                warnings.warn(f"rlmetrics: {message}", stacklevel=2)
