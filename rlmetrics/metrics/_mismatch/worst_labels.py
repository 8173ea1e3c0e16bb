"""The worst tokens' sample ids and slices. Text fits in no field, so they lie in tables beside it.

There is one table per axis and one for the ids. An item is a worst token's key, or an excerpt's
plus `KEYS`.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlmetrics._arrays import AnyArray, as_tensor, joined
from rlmetrics._devices import move
from rlmetrics._diagnosis.result import WorstToken
from rlmetrics._state.fields import Array
from rlmetrics._state.layout import FieldTotals
from rlmetrics._state.measurement import DeviceRows, Labels
from rlmetrics._state.sketch import COUNT
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Label, Table, TableName
from rlmetrics.metrics._mismatch.excerpts import EXCERPTS, HEAD, unpack_tokens
from rlmetrics.metrics._mismatch.worst_tokens import KEYS, WORST_TOKENS

WORST = "worst"
IDS = "\0ids"


def label_parts(
    worst: AnyArray, excerpts: AnyArray, axes: Mapping[str, Labels]
) -> Iterator[DeviceRows]:
    if not axes:
        return
    both = as_tensor(joined([worst[:2], excerpts[:2]], 1))
    exists = both[0] < math.inf
    key, row = both.where(exists, 0).long()
    key[WORST_TOKENS:] += KEYS
    for axis, (names, codes) in axes.items():
        labels = Labels(names, None if codes is None else codes[move(row, codes.device)])
        yield DeviceRows(TableName(WORST, axis), COUNT, exists.double()[:, None], labels, key)


def one_label_for_all(totals: FieldTotals, label: Label) -> Table:
    keys = np.concatenate([_keys(totals["worst_tokens"]), _keys(totals["excerpts"]) + KEYS])
    return Table(COUNT, np.ones((len(keys), 1)), (label,), np.zeros_like(keys), keys)


def bound_worst(snapshot: Snapshot) -> Snapshot:
    """A token that is not among a table's worst is not among the worst of all."""
    fewer = {
        name: table.where(_lowest(table.items)).merged()
        for name, table in snapshot.tables.items()
        if name.metric == WORST and len(table) > WORST_TOKENS + EXCERPTS
    }
    return Snapshot({**snapshot.tables, **fewer}) if fewer else snapshot


def _keys(entries: Array) -> Array:
    keys: Array = entries[0, entries[0] < math.inf].astype(np.int64)
    return keys


def _lowest(items: Array) -> Array:
    order, tokens = np.argsort(items), int((items < KEYS).sum())
    return np.concatenate([order[:tokens][:WORST_TOKENS], order[tokens:][:EXCERPTS]])


class _Owners:
    """Looks up the sample and the slices of an item."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._labels = {
            name.part: {
                i: table.labels[c] for i, c in zip(table.items.tolist(), table.codes, strict=True)
            }
            for name, table in snapshot.tables.items()
            if name.metric == WORST
        }
        self._ids = self._labels.pop(IDS, {})

    def sample(self, item: int, row: float) -> str | int:
        return int(row) if (known := self._ids.get(item)) is None else known

    def slices(self, item: int) -> dict[str, str | int]:
        return {a: x for a, found in self._labels.items() if (x := found.get(item)) is not None}


def read_excerpts(excerpts: Array, snapshot: Snapshot) -> list[dict[str, Any]]:
    """As the run record holds them."""
    owners = _Owners(snapshot)
    return [
        {
            "sample": owners.sample(int(entry[0]) + KEYS, entry[1]),
            "slices": owners.slices(int(entry[0]) + KEYS),
            "first_position": int(entry[2]),
            "tokens": unpack_tokens(entry[len(HEAD) :]),
        }
        for entry in excerpts.T
        if entry[0] < math.inf
    ]


def read_worst(worst: Array, snapshot: Snapshot) -> tuple[WorstToken, ...]:
    owners = _Owners(snapshot)
    return tuple(
        WorstToken(
            sample=owners.sample(int(key), row),
            position=int(position),
            turn=int(turn),
            token_id=int(token) if token >= 0 else None,
            trainer_logprob=trainer,
            sampler_logprob=sampler,
            slices=owners.slices(int(key)),
        )
        for key, row, position, turn, token, trainer, sampler in worst.T.tolist()
        if key < math.inf
    )
