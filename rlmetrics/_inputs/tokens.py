"""Per-token arguments, lined up with each other and with their mask.

Ragged arguments take the form of the padded or packed ones beside them. If there are none, they
become one packed row, so that a single long sample does not widen all the others.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmetrics._devices import common_device, move
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import from_column, to_tensor
from rlmetrics._inputs.ragged import Ragged, Rows, stored
from rlmetrics._inputs.rows import from_list, to_rows
from rlmetrics._inputs.samples import Samples
from rlmetrics._inputs.shapes import (
    as_packed,
    common_shape,
    mismatch,
    require_same_lengths,
    shape_of,
    shared_lengths,
)


class TokenBatch(NamedTuple):
    """Values and a bool mask, all `[rows, length]` and on one device.

    A row is a sample unless `samples.segments` is set, as it may be for ragged arguments.
    """

    values: dict[str, Tensor]
    mask: Tensor
    samples: Samples

    @classmethod
    def of(cls, call: Call) -> "TokenBatch":
        """Check the call's mask, and take its other per-token arguments as they are."""
        values = {str(name): x for name, x in call.tokens.items() if name != "mask"}
        return cls(values, call.selected(), call.samples)


class RightPadded(NamedTuple):
    """Stands for the mask that selects each row's first `generation_lengths` slots."""

    generation_lengths: Any


def read_tokens(
    values: Mapping[str, Any],
    mask: Any,
    sample_mask: Any = None,
    cu_seqlens: Any = None,
    beside: Sequence[Any] = (),
) -> Call:
    """Read arguments that hold one value per token. A flat argument is one row.

    `beside` holds the call's other arguments. If one is on a device, the work is done there.
    """
    given = {name: to_rows(name, value, may_miss_rows=True) for name, value in values.items()}
    ends = None
    if isinstance(mask, RightPadded):
        ends = to_tensor("generation_lengths", mask.generation_lengths)
    elif mask is not None:
        given["mask"] = to_rows("mask", mask)
    if not all(isinstance(value, Tensor) for value in values.values()):
        _find_missing_batches(values, given)
    device = common_device([*map(stored, given.values()), ends, sample_mask, cu_seqlens, *beside])
    if cu_seqlens is None:
        _stack_padded_columns(given)

    ragged = {name: rows for name, rows in given.items() if isinstance(rows, Ragged)}
    is_uneven = not all(rows.is_rectangular for rows in ragged.values())
    if cu_seqlens is None and len(ragged) == len(given) and is_uneven:
        call = _pack(ragged, ends, device, sample_mask)
    else:
        call = _line_up(given, ends, device, sample_mask, cu_seqlens)
    for name, rows in ragged.items():
        if rows.overflows is not None:
            call.samples.admit(name, rows)
    return call


def _find_missing_batches(values: Mapping[str, Any], given: dict[str, Rows]) -> None:
    """A list of only `None` is one row of missing tokens where that fits, and else missing rows."""
    absent = {}
    for name, value in values.items():
        rows = given[name]
        if isinstance(rows, Tensor) and rows.ndim == 1 and not isinstance(value, Tensor):
            holds_objects = isinstance(value, np.ndarray) and value.dtype == object
            items = value.tolist() if holds_objects else from_column(value)
            if isinstance(items, list | tuple) and all(item is None for item in items):
                absent[name] = items
    shapes = [shape_of(rows) for name, rows in given.items() if name not in absent]
    for name, items in absent.items():
        if shapes and (1, len(items)) not in shapes:
            given[name] = from_list(name, items, may_miss_rows=True)


def _stack_padded_columns(given: dict[str, Rows]) -> None:
    """Take a table's column as padded if its rows are all as long as any argument's longest."""
    for name, rows in given.items():
        if isinstance(rows, Ragged) and rows.from_table and rows.is_rectangular:
            widest = max(shape_of(other)[-1] or 0 for other in given.values())
            if rows.longest == widest:
                given[name] = rows.stacked()


