"""A metric's state as torchmetrics wants it: one tensor. One tensor is also one collective.

    format    a negative number, which the first release's vectors never start with
    fields    the metric's main fields
    dense     its tables of sums whose keys are fixed: a sketch, or the turns
    faults    the refused calls, per argument
    tail      slices, reward parts and groups by id, if there are any; see `tail.py`

A `state_dict` holds it with the fields' names in front, so that later releases can add fields.

A vector is never changed in place: under `ddp_spawn` the ranks share its memory, and one made
under `inference_mode` cannot be written to.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlmetrics._devices import move
from rlmetrics._inputs.bad_values import EXPLANATIONS, RefusedInputError, explain
from rlmetrics._migrations.first_vectors import read_first_vector
from rlmetrics._migrations.second_vectors import DROPPED_TABLE, SECOND_FORMAT, second_layout
from rlmetrics._state.encoding import describe_layout, parse_layout
from rlmetrics._state.fields import Array, Max, Sum
from rlmetrics._state.layout import Layout
from rlmetrics._state.measurement import DeviceRows, Measurement
from rlmetrics._state.sketch import COUNT
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Table, TableName
from rlmetrics.metrics._limiter import CardinalityLimiter
from rlmetrics.metrics._spec import MetricSpec
from rlmetrics.metrics._standalone.tail import (
    as_words,
    from_words,
    read_parts,
    write_part,
    write_table,
)
from rlmetrics.metrics._values import MetricValues, close_step, layout_of

_FAULT_SLOTS = 64  # more than there are, so that a new argument leaves the format as it is
_SLOT_OF = {argument: slot for slot, argument in enumerate(EXPLANATIONS)}


_SAVED = -4.0
_Layouts = Callable[[TableName], Layout | None]


class _Format(Max):
    empty = -3.0  # of a vector in use, which only its own release can read


class VectorFormat:
    """`layouts` gives each table's fields, if they are those of a stored vector and not today's."""

    def __init__(
        self,
        metric: MetricSpec,
        others: Sequence[MetricSpec],
        limiter: CardinalityLimiter,
        layouts: _Layouts | None = None,
    ) -> None:
        self._metrics = {each.name: each for each in (metric, *others)}
        self._metric, self._others, self._limiter, self._layouts = metric, others, limiter, layouts
        self._dense = {
            name: (layout, labels, rows)
            for name, (labels, rows) in metric.dense_tables().items()
            if (layout := self._layout_of(name))
        }
        dense = [
            Sum(repr(n), (rows * layout.size,)) for n, (layout, _, rows) in self._dense.items()
        ]
        self._main = self._layout_of(metric.main_table) or Layout()
        faults = Sum("\0faults", (_FAULT_SLOTS,))
        self._layout = Layout(_Format("\0format"), *self._main.fields, *dense, faults)
        self._fields, self._faults = slice(1, 1 + self._main.size), self._layout.spans[faults.name]

    def empty(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            return self._layout.empty(device).clone()

    def of_call(self, measurement: Measurement) -> Tensor:
        _, parts, faults = measurement.screened()
        device = next((p.device for p in parts if p.device.type != "cpu"), measurement.device)
        vector, mains, tail = self._layout.empty(device).clone(), [], []
        for part in parts:
            if part.name == self._metric.main_table:
                mains.append(move(part.rows, device))
            elif part.name in self._dense:
                dense = vector[self._layout.spans[repr(part.name)]]
                dense[: part.rows.numel()] = move(part.rows, device).flatten()
            else:
                tail += write_part(part, device)
        if mains:
            merged = mains[0][0] if len(mains) == 1 else self._metric.layout.merge(torch.cat(mains))
            vector[self._fields] = merged
        for argument, fault in faults.items():
            vector[self._faults][_SLOT_OF[argument]] = move(fault, device)
        return torch.cat([vector, *tail]) if tail else vector

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        size = self._layout.size
        merged: Tensor = self._layout.merge(torch.stack([first[:size], second[:size]]))
        if len(first) == len(second) == size:
            return merged
        tail = torch.cat([first[size:], second[size:]])
        # Merging the tail each time that it has doubled bounds it, at a constant cost per call.
        has_doubled = len(tail).bit_length() > max(12, (len(first) - size).bit_length())
        if not (tail.is_cpu and has_doubled):
            return torch.cat([merged, tail])
        tables = self._limiter.bound(Snapshot.of(self._tail_tables(tail.numpy()))).tables
        return torch.cat([merged, *(x for entry in tables.items() for x in write_table(*entry))])

    def merge_peers(self, vectors: Sequence[Tensor]) -> Tensor:
        size, vectors = self._layout.size, [vector.cpu() for vector in vectors]
        merged = self._layout.merge(torch.stack([v[:size] for v in vectors]).numpy(), peers=True)
        return torch.cat([torch.from_numpy(merged), *(vector[size:] for vector in vectors)])

    def read(self, vector: Tensor) -> MetricValues:
        """Copy to the host, which waits for the device. Raises if a call was refused."""
        row, metric = vector.cpu().numpy(), self._metric
        if row[self._faults].any():
            refused = [name for name, slot in _SLOT_OF.items() if row[self._faults][slot]]
            raise RefusedInputError.of(map(explain, refused))
        tables = [(metric.main_table, Table.single(metric.layout, row[self._fields]))]
        for name, (layout, labels, _) in self._dense.items():
            rows = torch.from_numpy(row[self._layout.spans[repr(name)]]).view(-1, layout.size)
            tables.append((name, DeviceRows(name, layout, rows, labels).to_table()))
        snapshot = Snapshot.of([*tables, *self._tail_tables(row[self._layout.size :])])
        limiter, snapshot = close_step(snapshot, self._metrics, self._limiter)
        return MetricValues(snapshot, self._metrics, limiter)

    def without_faults(self, vector: Tensor) -> Tensor:
        vector = vector.clone()
        vector[self._faults] = 0
        return vector

    def saved(self, vector: Tensor) -> Tensor:
        """Put the fields' names in front. Without a tail, the size does not depend on the data."""
        tail = vector[self._layout.size :]
        names = [self._metric.main_table, *self._dense]
        if len(tail):
            names += [part.name for part in read_parts(tail.cpu().numpy(), self._layout_of)]
        described = [
            [*n, describe_layout(self._layout_of(n) or COUNT)] for n in dict.fromkeys(names)
        ]
        front = torch.from_numpy(np.array([_SAVED, *as_words(json.dumps(described))]))
        return torch.cat([front.to(vector.device), vector])

    def checked(self, vector: Any, name: str) -> Tensor:
        """Return a vector from outside in today's format, or say why it is none."""
        is_tensor = isinstance(vector, Tensor)
        if is_tensor and vector.ndim == 1 and vector.dtype == torch.float64 and len(vector):
            if vector.is_meta:
                return self.empty(vector.device)
            with suppress(TypeError, ValueError, LookupError, OverflowError):
                return self._of_any_format(vector.cpu().numpy()).to(vector.device)
        got = f"{vector.dtype} of shape {list(vector.shape)}" if is_tensor else repr(vector)
        raise ValueError(
            f"{name!r} is not a state that this version of the metric can read: got {got}, and "
            f"its own is a float64 vector of at least {self._layout.size} entries. Pass it "
            "as it was saved."
        )

    def _of_any_format(self, vector: Array) -> Tensor:
        layouts: _Layouts = self._layout_of
        if vector[0] == _SAVED:
            end = 2 + int(vector[1])
            described = json.loads(from_words(vector[2:end]))
            layouts = {TableName(*name): parse_layout(fields) for *name, fields in described}.get
            vector = vector[end:]
        elif vector[0] == SECOND_FORMAT:
            layouts = lambda name: second_layout(name, self._layout_of(name))  # noqa: E731
        elif vector[0] != _Format.empty:
            return self._of_first_release(vector)
        stored = VectorFormat(self._metric, self._others, self._limiter, layouts)
        row, size = self._layout.empty_row.copy(), stored._layout.size
        if len(vector) < size:
            raise ValueError("the vector ends too early")

        def converted(name: TableName, rows: Array) -> Array:
            then, now = layouts(name), self._layout_of(name)
            if not (then and now and now.has_all_of(then)):
                raise ValueError("it has a field that this version lacks")
            return now.convert(rows.reshape(-1, then.size), then)

        row[self._fields] = converted(self._metric.main_table, vector[stored._fields])
        row[self._faults] = vector[stored._faults]
        for name in stored._dense:
            rows = vector[stored._layout.spans[repr(name)]]
            row[self._layout.spans[repr(name)]] = converted(name, rows).ravel()
        pieces = [torch.from_numpy(row)]
        for part in read_parts(vector[size:], layouts):
            if part.name == DROPPED_TABLE:
                continue
            rows_now = torch.from_numpy(converted(part.name, part.rows.numpy()))
            pieces += write_part(part._replace(rows=rows_now), rows_now.device)
        return torch.cat(pieces)

    def _of_first_release(self, vector: Array) -> Tensor:
        pass_k = getattr(self._metric, "pass_k", ())
        if not (first := read_first_vector(self._metric.name, vector, pass_k)):
            raise ValueError("it has no known format")
        fields, faults = first
        row = self._layout.row(fields)
        row[self._faults][[_SLOT_OF[argument] for argument in faults]] = 1
        return torch.from_numpy(row)

    def _tail_tables(self, tail: Array) -> list[tuple[TableName, Table]]:
        return [(part.name, part.to_table()) for part in read_parts(tail, self._layout_of)]

    def _layout_of(self, name: TableName) -> Layout | None:
        return self._layouts(name) if self._layouts else layout_of(name, self._metrics)
