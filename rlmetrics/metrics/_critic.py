"""Statistics of a critic."""

from typing import Any

from rlmetrics._families.critic import CriticFamily
from rlmetrics._families.roster import Roster
from rlmetrics._inputs.convert import By, Data
from rlmetrics.metrics._base import MergeableMetric


class CriticStats(MergeableMetric):
    """The mean value and return, and the share of the returns' variance that the values explain.

    >>> stats = CriticStats()
    >>> stats.update(values=[[0.5, 1.5]], returns=[[0.0, 2.0]])
    >>> float(stats.compute()["value_explained_variance"])
    0.75
    """

    def __init__(self, *, max_slices: int = Roster.max_slices, **kwargs: Any) -> None:
        super().__init__(CriticFamily(), max_slices=max_slices, **kwargs)

    def update(
        self,
        values: Data,
        returns: Data,
        mask: Data | None = None,
        *,
        by: By | None = None,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> None:
        """Add the `[batch, length]` values and returns that `mask` selects."""
        self._record(
            values=values,
            returns=returns,
            mask=mask,
            by=by,
            sample_mask=sample_mask,
            cu_seqlens=cu_seqlens,
        )