def _pack(
    given: Mapping[str, Ragged], ends: Tensor | None, device: torch.device, sample_mask: Any
) -> Call:
    """Read arguments that are all ragged as one packed row."""
    first = next(iter(given))
    count, width = given[first].shape
    for name, rows in given.items():
        too_wide = given[first].missing is None and (rows.longest or 0) > (width or 0)
        if len(rows.lengths) != count or (too_wide and width is not None):
            raise mismatch(given, first, name)
    call = Call(first, (count, width), device, sample_mask)
    if ends is None:
        require_same_lengths(given, call)
    lengths, slots = shared_lengths(given.values(), ends)
    call.lay_end_to_end(lengths, slots)

    samples, tensors = call.samples, call.tokens
    for name, rows in given.items():
        is_in_place = rows.lengths is lengths or (ends is None and len(rows.values) == slots)
        if is_in_place and rows.missing is None:
            tensors[name] = move(rows.values, device)[None]
        else:
            tensors[name] = rows.at(*samples.locate())
    if ends is not None:
        ends = samples.vector("generation_lengths", ends)
        samples.require(first, ends <= move(lengths, device))
        for name, rows in given.items():
            samples.require(name, rows.or_missing(ends <= move(rows.lengths, device)))
        tensors["mask"] = samples.locate()[1] < samples.per_token(ends)
    return call


def _line_up(
    given: dict[str, Rows],
    ends: Tensor | None,
    device: torch.device,
    sample_mask: Any,
    cu_seqlens: Any,
) -> Call:
    """Read padded or packed arguments, and bring the ragged ones into their shape."""
    first = next(iter(given))
    shaped = given if cu_seqlens is None else as_packed(given, cu_seqlens)
    if ends is not None:
        padded = next((rows for rows in shaped.values() if isinstance(rows, Tensor)), shaped[first])
        given["mask"] = shaped["mask"] = _prefixes(ends, shape_of(padded)[-1] or 0, device)
    has_padded_mask = isinstance(shaped.get("mask"), Tensor)
    name, shape = common_shape(shaped, has_padded_mask)
    call = Call(name, shape, device, sample_mask, cu_seqlens)
    if ends is not None:
        call.samples.require(first, call.samples.vector("generation_lengths", ends) <= shape[1])

    ragged = {name: rows for name, rows in shaped.items() if isinstance(rows, Ragged)}
    for each, rows in given.items():
        if isinstance(rows, Tensor):
            rows = move(rows, device)
            call.tokens[each] = rows if rows.ndim == 2 else torch.atleast_2d(rows)
        elif each not in ragged:
            call.tokens[each] = call.samples.join(each, rows)
        elif rows.is_rectangular and rows.shape == shape:
            call.tokens[each] = move(rows.stacked(), device)
    if uneven := {each: rows for each, rows in ragged.items() if each not in call.tokens}:
        if has_padded_mask:
            slots = call.tokens["mask"].bool()
        else:
            slots = _right_padded(name, shaped, ragged, shape[1], call)
        call.tokens.update(
            {each: _place(each, x, slots, call.samples) for each, x in uneven.items()}
        )
        call.tokens.setdefault("mask", slots)
    return call


def _right_padded(
    first: str,
    given: Mapping[str, Rows],
    ragged: Mapping[str, Ragged],
    width: int,
    call: Call,
) -> Tensor:
    """Mark the slots that hold tokens, where only the ragged arguments tell the rows' lengths."""
    require_same_lengths(ragged, call)
    samples = call.samples
    lengths, _ = shared_lengths(ragged.values())
    name = next(iter(ragged))
    if all(rows.missing is not None for rows in ragged.values()):
        unknown = torch.stack([r.missing for r in ragged.values() if r.missing is not None]).all(0)
        if unknown.any() and (lengths[~unknown] != width).any():
            raise ValueError(
                f"`{name}[{int(unknown.nonzero()[0])}]` is None, and `{first}` is padded, so "
                "nothing tells how many tokens that row has. Pass `mask`."
            )
        lengths = lengths.masked_fill(unknown, width)
        if lengths.max() != width:
            raise mismatch(given, first, name)
    elif any(rows.longest is None for rows in ragged.values()):
        samples.refuse_if(next(iter(given)), move(lengths, samples.device).amax() != width)
    return _prefixes(lengths, width, samples.device)


def _prefixes(lengths: Tensor, width: int, device: torch.device) -> Tensor:
    return torch.arange(width, device=device) < move(lengths, device)[..., None]


def _place(name: str, rows: Ragged, mask: Tensor, samples: Samples) -> Tensor:
    """Lay ragged rows out under a padded mask.

    A row with one value per selected token fills those slots, wherever they are. Any other row
    starts at the first slot, and must then cover every selected one.
    """
    lengths = move(rows.lengths, mask.device)
    if rows.longest is None:
        samples.refuse_if(name, (lengths > mask.shape[1]).any())
    covered = _prefixes(lengths, mask.shape[1], mask.device)
    fills = mask.count_nonzero(1) == lengths
    samples.require(name, rows.or_missing(fills | (covered | ~mask).all(1)))
    return rows.scatter(mask.where(fills[:, None], covered))
