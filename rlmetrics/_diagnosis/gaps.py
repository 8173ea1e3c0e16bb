"""Questions that the rules ask of the gap table. Sizes are relative gaps, `|d| / (1 - p)`."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rlmetrics.functional._histograms import LEVEL_STARTS, Counts

ENOUGH_TOKENS = 64
ENOUGH_IN_A_GROUP = 12


class Lean(NamedTuple):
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


def lean(bands: Counts, direction: int, at_least: float = 0.0) -> Lean:
    """Count the gaps of `at_least` some size. A `direction` of +1 means the trainer is higher."""
    higher, lower = bands[..., max(at_least, LEVEL_STARTS[1]) <= LEVEL_STARTS].sum((0, 2)).tolist()
    return Lean(higher, lower) if direction > 0 else Lean(lower, higher)


def quantile(counts: Counts, share: float) -> float:
    """The size below which `share` of the tokens lie. The last axis of `counts` is the level."""
    levels = counts.reshape(-1, counts.shape[-1]).sum(0)
    position = np.interp(share * levels.sum(), [0, *levels.cumsum()], range(len(levels) + 1))
    return float(LEVEL_STARTS[0] * 2**position) if levels.any() else 0.0


def typical_gap(bands: Counts, share: float) -> float:
    """A quantile of the gaps, without the near-certain tokens if enough others remain.

    For those, even a coarse rounding of the log-prob is a large relative gap.
    """
    return quantile(bands[1:] if bands[1:].sum() >= 8 else bands, share)


def splits(table: Counts) -> Iterator[tuple[Counts, Counts, int]]:
    """Split the table into likely and rarer tokens, with the direction that the likely ones took.

    What is likely depends on the text's entropy, so there are several splits. Some leave out the
    near-certain tokens, for the reason given in `typical_gap`.
    """
    for start, end in ((0, 2), (1, 2), (1, 3), (1, 4)):
        likely = table[start:end]
        yield likely, table[end:], +1 if lean(likely, +1).share > 0.5 else -1
