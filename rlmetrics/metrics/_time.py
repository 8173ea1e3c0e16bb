"""Step time and throughput. Ranks run side by side, so the slowest one sets the time."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rlmetrics import _checks, _sync
from rlmetrics._inputs.convert import common_device, move, to_tensor
from rlmetrics._inputs.samples import is_count
from rlmetrics._state import Layout, Totals
from rlmetrics._timeline import Timeline
from rlmetrics.metrics._base import ScalarMetric
from rlmetrics.metrics._values import Values, ratio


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
    _layout = Layout(sums=("seconds", "steps"), checked=("seconds",))

    def __init__(self, *, clock: Callable[[], float] = time.perf_counter, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._timeline = Timeline(clock)

    def update(self, seconds: float | Tensor) -> None:
        """Add one step."""
        device = common_device([seconds])
        found, faults = _read_amounts(device, seconds=seconds)
        self._add({**found, "steps": 1}, device, faults)

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Time the block as one step. On CUDA, its end waits for the work that it queued."""
        self._timeline.restart("step")
        yield
        self.update(self._timeline.read()["step"])

    def _merge_ranks(self, states: Tensor) -> Tensor:
        seconds, steps = (self._layout.column(states, name) for name in ("seconds", "steps"))
        slowest = (seconds / steps).nan_to_num(nan=-1).argmax()
        merged = self._layout.merge(states)
        merged[:2] = states[slowest, :2]
        return merged

    def _values(self, totals: Totals) -> Values:
        return {"step_time": ratio(totals["seconds"], totals["steps"])}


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
    _layout = Layout(
        sums=("num_tokens", "seconds", "other_ranks"), checked=("num_tokens", "seconds")
    )

    def __init__(self, num_devices: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_devices = (
            None if num_devices is None else _checks.count("num_devices", num_devices)
        )

    def update(self, num_tokens: int | Tensor, seconds: float | Tensor) -> None:
        """Add this rank's tokens and the time that they took."""
        device = common_device([num_tokens, seconds])
        found, faults = _read_amounts(device, num_tokens=num_tokens, seconds=seconds)
        self._add(found, device, faults)

    def _merge_ranks(self, states: Tensor) -> Tensor:
        merged = self._layout.merge(states)
        self._layout.column(merged[None], "seconds")[:] = self._layout.column(
            states, "seconds"
        ).max()
        self._layout.column(merged[None], "other_ranks")[:] = len(states) - 1
        return merged

    def _values(self, totals: Totals) -> Values:
        # A state that was not synced holds one rank's tokens, made by that rank's devices.
        devices = totals["other_ranks"] + 1
        if self.num_devices is not None:
            devices *= self.num_devices / max(devices, _sync.world_size(self.process_group))
        return {"throughput_per_gpu": ratio(totals["num_tokens"], totals["seconds"] * devices)}


def _read_amounts(
    device: torch.device, **amounts: Any
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Read scalars. Those on the host are checked at once, the others on their device."""
    found, faults = {}, {}
    for name, value in amounts.items():
        amount = to_tensor(name, value)
        if amount.numel() != 1:
            raise ValueError(f"`{name}` has shape {list(amount.shape)}. Pass a single number.")
        amount = amount.reshape(())
        whole = name == "num_tokens"
        holds = is_count(amount) if whole else (amount >= 0) & (amount < math.inf)
        if amount.device.type != "cpu":
            faults[name] = move(~holds, device)
        elif not holds:
            kind = "whole" if whole else "finite"
            raise ValueError(f"`{name}` must be a {kind} number from 0 up, got {value!r}.")
        found[name] = move(amount, device)
    return found, faults
