"""One or more finished steps, reduced over the ranks, and the keys derived from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from rlmetrics._diagnosis.result import Diagnosis
from rlmetrics._diagnosis.rules import diagnose_totals
from rlmetrics._state import Totals
from rlmetrics._tracking.settings import Settings
from rlmetrics._tracking.stopwatch import OTHER, PAUSED
from rlmetrics.metrics._base import MergeableMetric
from rlmetrics.metrics._values import Count, Values, ratio


def add_by_key(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    return {key: first.get(key, 0.0) + second.get(key, 0.0) for key in {**first, **second}}


@dataclass(frozen=True)
class Report:
    """The same on every rank. Reports add up as if their steps had been recorded together.

    Attributes:
        states: The merged state of each family that some rank recorded.
        seconds: The time in each phase that was entered, outside them, and paused.
        balance: The largest and the mean over ranks of tokens and generation time.
        slowest_generation: The longest generation's seconds and rank.
    """

    settings: Settings
    metrics: Mapping[str, MergeableMetric]
    devices: int = 1
    steps: int = 1
    states: Mapping[str, Tensor] = field(default_factory=dict)
    step_time: float = 0.0
    seconds: Mapping[str, float] = field(default_factory=dict)
    balance: Mapping[str, float] = field(default_factory=dict)
    slowest_generation: tuple[float, int] = (0.0, 0)
    peak_memory: float = 0.0

    def __add__(self, other: "Report") -> "Report":
        states = {**self.states, **other.states}
        for name in self.states.keys() & other.states.keys():
            pair = torch.stack([self.states[name], other.states[name]])
            states[name] = self.metrics[name]._layout.merge(pair)
        return Report(
            self.settings,
            self.metrics,
            self.devices,
            self.steps + other.steps,
            states,
            self.step_time + other.step_time,
            add_by_key(self.seconds, other.seconds),
            add_by_key(self.balance, other.balance),
            max(self.slowest_generation, other.slowest_generation),
            max(self.peak_memory, other.peak_memory),
        )

    @cached_property
    def _families(self) -> dict[str, tuple[Totals, Values]]:
        families = {}
        for name, metric in self.metrics.items():
            if name in self.states:
                totals = metric._layout.read(self.states[name])
                families[name] = totals, metric._values(totals)
        return families

    @cached_property
    def values(self) -> Values:
        """Every key of the recorded families and of the times, with `None` for the absent ones."""
        values: Values = {}
        for _, family in self._families.values():
            values |= family
        values |= self._times() | self._rates(values)
        for key, value in values.items():
            if isinstance(value, Count):
                values[key] = int(value) if self.steps == 1 else value / self.steps
        return values

    @cached_property
    def diagnosis(self) -> Diagnosis:
        if "logprobs" not in self.states:
            evidence = {"compared_tokens": 0, "invalid_logprob_tokens": 0}
            message = "No log-probs were reported. Record some, and end the step first."
            return Diagnosis("unknown", "warning", evidence, message)
        return diagnose_totals(*self._families["logprobs"], self.settings.kl_bands)

    def _times(self) -> Values:
        values: Values = {"step_time": self.step_time / self.steps}
        for label in (*self.settings.phases, OTHER, PAUSED):
            seconds = self.seconds.get(label)
            values[f"time/{label}"] = None if seconds is None else seconds / self.steps
        balance, (longest, rank) = self.balance, self.slowest_generation
        return values | {
            "token_imbalance": ratio(balance.get("max_tokens", 0), balance.get("mean_tokens", 0)),
            "generation_time_imbalance": ratio(
                balance.get("max_generation", 0), balance.get("mean_generation", 0)
            ),
            "slowest_generation_rank": rank if longest else None,
            "peak_memory_gib": self.peak_memory / 2**30 or None,
        }

    def _rates(self, counts: Values) -> Values:
        settings, trainers = self.settings, self.devices
        samplers = settings.num_sampler_devices

        def rate(key: str, seconds: float, devices: float = 1) -> float | None:
            count = counts.get(key)
            return None if count is None else ratio(count, seconds * devices)

        generation, training = (self.seconds.get(name, 0) for name in ("generation", "training"))
        peak_tokens = (settings.peak_flops or 0) / (settings.flops_per_token or 1)
        return {
            "throughput": rate("total_num_tokens", self.step_time),
            "samples_per_sec": rate("num_samples", self.step_time),
            "throughput_per_gpu": rate("total_num_tokens", self.step_time, trainers + samplers),
            "generation_throughput_per_gpu": rate(
                "num_gen_tokens", generation, samplers or trainers
            ),
            "training_throughput_per_gpu": rate("total_num_tokens", training, trainers),
            "mfu": rate("total_num_tokens", training, trainers * peak_tokens),
        }
