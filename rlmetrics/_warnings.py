"""Warnings that point at the user's own line, and that a long run shows once."""

import sys
import traceback
import warnings
from collections.abc import Callable

Warn = Callable[[str, str], None]  # takes a topic and a message

# Packages whose frames lie between the user's code and ours.
_NOT_THE_USER = sys.stdlib_module_names | {
    *("rlmetrics", "torch", "torchmetrics", "accelerate", "transformers", "trl", "ray"),
    *("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"),
}


def warn(message: str) -> None:
    """Warn at the user's own line, also if that line has had the same warning before."""
    place = "<rlmetrics>", 0, "rlmetrics"  # for a stack with no such line, as in a spawned process
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in _NOT_THE_USER:
            place = frame.f_code.co_filename, line, module
            break
    warnings.warn_explicit(f"rlmetrics: {message}", UserWarning, *place)


class WarnOnce:
    """Warns once per topic. Past `_MAX_TOPICS`, further ones would only be noise."""

    _MAX_TOPICS = 256

    def __init__(self) -> None:
        self._topics: dict[str, object] = {}

    def skip(self, topic: str) -> None:
        """Count a topic as warned of."""
        self._topics.setdefault(topic, None)

    def __call__(self, topic: str, message: str) -> None:
        mine = object()  # setdefault is atomic, so of several threads only one warns
        if len(self._topics) < self._MAX_TOPICS and self._topics.setdefault(topic, mine) is mine:
            warn(message)
