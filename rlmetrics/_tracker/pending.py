"""What has been recorded in the open step, wherever it lies."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmetrics._arrays import as_array, as_tensor
from rlmetrics._devices import current_stream
from rlmetrics._locks import Lock, complete
from rlmetrics._state.layout import Layout
from rlmetrics._state.measurement import DeviceRows, Labels, on_host
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Table, TableName

# Calls are merged this many at a time, which costs a call far less than a merge of its own.
_BATCH = 64
_BATCH_ENTRIES = 1 << 16  # fewer at a time, if they are large
# A CPU's further piles, as from a name per call, become tables, which are kept bounded.
_MAX_PILES = 2048
_ROWS_PER_TABLE = 256  # what a table weighs beside its rows, when they are counted for merging


class _Pile(NamedTuple):
    """Parts that can be merged row by row. Within one stream, that needs no wait."""

    device: torch.device
    stream: Any
    name: TableName
    layout: Layout
    labels: Labels
    rows: int

    def merge(self, piled: list[Tensor]) -> Tensor:
        if len(piled) == 1:
            return piled[0]
        with np.errstate(all="ignore"):  # sums of huge values overflow, and are left out later
            return as_tensor(self.layout.merge(as_array(torch.stack(piled))))


class Unread(NamedTuple):
    """Parts that may still be on a device, and tables on the host."""

    piles: dict[_Pile, list[Tensor]]
    keyed: list[tuple[Any, DeviceRows]]  # with their streams
    tables: list[tuple[TableName, Table]]

    @classmethod
    def of(cls, snapshot: Snapshot) -> "Unread":
        return cls({}, [], list(snapshot.tables.items()))

    def read(self) -> Snapshot:
        """Copy to the host, which waits for the device."""
        streams = {pile.stream for pile in self.piles} | {stream for stream, _ in self.keyed}
        for stream in streams - {None}:
            stream.synchronize()
        parts = on_host(list(self._parts()))
        return Snapshot.of([*self.tables, *((part.name, part.to_table()) for part in parts)])

    def only(self, keep: Callable[[TableName, str], bool]) -> "Unread":
        """Choose by the table's name and the type of the device."""
        return Unread(
            {p: list(rows) for p, rows in self.piles.items() if keep(p.name, p.device.type)},
            [(s, part) for s, part in self.keyed if keep(part.name, part.device.type)],
            [(name, table) for name, table in self.tables if keep(name, "cpu")],
        )

    def _parts(self) -> Iterator[DeviceRows]:
        for pile, piled in self.piles.items():
            yield DeviceRows(pile.name, pile.layout, pile.merge(piled), pile.labels)
        for _, part in self.keyed:
            yield part


class Pending:
    """A step's data on this rank. Any thread may add to it, also while another reads it.

    Attributes:
        taken: What `read_step` has set apart. The next call reads it again, unless it is dropped.
    """

    def __init__(self, bound: Callable[[Snapshot], Snapshot]) -> None:
        self._lock, self._bound = Lock(), bound
        self._unread = Unread({}, [], [])
        self.taken: tuple[Unread, ...] = ()
        self._rows = self._merged_rows = 0

    def __getstate__(self) -> dict[str, Any]:
        """Streams cannot be pickled, so the data goes by way of the host."""
        return {**vars(self), "_unread": Unread.of(self.peek(lambda *_: True)), "taken": ()}

    def add(
        self,
        parts: Iterable[DeviceRows] = (),
        tables: Iterable[tuple[TableName, Table]] = (),
        then: Callable[[], None] | None = None,
    ) -> None:
        """Add all that one call found at once, so that it counts in one step or in none.

        It never waits for a device. `then` is called if and only if the data is added.
        """
        fixed, keyed, tables = [], [], list(tables)
        for part in parts:
            device = part.device
            has_room = device.type != "cpu" or len(self._unread.piles) < _MAX_PILES
            if part.has_fixed_keys and has_room:
                stream, rows = current_stream(device), len(part.rows)
                pile = _Pile(device, stream, part.name, part.layout, part.labels, rows)
                fixed.append((pile, part.rows))
            elif device.type == "cpu":
                tables.append((part.name, part.to_table()))
            else:
                keyed.append((current_stream(device), part))
        with self._lock:
            unread, grown = self._unread, dict[_Pile, list[Tensor]]()
            for pile, added in fixed:
                piled = grown.get(pile) or unread.piles.get(pile, [])
                if len(piled) >= min(_BATCH, 2 + _BATCH_ENTRIES // added.numel()):
                    piled = [pile.merge(piled)]
                grown[pile] = [*piled, added]
            keyed_end, tables_end = len(unread.keyed), len(unread.tables)

            def commit() -> None:
                unread.piles.update(grown)
                unread.keyed[keyed_end:], unread.tables[tables_end:] = keyed, tables
                if then is not None:
                    then()

            complete(commit)
            self._rows += _weight(tables)
            if self._rows >= _BATCH * _ROWS_PER_TABLE + 2 * self._merged_rows:
                unread.tables[:] = self._bound(Snapshot.of(unread.tables)).tables.items()
                self._rows = self._merged_rows = _weight(unread.tables)

    def read_step(self) -> Snapshot:
        """Set all data apart from what comes later, and read it, which waits for the device."""
        with self._lock:
            taken, empty = (*self.taken, self._unread), Unread({}, [], [])
            complete(lambda: vars(self).update(taken=taken, _unread=empty, _rows=0, _merged_rows=0))
        snapshot = Snapshot.across_steps(unread.read() for unread in taken)
        self.taken = (Unread.of(snapshot),)
        return snapshot

    def peek(self, keep: Callable[[TableName, str], bool]) -> Snapshot:
        """Read a part of the data, and leave it in place."""
        with self._lock:
            chosen = [unread.only(keep) for unread in (*self.taken, self._unread)]
        return Snapshot.across_steps(unread.read() for unread in chosen)


def _weight(tables: Iterable[tuple[TableName, Table]]) -> int:
    return sum(len(table) + _ROWS_PER_TABLE for _, table in tables)
