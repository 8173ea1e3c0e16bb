"""The keys and the diagnosis of one or more finished steps: a pure function of their snapshot."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from rlmetrics._diagnosis.result import Diagnosis
from rlmetrics._diagnosis.rules import diagnose_totals
from rlmetrics._families.values import Concern, Count, Values, ratio
from rlmetrics._state.layout import Totals
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Label
from rlmetrics._tracking import refusals
from rlmetrics._tracking.settings import Settings
from rlmetrics._tracking.times import Times


@dataclass(frozen=True)
class Report:
    """It is the same on every rank."""

    settings: Settings
    snapshot: Snapshot

    def followed_by(self, later: "Report") -> "Report":
        return Report(self.settings, Snapshot.across_steps([self.snapshot, later.snapshot]))

    @cached_property
    def recorded(self) -> set[str]:
        """The families of which some rank recorded something."""
        return {name.family for name in self.snapshot.tables} & self.settings.families.keys()

    @cached_property
    def times(self) -> Times:
        return Times.of(self.snapshot, self.settings.phases)

    @property
    def trainer_devices(self) -> int:
        return self.settings.num_devices or self.times.ranks

    @cached_property
    def values(self) -> Values:
        """Every key of the recorded families and of the times, with `None` for the absent ones."""
        values: Values = {}
        for _, family_values in self._families.values():
            values |= family_values
        values |= self.times.values() | self._rates(values)
        values["refused_calls"] = sum(self._refused_calls.values()) or None
        steps = self.times.steps
        for key, value in values.items():
            if isinstance(value, Count):
                values[key] = int(value) if steps == 1 else value / steps
        return values

    @cached_property
    def diagnosis(self) -> Diagnosis:
        if "logprobs" not in self._families:
            evidence = {"compared_tokens": 0, "invalid_logprob_tokens": 0}
            message = "No log-probs were reported. Record some, and end the step first."
            return Diagnosis("unknown", "warning", evidence, message)
        return diagnose_totals(*self._families["logprobs"], self.settings.kl_bands)

    def concerns(self) -> Iterator[Concern]:
        yield from refusals.concerns(self.snapshot)
        for name, (totals, values) in self._families.items():
            yield from self.settings.families[name].concerns(totals, values)
        if not self.times.are_phases_known:
            yield Concern(
                "untimed",
                "the device's events failed, so its work cannot be split into phases. "
                "`time/<phase>` and the rates that need them are left out of such steps.",
            )
        if (mfu := self.values["mfu"] or 0) > 1:
            yield Concern(
                "mfu",
                f"`mfu` is {mfu:.3g}, and cannot be above 1. Check `flops_per_token`, `peak_flops` "
                "and `num_devices`, and that phase `training` trains on all counted tokens.",
            )

    @cached_property
    def _families(self) -> dict[str, tuple[Totals, Values]]:
        families = {}
        for name, family in self.settings.families.items():
            if name in self.recorded:
                totals = family.totals(self.snapshot)
                families[name] = totals, family.values(totals)
        return families

    @cached_property
    def _refused_calls(self) -> dict[Label, int]:
        return refusals.refused_calls(self.snapshot)

    def _rates(self, counts: Values) -> Values:
        settings, trainers, times = self.settings, self.trainer_devices, self.times
        samplers = settings.num_sampler_devices

        def rate(key: str, seconds: float, devices: float = 1) -> float | None:
            count = counts.get(key)
            # The time of refused tokens is still in the step, so a rate would be too low.
            return (
                None
                if count is None or "tokens" in self._refused_calls
                else ratio(count, seconds * devices)
            )

        generation, training = (times.seconds.get(name, 0) for name in ("generation", "training"))
        peak_tokens = (settings.peak_flops or 0) / (settings.flops_per_token or 1)
        return {
            "throughput": rate("total_num_tokens", times.active),
            "samples_per_sec": rate("num_samples", times.active),
            "throughput_per_gpu": rate("total_num_tokens", times.active, trainers + samplers),
            "generation_throughput_per_gpu": rate(
                "num_gen_tokens", generation, samplers or trainers
            ),
            "training_throughput_per_gpu": rate("total_num_tokens", training, trainers),
            "mfu": rate("total_num_tokens", training, trainers * peak_tokens),
        }


def all_keys(settings: Settings) -> list[str]:
    """List the keys by asking for the values of no data."""
    keys = [key for family in settings.families.values() for key in family.keys()]  # noqa: SIM118
    return [*keys, *Report(settings, Snapshot()).values, "cumulative_tokens"]
