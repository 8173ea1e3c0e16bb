"""The standalone step time and throughput. Ranks run side by side, so the slowest sets the time."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlmetrics import _validate
from rlmetrics._devices import common_device, move
from rlmetrics._inputs.convert import to_tensor
from rlmetrics._state import collective
from rlmetrics._state.fields import Ranks, Slowest, SlowestPace, Sum
from rlmetrics._state.measurement import DeviceRows, Measurement
from rlmetrics._timing.stopwatch import Stopwatch
from rlmetrics.metrics._keys import Key, Values, ratio
from rlmetrics.metrics._spec import BuiltinSpec, main_layout
from rlmetrics.metrics._standalone.metric import ScalarMetric
from rlmetrics.metrics._values import MetricValues


@dataclass(frozen=True)
class StepTimeSpec(BuiltinSpec):
    """The definition of `StepTime`."""

    name = "step_time"
    layout = main_layout(SlowestPace("seconds_and_steps", (2,)))
    keys = (
        Key(
            "step_time",
            "seconds per step on the slowest rank",
            lambda t: ratio(*t["seconds_and_steps"].tolist()),
        ),
    )

    def measure(self, seconds: float | Tensor) -> Measurement:
        device, faults = common_device([seconds]), dict[str, Tensor]()
        seconds = _read_amount("seconds", seconds, device, faults)
        return _one_row(self, [seconds, 1.0], device, faults)


@dataclass(frozen=True)
class ThroughputSpec(BuiltinSpec):
    """The definition of `Throughput`."""

    name = "throughput"
    layout = main_layout(Sum("num_tokens"), Slowest("seconds"), Ranks("ranks"))
    keys = (
        Key(
            "throughput_per_gpu",
            "tokens per second and device, by default with one device per rank",
            lambda t: t["num_tokens"] / (t["seconds"] * t.get("devices", t["ranks"])),
        ),
    )

    def measure(self, num_tokens: int | Tensor, seconds: float | Tensor) -> Measurement:
        device, faults = common_device([num_tokens, seconds]), dict[str, Tensor]()
        tokens = _read_amount("num_tokens", num_tokens, device, faults, whole=True)
        seconds = _read_amount("seconds", seconds, device, faults)
        return _one_row(self, [tokens, seconds, 1.0], device, faults)


def _one_row(
    spec: BuiltinSpec,
    entries: list[float | Tensor],
    device: torch.device,
    faults: dict[str, Tensor],
) -> Measurement:
    """Measure one call, whose `entries` are in the order of the fields."""
    entries = [1.0, *entries]  # the count of calls comes first
    if device.type == "cpu":
        rows = torch.from_numpy(np.array([entries]))
    else:
        scalars = [
            x.double()
            if isinstance(x, Tensor)
            else torch.full((), x, dtype=torch.float64, device=device)
            for x in entries
        ]
        rows = torch.stack(scalars)[None]
    return Measurement(device, [DeviceRows(spec.main_table, spec.layout, rows)], faults)


def _read_amount(
    name: str, value: Any, device: torch.device, faults: dict[str, Tensor], *, whole: bool = False
) -> float | Tensor:
    """Read a number from 0 up. One on the host is checked at once, any other adds to `faults`."""
    amount = value
    if not isinstance(value, int | float):
        amount = to_tensor(name, value)
        if amount.numel() != 1:
            raise ValueError(f"`{name}` has shape {list(amount.shape)}. Pass a single number.")
        is_on_host = amount.is_cpu or device.type == "cpu"
        amount = amount.item() if is_on_host else move(amount.reshape(()), device)
    holds = (amount >= 0) & (amount % 1 == 0 if whole else amount < math.inf)
    if isinstance(amount, Tensor):
        faults[name] = ~holds
        return amount
    if not holds:
        kind = "whole" if whole else "finite"
        raise ValueError(f"`{name}` must be a {kind} number from 0 up, got {value!r}.")
    return float(amount)


class StepTime(ScalarMetric):
    """Mean seconds per step on the slowest rank.

    Args:
        clock: What `measure` reads, in seconds.

    >>> step_time = StepTime()
    >>> step_time.update(1.0)
    >>> step_time.update(3.0)
    >>> float(step_time.compute())
    2.0
    """

    higher_is_better = False
    plot_lower_bound = 0.0

    def __init__(self, *, clock: Callable[[], float] = time.perf_counter, **kwargs: Any) -> None:
        super().__init__(StepTimeSpec(), **kwargs)
        self._clock = _validate.clock(clock)

    def update(self, seconds: float | Tensor) -> None:
        """Add one step."""
        super().update(seconds=seconds)

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Time the block as one step. On a GPU, its end waits for the work that it queued."""
        stopwatch = Stopwatch(self._clock, running=False)
        stopwatch.enter("step")
        yield
        lap, _ = stopwatch.lap()
        self.update(lap.active)


class Throughput(ScalarMetric):
    """Tokens per second and device: all ranks' tokens / the slowest rank's time / devices.

    Args:
        num_devices: The devices of all ranks together. By default, one per rank.

    >>> throughput = Throughput(num_devices=8)
    >>> throughput.update(num_tokens=8000, seconds=10.0)
    >>> float(throughput.compute())
    100.0
    """

    higher_is_better = True
    plot_lower_bound = 0.0

    def __init__(self, num_devices: int | None = None, **kwargs: Any) -> None:
        super().__init__(ThroughputSpec(), **kwargs)
        self.num_devices = (
            None if num_devices is None else _validate.count("num_devices", num_devices)
        )

    def update(self, num_tokens: int | Tensor, seconds: float | Tensor) -> None:
        """Add this rank's tokens and the time that they took."""
        super().update(num_tokens=num_tokens, seconds=seconds)

    def _values(self, found: MetricValues) -> Values:
        totals, _ = found.whole[ThroughputSpec.name]
        if self.num_devices is not None:
            # A state that was not synced holds one rank's tokens, made by that rank's devices.
            all_ranks = max(totals["ranks"], collective.world_size(self.process_group))
            totals = totals | {"devices": self.num_devices * totals["ranks"] / all_ranks}
        return self._metric.values(totals)
