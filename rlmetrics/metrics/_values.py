"""Helpers for turning a state's totals into logged values. `None` stands for an absent value."""

import math
from collections.abc import Mapping
from typing import Any

from rlmetrics._warnings import WarnOnce

Values = dict[str, int | float | None]


class Count(int):
    """A count that becomes an average per step when one row covers several steps."""


def ratio(total: float, weight: float) -> float | None:
    return total / weight if weight else None


def extreme(value: float) -> float | None:
    return value if math.isfinite(value) else None


def extreme_count(value: float) -> int | None:
    return int(value) if math.isfinite(value) else None


def mean_and_std(spread: tuple[float, float, float]) -> tuple[float | None, float | None]:
    count, mean, deviation = spread
    return (mean, math.sqrt(deviation / count)) if count else (None, None)


_BAD_LOGPROB = (
    "a log-prob that is NaN, infinite, at most -9984 or above 0.01. Check that the mask leaves "
    "out padding, and that these are log-probs, not losses, logits or probabilities"
)
_WHY_INVALID = {
    "invalid_logprob_tokens": f"tokens have {_BAD_LOGPROB}",
    "invalid_policy_tokens": f"tokens have a non-finite advantage or entropy, or {_BAD_LOGPROB}",
    "invalid_logit_tokens": "tokens have logits that hold NaN or +inf, or are all -inf",
    "invalid_rewards": "rewards are NaN or infinite",
    "invalid_grad_norms": "gradient norms are NaN or infinite",
}


def warn_of_invalid(values: Mapping[str, float | None], warn: WarnOnce, group: Any) -> None:
    for key, why in _WHY_INVALID.items():
        if values.get(key):
            message = f"{values[key]} {why}. They are left out, and counted as `{key}`."
            warn(key, message, group)
