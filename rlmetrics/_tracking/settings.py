"""The tracker's settings, checked once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlmetrics import _checks
from rlmetrics._tracking.stopwatch import OTHER, PAUSED
from rlmetrics.metrics import (
    GradNorm,
    LogitDivergence,
    LogprobMismatch,
    PolicyStats,
    RewardStats,
    TokenCounts,
)
from rlmetrics.metrics._base import MergeableMetric

DEFAULT_PHASES = ("data", "generation", "reward", "logprobs", "training", "weight_sync")


@dataclass
class Settings:
    """What fixes the packed layout and the derived values. `RLTracker` documents each field."""

    phases: Sequence[str]
    num_devices: int | None
    num_sampler_devices: int
    is_replica: bool
    tail_ratio: float
    clip_low: float
    clip_high: float
    pass_k: Sequence[int]
    pass_threshold: float
    kl_bands: tuple[float, float]
    flops_per_token: float | None
    peak_flops: float | None
    compile: bool
    clock: Callable[[], float]

    def __post_init__(self) -> None:
        self.phases = _checks.items("phases", self.phases)
        for index, phase in enumerate(self.phases):
            taken = (OTHER, PAUSED, *self.phases[:index])
            if not isinstance(phase, str) or not phase or phase in taken:
                raise ValueError(
                    f"`phases` holds {phase!r}. Use distinct, non-empty names other than "
                    f"{OTHER!r} and {PAUSED!r}, which are reported by themselves."
                )
        if self.num_devices is not None:
            self.num_devices = _checks.count("num_devices", self.num_devices)
        self.num_sampler_devices = _checks.count(
            "num_sampler_devices", self.num_sampler_devices, least=0
        )
        _checks.flag("is_replica", self.is_replica)
        self.pass_k = _checks.items("pass_k", self.pass_k)
        if self.flops_per_token is not None:
            self.flops_per_token = _checks.number("flops_per_token", self.flops_per_token, above=0)
        if self.peak_flops is not None:
            self.peak_flops = _checks.number("peak_flops", self.peak_flops, above=0)
        if (self.flops_per_token is None) != (self.peak_flops is None):
            raise ValueError(
                "`mfu` needs both `flops_per_token` and `peak_flops`, got "
                f"flops_per_token={self.flops_per_token} and peak_flops={self.peak_flops}."
            )

    def make_metrics(self) -> dict[str, MergeableMetric]:
        """One metric per family, named as in the tracker's `record_*` methods."""
        return {
            "tokens": TokenCounts(),
            "logprobs": LogprobMismatch(self.tail_ratio, self.compile),
            "logits": LogitDivergence(),
            "policy": PolicyStats(self.clip_low, self.clip_high),
            "rewards": RewardStats(self.pass_k, self.pass_threshold),
            "gradients": GradNorm(),
        }
