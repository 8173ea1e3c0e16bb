"""The standalone step time and throughput. Ranks run side by side, so the slowest sets the time."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from rlmetrics._devices import common_device, move
from rlmetrics._families.base import Family, main_layout
from rlmetrics._families.values import Values, ratio
from rlmetrics._inputs.convert import to_tensor
from rlmetrics._inputs.samples import is_count
from rlmetrics._state.fields import Ranks, Slowest, SlowestPace, Sum
from rlmetrics._state.layout import FieldTotals, Layout
from rlmetrics._state.measurement import Measurement


@dataclass(frozen=True)
class StepTimeFamily(Family):
    name = "step_time"
    layout: ClassVar[Layout] = main_layout(SlowestPace("seconds_and_steps", (2,)))

    def measure(self, seconds: float | Tensor) -> Measurement:
        device = common_device([seconds])
        found, faults = _read_amounts(device, seconds=seconds)
        pace = torch.stack([found["seconds"], torch.ones_like(found["seconds"])])
        return Measurement(device, [self._main_part({"seconds_and_steps": pace}, device)], faults)

    def values(self, totals: FieldTotals) -> Values:
        return {"step_time": ratio(*totals["seconds_and_steps"].tolist())}


@dataclass(frozen=True)
class ThroughputFamily(Family):
    name = "throughput"
    layout: ClassVar[Layout] = main_layout(Sum("num_tokens"), Slowest("seconds"), Ranks("ranks"))

    def measure(self, num_tokens: int | Tensor, seconds: float | Tensor) -> Measurement:
        device = common_device([num_tokens, seconds])
        found, faults = _read_amounts(device, num_tokens=num_tokens, seconds=seconds)
        return Measurement(device, [self._main_part(found, device)], faults)

    def values(self, totals: FieldTotals) -> Values:
        """`totals["devices"]`, if given, replaces one device per rank."""
        devices = totals.get("devices", totals["ranks"])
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
