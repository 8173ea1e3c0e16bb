"""The samples of one call: how many there are, which count, and which tokens belong to each."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlmetrics._arrays import as_array, as_tensor, masked_moments
from rlmetrics._devices import move
from rlmetrics._inputs.convert import to_tensor
from rlmetrics._inputs.ragged import Ragged, describe_shape, row_of_each_slot

_EVERYWHERE = slice(None), slice(None)


def is_count(values: Tensor) -> Tensor:
    return (values >= 0) & (values % 1 == 0)


def is_not_binary(values: Tensor) -> Tensor:
    return (values != 0) & (values != 1)


class Samples:
    """Reads the per-sample arguments of one call, and collects the faults found on the device.

    Attributes:
        keep: Bool `[samples]`, false for filler rows.
        segments: For packed rows, each token's sample as `[1, length]`; otherwise `None`.
        spans: For packed rows, each sample's slots.
        faults: A bool scalar per checked argument, true where the call must be refused.
    """

    def __init__(
        self,
        name: str,
        shape: Sequence[int | None],
        device: torch.device,
        sample_mask: Any = None,
        cu_seqlens: Any = None,
    ) -> None:
        """Take the number of samples from `cu_seqlens`, else from argument `name` of `shape`.

        A width of `None` is one that only the device knows.
        """
        self.device = device
        self.faults: dict[str, Tensor] = {}
        self.segments: Tensor | None = None
        self.spans: Tensor | None = None
        self._within: Tensor | None = None
        self._source = f"`{name}` has {describe_shape(shape)}"
        self.count = shape[0] or 0
        if cu_seqlens is not None:
            self._unpack(shape, to_tensor("cu_seqlens", cu_seqlens))
        self.keep = torch.ones(self.count, dtype=torch.bool, device=device)
        self._drops_rows = sample_mask is not None
        if self._drops_rows:
            self.keep = self.flags("sample_mask", sample_mask)

    def _unpack(self, shape: Sequence[int | None], bounds: Tensor) -> None:
        if len(shape) != 2 or shape[0] != 1 or shape[1] is None:
            raise ValueError(
                f"With `cu_seqlens`, tokens are packed in one row, but {self._source}. Pass shape "
                "[total] or [1, total], or leave `cu_seqlens` out."
            )
        if bounds.ndim != 1 or len(bounds) < (2 if shape[1] else 1):
            raise ValueError(
                f"`cu_seqlens` has shape {list(bounds.shape)}. Pass [samples + 1] offsets, from 0 "
                "to the number of packed tokens."
            )
        bounds = move(bounds, self.device)
        if bounds.itemsize < 4:  # its differences and comparisons would wrap or round
            bounds = bounds.double()
        self.count = len(bounds) - 1
        self._source = f"`cu_seqlens` describes {self.count} samples"
        self.spans = bounds.diff()
        self.faults["cu_seqlens"] = (
            (bounds[0] != 0) | (bounds[-1] > shape[1]) | ~is_count(self.spans).all()
        )
        positions = torch.arange(shape[1], device=self.device)[None]
        # Counting the samples that begin at each slot is several times faster than a search.
        starts = bounds[1:-1].long().clamp(0, shape[1])
        begun = starts.new_zeros(shape[1] + 1).index_add_(0, starts, torch.ones_like(starts))
        self.segments = begun[None, :-1].cumsum(1)
        self._within = positions < bounds[-1]

    def pack(self, lengths: Tensor, slots: int) -> None:
        """Lay the samples end to end in one row of `slots`, as `cu_seqlens` would."""
        self.spans = move(lengths, self.device)
        self.segments = row_of_each_slot(self.spans, slots)[None]
        self._within = torch.arange(slots, device=self.device)[None] < self.spans.sum()

    def locate(self) -> tuple[Tensor, Tensor]:
        """Return each packed slot's sample, and its position within that sample."""
        assert self.segments is not None and self.spans is not None
        length = self.segments.shape[1]
        slots = torch.arange(length, device=self.device)
        return self.segments, slots - self.first_slots(length)[self.segments]

    def admit(self, name: str, rows: Ragged) -> None:
        """Take over the fault that reading ragged rows may have found on the device."""
        if rows.overflows is not None:
            self.refuse_if(name, move(rows.overflows, self.device))

    def join(self, name: str, rows: Ragged) -> Tensor:
        """Lay ragged rows out as `[1, slots]`, where each must fill its sample's span."""
        assert self.spans is not None
        self.require(name, rows.or_missing(self.vector(name, rows.lengths) == self.spans))
        return rows.at(*self.locate()) if self.count else move(rows.values, self.device)[None]

    def require(self, name: str, holds: Tensor) -> None:
        """Refuse the call, once the device is read, unless `holds` for every kept sample."""
        self.refuse_if(name, (~holds & self.keep).any())

    def refuse_if(self, name: str, fault: Tensor) -> None:
        """Refuse the call, once the device is read, if the bool scalar `fault` is true."""
        self.faults[name] = fault | self.faults[name] if name in self.faults else fault

    def require_rows(self, name: str, shape: Sequence[int | None]) -> None:
        if len(shape) == 0 or shape[0] != self.count:
            raise ValueError(
                f"`{name}` has {describe_shape(shape)}, but {self._source}. Pass one row per "
                "sample."
            )

    def vector(self, name: str, value: Any) -> Tensor:
        """Read one number per sample."""
        vector = to_tensor(name, value)
        if vector.shape != (self.count,):
            raise ValueError(
                f"`{name}` has shape {list(vector.shape)}, but {self._source}. Pass one value per "
                f"sample, with shape [{self.count}]."
            )
        return move(vector, self.device)

    def flags(self, name: str, value: Any) -> Tensor:
        """Read one bool per sample."""
        return self.binary(name, self.vector(name, value)[:, None], packed=False)[:, 0]

    def lengths(self, name: str, value: Any) -> Tensor:
        """Read one token count per sample. Filler rows get 0."""
        lengths = self.vector(name, value)
        if lengths.dtype == torch.bool:
            raise TypeError(f"`{name}` is a bool tensor. Pass token counts, or pass it as a mask.")
        self.require(name, is_count(lengths))
        return lengths.where(self.keep, 0).long()

    def binary(self, name: str, mask: Tensor, *, packed: bool) -> Tensor:
        """Turn a `[rows, length]` mask of any dtype into a bool one."""
        mask = move(mask, self.device)
        if mask.dtype != torch.bool and mask.numel():
            if packed:
                self.refuse_if(name, self.select(is_not_binary(mask)).any())
            elif mask.is_floating_point():
                self.require(name, (mask - 1).mul_(mask).abs_().amax(1) == 0)
            else:
                self.require(name, (mask.amin(1) >= 0) & (mask.amax(1) <= 1))
        return mask.bool()

    def per_token(self, values: Tensor) -> Tensor:
        """Spread `[samples]` values so that they broadcast over the tokens."""
        return values[:, None] if self.segments is None else values[self.segments]

    def per_sample(self, mask: Tensor) -> Tensor:
        """Count the selected tokens of each sample."""
        if self.segments is None:
            # On a CPU, torch would first copy the whole mask as int64.
            return as_tensor(as_array(mask).sum(1))
        counts = torch.zeros(self.count, dtype=torch.int64, device=self.device)
        return counts.scatter_add(0, self.segments[0], mask[0].long())

    def running_count(self, mask: Tensor) -> Tensor:
        """At each slot, count its sample's selected tokens up to and with that slot, in int32."""
        counts = mask.view(torch.uint8).int().cumsum_(1)
        if self.segments is None or not counts.numel():
            return counts
        first = self.first_slots(mask.shape[1]).clamp_(0, mask.shape[1] - 1)
        return counts.sub_(self.per_token(counts[0, first] - mask[0, first].int()))

    def first_slots(self, length: int) -> Tensor:
        """Where each sample begins, in flattened tokens with rows of this length."""
        if self.spans is None:
            return torch.arange(0, self.count * length, length, device=self.device)
        spans = self.spans.long()
        return spans.cumsum(0) - spans

    def total(self, values: Tensor, at: tuple[slice, slice] = _EVERYWHERE) -> Tensor:
        """Add up each sample's values in float64. `at` says which block of the tokens they are."""
        totals = torch.zeros(self.count, dtype=torch.float64, device=self.device)
        if self.segments is None:
            totals[at[0]] = values.sum(1, dtype=torch.float64)
        elif self.count:
            totals.scatter_add_(0, self.segments[at][0], values[0].double())
        return totals

    def largest(self, values: Tensor, mask: Tensor) -> Tensor:
        """Each sample's largest selected float64 value, or -inf."""
        values = values.where(mask, -math.inf)
        if self.segments is None and values.shape[1]:
            return values.amax(1)
        lowest = values.new_full((self.count,), -math.inf)
        if self.segments is None or not self.count:
            return lowest
        return lowest.scatter_reduce_(0, self.segments[0], values[0], "amax")

    def moments(self, values: Tensor, mask: Tensor) -> Tensor:
        """Each sample's count, mean and summed squared deviation, of selected float64 values."""
        if self.segments is None:
            return as_tensor(masked_moments(as_array(values), as_array(mask)))
        count = self.total(mask)
        mean = self.total(values.where(mask, 0)) / count.clamp(min=1)
        deviation = self.total((values - self.per_token(mean)).square_().where(mask, 0))
        return torch.stack([count, mean, deviation], dim=-1)

    def select(self, mask: Tensor) -> Tensor:
        """Remove from a token mask the filler rows, and the slots after the last packed sample."""
        if self._within is not None:
            mask = mask & self._within
        return mask & self.per_token(self.keep) if self._drops_rows else mask
