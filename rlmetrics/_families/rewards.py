"""Statistics of rewards and of their groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rlmetrics import _checks
from rlmetrics._devices import common_device
from rlmetrics._families.base import Family, main_layout, sums
from rlmetrics._families.values import Values, extreme, mean_and_std, ratio
from rlmetrics._inputs.convert import Data, to_tensor
from rlmetrics._inputs.samples import Samples
from rlmetrics._kernels.groups import group_fields, summarise_rows
from rlmetrics._kernels.tensors import is_finite, masked_max, masked_min, masked_moments
from rlmetrics._state.fields import Max, Min, Moments, Sum
from rlmetrics._state.layout import Layout, Totals
from rlmetrics._state.measurement import Measurement

MOST_PASS_KS = 1024
LARGEST_PASS_K = 1 << 20
_WHY_INVALID = {"invalid_rewards": "rewards are NaN or infinite"}


@dataclass(frozen=True)
class RewardFamily(Family):
    pass_k: Sequence[int] = (1, 2, 4, 8)
    pass_threshold: float = 0.0

    name = "rewards"
    why_invalid = _WHY_INVALID

    def __post_init__(self) -> None:
        given = _checks.items("pass_k", self.pass_k, most=MOST_PASS_KS)
        self._set(
            pass_k=tuple(sorted({_checks.count("pass_k", k, most=LARGEST_PASS_K) for k in given})),
            pass_threshold=_checks.number("pass_threshold", self.pass_threshold),
        )

    @cached_property
    def layout(self) -> Layout:
        per_k = (len(self.pass_k),)
        return main_layout(
            *sums("samples", "groups", "flat_groups", "group_std"),
            *(Sum("pass_chances", per_k), Sum("large_groups", per_k)),
            *(Max("largest"), Min("smallest"), Moments("reward")),
        )

    def measure(
        self, rewards: Data, *, group_size: int | None = None, sample_mask: Data | None = None
    ) -> Measurement:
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
            "reward": masked_moments(rewards, valid),
            "largest": masked_max(rewards, valid),
            "smallest": masked_min(rewards, valid),
        }
        if group_size is not None:
            groups = summarise_rows(*(x.reshape(-1, group_size) for x in (rewards, valid, passed)))
            per_group = group_fields(groups, self.pass_k, largest=group_size)
            found |= {name: values.sum(0) for name, values in per_group.items()}
        return Measurement(device, [self._main_part(found, device)], samples.faults)

    def values(self, totals: Totals) -> Values:
        mean, std = mean_and_std(totals["reward"])
        chances = map(ratio, totals["pass_chances"].tolist(), totals["large_groups"].tolist())
        return {
            "reward": mean,
            "reward_std": std,
            "reward_min": extreme(totals["smallest"]),
            "reward_max": extreme(totals["largest"]),
            "invalid_rewards": int(totals["samples"] - totals["reward"][0]),
            "zero_variance_group_fraction": ratio(totals["flat_groups"], totals["groups"]),
            "group_reward_std": ratio(totals["group_std"], totals["groups"]),
            **{f"pass_at_{k}": chance for k, chance in zip(self.pass_k, chances, strict=True)},
        }
