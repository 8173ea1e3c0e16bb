"""Statistics of rewards and of their groups."""

from collections.abc import Sequence
from typing import Any

from rlmetrics._migrations.pass_threshold import former_state_name
from rlmetrics._signatures import takes_arguments_of
from rlmetrics.metrics._limiter import CardinalityLimiter
from rlmetrics.metrics._rewards.spec import RewardSpec
from rlmetrics.metrics._standalone.metric import StandaloneMetric


class RewardStats(StandaloneMetric):
    """Mean, spread and extremes of the rewards; per group, their spread and unbiased pass@k.

    Rewards that are NaN or infinite are left out and counted.

    Args:
        pass_k: Each `k` gives `pass_at_<k>`, over the groups with at least `k` valid rewards.
        pass_threshold: A sample passes if its reward is above this. Without it or `passed`, the
            keys about passing appear only while all rewards have been 0 or 1, or all -1 or 1.

    >>> stats = RewardStats()
    >>> stats.update([0, 0, 0, 1], group_size=2)
    >>> values = stats.compute()
    >>> float(values["zero_variance_group_fraction"]), float(values["pass_at_2"])
    (0.5, 0.5)
    """

    def __init__(
        self,
        pass_k: Sequence[int] = RewardSpec.pass_k,
        pass_threshold: float | None = RewardSpec.pass_threshold,
        *,
        max_slices: int = CardinalityLimiter.max_slices,
        **kwargs: Any,
    ) -> None:
        metric = RewardSpec(pass_k, pass_threshold)
        super().__init__(
            metric, metric.pass_k, metric.pass_threshold, max_slices=max_slices, **kwargs
        )
        self.pass_k, self.pass_threshold = metric.pass_k, metric.pass_threshold
        if pass_threshold is None:
            self._former_state_name = former_state_name(self._state_name)

    @takes_arguments_of(RewardSpec.measure)
    def update(self, **arguments: Any) -> None:
        """Add `[batch]` rewards.

        Args:
            group_size: A group is this many adjacent samples, all in this call.
            group_ids: Or a group is the samples with one string or integer, in any calls and ranks.
            parts: Named `[batch]` rewards, logged as `reward_part/<name>`. `None` or NaN means that
                a part does not apply.
            passed: A bool per sample for pass@k, in place of `pass_threshold`.
        """
        super().update(**arguments)
