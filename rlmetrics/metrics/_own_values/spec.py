"""A user's own values, under a name and with the statistics that the user asks for."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from rlmetrics import _validate
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import By, Data, to_tensor
from rlmetrics._inputs.samples import Samples
from rlmetrics._inputs.slices import Slices
from rlmetrics._state.fields import Max, Min, Moments
from rlmetrics._state.layout import FieldTotals, Layout
from rlmetrics._state.measurement import DeviceRows, Measurement
from rlmetrics._state.sketch import COUNT, Sketch
from rlmetrics._state.table import Table, TableName
from rlmetrics._tensors import (
    block_size,
    is_finite,
    masked_max,
    masked_min,
    masked_moments,
    masked_sum,
)
from rlmetrics.metrics._keys import (
    Amount,
    Concern,
    Count,
    Key,
    Values,
)
from rlmetrics.metrics._own_values.inputs import read_values, selected_values
from rlmetrics.metrics._spec import SKETCH, BuiltinSpec, Tables, main_layout, sums

OWN = "own:"  # the start of such a metric's name
LONGEST_NAME = 128
_MAX_STATS = 32
_PLAIN_STATS = ("mean", "sum", "count", "std", "min", "max")
_QUANTILE = re.compile(r"p(100|\d\d?(\.\d{1,4})?)", re.ASCII)
_SKETCH = Sketch()


def check_stats(stats: Any) -> tuple[str, ...]:
    given = _validate.items("stats", stats, most=_MAX_STATS)
    for stat in given or [None]:
        if not isinstance(stat, str) or not (stat in _PLAIN_STATS or _QUANTILE.fullmatch(stat)):
            raise ValueError(
                f"`stats` must hold some of {', '.join(map(repr, _PLAIN_STATS))}, and quantiles "
                f"from 'p0' to 'p100' such as 'p99.9'; got {stats!r}."
            )
    return tuple(dict.fromkeys(given))


def check_name(argument: str, name: Any) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        raise ValueError(
            f"`{argument}` must be a string of 1 to {LONGEST_NAME} printable characters, got "
            f"{name!r:.200}."
        )
    return "".join(name)  # a plain str, also from an enum


def _stat(stat: str, totals: FieldTotals) -> Any:
    moments = totals["moments"]
    if stat == "mean":
        return moments.mean
    if totals["weighted"]:  # a mean that was already taken says nothing of the rest
        return None
    if stat in ("sum", "count"):
        return Amount(totals["total"]) if stat == "sum" else Count(moments.count)
    low, high = totals["smallest"], totals["largest"]
    if stat == "std":
        return 0.0 if low == high else moments.std
    if stat in ("min", "p0", "max", "p100"):
        return low if stat in ("min", "p0") else high
    estimate = _SKETCH.quantile(totals[SKETCH], Fraction(stat[1:]) / 100, moments.count)
    return None if estimate is None else min(max(estimate, low), high)


@dataclass(frozen=True)
class OwnValueSpec(BuiltinSpec):
    """A table's part lists the stats that its calls asked for, so calls may differ in them.

    Attributes:
        key: The mean's key. If it is empty, each stat's name is its key.
    """

    key: str = ""
    stats: tuple[str, ...] = ("mean",)

    layout = main_layout(
        *sums("total", "invalid", "weighted"), Max("largest"), Min("smallest"), Moments("moments")
    )
    slice_fields = ("total", "invalid", "weighted", "largest", "smallest", "moments")

    @property
    def name(self) -> str:  # type: ignore[override]
        return OWN + self.key

    @property
    def main_table(self) -> TableName:
        return TableName(self.name, ",".join(self.stats))

    @property
    def sketch(self) -> Sketch | None:
        return _SKETCH if any(stat[0] == "p" for stat in self.stats) else None

    def layout_of(self, part: str, *, sliced: bool) -> Layout | None:
        if part == SKETCH:
            return COUNT
        try:
            check_stats(part.split(","))
        except ValueError:
            return None
        return self.slice_layout if sliced else self.layout

    def measure(
        self,
        values: Data | float | None,
        mask: Data | None = None,
        *,
        weight: float | Tensor | None = None,
        by: By | None = None,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> Call:
        call = read_values(values, mask, sample_mask, cu_seqlens, weight).read_by(by)
        if weight is not None:
            amount, size = to_tensor("weight", weight), call.tokens["values"].numel()
            if self.stats != ("mean",) or not size == call.count == amount.numel() == 1:
                raise ValueError(
                    "`weight` is one number, and goes with one value and with the mean alone. Got "
                    f"{amount.numel()} for {size} values, and stats={self.stats}. For other stats, "
                    "pass the values themselves with a mask."
                )
            call.columns["weight"] = amount.reshape(1)
        return call

    def summarise(self, call: Call) -> Measurement:
        if "weight" in call.columns:
            parts = self._with_slices(_weighted(call), call.samples, call.slices)
        else:
            selected = selected_values(call)
            parts = self.parts(call.tokens["values"], selected, call.samples, call.slices)
        return Measurement(call.device, list(parts), call.faults)

    def parts(
        self, values: Tensor, selected: Tensor, samples: Samples, slices: Slices
    ) -> Iterator[DeviceRows]:
        """Reduce the selected `[rows, length]` values, first per sample and then over all."""
        # A few rows at a time, since the temporaries take about thirty bytes per value.
        height = max(1, block_size(samples.device) // max(1, values.shape[1]))
        pieces = [(values, selected)]
        if len(values) > height:
            pieces = list(zip(values.split(height), selected.split(height), strict=True))
        found = [_per_sample(*piece, samples) for piece in pieces]
        per_sample = found[0]
        if len(found) > 1:
            per_sample = {name: torch.cat([each[name] for each in found]) for name in per_sample}
        yield from self._with_slices(per_sample, samples, slices)
        if self.sketch is not None:
            name, valid = TableName(self.name, SKETCH), selected & is_finite(values.double())
            yield DeviceRows(name, COUNT, _SKETCH.counts(values, valid))
            if slices:
                rows = torch.arange(samples.count, device=samples.device)
                sample_of_value = samples.per_token(rows).expand(values.shape).flatten()
                counts, items = valid.double().reshape(-1, 1), _SKETCH.items(values).flatten()
                yield from slices.parts(name, COUNT, counts, items, sample_of_value)

    def totals(self, tables: Tables) -> FieldTotals:
        mains = {part: table for part, table in tables.items() if part != SKETCH}
        stats = [stat for part in sorted(mains) for stat in part.split(",")] or self.stats
        merged = {"": Table.concat(list(mains.values())).merged()} if mains else {}
        totals = super().totals({**tables, **merged})
        return totals | {"stats": dict.fromkeys(stats)}

    @functools.cached_property
    def keys(self) -> Sequence[Key]:  # type: ignore[override]
        keys = [
            Key(
                self.key_of(stat),
                f"the values' {stat}",
                functools.partial(_stat, stat),
                per_slice=True,
            )
            for stat in self.stats
        ]
        meaning = "values that are not finite; absent if none"
        return *keys, Key(
            self.key_of("invalid"), meaning, lambda t: int(t["invalid"]) or None, per_slice=True
        )

    def keys_for(self, totals: FieldTotals) -> Sequence[Key]:
        return own_value_spec(self.key, tuple(totals["stats"])).keys

    def concerns(self, totals: FieldTotals, values: Values) -> Iterator[Concern]:
        key = self.key_of("invalid")
        if values[key]:
            yield Concern(
                "invalid own values",
                f"{values[key]} of the values are NaN or infinite. They are left out, and counted "
                f"as `{key}`.",
            )

    def key_of(self, stat: str) -> str:
        if not self.key:
            return stat
        return self.key if stat == "mean" else f"{self.key}_{stat}"

    def _with_slices(
        self, per_sample: dict[str, Tensor], samples: Samples, slices: Slices
    ) -> Iterator[DeviceRows]:
        layout, device = self.slice_layout, samples.device
        rows = layout.pack(per_sample, device, (samples.count,))
        whole = rows if samples.count else layout.empty(device)[None]
        whole = layout.merge(whole)[None] if len(whole) > 1 else whole
        with_calls = torch.nn.functional.pad(whole, (1, 0), value=1)
        yield DeviceRows(self.main_table, self.layout, with_calls)
        yield from slices.parts(self.main_table, layout, rows)


def _per_sample(values: Tensor, selected: Tensor, samples: Samples) -> dict[str, Tensor]:
    """Reduce some whole rows, or the packed one."""
    values = values.double()
    valid = selected & is_finite(values)
    if samples.segments is not None:
        return {
            "total": samples.total(values.where(valid, 0)),
            "invalid": samples.per_sample(selected ^ valid),
            "largest": samples.largest(values, valid),
            "smallest": -samples.largest(-values, valid),
            "moments": samples.moments(values, valid),
        }
    return {
        "total": masked_sum(values, valid, axis=1),
        "invalid": (selected ^ valid).sum(1),
        "largest": masked_max(values, valid, axis=1),
        "smallest": masked_min(values, valid, axis=1),
        "moments": masked_moments(values, valid),
    }


def _weighted(call: Call) -> dict[str, Tensor]:
    """Each sample is a mean that was already taken, and has its weight."""
    samples, weight = call.samples, call.column("weight")
    samples.require("weight", (weight >= 0) & (weight < math.inf))
    values = call.tokens["values"].double()
    # The mean of an empty micro-batch is NaN, and no fault.
    selected = selected_values(call) & samples.per_token(weight > 0)
    valid = selected & is_finite(values)
    is_valid, mean = samples.per_sample(valid) > 0, samples.total(values.where(valid, 0))
    moments = weight.double().where(is_valid, 0), mean, torch.zeros_like(mean)
    return {
        "invalid": samples.per_sample(selected ^ valid),
        "weighted": is_valid,
        "moments": torch.stack(moments, dim=1),
    }


@functools.lru_cache(maxsize=4096)
def own_value_spec(key: str, stats: Sequence[str] = ("mean",)) -> OwnValueSpec:
    return OwnValueSpec(key, tuple(stats))
