"""Statistics of rewards and of their groups."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlmetrics import _checks
from rlmetrics._inputs.convert import Data, common_device, to_tensor
from rlmetrics._inputs.samples import Samples
from rlmetrics._kernels.tensors import is_finite, masked_max, masked_min, masked_spread
from rlmetrics._state import Layout, Totals
from rlmetrics.metrics._base import MergeableMetric
from rlmetrics.metrics._values import Values, extreme, mean_and_std, ratio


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
        self, pass_k: Sequence[int] = (1, 2, 4, 8), pass_threshold: float = 0.0, **kwargs: Any
    ) -> None:
        ks = sorted({_checks.count("pass_k", k) for k in _checks.items("pass_k", pass_k)})
        self.pass_k = tuple(ks)
        self.pass_threshold = _checks.number("pass_threshold", pass_threshold)
        self._layout = Layout(
            sums=("samples", "flat_groups", "group_std"),
            arrays=dict.fromkeys(("passes", "groups"), (max(ks, default=1),)),  # by k - 1
            maxima=("largest",),
            minima=("smallest",),
            spreads=("reward",),
            checked=("sample_mask",),
        )
        super().__init__(self.pass_k, self.pass_threshold, **kwargs)

    def update(
        self, rewards: Data, *, group_size: int | None = None, sample_mask: Data | None = None
    ) -> None:
        """Add `[batch]` rewards. A group is `group_size` adjacent samples, all in this call."""
        rewards = to_tensor("rewards", rewards)
        if rewards.ndim != 1:
            raise ValueError(
                f"`rewards` has shape {list(rewards.shape)}. Pass one reward per sample, with "
                "shape [batch]: sum per-token rewards, or flatten groups and give `group_size`."
            )
        if group_size is not None and len(rewards) % _checks.count("group_size", group_size):
            raise ValueError(
                f"`rewards` has {len(rewards)} samples, which `group_size={group_size}` does not "
                "divide. Record whole groups, with their samples adjacent."
            )
        device = common_device([rewards, sample_mask])
        samples = Samples("rewards", rewards.shape, device, sample_mask)
        rewards = samples.vector("rewards", rewards)
        # Compared in the rewards' own precision, where 0.1 is not above a threshold of 0.1.
        rewards = rewards if rewards.is_floating_point() else rewards.double()
        passed = rewards > self.pass_threshold
        rewards = rewards.double()

        valid = samples.keep & is_finite(rewards)
        found = {
            "samples": samples.keep.sum(),
            "reward": masked_spread(rewards, valid),
            "largest": masked_max(rewards, valid),
            "smallest": masked_min(rewards, valid),
        }
        if group_size is not None:
            found |= self._groups(*(x.reshape(-1, group_size) for x in (rewards, valid, passed)))
        self._add(found, device, samples.faults)

    def _groups(self, rewards: Tensor, valid: Tensor, passed: Tensor) -> dict[str, Tensor]:
        size, _, deviation = masked_spread(rewards, valid).unbind()
        # Equal extremes, not a zero deviation: the mean of equal rewards may be rounded.
        flat = rewards.where(valid, -math.inf).amax(1) == rewards.where(valid, math.inf).amin(1)
        # Column k - 1 is the chance that k draws without replacement hold a pass.
        left = size[:, None] - torch.arange(max(self.pass_k, default=1), device=rewards.device)
        failing = left - (valid & passed).sum(1, keepdim=True)
        chance = 1 - (failing.clamp_(min=0) / left.clamp(min=1)).cumprod(1)
        large_enough = left > 0
        return {
            "flat_groups": flat.sum(),
            "group_std": (deviation / size).sqrt_().masked_fill_(flat, 0).nansum(),
            "passes": chance.mul_(large_enough).sum(0),
            "groups": large_enough.sum(0),
        }

    def _values(self, totals: Totals) -> Values:
        mean, std = mean_and_std(totals["reward"])
        passes, groups = totals["passes"].tolist(), totals["groups"].tolist()
        return {
            "reward": mean,
            "reward_std": std,
            "reward_min": extreme(totals["smallest"]),
            "reward_max": extreme(totals["largest"]),
            "invalid_rewards": int(totals["samples"] - totals["reward"][0]),
            "zero_variance_group_fraction": ratio(totals["flat_groups"], groups[0]),
            "group_reward_std": ratio(totals["group_std"], groups[0]),
            **{f"pass_at_{k}": ratio(passes[k - 1], groups[k - 1]) for k in self.pass_k},
        }
