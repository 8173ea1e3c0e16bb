"""The algebra of metric states: one float64 vector each, merged without loss.

Merging is associative and `Layout.empty()` is its identity, so a result does not depend on how
the data was cut into calls, ranks or steps. float64 holds counts exactly up to 2^53.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

Totals = dict[str, Any]
"""A state read back on the host: a float, or a NumPy array, under each field's name."""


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
        zero = torch.zeros((), dtype=torch.float64, device=device)

        def scalar(name: str, default: Tensor) -> Tensor:
            value = values.get(name, default)
            return value.double() if isinstance(value, Tensor) else zero + value

        def array(name: str, size: int) -> Tensor:
            value = values.get(name)
            return value.double().flatten() if isinstance(value, Tensor) else zero.expand(size)

        def stack(scalars: list[Tensor]) -> Tensor:
            return torch.stack(scalars) if scalars else zero.expand(0)

        lowest = zero - math.inf
        added = [stack([scalar(name, zero) for name in self.sums])]
        added += [array(name, math.prod(shape)) for name, shape in self.arrays.items()]
        extremes = [scalar(name, lowest) for name in self.maxima]
        extremes += [-scalar(name, zero) if name in values else lowest for name in self.minima]
        rest = [stack(extremes), *(array(name, 3) for name in self.spreads)]
        if not faults:
            return torch.cat([*added, zero.expand(len(self.checked)), *rest])
        refusals = stack([faults[n].double() if n in faults else zero for n in self.checked])
        nothing = [zero.expand(self._sizes[0]), refusals, lowest.expand(self._sizes[2])]
        refused = torch.cat([*nothing, zero.expand(self._sizes[3])])
        return torch.where(refusals.any(), refused, torch.cat([*added, refusals, *rest]))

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
        vector = state.cpu().numpy()
        start = len(self.sums)
        totals: Totals = dict(zip(self.sums, vector[:start].tolist(), strict=True))
        for name, shape in self.arrays.items():
            totals[name] = vector[start : start + math.prod(shape)].reshape(shape)
            start += math.prod(shape)
        rest = iter(vector[start + len(self.checked) :].tolist())
        totals |= {name: next(rest) for name in self.maxima}
        totals |= {name: -next(rest) for name in self.minima}
        return totals | {name: (next(rest), next(rest), next(rest)) for name in self.spreads}

    def column(self, states: Tensor, name: str) -> Tensor:
        """View one of the `sums` across the rows of `[states, size]`."""
        return states[:, self.sums.index(name)]

    def refused(self, state: Tensor) -> list[str]:
        """Name the arguments for which a call was refused."""
        refusals = state.split(self._sizes)[1].tolist()
        return [name for name, calls in zip(self.checked, refusals, strict=True) if calls]

    def without_refusals(self, state: Tensor) -> Tensor:
        added, refusals, *rest = state.split(self._sizes)
        return torch.cat([added, torch.zeros_like(refusals), *rest])
