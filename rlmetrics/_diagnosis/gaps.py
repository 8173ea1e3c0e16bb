"""Questions that the rules ask of the gap table. Sizes are relative gaps, `|d| / (1 - p)`."""

import math
from typing import NamedTuple

import numpy as np

from rlmetrics.functional._histograms import LEVEL_STARTS, Counts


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


def lean(bands: Counts, direction: int, at_least: float = LEVEL_STARTS[1]) -> Lean:
    """Count the gaps of `at_least` some size. A `direction` of +1 means the trainer is higher."""
    higher, lower = bands[..., at_least <= LEVEL_STARTS].sum((0, 2)).tolist()
    return Lean(higher, lower) if direction > 0 else Lean(lower, higher)


def quantile(counts: Counts, share: float) -> float:
    """The size below which `share` of the tokens lie. The last axis of `counts` is the level."""
    levels = counts.reshape(-1, counts.shape[-1]).sum(0)
    position = np.interp(share * levels.sum(), [0, *levels.cumsum()], range(len(levels) + 1))
    return float(LEVEL_STARTS[0] * 2**position) if levels.any() else 0.0
