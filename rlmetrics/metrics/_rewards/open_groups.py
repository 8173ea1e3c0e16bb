"""Groups of rewards that are known by id, and so stay open until the step has been gathered."""

import itertools
import os
import secrets
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rlmetrics._state.fields import Max, Min, Moments, Sum
from rlmetrics._state.layout import Layout
from rlmetrics._state.sketch import COUNT
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Table, TableName
from rlmetrics.metrics._rewards.groups import Groups

MAX_GROUPS = 1 << 17
# The names of the two parts. The second takes the place of the first, once that is too large.
OPEN, TOO_MANY = "groups", "too many groups"
OPEN_GROUP = Layout(Sum("passes"), Max("largest"), Min("smallest"), Moments("reward"))

_calls = itertools.count()
_process = secrets.randbits(62)


def fresh_ids(samples: int, group_size: int, device: torch.device) -> Tensor:
    """Number adjacent groups with ids that no other call, in any process, will use."""
    first = (_process + (os.getpid() << 40) * 1_000_003 + (next(_calls) << 24)) % 2**62
    return torch.arange(samples, device=device).div_(group_size, rounding_mode="floor").add_(first)


def groups_of(table: Table) -> Groups:
    rows, spans = torch.from_numpy(table.rows.copy()), OPEN_GROUP.spans
    passes, largest, negated = (rows[:, spans[n].start] for n in ("passes", "largest", "smallest"))
    return Groups(rows[:, spans["reward"]], largest, -negated, passes)


def bound_groups(snapshot: Snapshot) -> Snapshot:
    """Give up a table with too many open groups whole, or its keys would be partial."""
    given_up = dict(_too_many(snapshot))
    if not given_up:
        return snapshot
    tables = {name: table for name, table in snapshot.tables.items() if name not in given_up}
    return Snapshot(tables | dict.fromkeys(given_up.values(), Table.single(COUNT, np.ones(1))))


def _too_many(snapshot: Snapshot) -> Iterator[tuple[TableName, TableName]]:
    for name, table in snapshot.tables.items():
        if name.part == OPEN:
            marker = name._replace(part=TOO_MANY)
            is_large = len(table) > MAX_GROUPS and len(np.unique(table.items)) > MAX_GROUPS
            if is_large or marker in snapshot.tables:
                yield name, marker
