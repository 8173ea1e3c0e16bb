"""The samples of one call: which count, which tokens belong to each, and what is wrong in them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmetrics._arrays import masked_moments
from rlmetrics._devices import move
from rlmetrics._inputs.convert import to_tensor
from rlmetrics._inputs.ragged import Ragged

_EVERYWHERE = slice(None), slice(None)


def is_count(values: Tensor) -> Tensor:
    if values.is_floating_point():
        return (values >= 0) & (values % 1 == 0)
    return values >= 0


def is_not_binary(values: Tensor) -> Tensor:
    return (values != 0) & (values != 1)


def one_each(name: str, value: Any, count: int, source: Callable[[], str]) -> Tensor:
    """Convert one number per sample. `source` says where their count comes from."""
    vector = to_tensor(name, value)
    if vector.shape != (count,):
        raise ValueError(
            f"`{name}` has shape {list(vector.shape)}, but {source()}. Pass one value per "
            f"sample, with shape [{count}]."
        )
    return vector


class JoinedCalls(NamedTuple):
    """Where the samples of joined calls came from. Each tensor has an entry per sample.

    Attributes:
        call, row: The number of its call, and its row there.
        size: How many samples that call had. A row past them is a filler.
    """

    calls: int
    call: Tensor
    row: Tensor
    size: Tensor

    def largest(self, values: Tensor) -> Tensor:
        """The largest of each call's values, which are 0 or more."""
        return self.call.new_zeros(self.calls).scatter_reduce_(0, self.call, values.long(), "amax")


class Samples:
    """A call's samples on the device. It checks their values, and reduces tokens by sample.

    Attributes:
        keep: Bool `[samples]`, false for filler rows.
        segments: For packed rows, each token's sample as `[1, length]`; otherwise `None`.
        spans: For packed rows, each sample's slots.
        faults: For each checked argument, a bool that is true if the call must be refused. Joined
            calls have one bool each.
    """

    def __init__(
        self,
        count: int,
        device: torch.device,
        source: str,
        faults: dict[str, Tensor],
        joined: JoinedCalls | None = None,
    ) -> None:
        self.count, self.device, self.faults, self.joined = count, device, faults, joined
        self.segments: Tensor | None = None
        self.spans: Tensor | None = None
        self._within: Tensor | None = None
        self._source, self._drops_rows = source, False
        self.keep = torch.ones(count, dtype=torch.bool, device=device)

    def unpack(self, offsets: Tensor, slots: int, *, is_checked: bool) -> None:
        """Find each slot's sample in a packed row."""
        bounds = move(offsets, self.device)
        if bounds.itemsize < 4:  # its differences and comparisons would wrap or round
            bounds = bounds.double()
        self.spans = bounds.diff()
        if self.joined:  # joining has checked each pack, and put a filler sample after it
            self.keep, self._drops_rows = self.joined.row < self.joined.size, True
        else:
            self._within = torch.arange(slots, device=self.device)[None] < bounds[-1]
        if not (is_checked or self.joined):
            is_outside = (bounds[0] != 0) | (bounds[-1] > slots)
            self.refuse_if("cu_seqlens", is_outside | ~is_count(self.spans).all())
        # Counting the samples that begin at each slot is several times faster than a search.
        starts = bounds[1:-1].long().clamp(0, slots)
        begun = starts.new_zeros(slots + 1).index_add_(0, starts, torch.ones_like(starts))
        self.segments = begun[None, :-1].cumsum(1)

    def keep_only(self, sample_mask: Tensor) -> None:
        flags = self.flags("sample_mask", sample_mask)
        self.keep, self._drops_rows = self.keep & flags if self._drops_rows else flags, True

    def drop_refused(self) -> None:
        """Make filler rows of joined calls that have a fault, so that each costs only itself."""
        if self.joined and self.faults:
            is_refused = torch.stack(list(self.faults.values())).any(0)
            self.keep, self._drops_rows = self.keep & ~is_refused[self.joined.call], True

    def largest_in_call(self, values: Tensor) -> Tensor:
        """For each sample, the largest of its call's values, which are 0 or more."""
        if self.joined:
            return self.joined.largest(values)[self.joined.call]
        return values.amax(0, keepdim=True) if self.count else values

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
        is_bad = self.keep > holds
        self.refuse_if(name, self.joined.largest(is_bad) > 0 if self.joined else is_bad.any())

    def refuse_tokens(self, name: str, is_bad: Tensor) -> None:
        """Refuse the call if one of its kept samples has a bad token."""
        if self.joined:
            self.require(name, self.per_sample(is_bad) == 0)
        else:
            self.refuse_if(name, self.select(is_bad).any())

    def refuse_if(self, name: str, fault: Tensor) -> None:
        """Refuse the call, once the device is read, if the bool `fault` is true."""
        self.faults[name] = fault | self.faults[name] if name in self.faults else fault

    def vector(self, name: str, value: Any) -> Tensor:
        """Read one number per sample."""
        return move(one_each(name, value, self.count, lambda: self._source), self.device)

    def flags(self, name: str, values: Tensor) -> Tensor:
        """Check one flag of any dtype per sample, and return them as bools."""
        if values.dtype != torch.bool:
            self.require(name, ~is_not_binary(values))
        return values.bool()

    def binary(self, name: str, mask: Tensor, *, packed: bool) -> Tensor:
        """Check a `[rows, length]` mask of any dtype, and return it as bools."""
        mask = move(mask, self.device)
        if mask.dtype != torch.bool and mask.numel():
            if packed:
                self.refuse_tokens(name, is_not_binary(mask))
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
            return mask.count_nonzero(1)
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
            return masked_moments(values, mask)
        count = self.total(mask)
        mean = self.total(values.where(mask, 0)) / count.clamp(min=1)
        deviation = self.total((values - self.per_token(mean)).square_().where(mask, 0))
        return torch.stack([count, mean, deviation], dim=-1)

    def select(self, mask: Tensor) -> Tensor:
        """Remove from a token mask the filler rows, and the slots after the last packed sample."""
        if self._within is not None:
            mask = mask & self._within
        return mask & self.per_token(self.keep) if self._drops_rows else mask
