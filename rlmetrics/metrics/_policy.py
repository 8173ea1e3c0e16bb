"""Statistics of the policy update."""

from typing import Any

from rlmetrics._families.policy import PolicyFamily
from rlmetrics._families.roster import Roster
from rlmetrics._inputs.convert import By, Data
from rlmetrics.metrics._base import MergeableMetric


class PolicyStats(MergeableMetric):
    """Probability ratio, clipping, KL to the old and the reference policy, entropy and advantages.

    All are weighted by tokens. Each key appears when its inputs do.

    Args:
        clip_low: The loss clips the ratio below `1 - clip_low`.
        clip_high: The loss clips the ratio above `1 + clip_high`.

    >>> stats = PolicyStats()
    >>> stats.update(logprobs=[[-1.0, -1.0]], old_logprobs=[[-1.0, -2.0]], advantages=[1.0])
    >>> float(stats.compute()["clip_fraction"])
    0.5
    """

    def __init__(
        self,
        clip_low: float = PolicyFamily.clip_low,
        clip_high: float = PolicyFamily.clip_high,
        *,
        max_slices: int = Roster.max_slices,
        **kwargs: Any,
    ) -> None:
        family = PolicyFamily(clip_low, clip_high)
        super().__init__(family, family.clip_low, family.clip_high, max_slices=max_slices, **kwargs)
        self.clip_low, self.clip_high = family.clip_low, family.clip_high

    def update(
        self,
        *,
        logprobs: Data | None = None,
        old_logprobs: Data | None = None,
        ref_logprobs: Data | None = None,
        advantages: Data | None = None,
        entropy: Data | None = None,
        mask: Data | None = None,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
        by: By | None = None,
    ) -> None:
        """Add `[batch, length]` values. `advantages` may also be `[batch]` or `[batch, 1]`."""
        self._record(
            logprobs=logprobs,
            old_logprobs=old_logprobs,
            ref_logprobs=ref_logprobs,
            advantages=advantages,
            entropy=entropy,
            mask=mask,
            sample_mask=sample_mask,
            cu_seqlens=cu_seqlens,
            by=by,
        )
