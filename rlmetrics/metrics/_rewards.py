"""Statistics of rewards and of their groups."""

from collections.abc import Sequence
from typing import Any

from rlmetrics._families.rewards import RewardFamily
from rlmetrics._inputs.convert import Data
from rlmetrics.metrics._base import MergeableMetric


class RewardStats(MergeableMetric):
    """Mean, spread and extremes of the rewards; per group, their spread and unbiased pass@k.

    Rewards that are NaN or infinite are left out and counted.

    Args:
        pass_k: Each `k` gives `pass_at_<k>`, over the groups with at least `k` valid rewards.
        pass_threshold: A sample passes if its reward is above this.

    >>> stats = RewardStats()
    >>> stats.update([0, 0, 0, 1], group_size=2)
    >>> values = stats.compute()
    >>> float(values["zero_variance_group_fraction"]), float(values["pass_at_2"])
    (0.5, 0.5)
    """

    def __init__(
        self,
        pass_k: Sequence[int] = RewardFamily.pass_k,
        pass_threshold: float = RewardFamily.pass_threshold,
        **kwargs: Any,
    ) -> None:
        family = RewardFamily(pass_k, pass_threshold)
        super().__init__(family, family.pass_k, family.pass_threshold, **kwargs)
        self.pass_k, self.pass_threshold = family.pass_k, family.pass_threshold

    def update(
        self, rewards: Data, *, group_size: int | None = None, sample_mask: Data | None = None
    ) -> None:
        """Add `[batch]` rewards. A group is `group_size` adjacent samples, all in this call."""
        self._record(rewards=rewards, group_size=group_size, sample_mask=sample_mask)
