"""Keys, which turn a metric's totals into logged values. `None` stands for an absent value."""

import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

Values = dict[str, int | float | None]

BAD_LOGPROB = (
    "a log-prob that is NaN, infinite, at most -9984 or above 0.01. Check that the mask leaves "
    "out padding, and that these are log-probs, not losses, logits or probabilities"
)


@dataclass(frozen=True)
class Key:
    """A key is one logged number: its name, its meaning, and how it follows from the fields.

    Args:
        name: The logged name, without a prefix.
        meaning: What the number is, in a phrase.
        value: A function of the totals, which map each field's name to a float. A `Moments` field
            has `count`, `mean`, `variance` and `std`, the last two of the population. The key is
            absent if the function returns `None` or no finite number, divides by zero, or reads an
            extreme or a mean of no data. Any other error also leaves it out, with a warning.
        per_slice: Whether each slice of `by` gets the key too.
        cumulative: Whether a tracker gives it the totals of the whole run, and not of one step.
        why_invalid: For a key that counts values which were left out: the warning's words after
            that count, such as "rewards are NaN or infinite".

    >>> key = Key("mean_cost", "cost per call", lambda t: t["cost"] / t["n"], per_slice=True)
    >>> key.value({"cost": 3.0, "n": 2.0})
    1.5
    """

    name: str
    meaning: str
    value: Callable[[Any], Any]
    _: KW_ONLY
    per_slice: bool = False
    cumulative: bool = False
    why_invalid: str = ""


class Count(int):
    """A count that becomes an average per step when one row covers several steps."""


class Amount(float):
    """A sum that does the same."""


class Concern(NamedTuple):
    """A warning, to be shown once per topic."""

    topic: str
    message: str


class NoDataError(ArithmeticError):
    """A key has read an extreme or a mean of no data, and so is absent."""


class MomentTotals:
    """A `Moments` field, as a key reads it."""

    def __init__(self, count: float, mean: float, squared_deviation: float) -> None:
        self.count, self._mean, self._squared_deviation = count, mean, squared_deviation

    @property
    def mean(self) -> float:
        if not self.count:
            raise NoDataError
        return self._mean

    @property
    def variance(self) -> float:
        return self._squared_deviation / self.count

    @property
    def std(self) -> float:
        return math.sqrt(self.variance)


def evaluate(keys: Iterable[Key], totals: Any, failures: list[Concern] | None = None) -> Values:
    """Compute each key. One that fails is absent, and adds its warning to `failures`."""
    values: Values = {}
    with np.errstate(all="ignore"):
        for key in keys:
            try:
                values[key.name] = _finite_number(key.value(totals))
            except ArithmeticError:
                values[key.name] = None
            except Exception as error:
                values[key.name] = None
                if failures is not None:
                    why = f"{type(error).__name__}: {str(error)[:200]}"
                    message = f"the key `{key.name}` is left out where its function fails ({why})."
                    failures.append(Concern(f"key {key.name}", message))
    return values


def _finite_number(value: Any) -> int | float | None:
    if value is None:
        return None
    if type(value) not in (float, int, Count, Amount):
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if not isinstance(value, Real):
            raise TypeError(f"it must return a number or None, got {value!r:.60}")
        value = int(value) if isinstance(value, Integral) else float(value)
    return value if math.isfinite(value) else None


def per_step(values: Values, steps: int) -> Values:
    """Average the counts and amounts, and leave only plain numbers."""
    averaged = dict(values)
    for key, value in values.items():
        if isinstance(value, Count | Amount):
            averaged[key] = int(value) if steps == 1 and isinstance(value, Count) else value / steps
    return averaged


def ratio(total: float, weight: float) -> float | None:
    return total / weight if weight else None
