"""A metric's state as torchmetrics wants it: one tensor. One tensor is also one collective.

    format    a negative number, which the first release's vectors never start with
    main      the metric's main fields
    dense     its tables of sums whose keys are fixed: a sketch, or the turns
    faults    the refused calls, per argument
    tail      slices, reward parts and groups by id, if there are any; see `tail.py`

A vector is never changed in place: under `ddp_spawn` the ranks share its memory, and one made
under `inference_mode` cannot be written to.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rlmetrics._devices import common_device, move
from rlmetrics._inputs.bad_values import EXPLANATIONS, RefusedInputError, explain
from rlmetrics._state.fields import Array
from rlmetrics._state.layout import Layout
from rlmetrics._state.measurement import DeviceRows, Measurement
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Table, TableName
from rlmetrics.metrics._limiter import CardinalityLimiter
from rlmetrics.metrics._spec import MetricSpec
from rlmetrics.metrics._standalone.tail import LayoutOf, read_parts, write_part, write_table
from rlmetrics.metrics._values import MetricValues, close_step, layout_of

LIVE_FORMAT = -3.0  # of a vector in use, which only its own release can read
SLOT_OF = {argument: slot for slot, argument in enumerate(EXPLANATIONS)}
_FAULT_SLOTS = 64  # more than there are, so that a new argument leaves the format as it is


class Spans:
    """Where each section lies in a vector whose tables have the given layouts.

    Attributes:
        sums: The dense tables and the faults together, which merge by adding.
        size: The length without the tail.
    """

    def __init__(self, metric: MetricSpec, layouts: LayoutOf) -> None:
        end = 1 + (layouts(metric.main_table) or Layout()).size
        self.main = slice(1, end)
        self.dense: dict[TableName, slice] = {}
        for name, (_, rows) in metric.dense_tables().items():
            if layout := layouts(name):
                start, end = end, end + rows * layout.size
                self.dense[name] = slice(start, end)
        self.size = end + _FAULT_SLOTS
        self.faults, self.sums = slice(end, self.size), slice(self.main.stop, self.size)


class VectorFormat:
    """Builds, merges and reads the vectors of one metric. Only `read` waits for a device."""

    def __init__(
        self, metric: MetricSpec, others: Sequence[MetricSpec], limiter: CardinalityLimiter
    ) -> None:
        self.metric, self._limiter = metric, limiter
        self._metrics = {each.name: each for each in (metric, *others)}
        self.spans = Spans(metric, self.layout_of)

    def layout_of(self, name: TableName) -> Layout | None:
        return layout_of(name, self._metrics)

    def empty_row(self) -> Array:
        row = np.zeros(self.spans.size)
        row[0], row[self.spans.main] = LIVE_FORMAT, self.metric.layout.empty_row
        return row

    def empty(self, device: torch.device) -> Tensor:
        with torch.inference_mode(False):
            return move(torch.from_numpy(self.empty_row()), device)

    def of_calls(self, calls: Sequence[Measurement]) -> Tensor:
        """Merge screened calls into a vector, with a few operators for all of them."""
        parts = [part for call in calls for part in call.parts]
        faults = [entry for call in calls for entry in call.faults.items()]
        tensors = [x for part in parts for x in (part.rows, part.labels.codes, part.items)]
        device = common_device([*tensors, *(fault for _, fault in faults)])
        vector, spans, main_table = self.empty(device), self.spans, self.metric.main_table
        mains, dense, tail = [], defaultdict(list), []
        for part in parts:
            if part.name == main_table:
                mains.append(move(part.rows, device))
            elif part.name in spans.dense:
                dense[part.name, part.rows.numel()].append(move(part.rows, device))
            else:
                tail += write_part(part, device)
        if len(mains) == 1:
            vector[spans.main] = mains[0][0]
        elif mains:
            vector[spans.main] = self.metric.layout.merge(torch.cat(mains))
        for (name, size), tables in dense.items():
            vector[spans.dense[name]][:size].add_(torch.stack(tables).sum(0).flatten())
        by_slot = defaultdict(list)
        for argument, fault in faults:
            # The arguments of a user's metric have no slots of their own.
            slot = SLOT_OF.get(argument, SLOT_OF["values"])
            by_slot[slot].append(move(fault, device).reshape(-1))
        for slot, found in by_slot.items():
            vector[spans.faults][slot] = torch.cat(found).sum()
        return torch.cat([vector, *tail]) if tail else vector

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        """Merge data that came one after another."""
        main, sums, size = self.spans.main, self.spans.sums, self.spans.size
        fields = self.metric.layout.merge(torch.stack([first[main], second[main]]))
        merged = torch.cat(
            [first[:1], fields, first[sums] + second[sums], first[size:], second[size:]]
        )
        # Merging the tail each time that it has doubled bounds it, at a constant cost per call.
        has_doubled = (len(merged) - size).bit_length() > max(12, (len(first) - size).bit_length())
        if not (merged.is_cpu and has_doubled):
            return merged
        tables = self._limiter.bound(Snapshot.of(self._tail_tables(merged.numpy()))).tables
        tail = (piece for name, table in tables.items() for piece in write_table(name, table))
        return torch.cat([merged[:size], *tail])

    def merge_peers(self, vectors: Sequence[Tensor]) -> Tensor:
        """Merge ranks that ran side by side, on the host."""
        spans, rows = self.spans, [vector.cpu().numpy() for vector in vectors]
        heads = np.stack([row[: spans.size] for row in rows])
        fields = self.metric.layout.merge(heads[:, spans.main], peers=True)
        sums, tails = heads[:, spans.sums].sum(0), (row[spans.size :] for row in rows)
        return torch.from_numpy(np.concatenate([[LIVE_FORMAT], fields, sums, *tails]))

    def read(self, vector: Tensor) -> MetricValues:
        """Copy to the host, which waits for the device. Raises if a call was refused."""
        row, metric, spans = vector.cpu().numpy(), self.metric, self.spans
        if row[spans.faults].any():
            refused = [name for name, slot in SLOT_OF.items() if row[spans.faults][slot]]
            raise RefusedInputError.of(map(explain, refused))
        tables = [(metric.main_table, Table.single(metric.layout, row[spans.main]))]
        for name, (labels, count) in metric.dense_tables().items():
            if layout := self.layout_of(name):
                rows = torch.from_numpy(row[spans.dense[name]].reshape(count, layout.size))
                tables.append((name, DeviceRows(name, layout, rows, labels).to_table()))
        snapshot = Snapshot.of([*tables, *self._tail_tables(row)])
        limiter, snapshot = close_step(snapshot, self._metrics, self._limiter)
        return MetricValues(snapshot, self._metrics, limiter)

    def without_faults(self, vector: Tensor) -> Tensor:
        vector = vector.clone()
        vector[self.spans.faults] = 0
        return vector

    def _tail_tables(self, row: Array) -> list[tuple[TableName, Table]]:
        parts = read_parts(row[self.spans.size :], self.layout_of)
        return [(part.name, part.to_table()) for part in parts]
