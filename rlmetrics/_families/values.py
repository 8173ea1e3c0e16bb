"""Helpers for turning totals into logged values. `None` stands for an absent value."""

import math
from typing import NamedTuple

from rlmetrics._state.fields import Array

Values = dict[str, int | float | None]

BAD_LOGPROB = (
    "a log-prob that is NaN, infinite, at most -9984 or above 0.01. Check that the mask leaves "
    "out padding, and that these are log-probs, not losses, logits or probabilities"
)


class Count(int):
    """A count that becomes an average per step when one row covers several steps."""


class Concern(NamedTuple):
    """A warning, to be shown once per topic."""

    topic: str
    message: str


def ratio(total: float, weight: float) -> float | None:
    return total / weight if weight else None


def extreme(value: float) -> float | None:
    return value if math.isfinite(value) else None


def extreme_count(value: float) -> int | None:
    return int(value) if math.isfinite(value) else None


def mean_and_std(moments: Array) -> tuple[float | None, float | None]:
    count, mean, deviation = moments.tolist()
    return (mean, math.sqrt(deviation / count)) if count else (None, None)
