"""Quantiles from counts in buckets whose width grows with their size. Counts merge exactly.

Bucket `k` holds the magnitudes within half a step of `GROWTH ** k`, so its centre is within 1% of
all of them. A table holds only the buckets in use, as items.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import torch
from torch import Tensor

from rlmetrics._state.fields import Sum
from rlmetrics._state.layout import Layout
from rlmetrics._state.table import Table

COUNT = Layout(Sum("count"))
_GROWTH = 1.0199  # its root is 1.0099
_LARGEST = 1e12


@dataclass(frozen=True)
class Sketch:
    """A scale of buckets, numbered by items that rise with the values.

    The middle one is for 0, and the last for what is too large.

    Attributes:
        whole: The values are counts, which need no negative or fractional buckets.
    """

    whole: bool = False

    @cached_property
    def _first(self) -> int:
        """The exponent of the smallest magnitude's bucket. Anything smaller counts as 0."""
        return 0 if self.whole else round(math.log(1e-9, _GROWTH)) - 1

    @cached_property
    def _overflow(self) -> int:
        return round(math.log(_LARGEST, _GROWTH)) - self._first + 3

    @property
    def _zero(self) -> int:
        return 0 if self.whole else self._overflow

    @property
    def size(self) -> int:
        return self._zero + self._overflow + 1

    def items(self, values: Tensor) -> Tensor:
        """Find each value's bucket. NaN gets some bucket, so give it a count of 0."""
        wide = values.double()
        steps = wide.abs().log_().div_(math.log(_GROWTH)).round_().sub_(self._first - 1)
        steps = steps.nan_to_num_(0).clamp_(0, self._overflow)
        if not self.whole:
            steps = steps.copysign_(wide).add_(self._zero)
        return steps.long()

    def counts(self, values: Tensor, selected: Tensor) -> Tensor:
        """Count the selected values in every bucket, as `[size, 1]`."""
        items = self.items(values).flatten()
        zeros = torch.zeros(self.size, dtype=torch.float64, device=values.device)
        return zeros.scatter_add_(0, items, selected.flatten().double())[:, None]

    def quantile(self, table: Table | None, share: Fraction, count: float) -> float | None:
        """Estimate the `ceil(share * count)`-th smallest value, if the table holds all `count`."""
        if table is None or not count:
            return None
        below = table.rows[:, 0].cumsum()
        if below[-1] != count:
            return None
        item = table.items.item(
            below.searchsorted(max(1, -(-share.numerator * int(count) // share.denominator)))
        )
        steps = abs(item - self._zero)
        if steps >= self._overflow:
            return None
        if not steps:
            return 0.0
        centre = math.pow(_GROWTH, steps + self._first - 1)
        if self.whole:  # a bucket below 50 holds one whole number at most, which is then exact
            reach = math.sqrt(_GROWTH)
            low, high = math.ceil(centre / reach), math.floor(centre * reach)
            return 2 * low * high / (low + high)
        return math.copysign(centre, item - self._zero)
