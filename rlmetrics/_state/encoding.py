"""A snapshot as bytes that describe themselves, laid out so that thousands decode at once.

    header    five 64-bit integers: the size of all, and the size and digest of each text
    schema    JSON: the settings, and each table's name, fields and stored types
    labels    JSON: the labels of all tables
    counts    each table's number of rows
    arrays    each table's rows, and unless it is one plain row, its codes and items

Each piece starts at a multiple of 8 bytes. Ranks nearly always share their schema, so each
distinct text is parsed once, and the arrays of all ranks are read by NumPy, not one by one.
"""

import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlmetrics._state.fields import RULES, Array, Field
from rlmetrics._state.layout import Layout
from rlmetrics._state.table import WHOLE, Label, Table, TableName

HEADER_BYTES = 40
_WORD = np.dtype("<i8")
_CODE = np.dtype("<i4")


class TableSchema(NamedTuple):
    name: TableName
    layout: Layout
    row_type: str
    item_type: str  # empty for a plain table


class Decoded(NamedTuple):
    tables: dict[TableName, Table]
    settings: dict[str, Any]


def encode(tables: Mapping[TableName, Table], settings: Mapping[str, Any]) -> bytes:
    codes: dict[Label, int] = {}
    schemas, counts, arrays = [], [], []
    # Tables whose size varies come last, so that the others lie at the same place on every rank.
    for name in sorted(tables, key=lambda name: (bool(name.part or name.axis), name)):
        table = tables[name]
        counts.append(len(table))
        if table.is_plain:
            schemas.append(TableSchema(name, table.layout, "<f8", ""))
            arrays.append(table.rows.astype("<f8", copy=False))
            continue
        shared = [codes.setdefault(label, len(codes)) for label in table.labels]
        # A sketch is a long column of small counts under small items, and fits narrower types.
        rows = _narrowed(table.rows, "<f4", "<f8") if table.layout.size == 1 else table.rows
        items = _narrowed(table.items, "<i2", "<i8")
        schemas.append(TableSchema(name, table.layout, rows.dtype.str, items.dtype.str))
        arrays += [rows, np.array(shared, dtype=_CODE)[table.codes], items]
    schema, schema_digest = _schema_text(json.dumps(settings), tuple(schemas))
    labels = _padded(json.dumps(list(codes), separators=(",", ":")).encode())
    pieces = [schema, labels, np.array(counts, dtype=_WORD).tobytes()]
    pieces += [_padded(array.tobytes()) for array in arrays]
    size = HEADER_BYTES + sum(map(len, pieces))
    header = [size, len(schema), schema_digest, len(labels), digest(labels)]
    return b"".join([np.array(header, dtype=_WORD).tobytes(), *pieces])


def decode_many(messages: Array) -> Iterator[tuple[int, Decoded]]:
    """Decode `[messages, bytes]`, each row from `encode` and padded to a multiple of 8.

    Yields the content per distinct schema, with the index of its first message. Its tables hold
    the rows of all those messages, not yet merged.
    """
    header = messages[:, :HEADER_BYTES].copy().view(_WORD)
    by_schema = defaultdict(list)
    for index, schema in enumerate(header[:, 2].tolist()):
        by_schema[schema].append(index)
    for members in by_schema.values():
        yield members[0], _decode_alike(messages, np.array(members), header[members])


