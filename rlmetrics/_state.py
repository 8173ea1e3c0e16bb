"""The algebra of metric states: one float64 vector each, merged without loss.

Merging is associative and `Layout.empty()` is its identity, so a result does not depend on how
the data was cut into calls, ranks or steps. float64 holds counts exactly up to 2^53.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

Totals = dict[str, Any]
"""A state read back on the host: a float, or a NumPy array, under each field's name."""


@cache
def _constants(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """0, -inf, and a run of zeros of any length. Making them anew would cost three launches."""
    zero = torch.zeros((), dtype=torch.float64, device=device)
    return zero, zero - math.inf, zero.expand(1 << 20)


@dataclass(frozen=True)
class Layout:
    """Names the entries of a state vector and says how each one merges.

    Attributes:
        sums: Scalars that add up.
        arrays: Arrays that add up, with their shapes.
        checked: Arguments whose values are checked on the device. Each counts its refused calls.
        maxima: Scalars that keep the largest value.
        minima: Scalars that keep the smallest value. They are stored negated.
        spreads: Triples of count, mean and summed squared deviation. Unlike a sum of squares,
            they keep a small spread beside a large mean.
    """

    sums: tuple[str, ...] = ()
    arrays: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    checked: tuple[str, ...] = ()
    maxima: tuple[str, ...] = ()
    minima: tuple[str, ...] = ()
    spreads: tuple[str, ...] = ()

    @cached_property
    def _sizes(self) -> list[int]:
        """Lengths of the vector's parts: added values, refusals, extremes and spreads."""
        added = len(self.sums) + sum(map(math.prod, self.arrays.values()))
        return [added, len(self.checked), len(self.maxima + self.minima), 3 * len(self.spreads)]

    @property
    def size(self) -> int:
        return sum(self._sizes)

    def empty(self, device: torch.device | str = "cpu") -> Tensor:
        return self.pack({}, device)

    def pack(
        self,
        values: Mapping[str, Tensor | float],
        device: torch.device | str,
        faults: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Build one call's state. Fields left out are empty.

        If any of the `faults` flags is set, the state holds the refusal and nothing else.
        """
        zero, lowest, zeros = _constants(torch.device(device))

        def scalar(value: Tensor | float) -> Tensor:
            if not isinstance(value, Tensor):
                return zero + value
            return value if value.dtype is torch.float64 else value.double()

        def array(name: str, size: int) -> Tensor:
            return scalar(values[name]).flatten() if name in values else zeros[:size]

        faults = faults or {}
        scalars = [scalar(values.get(name, zero)) for name in self.sums]
        scalars += [scalar(faults.get(name, zero)) for name in self.checked]
        extremes = [scalar(values.get(name, lowest)) for name in self.maxima]
        extremes += [-scalar(values[name]) if name in values else lowest for name in self.minima]
        parts = [array(name, math.prod(shape)) for name, shape in self.arrays.items()]
        if scalars or extremes:
            parts.append(torch.stack(scalars + extremes))
        state = torch.cat(parts + [array(name, 3) for name in self.spreads])
        if not faults:
            return state
        added, refusals, extreme, spread = state.split_with_sizes(self._sizes)
        refused = [zeros[: len(added)], refusals, lowest.expand(len(extreme)), zeros[: len(spread)]]
        return torch.where(refusals.any(), torch.cat(refused), state)

    def merge(self, states: Tensor) -> Tensor:
        """Merge the rows of `[states, size]` into one state."""
        added, refusals, extremes, spreads = self._sizes
        additive, extreme, spread = states.split([added + refusals, extremes, spreads], dim=1)
        parts = [additive.sum(0), extreme.amax(0)]
        if spreads:
            counts, means, deviations = spread.unflatten(1, (-1, 3)).unbind(-1)
            count = counts.sum(0)
            mean = (counts / count.clamp(min=1) * means).sum(0)
            deviation = (deviations + counts * (means - mean).square()).sum(0)
            parts.append(torch.stack([count, mean, deviation], dim=-1).flatten())
        return torch.cat(parts)

    def read(self, state: Tensor) -> Totals:
        """Copy a state to the host, which waits for the device."""
        vector, start = state.cpu().numpy(), 0
        totals: Totals = {}
        for name, shape in self.arrays.items():
            totals[name] = vector[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        totals |= zip(self.sums, vector[start : self._sizes[0]].tolist(), strict=True)
        rest = iter(vector[self._sizes[0] + len(self.checked) :].tolist())
        totals |= {name: next(rest) for name in self.maxima}
        totals |= {name: -next(rest) for name in self.minima}
        return totals | {name: (next(rest), next(rest), next(rest)) for name in self.spreads}

    def column(self, states: Tensor, name: str) -> Tensor:
        """View one of the `sums` across the rows of `[states, size]`."""
        return states[:, self._sizes[0] - len(self.sums) + self.sums.index(name)]

    def refused(self, state: Tensor) -> list[str]:
        """Name the arguments for which a call was refused, from a state on the CPU."""
        refusals = state.numpy()[self._sizes[0] :][: len(self.checked)].tolist()
        return [name for name, calls in zip(self.checked, refusals, strict=True) if calls]

    def without_refusals(self, state: Tensor) -> Tensor:
        added, refusals, *rest = state.split(self._sizes)
        return torch.cat([added, torch.zeros_like(refusals), *rest])
