"""The snapshot: what was recorded, as plain data that merges."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlmetrics._state.table import Table, TableName


class Snapshot:
    """Named tables, and the settings that give them their meaning. It is never changed.

    The same value comes from a call, a thread, a rank or a step, and every logged number is a
    function of it.
    """

    def __init__(
        self,
        tables: Mapping[TableName, Table] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.tables = tables or {}
        self.settings = settings or {}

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
