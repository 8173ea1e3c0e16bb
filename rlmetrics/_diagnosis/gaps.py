"""Questions that the causes ask of the gap table. Sizes are relative gaps, `|d| / (1 - p)`."""

import bisect
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._state.fields import Array

# The gap table counts tokens by the sampler's probability, from the likeliest band to the rarest,
# by the gap's sign, and by the level of the relative gap. Level 0 holds the negligible gaps, and
# each further one starts at twice the size of the one before.
BAND_EDGES = (0.9, 0.5, 0.1, 0.01)
FIRST_EXPONENT = -9
LEVELS = 13
GAP_TABLE = (len(BAND_EDGES) + 1, 2, LEVELS)
LEVEL_STARTS = [2.0 ** (FIRST_EXPONENT + level) for level in range(LEVELS)]
_EDGES = np.array(BAND_EDGES)[:, None]
ENOUGH_TOKENS = 64


def gap_table(sampler: Array, gap: Array) -> Array:
    """An error `e` in a token's logit moves its log-prob by about `e (1 - p)`.

    Dividing by that puts likely and rare tokens on one scale. The 0.001 keeps rounding on certain
    tokens small.
    """
    relative = abs(gap) / (1.001 - np.exp(np.minimum(sampler, sampler + gap)))
    exponent = np.frexp(np.maximum(relative, LEVEL_STARTS[0]))[1]
    level = np.minimum(exponent - (FIRST_EXPONENT + 1), LEVELS - 1)
    probability = np.exp(sampler)
    band = (probability < _EDGES).sum(0)
    cells = (2 * band + (gap < 0)) * LEVELS + level
    return np.bincount(cells, minlength=math.prod(GAP_TABLE)).reshape(GAP_TABLE)


class Leaning(NamedTuple):
    """How many tokens have a gap in a given direction, and how many against it."""

    along: float
    against: float

    @property
    def tokens(self) -> float:
        return self.along + self.against

    @property
    def share(self) -> float:
        return self.along / self.tokens if self.tokens else 0.5

    @property
    def sigmas(self) -> float:
        """The excess over a fair coin, in standard deviations."""
        return (self.along - self.against) / math.sqrt(self.tokens) if self.tokens else 0.0


class Gaps:
    """Some bands of the gap table. Slicing selects bands, from the likeliest to the rarest.

    It holds plain lists: the causes ask dozens of small questions at every step, and NumPy would
    spend longer on starting each one than on answering it.
    """

    def __init__(self, at_least: Sequence[Any]) -> None:
        self._at_least = at_least  # [band][sign][level]: the tokens of that level or above

    @classmethod
    def from_table(cls, table: Array) -> "Gaps":
        return cls(table[..., ::-1].cumsum(-1)[..., ::-1].tolist())

    def __getitem__(self, bands: slice) -> "Gaps":
        return Gaps(self._at_least[bands])

    def __len__(self) -> int:
        return len(self._at_least)

    @property
    def tokens(self) -> float:
        return sum(self._higher_and_lower(0))

    def tally(self, direction: int, at_least: float = 0.0) -> Leaning:
        """Count the gaps of `at_least` some size. A `direction` of +1: the trainer is higher."""
        higher, lower = self._higher_and_lower(max(1, bisect.bisect_left(LEVEL_STARTS, at_least)))
        return Leaning(higher, lower) if direction > 0 else Leaning(lower, higher)

    def quantile(self, share: float) -> float:
        """The size below which `share` of the tokens lie, interpolated within its level."""
        rows = (signed for band in self._at_least for signed in band)
        counts = [*map(sum, zip(*rows, strict=True)), 0]
        larger = (1 - share) * counts[0]
        for level, start in enumerate(LEVEL_STARTS):
            if counts[level + 1] <= larger < counts[level]:
                part = (counts[level] - larger) / (counts[level] - counts[level + 1])
                return start * math.pow(2, part)
        return 0.0

    def typical(self, share: float) -> float:
        """A quantile without the near-certain tokens, if enough others remain.

        For those, even a coarse rounding of the log-prob is a large relative gap.
        """
        return (self[1:] if self[1:].tokens >= 8 else self).quantile(share)

    @cached_property
    def splits(self) -> list["BandSplit"]:
        """Ways to split the tokens into likely and rarer ones.

        What is likely depends on the text's entropy, so there are several. Some leave out the
        near-certain tokens, for the reason given in `typical`.
        """
        splits = []
        for start, end in ((0, 2), (1, 2), (1, 3), (1, 4)):
            likely = self[start:end]
            direction = +1 if likely.tally(+1).share > 0.5 else -1
            splits.append(BandSplit(likely, self[end:], direction, likely.quantile(0.75)))
        return splits

    def _higher_and_lower(self, level: int) -> tuple[float, float]:
        higher = lower = 0.0
        for positive, negative in self._at_least if level < LEVELS else ():
            higher, lower = higher + positive[level], lower + negative[level]
        return higher, lower


class BandSplit(NamedTuple):
    likely: Gaps
    rarer: Gaps
    direction: int  # in which most of the likely tokens moved
    size: float  # the upper quartile of their gaps
