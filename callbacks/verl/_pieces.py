"""Cuts a step's rows into pieces of similar lengths, so that little padding is copied or read."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Rows: TypeAlias = Tensor | list[Tensor]
"""Padded on the right, or one tensor for each row."""

PIECE_SLOTS = 1 << 19
_WIDTH_STEP = 256  # the library pads a row to a multiple of this


class Piece(NamedTuple):
    rows: list[int] | None  # `None` for the whole batch
    width: int

    def cut(self, values: Rows) -> Tensor:
        if isinstance(values, Tensor):
            if self.rows is None:
                return values
            rows = torch.tensor(self.rows, device=values.device)
            return values[:, : self.width].index_select(0, rows)
        padded = pad_sequence(self.choose(values), batch_first=True)
        missing = 0 if self.rows is None else self.width - padded.shape[1]
        return torch.nn.functional.pad(padded, (0, missing)) if missing else padded

    def choose(self, per_row: Any) -> Any:
        """Take this piece's entries of a column. `None` and one number stand for every row."""
        if self.rows is None or not _is_column(per_row):
            return per_row
        column = per_row.tolist() if hasattr(per_row, "tolist") else list(per_row)
        return [column[row] for row in self.rows]


def pieces(is_used: Tensor, *, whole: bool) -> Iterator[Piece]:
    """`is_used` marks the slots that some metric reads."""
    count, width = is_used.shape
    if whole or count * width <= PIECE_SLOTS:
        yield Piece(None, width)
        return
    ends = [len(row.tobytes().rstrip(b"\0")) for row in is_used.cpu().numpy()]
    order = sorted(range(count), key=lambda row: -ends[row])
    while order:
        needed = min(width, max(1, -(-ends[order[0]] // _WIDTH_STEP)) * _WIDTH_STEP)
        height = max(1, PIECE_SLOTS // needed)
        yield Piece(order[:height], needed)
        del order[:height]


def is_per_row(values: Any, rows: int) -> bool:
    """Whether `Piece.choose` can share out these numbers."""
    if not _is_column(values):
        return True
    return len(values) == rows and not any(map(_is_column, values))


def width_of(values: Rows) -> int:
    return values.shape[1] if isinstance(values, Tensor) else max(map(len, values))


def as_mask(values: Rows) -> Tensor:
    if isinstance(values, Tensor):
        return values.bool()
    return pad_sequence([row.bool() for row in values], batch_first=True)


def sum_per_row(values: Rows) -> Tensor:
    return values.sum(1) if isinstance(values, Tensor) else torch.stack([x.sum() for x in values])


def count_per_row(mask: Tensor) -> Tensor:
    """torch would first copy the whole mask as int64."""
    return torch.from_numpy(np.count_nonzero(mask.cpu().numpy(), axis=1)).to(mask.device)


def _is_column(values: Any) -> bool:
    return hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
