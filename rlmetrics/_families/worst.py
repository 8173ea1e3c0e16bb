"""The worst tokens' sample ids and slices. Text fits in no field, so they lie in tables beside it.

There is one table per axis and one for the ids. An item is a worst token's key.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

from rlmetrics._devices import move
from rlmetrics._diagnosis.result import WorstToken
from rlmetrics._kernels.worst import WORST_TOKENS
from rlmetrics._state.fields import Array
from rlmetrics._state.measurement import Labels, Part
from rlmetrics._state.sketch import COUNT
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Label, Table, TableName

WORST = "worst"
IDS = "\0ids"


def label_parts(worst: Tensor, axes: Mapping[str, Labels]) -> Iterator[Part]:
    if not axes:
        return
    exists = worst[0] < math.inf
    key, row = worst[:2].where(exists, 0).long()
    for axis, (names, codes) in axes.items():
        labels = Labels(names, None if codes is None else codes[move(row, codes.device)])
        yield Part(TableName(WORST, axis), COUNT, exists.double()[:, None], labels, key)


def one_label_for_all(worst: Array, label: Label) -> Table:
    keys = worst[0, worst[0] < math.inf].astype(np.int64)
    return Table(COUNT, np.ones((len(keys), 1)), (label,), np.zeros_like(keys), keys)


def bound_worst(snapshot: Snapshot) -> Snapshot:
    """A token that is not among a table's worst is not among the worst of all."""
    fewer = {
        name: table.where(np.argsort(table.items)[:WORST_TOKENS]).merged()
        for name, table in snapshot.tables.items()
        if name.family == WORST and len(table) > WORST_TOKENS
    }
    return Snapshot({**snapshot.tables, **fewer}) if fewer else snapshot


def read_worst(worst: Array, snapshot: Snapshot) -> tuple[WorstToken, ...]:
    labels = {
        name.part: {
            i: table.labels[c] for i, c in zip(table.items.tolist(), table.codes, strict=True)
        }
        for name, table in snapshot.tables.items()
        if name.family == WORST
    }
    ids = labels.pop(IDS, {})
    return tuple(
        WorstToken(
            sample=int(row) if (known := ids.get(int(key))) is None else known,
            position=int(position),
            turn=int(turn),
            token_id=int(token) if token >= 0 else None,
            trainer_logprob=trainer,
            sampler_logprob=sampler,
            slices={a: x for a, found in labels.items() if (x := found.get(int(key))) is not None},
        )
        for key, row, position, turn, token, trainer, sampler in worst.T.tolist()
        if key < math.inf
    )
