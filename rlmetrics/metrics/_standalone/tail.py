"""Parts whose keys vary, written as float64 so that they can follow a state vector.

Each part is the length of its header, the header as JSON in 32-bit words, then its codes and its
items if it has them, each in two 32-bit halves, and then its rows.

A snapshot's encoding cannot serve here. It needs the rows on the host, while `Running` and
`MetricCollection` read the state inside `update`, which must not wait for the device.
"""

import json
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from rlmetrics._devices import move
from rlmetrics._state.fields import Array
from rlmetrics._state.layout import Layout
from rlmetrics._state.measurement import DeviceRows, Labels
from rlmetrics._state.table import Table, TableName

LayoutOf = Callable[[TableName], Layout | None]


def as_words(text: str) -> Array:
    """Return the number of the text's 32-bit words, and then the words."""
    words = np.frombuffer(text.encode() + b" " * (-len(text) % 4), dtype="<u4")
    return np.array([len(words), *words], dtype=np.float64)


def from_words(words: Array) -> bytes:
    return words.astype("<u4").tobytes()


def write_part(part: DeviceRows, device: torch.device) -> list[Tensor]:
    names, codes = part.labels
    header = [*part.name, len(part.rows), names, codes is not None, part.items is not None]
    pieces = [torch.from_numpy(as_words(json.dumps(header)))]
    for integers in (codes, part.items):
        if integers is not None:
            pieces += [(integers >> 32).double(), (integers & 0xFFFFFFFF).double()]
    return [move(piece, device) for piece in (*pieces, part.rows.flatten())]


def write_table(name: TableName, table: Table) -> list[Tensor]:
    rows, codes, items = map(torch.from_numpy, (table.rows, table.codes, table.items))
    part = DeviceRows(name, table.layout, rows, Labels(table.labels, codes), items)
    return write_part(part, rows.device)


def read_parts(tail: Array, layout_of: LayoutOf) -> Iterator[DeviceRows]:
    """Yield the parts of a tail. Raises `ValueError` or `TypeError` if it is none."""

    def take(count: int) -> Array:
        nonlocal tail
        if not 0 <= count <= len(tail):
            raise ValueError("the vector ends too early")
        taken, tail = tail[:count], tail[count:]
        return taken

    def integers(count: int) -> Tensor:
        high, low = take(count).astype(np.int64), take(count).astype(np.int64)
        return torch.from_numpy(high << 32 | low)

    while len(tail):
        length = take(1).item()
        words = take(int(length) if 0 < length < 2**31 else -1)
        metric, part, axis, count, names, has_codes, has_items = json.loads(from_words(words))
        name = TableName(metric, part, axis)
        if (layout := layout_of(name)) is None:
            raise ValueError(f"this metric has no table {name}")
        labels = Labels(
            None if names is None else tuple(names), integers(count) if has_codes else None
        )
        items = integers(count) if has_items else None
        rows = torch.from_numpy(take(count * layout.size).reshape(count, layout.size))
        yield DeviceRows(name, layout, rows, labels, items)
