"""A layout lays fields side by side in one float64 vector, so that few operator calls serve all.

Merging is associative and the empty vector is its identity, so a result does not depend on how
the data was cut into calls, threads, ranks or steps.
"""

import itertools
from collections.abc import Mapping
from functools import cached_property
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from rlmetrics._devices import current_stream, move
from rlmetrics._state.fields import ALL_ROWS, Array, Field, Grouping
from rlmetrics._tensors import joined

FieldTotals = dict[str, Any]
"""A vector read on the host: a float, or a NumPy array, under each field's name."""


class Layout:
    """The fields of a row, in order. Adjacent fields with the same rule are merged by one call."""

    def __init__(self, *fields: Field) -> None:
        self.fields = fields
        ends = list(itertools.accumulate((field.size for field in fields), initial=0))
        self.size = ends[-1]
        self.spans = {field.name: slice(*ends[i : i + 2]) for i, field in enumerate(fields)}
        self._hash = hash(fields)
        self._empties: dict[tuple[torch.device, Any], tuple[Tensor, list[Tensor]]] = {}

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Layout) and self.fields == other.fields)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, self.fields

    @cached_property
    def empty_row(self) -> Array:
        empties = np.array([field.empty for field in self.fields], dtype=np.float64)
        return empties.repeat([field.size for field in self.fields])

    def empty(self, device: torch.device) -> Tensor:
        """The identity of both merges. It is shared, so never change it in place."""
        return self._empty_on(device)[0]

    def pack(
        self,
        values: Mapping[str, Tensor | float],
        device: torch.device,
        rows: tuple[int, ...] = (),
    ) -> Tensor:
        """Build `[*rows, size]` on a device, without waiting. Fields left out are empty."""
        pieces: list[Tensor] = []
        scalars: list[Tensor] = []
        for field, empty in zip(self.fields, self._empty_on(device)[1], strict=True):
            value = values.get(field.name)
            if value is None:
                value = empty.expand(*rows, *empty.shape) if rows else empty
            elif isinstance(value, Tensor):
                value = field.stored(value if value.dtype is torch.float64 else value.double())
            else:
                value = empty.new_full(rows, field.stored(value))
            if field.shape:
                if scalars:
                    pieces.append(torch.stack(scalars, dim=-1))
                    scalars = []
                pieces.append(value.reshape(*rows, field.size))
            else:
                scalars.append(value)
        if scalars and not pieces:
            return torch.stack(scalars, dim=-1)
        return torch.cat([*pieces, torch.stack(scalars, dim=-1)] if scalars else pieces, dim=-1)

    def row(self, values: Mapping[str, Any], rows: tuple[int, ...] = ()) -> Array:
        """Build `[*rows, size]` from values on the host. Fields left out are empty."""
        row = np.empty((*rows, self.size))
        row[:] = self.empty_row
        for field, span in zip(self.fields, self.spans.values(), strict=True):
            if (value := values.get(field.name)) is None:
                continue
            if field.shape:
                row[..., span] = field.stored(np.asarray(value).reshape(*rows, field.size))
            else:
                row[..., span.start] = field.stored(value)
        return row

    @overload
    def merge(self, rows: Tensor) -> Tensor: ...

    @overload
    def merge(self, rows: Array, by: Grouping = ALL_ROWS, *, peers: bool = False) -> Array: ...

    def merge(
        self, rows: Tensor | Array, by: Grouping = ALL_ROWS, *, peers: bool = False
    ) -> Tensor | Array:
        """Merge `[rows, ..., size]` along the first axis: calls' tensors, or the host's arrays."""
        if isinstance(rows, Tensor):
            return joined([field.merge_calls(rows[..., span]) for field, span in self._runs], -1)
        if peers:
            merged = [field.merge_peers(rows[..., span], by) for field, span in self._runs]
        else:
            merged = [field.merge(rows[..., span], by) for field, span in self._runs]
        return merged[0] if len(merged) == 1 else np.concatenate(merged, -1)

    def read(self, row: Array) -> FieldTotals:
        names, places, others = self._plain_scalars
        totals: FieldTotals = dict(zip(names, row[places].tolist(), strict=True))
        for field in others:
            span = self.spans[field.name]
            value = row[span].reshape(field.shape) if field.shape else row.item(span.start)
            totals[field.name] = field.stored(value)
        return totals

    def has_all_of(self, other: "Layout") -> bool:
        """Whether rows of the other layout lose nothing in this one."""
        return self == other or set(other.fields) <= set(self.fields)

    def convert(self, rows: Array, source: "Layout") -> Array:
        """Bring `[rows, size]` from another layout into this one, by the fields' names."""
        converted = np.tile(self.empty_row, (len(rows), 1))
        for field in set(self.fields) & set(source.fields):
            converted[:, self.spans[field.name]] = rows[:, source.spans[field.name]]
        return converted

    def _empty_on(self, device: torch.device) -> tuple[Tensor, list[Tensor]]:
        # Kept per stream, because another stream could read it before it has been filled.
        place = device, current_stream(device)
        if place not in self._empties:
            with torch.inference_mode(False):
                vector = move(torch.from_numpy(self.empty_row.copy()), device)
                parts = [vector[self.spans[f.name]].view(f.shape) for f in self.fields]
            self._empties[place] = vector, parts
        return self._empties[place]

    @cached_property
    def _plain_scalars(self) -> tuple[list[str], Array, list[Field]]:
        """The names and places of the scalars that are read as they are stored, and the rest."""
        names = [f.name for f in self.fields if not f.shape and type(f).stored is Field.stored]
        places = np.array([self.spans[name].start for name in names], dtype=np.int64)
        return names, places, [field for field in self.fields if field.name not in names]

    @cached_property
    def _runs(self) -> list[tuple[Field, slice]]:
        """The runs of adjacent fields with one rule, each as its first field and its entries."""
        runs: list[tuple[Field, slice]] = []
        for field, span in zip(self.fields, self.spans.values(), strict=True):
            if runs and field.joins_neighbours and _rule(runs[-1][0]) == _rule(field):
                first, earlier = runs.pop()
                runs.append((first, slice(earlier.start, span.stop)))
            else:
                runs.append((field, span))
        return runs


def _rule(field: Field) -> tuple[object, object]:
    return type(field).merge, type(field).merge_peers
