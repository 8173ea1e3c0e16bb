"""The snapshot: what was recorded, as plain data that merges."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlmetrics._state import stored
from rlmetrics._state.encoding import Decoded
from rlmetrics._state.table import Table, TableName


class Snapshot:
    """What a tracker has recorded. Get one from `RLTracker.drain`, and give it to `merge`.

    A snapshot pickles. `to_bytes` and `from_bytes` use a format that later releases will read.
    The other members are the library's own, and may change.
    """

    # It holds named tables, and the settings that give them their meaning, and is never changed.

    def __init__(
        self,
        tables: Mapping[TableName, Table] | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        identity: bytes = bytes(16),
        is_from_outside: bool = False,
    ) -> None:
        self.tables = tables or {}
        self.settings = settings or {}
        self.identity, self.is_from_outside = identity, is_from_outside

    def __repr__(self) -> str:
        metrics = sorted({name.metric for name in self.tables})
        return f"<Snapshot {self.identity.hex()[:8]} of {', '.join(metrics) or 'nothing'}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """As bytes, it is smaller, and Ray cannot hand its arrays back as read-only."""
        return _unpickled, (self.to_bytes(), self.is_from_outside)

    def to_bytes(self) -> bytes:
        """Return a versioned format with a checksum, and with no pickle inside."""
        return stored.write(self.tables, self.settings, self.identity)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> "Snapshot":
        """Read what `to_bytes` gave. Data that is cut, altered, too large or newer is refused.

        Raises:
            ValueError: It says which of these it was.
        """
        return _restored(*stored.read(data), is_from_outside=True)

    @classmethod
    def of(cls, tables: Iterable[tuple[TableName, Table]], *, peers: bool = False) -> "Snapshot":
        """Merge the tables that have the same name."""
        by_name = defaultdict(list)
        for name, table in tables:
            if len(table):
                by_name[name].append(table)
        return cls({name: Table.concat(t).merged(peers=peers) for name, t in by_name.items()})

    @classmethod
    def across_steps(cls, snapshots: Iterable["Snapshot"]) -> "Snapshot":
        """Merge data that came one after another. Times add up."""
        filled = [snapshot for snapshot in snapshots if snapshot.tables]
        if len(filled) == 1:
            return filled[0]
        return cls.of(entry for snapshot in filled for entry in snapshot.tables.items())

    @classmethod
    def across_peers(cls, snapshots: Iterable["Snapshot"]) -> "Snapshot":
        """Merge ranks that ran side by side. The slowest sets the time."""
        return cls.of((entry for each in snapshots for entry in each.tables.items()), peers=True)

    def only(self, keep: Callable[[TableName], bool]) -> "Snapshot":
        return Snapshot({name: table for name, table in self.tables.items() if keep(name)})


def _restored(content: Decoded, identity: bytes, is_from_outside: bool) -> Snapshot:
    try:
        tables = {name: table.merged() for name, table in content.tables.items()}
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise ValueError(f"The snapshot is malformed: {str(error)[:200]}") from None
    return Snapshot(tables, content.settings, identity=identity, is_from_outside=is_from_outside)


def _unpickled(data: bytes, is_from_outside: bool) -> Snapshot:
    return _restored(*stored.read_trusted(data), is_from_outside)
