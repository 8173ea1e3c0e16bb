"""What has been recorded in the open step, wherever it lies."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmetrics._devices import current_stream
from rlmetrics._locks import Lock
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

_Tables = list[tuple[TableName, Table]]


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
        merged: Tensor = self.layout.merge(torch.stack(piled))
        return merged


class _Unread(NamedTuple):
    """Parts that may still be on a device, and tables on the host. None changes in place."""

    piles: dict[_Pile, list[Tensor]]
    keyed: list[tuple[Any, DeviceRows]]  # with their streams
    tables: _Tables

    @classmethod
    def of(cls, snapshot: Snapshot) -> "_Unread":
        return cls({}, [], list(snapshot.tables.items()))

    def read(self) -> Snapshot:
        """Copy to the host, which waits for the device."""
        streams = {pile.stream for pile in self.piles} | {stream for stream, _ in self.keyed}
        for stream in streams - {None}:
            stream.synchronize()
        parts = on_host(list(self._parts()))
        return Snapshot.of([*self.tables, *((part.name, part.to_table()) for part in parts)])

    def only(self, keep: Callable[[TableName, str], bool]) -> "_Unread":
        """Choose by the table's name and the type of the device."""
        return _Unread(
            {p: rows for p, rows in self.piles.items() if keep(p.name, p.device.type)},
            [(s, part) for s, part in self.keyed if keep(part.name, part.device.type)],
            [(name, table) for name, table in self.tables if keep(name, "cpu")],
        )

    def _parts(self) -> Iterator[DeviceRows]:
        for pile, piled in self.piles.items():
            yield DeviceRows(pile.name, pile.layout, pile.merge(piled), pile.labels)
        for _, part in self.keyed:
            yield part


_NOTHING = _Unread({}, [], [])


class _Data(NamedTuple):
    closed: tuple[_Unread, ...] = ()  # what `read_step` has set apart
    open: _Unread = _NOTHING


class Pending:
    """A step's data on this rank. Any thread may add to it, also while another reads it.

    Each change builds new data aside and assigns it, so Ctrl-C leaves all of a change or none.
    """

    def __init__(self, bound: Callable[[Snapshot], Snapshot]) -> None:
        self._lock, self._bound = Lock(), bound
        self._data = _Data()
        self._rows = self._merged_rows = 0

    def __getstate__(self) -> dict[str, Any]:
        """Streams cannot be pickled, so the data goes by way of the host."""
        return {**vars(self), "_data": _Data(open=_Unread.of(self.peek(lambda *_: True)))}

    def add(
        self,
        parts: Iterable[DeviceRows] = (),
        tables: Iterable[tuple[TableName, Table]] = (),
        then: Callable[[], None] | None = None,
    ) -> None:
        """Add all that one call found at once, so that it counts in one step or in none.

        It never waits for a device. `then` lets the data's source forget it. It is called if and
        only if the data is added, and again if it is interrupted.
        """
        fixed, keyed, tables = [], [], list(tables)
        for part in parts:
            device = part.device
            has_room = device.type != "cpu" or len(self._data.open.piles) < _MAX_PILES
            if part.has_fixed_keys and has_room:
                stream, rows = current_stream(device), len(part.rows)
                pile = _Pile(device, stream, part.name, part.layout, part.labels, rows)
                fixed.append((pile, part.rows))
            elif device.type == "cpu":
                tables.append((part.name, part.to_table()))
            else:
                keyed.append((current_stream(device), part))
        with self._lock:
            closed, old = self._data
            piles = old.piles.copy()
            for pile, added in fixed:
                piled = piles.get(pile, [])
                if len(piled) >= min(_BATCH, 2 + _BATCH_ENTRIES // added.numel()):
                    piled = [pile.merge(piled)]
                piles[pile] = [*piled, added]
            all_keyed = old.keyed + keyed if keyed else old.keyed
            grown = _Data(closed, _Unread(piles, all_keyed, self._joined(old.tables, tables)))
            try:
                self._data = grown
                if then is not None:
                    then()
            except BaseException:
                if then is not None and self._data is grown:
                    then()
                raise

    def read_step(self) -> Snapshot:
        """Set all data apart from what comes later, and read it, which waits for the device.

        The next call reads that data again, unless it has been replaced.
        """
        with self._lock:
            closed = (*self._data.closed, self._data.open)
            self._data = _Data(closed)
            self._rows = self._merged_rows = 0
        snapshot = Snapshot.across_steps(unread.read() for unread in closed)
        self.replace_closed(snapshot)
        return snapshot

    def replace_closed(self, snapshot: Snapshot | None) -> None:
        """Put a snapshot, or nothing, in the place of what `read_step` has set apart."""
        closed = () if snapshot is None else (_Unread.of(snapshot),)
        with self._lock:
            self._data = _Data(closed, self._data.open)

    def filter_closed(self, keep: Callable[[TableName, str], bool]) -> None:
        """Keep only a part of what `read_step` has set apart."""
        with self._lock:
            closed = tuple(unread.only(keep) for unread in self._data.closed)
            self._data = _Data(closed, self._data.open)

    def peek(self, keep: Callable[[TableName, str], bool]) -> Snapshot:
        """Read a part of the data, and leave it in place."""
        data = self._data
        return Snapshot.across_steps(each.only(keep).read() for each in (*data.closed, data.open))

    def _joined(self, old: _Tables, new: _Tables) -> _Tables:
        """Both lists as one, merged and bounded whenever they have grown enough."""
        if not new:
            return old
        self._rows += _weight(new)
        if self._rows < _BATCH * _ROWS_PER_TABLE + 2 * self._merged_rows:
            return old + new
        merged = list(self._bound(Snapshot.of(old + new)).tables.items())
        self._rows = self._merged_rows = _weight(merged)
        return merged


def _weight(tables: _Tables) -> int:
    return sum(len(table) + _ROWS_PER_TABLE for _, table in tables)
