"""A state vector in a `state_dict`: saving it, and loading what any release saved.

A saved vector has its tables' fields by name in front, so that later releases can add fields.
"""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlmetrics._migrations.first_vectors import read_first_vector
from rlmetrics._migrations.second_vectors import DROPPED_TABLE, SECOND_FORMAT, second_layout
from rlmetrics._state.encoding import describe_layout, parse_layout
from rlmetrics._state.fields import Array
from rlmetrics._state.sketch import COUNT
from rlmetrics._state.table import TableName
from rlmetrics.metrics._standalone.tail import (
    LayoutOf,
    as_words,
    from_words,
    read_parts,
    write_part,
)
from rlmetrics.metrics._standalone.vector import LIVE_FORMAT, SLOT_OF, Spans, VectorFormat

_SAVED_FORMAT = -4.0


def saved(vector: Tensor, today: VectorFormat) -> Tensor:
    """Put the fields' names in front. Without a tail, the size does not depend on the data."""
    names = [today.metric.main_table, *today.spans.dense]
    if len(tail := vector[today.spans.size :]):
        names += [part.name for part in read_parts(tail.cpu().numpy(), today.layout_of)]
    described = [
        [*name, describe_layout(today.layout_of(name) or COUNT)] for name in dict.fromkeys(names)
    ]
    front = torch.from_numpy(np.array([_SAVED_FORMAT, *as_words(json.dumps(described))]))
    return torch.cat([front.to(vector.device), vector])


def loaded(vector: Any, name: str, today: VectorFormat) -> Tensor:
    """Return a vector from outside in today's format, or say why it is none."""
    is_tensor = isinstance(vector, Tensor)
    if is_tensor and vector.ndim == 1 and vector.dtype == torch.float64 and len(vector):
        if vector.is_meta:
            return today.empty(vector.device)
        with suppress(TypeError, ValueError, LookupError, OverflowError):
            return _of_any_format(vector.cpu().numpy(), today).to(vector.device)
    got = f"{vector.dtype} of shape {list(vector.shape)}" if is_tensor else repr(vector)
    raise ValueError(
        f"{name!r} is not a state that this version of the metric can read: got {got}, and "
        f"its own is a float64 vector of at least {today.spans.size} entries. Pass it "
        "as it was saved."
    )


def _of_any_format(vector: Array, today: VectorFormat) -> Tensor:
    if vector[0] == _SAVED_FORMAT:
        end = 2 + int(vector[1])
        described = json.loads(from_words(vector[2:end]))
        layouts = {TableName(*name): parse_layout(fields) for *name, fields in described}
        return _converted(vector[end:], layouts.get, today)
    if vector[0] == LIVE_FORMAT:
        return _converted(vector, today.layout_of, today)
    if vector[0] == SECOND_FORMAT:
        return _converted(vector, lambda name: second_layout(name, today.layout_of(name)), today)
    return _of_first_release(vector, today)


def _converted(vector: Array, layouts: LayoutOf, today: VectorFormat) -> Tensor:
    """Bring a vector whose tables have these layouts into today's."""
    stored, row, main = Spans(today.metric, layouts), today.empty_row(), today.metric.main_table
    if len(vector) < stored.size:
        raise ValueError("the vector ends too early")

    def convert(name: TableName, rows: Array) -> Array:
        then, now = layouts(name), today.layout_of(name)
        if not (then and now and now.has_all_of(then)):
            raise ValueError("it has a field that this version lacks")
        return now.convert(rows.reshape(-1, then.size), then)

    row[today.spans.main] = convert(main, vector[stored.main])
    row[today.spans.faults] = vector[stored.faults]
    for name, span in stored.dense.items():
        row[today.spans.dense[name]] = convert(name, vector[span]).ravel()
    pieces = [torch.from_numpy(row)]
    for part in read_parts(vector[stored.size :], layouts):
        if part.name != DROPPED_TABLE:
            rows = torch.from_numpy(convert(part.name, part.rows.numpy()))
            pieces += write_part(part._replace(rows=rows), rows.device)
    return torch.cat(pieces)


def _of_first_release(vector: Array, today: VectorFormat) -> Tensor:
    metric = today.metric
    if not (first := read_first_vector(metric.name, vector, getattr(metric, "pass_k", ()))):
        raise ValueError("it has no known format")
    fields, faults = first
    row = today.empty_row()
    row[today.spans.main] = metric.layout.row(fields)
    row[today.spans.faults][[SLOT_OF[argument] for argument in faults]] = 1
    return torch.from_numpy(row)
