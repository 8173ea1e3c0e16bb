"""All that the diagnosis of one step reads."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from rlmetrics._diagnosis.result import Numbers, WorstToken
from rlmetrics._diagnosis.tokens import Tokens
from rlmetrics._state.layout import FieldTotals

# A token's weight in the test of the draws is its ratio, up to that of this gap.
LARGEST_WEIGHING_GAP = 3.0


class SliceSums(NamedTuple):
    """Sums over all tokens of a worker or an environment, and their mean lag."""

    abs_gap: float
    uncertainty: float  # of `1 - p`
    lag: float
    excess: float  # of the log-prob over minus the entropy, weighted by the ratio
    excess_squared: float
    entropy: float


Axes: TypeAlias = Mapping[str, Mapping[str | int, SliceSums]]


class Evidence(NamedTuple):
    """The mismatch's merged totals and keys, and what lies in the tables beside them."""

    totals: FieldTotals
    keys: Numbers
    slices: Axes
    worst: tuple[WorstToken, ...]
    tokens: Tokens

    @property
    def distinct_samples(self) -> float:
        """How many samples are left without copies. A step has counted them already."""
        totals = self.totals
        hashes = totals["sample_hashes"]
        counted = int(np.isfinite(hashes).sum())
        if totals["hashed_samples"] or counted in (0, len(hashes)):
            return float(totals["compared_samples"] - totals["copies"])
        return counted

    def has(self, argument: str) -> bool:
        """Whether an optional argument was given."""
        is_lag = argument == "policy_lag"
        return "policy_lag_max" in self.keys if is_lag else self.tokens.has(argument)

    def without_entropy(self) -> "Evidence":
        slices = {
            axis: {label: own._replace(entropy=0) for label, own in sums.items()}
            for axis, sums in self.slices.items()
        }
        return self._replace(slices=slices, tokens=self.tokens.without_entropy())
