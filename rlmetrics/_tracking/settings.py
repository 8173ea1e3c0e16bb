"""The tracker's settings. Each has its default and its check here, or in its family."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, TypeAlias

from rlmetrics import _checks
from rlmetrics._diagnosis.result import DEFAULT_KL_BANDS
from rlmetrics._families.base import Family
from rlmetrics._families.critic import CriticFamily
from rlmetrics._families.gradients import GradientFamily
from rlmetrics._families.logits import LogitFamily
from rlmetrics._families.mismatch import MismatchFamily
from rlmetrics._families.policy import PolicyFamily
from rlmetrics._families.rewards import RewardFamily
from rlmetrics._families.roster import Roster
from rlmetrics._families.tokens import TokenFamily, TrainedFamily
from rlmetrics._state.encoding import digest
from rlmetrics._timing.stopwatch import Clock
from rlmetrics._timing.timesheet import OTHER, PAUSED

OnBadInput = Literal["raise", "warn"]
LogDir: TypeAlias = str | os.PathLike[str] | Literal[False] | None

MOST_PHASES = 256
_MAY_DIFFER_BY_RANK = ("is_replica", "compile", "clock", "log_dir")


@dataclass
class Settings:
    """`RLTracker` documents each field."""

    prefix: str = "train/"
    rename: Mapping[str, str | None] | None = None
    phases: Sequence[str] = ("data", "generation", "reward", "logprobs", "training", "weight_sync")
    num_devices: int | None = None
    num_sampler_devices: int = 0
    is_replica: bool = False
    tail_ratio: float = MismatchFamily.tail_ratio
    clip_low: float = PolicyFamily.clip_low
    clip_high: float = PolicyFamily.clip_high
    pass_k: Sequence[int] = RewardFamily.pass_k
    pass_threshold: float = RewardFamily.pass_threshold
    kl_bands: Sequence[float] = DEFAULT_KL_BANDS
    flops_per_token: float | None = None
    peak_flops: float | None = None
    compile: bool = MismatchFamily.compile
    clock: Clock = time.perf_counter
    on_bad_input: OnBadInput = "raise"
    max_slices: int = Roster.max_slices
    ratio_bounds: Sequence[float] = MismatchFamily.ratio_bounds
    log_dir: LogDir = None

    def __post_init__(self) -> None:
        if not isinstance(self.prefix, str):
            raise ValueError(
                f'`prefix` must be a string such as "train/" or "", got {self.prefix!r}.'
            )
        if self.rename is not None and not isinstance(self.rename, Mapping):
            raise ValueError(f"`rename` must map keys to new names or None, got {self.rename!r}.")
        self.rename = dict(self.rename or {})
        self.kl_bands = _checks.kl_bands(self.kl_bands)
        _checks.flag("is_replica", self.is_replica)
        _checks.clock(self.clock)
        _checks.choice("on_bad_input", self.on_bad_input, ("raise", "warn"))
        self.max_slices = Roster(self.max_slices).max_slices
        self._check_log_dir()
        self._check_phases()
        self._check_devices()
        families = (
            TokenFamily(),
            TrainedFamily(),
            MismatchFamily(self.tail_ratio, self.compile, self.ratio_bounds),
            LogitFamily(),
            PolicyFamily(self.clip_low, self.clip_high),
            RewardFamily(self.pass_k, self.pass_threshold),
            CriticFamily(),
            GradientFamily(),
        )
        self.families: dict[str, Family] = {family.name: family for family in families}
        for family in families:  # take their checked forms, which compare equal across ranks
            vars(self).update({f.name: getattr(family, f.name) for f in fields(family)})

    @cached_property
    def shared(self) -> dict[str, str]:
        """The settings on which all ranks must agree, each as a short text."""
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        values["rename"] = dict(sorted(values["rename"].items()))
        return {n: _brief(value) for n, value in values.items() if n not in _MAY_DIFFER_BY_RANK}

    @property
    def recorded(self) -> dict[str, Any]:
        """What the run record says of them."""
        left_out = ("clock", "log_dir")
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in left_out}

    def check_phase(self, name: str) -> None:
        if name not in self.phases:
            raise ValueError(
                f"The phase {name!r} is not declared. Use one of {self.phases}, or add it to "
                "`phases` on every rank."
            )

    def _check_log_dir(self) -> None:
        if self.log_dir is None or self.log_dir is False:
            return
        path = os.fspath(self.log_dir) if isinstance(self.log_dir, os.PathLike) else self.log_dir
        if not isinstance(path, str) or not path or "://" in path:
            raise ValueError(
                f"`log_dir` must be a folder of this machine, or False, got {self.log_dir!r}."
            )
        self.log_dir = os.path.abspath(os.path.expanduser(path))

    def _check_phases(self) -> None:
        self.phases = _checks.items("phases", self.phases, most=MOST_PHASES)
        for index, phase in enumerate(self.phases):
            taken = (OTHER, PAUSED, *self.phases[:index])
            if not isinstance(phase, str) or not phase or phase in taken:
                raise ValueError(
                    f"`phases` holds {phase!r}. Use distinct, non-empty names other than "
                    f"{OTHER!r} and {PAUSED!r}, which are reported by themselves."
                )

    def _check_devices(self) -> None:
        if self.num_devices is not None:
            self.num_devices = _checks.count("num_devices", self.num_devices)
        self.num_sampler_devices = _checks.count(
            "num_sampler_devices", self.num_sampler_devices, least=0
        )
        if self.flops_per_token is not None:
            self.flops_per_token = _checks.number("flops_per_token", self.flops_per_token, above=0)
        if self.peak_flops is not None:
            self.peak_flops = _checks.number("peak_flops", self.peak_flops, above=0)
        if (self.flops_per_token is None) != (self.peak_flops is None):
            raise ValueError(
                "`mfu` needs both `flops_per_token` and `peak_flops`, got "
                f"flops_per_token={self.flops_per_token} and peak_flops={self.peak_flops}."
            )


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:100]}... #{digest(text.encode()) % 2**32:08x}"