def digest(data: bytes) -> int:
    """A 64-bit hash that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little", signed=True)


def _decode_alike(messages: Array, members: Array, header: Array) -> Decoded:
    labels_start = HEADER_BYTES + int(header[0, 1])
    settings, schemas = parse_schema(messages[members[0], HEADER_BYTES:labels_start].tobytes())
    labels, shared_codes, first_code = _shared_labels(messages, members, header, labels_start)
    reader = _Reader(messages, members, labels_start + header[:, 3])
    counts = reader.take(_WORD, len(schemas), 1).reshape(len(members), -1)
    are_equal = (counts == counts[0]).all(0).tolist()
    tables = {}
    for index, (name, layout, row_type, item_type) in enumerate(schemas):
        count = counts.item(0, index) if are_equal[index] else counts[:, index]
        rows = reader.take(np.dtype(row_type), count, layout.size).astype(np.float64, copy=False)
        if not item_type:
            zeros = np.zeros(len(rows), dtype=np.int64)
            tables[name] = Table(layout, rows, (WHOLE,), zeros, zeros)
            continue
        codes = shared_codes[reader.take(_CODE, count, 1)[:, 0] + first_code.repeat(count)]
        items = reader.take(np.dtype(item_type), count, 1)[:, 0].astype(np.int64)
        tables[name] = Table(layout, rows, labels, codes, items)
    return Decoded(tables, settings)


def _shared_labels(
    messages: Array, members: Array, header: Array, start: int
) -> tuple[tuple[Label, ...], Array, Array]:
    """Return all labels, and a list from which `[first code of a message + its code]` finds one."""
    labels: dict[Label, int] = {}
    codes: list[int] = []
    first_code: dict[int, int] = {}  # by the text's digest
    for member, (size, text_digest) in zip(members.tolist(), header[:, 3:].tolist(), strict=True):
        if text_digest not in first_code:
            first_code[text_digest] = len(codes)
            text = messages[member, start : start + size].tobytes()
            codes += [labels.setdefault(label, len(labels)) for label in json.loads(text)]
    first_codes = [first_code[text_digest] for text_digest in header[:, 4].tolist()]
    return tuple(labels), np.array(codes, dtype=np.int64), np.array(first_codes)


class _Reader:
    """A cursor on the same piece of several messages, wherever that lies in each.

    While it lies at the same place in all, the offset is one integer, and nothing is copied.
    """

    def __init__(self, messages: Array, members: Array, offsets: Array) -> None:
        self._messages, self._members = messages, members
        self._offsets: Any = offsets.item(0) if (offsets == offsets[0]).all() else offsets

    def take(self, dtype: np.dtype[Any], counts: int | Array, width: int) -> Array:
        """Read `counts` rows from each message, and return all as `[rows, width]`."""
        typed = self._messages.view(dtype)
        starts, sizes = self._offsets // dtype.itemsize, counts * width
        self._offsets = self._offsets + (sizes * dtype.itemsize + 7) // 8 * 8
        if isinstance(self._offsets, int):
            members = slice(None) if len(self._members) == len(typed) else self._members
            return typed[members, starts : starts + sizes].reshape(-1, width)
        sizes = np.broadcast_to(sizes, self._members.shape)
        firsts = self._members * typed.shape[1] + starts - (sizes.cumsum() - sizes)
        values: Array = typed.reshape(-1)[firsts.repeat(sizes) + np.arange(sizes.sum())]
        return values.reshape(-1, width)


@functools.lru_cache(maxsize=64)
def _schema_text(settings: str, schemas: tuple[TableSchema, ...]) -> tuple[bytes, int]:
    layouts = list(dict.fromkeys(schema.layout for schema in schemas))
    described = {
        "settings": json.loads(settings),
        "layouts": list(map(describe_layout, layouts)),
        "tables": [[*name, layouts.index(layout), *types] for name, layout, *types in schemas],
    }
    text = _padded(json.dumps(described, separators=(",", ":")).encode())
    return text, digest(text)


def parse_schema(text: bytes) -> tuple[dict[str, Any], list[TableSchema]]:
    return (_parse_usual_schema if len(text) < 1 << 16 else _parse_schema)(text)


def _parse_schema(text: bytes) -> tuple[dict[str, Any], list[TableSchema]]:
    described = json.loads(text)
    layouts = list(map(parse_layout, described["layouts"]))
    return described["settings"], [
        TableSchema(TableName(metric, part, axis), layouts[layout], row_type, item_type)
        for metric, part, axis, layout, row_type, item_type in described["tables"]
    ]


_parse_usual_schema = functools.lru_cache(maxsize=64)(_parse_schema)


def describe_layout(layout: Layout) -> list[list[Any]]:
    return [[type(field).__name__, field.name, *field.shape] for field in layout.fields]


def parse_layout(described: list[list[Any]]) -> Layout:
    return Layout(*(_field(*field) for field in described))


def _field(rule: str, name: str, *shape: int) -> Field:
    if (
        type(name) is not str
        or len(shape) > 8
        or not all(type(n) is int and 0 <= n < 2**24 for n in shape)
    ):
        raise ValueError("a field has an impossible name or shape")
    return RULES[rule](name, shape)


def _narrowed(array: Array, narrow: str, wide: str) -> Array:
    """Use the narrow type if it loses nothing."""
    with np.errstate(over="ignore"):
        narrowed = array.astype(narrow)
    return narrowed if (narrowed == array).all() else array.astype(wide, copy=False)


def _padded(data: bytes) -> bytes:
    return data + b" " * (-len(data) % 8)
