"""Joins small calls of one kind into one call that means the same, without waiting for a device."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from rlmetrics._devices import move
from rlmetrics._inputs.call import Call
from rlmetrics._inputs.samples import JoinedCalls, is_count
from rlmetrics._inputs.slices import LabelColumn

MAX_ENTRIES = 1 << 16  # of each tensor of a small call
MAX_SAMPLES = 256


class Shape(NamedTuple):
    """A small call's kind, which calls must share to be joined, and its size.

    Attributes:
        width: The most entries per sample of any argument, to which joining may pad the others.
    """

    kind: Hashable
    entries: int
    width: int


def shape_if_small(call: Call) -> Shape | None:
    if call.unjoined or not 0 < call.count <= MAX_SAMPLES:
        return None
    kind: list[Hashable] = [call.device, call.is_pack, *call.options.items(), *call.faults]
    entries = largest = 0
    offsets = {} if call.offsets is None else {"offsets": call.offsets}
    for group in (call.tokens, call.columns, call.labels, call.by, offsets):
        kind += (len(group), *group)
        for value in group.values():
            if isinstance(value, list):
                entries += call.count
                kind.append(None)
                continue
            size, is_on_host = value.numel(), value.is_cpu
            if not 0 < size <= MAX_ENTRIES or not (is_on_host or value.device == call.device):
                return None
            kind += (value.dtype, is_on_host)
            entries += size
            if size > largest:
                largest = size
    return Shape(tuple(kind), entries, largest // call.count)


def own_tensors(call: Call) -> None:
    """Replace the call's tensors by copies, since the caller may overwrite the originals."""
    for tensors in (call.tokens, call.columns):
        for name, tensor in tensors.items():
            tensors[name] = tensor.clone()
    for columns in (call.labels, call.by):
        for axis, column in columns.items():
            columns[axis] = column if isinstance(column, list) else column.clone()
    if call.offsets is not None:
        call.offsets = call.offsets.clone()
    call.forget_samples()


def join(calls: Sequence[Call]) -> Call:
    """Rows are padded to one width. Packs are laid end to end, and a filler sample after each
    takes the slots that its offsets leave over.
    """
    first, device = calls[0], calls[0].device
    is_packed = first.offsets is not None
    counts = np.array([call.count for call in calls])
    sizes = counts + is_packed
    call_of = np.arange(len(calls)).repeat(sizes)
    row = np.arange(sizes.sum()) - (sizes.cumsum() - sizes)[call_of]

    joined = Call("the joined calls", (len(call_of),), device)
    origin = _on(device, np.stack([call_of, row, counts[call_of]]))
    joined.joined = JoinedCalls(len(calls), *origin)
    joined.is_pack, joined.options = first.is_pack, first.options
    joined.faults.update({n: torch.stack([call.faults[n] for call in calls]) for n in first.faults})

    def pieces(columns: list[LabelColumn]) -> list[LabelColumn]:
        """A pack's filler repeats its first entry."""
        return [x for column in columns for x in (column, column[:1])] if is_packed else columns

    for name in first.columns:
        joined.columns[name] = _stacked(pieces([call.columns[name] for call in calls]))
    joined.labels = {n: _chained(pieces([call.labels[n] for call in calls])) for n in first.labels}
    joined.by = {axis: _chained(pieces([call.by[axis] for call in calls])) for axis in first.by}
    for name in first.tokens:
        rows = [call.tokens[name] for call in calls]
        joined.tokens[name] = torch.cat(rows, dim=1) if is_packed else _stacked(rows)
    if not first.tokens:
        return joined
    widths = np.array([next(iter(call.tokens.values())).shape[1] for call in calls])
    if is_packed:
        _join_offsets(joined, calls, widths, call_of)
    elif "mask" not in joined.tokens and widths.min() < widths.max():
        slots = torch.arange(int(widths.max()), device=device)
        joined.tokens["mask"] = slots < _on(device, widths[call_of])[:, None]
    return joined


def _join_offsets(
    joined: Call,
    calls: Sequence[Call],
    widths: npt.NDArray[np.int64],
    call_of: npt.NDArray[np.int64],
) -> None:
    """Each call's offsets must start at 0, never fall, and stay within its row."""
    origin, given = joined.joined, [call.offsets for call in calls if call.offsets is not None]
    assert origin is not None
    bounds = move(torch.cat(given), joined.device).double()
    width, start = _on(joined.device, np.stack([widths, widths.cumsum() - widths])[:, call_of])
    fits = torch.where(origin.row == 0, bounds == 0, is_count(bounds - bounds.roll(1)))
    is_bad = origin.largest(~fits | (bounds > width)) > 0
    joined.faults["cu_seqlens"] = is_bad
    # A refused pack's samples are empty, so that they stay clear of its neighbours.
    offsets = start + bounds.masked_fill(is_bad[origin.call], 0).long()
    joined.slots = int(widths.sum())
    joined.offsets = torch.nn.functional.pad(offsets, (0, 1), value=joined.slots)


def _on(device: torch.device, values: npt.NDArray[np.int64]) -> Tensor:
    return move(torch.from_numpy(np.ascontiguousarray(values)), device)


def _chained(columns: Sequence[LabelColumn]) -> LabelColumn:
    if isinstance(columns[0], list):
        return list(itertools.chain.from_iterable(columns))
    return _stacked(columns)


def _stacked(columns: Sequence[LabelColumn]) -> Tensor:
    """Put tensors below each other, with zeros after rows that are narrower than others."""
    pieces = [piece for piece in columns if isinstance(piece, Tensor)]
    widths = {piece.shape[1:] for piece in pieces}
    if len(widths) == 1:
        return torch.cat(pieces)
    ends = list(itertools.accumulate(map(len, pieces)))
    stacked = pieces[0].new_zeros(ends[-1], *max(widths))
    for piece, end in zip(pieces, ends, strict=True):
        stacked[end - len(piece) : end, : piece.shape[1]] = piece
    return stacked
