"""The totals of a whole run: what a checkpoint stores, and what the summary shows."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from rlmetrics._diagnosis.result import Diagnosis
from rlmetrics._tracking.report import Report, add_by_key
from rlmetrics._tracking.stopwatch import PAUSED

# Raise this when a field changes, and have `from_state` convert every earlier version.
FORMAT_VERSION = 1


@dataclass
class RunTotals:
    """Already reduced over the ranks, so any rank can save them and any layout can load them."""

    steps: int = 0
    cumulative_tokens: int = 0
    samples: int = 0
    step_seconds: float = 0.0
    device_seconds: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=dict)

    def add(self, report: Report) -> None:
        self.steps += 1
        self.cumulative_tokens += int(report.values.get("total_num_tokens") or 0)
        self.samples += int(report.values.get("num_samples") or 0)
        self.step_seconds += report.step_time
        devices = report.devices + report.settings.num_sampler_devices
        self.device_seconds += report.step_time * devices
        self.phase_seconds = add_by_key(self.phase_seconds, report.seconds)

    def state(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "RunTotals":
        version = state.get("format_version") if isinstance(state, Mapping) else None
        if version != FORMAT_VERSION:
            newer = isinstance(version, int) and version > FORMAT_VERSION
            raise ValueError(
                f"The state has format_version {version!r}, and this rlmetrics reads "
                f"{FORMAT_VERSION}. "
                + ("Upgrade rlmetrics." if newer else "Pass what `state_dict()` returned.")
            )
        names = [entry.name for entry in fields(cls)]
        if missing := [name for name in names if name not in state]:
            raise ValueError(f"The state lacks {missing}. Pass what `state_dict()` returned.")
        return cls(**{name: state[name] for name in names})

    def summary(self, diagnosis: Diagnosis | None) -> str:
        lines = {}
        seconds, tokens = self.step_seconds, self.cumulative_tokens
        if tokens:
            lines["tokens"] = f"{tokens:,} in {self.samples:,} samples"
        if tokens and seconds:
            per_device = tokens / self.device_seconds
            lines["throughput"] = f"{tokens / seconds:,.1f} tokens/s, {per_device:,.1f} per device"
        if seconds:
            longest_first = sorted(self.phase_seconds.items(), key=lambda item: -item[1])
            shares = [f"{n} {s / seconds:.0%}" for n, s in longest_first if n != PAUSED and s]
            lines["time"] = ", ".join(shares)
        if paused := self.phase_seconds.get(PAUSED):
            lines["paused"] = f"{paused:,.1f} s more"
        if diagnosis is not None:
            lines["latest gap"] = str(diagnosis)
        title = f"rlmetrics: {self.steps:,} step{'s' * (self.steps != 1)} in {seconds:,.1f} s"
        return "\n".join([title, *(f"  {name:<11} {text}" for name, text in lines.items())])
