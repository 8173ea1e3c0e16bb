"""Cuts `[rows, length]` tokens into blocks of equal tiles, the unit of work of the mismatch.

A tile lies within one row, so sums per row follow from sums per tile. Its fixed width keeps
float32 sums short and spares the compiler a changing shape. Only one block is copied at a time.
On a CPU, where looking at the mask costs no wait, tiles that hold only padding are skipped.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlmetrics._arrays import AnyArray, joined
from rlmetrics._tensors import block_size, blocks

WIDTH = 256
_COMPILED_BLOCK = 1 << 20  # fused loops need no cache for temporaries
_TOO_FEW_TO_SKIP = 32


class TileBlock(NamedTuple):
    at: tuple[slice, slice]
    width: int
    size: int  # in tiles
    used: Tensor | None = None  # the tiles that are not skipped, if any is

    def take(self, values: Tensor) -> Tensor:
        """Return the tiles that are not skipped."""
        tiles = self.cut(values)
        return tiles if self.used is None else tiles.index_select(0, self.used)

    def cut(self, values: Tensor) -> Tensor:
        """Return all this block's `[tiles, width]`, with zeros after each row's end."""
        values = values[self.at]
        if padding := -values.shape[1] % self.width:
            values = torch.nn.functional.pad(values, (0, padding))
        return values.reshape(-1, self.width)


class Tiles:
    """The tiles of a mask, numbered row by row."""

    def __init__(self, mask: Tensor, *, compiled: bool) -> None:
        self.rows, self.length = mask.shape
        self.width = WIDTH if compiled else min(WIDTH, self.length)
        self.per_row = -(-self.length // self.width)
        size = _COMPILED_BLOCK if compiled else block_size(mask.device)
        self.blocks = list(self._blocks(mask.view(torch.uint8), size))

    def lay_out(self, per_block: list[AnyArray]) -> AnyArray:
        """Join the blocks' `[..., tiles]` results, with zeros for the tiles that were skipped."""
        pieces = []
        for block, found in zip(self.blocks, per_block, strict=True):
            pieces.append(found)
            if block.used is not None:
                pieces[-1] = np.zeros((*found.shape[:-1], block.size), found.dtype)
                pieces[-1][..., block.used.numpy()] = found
        return joined(pieces, -1)

    def _blocks(self, mask: Tensor, size: int) -> Iterator[TileBlock]:
        for at in blocks((self.rows, self.per_row * self.width), size):
            rows, length = mask[at].shape
            block = TileBlock(at, self.width, rows * -(-length // self.width))
            if mask.is_cpu and block.size > _TOO_FEW_TO_SKIP:
                is_used = block.take(mask).amax(1).numpy()
                is_used[0] = 1  # so that no block is empty
                if len(used := is_used.nonzero()[0]) < 0.95 * block.size:
                    block = block._replace(used=torch.from_numpy(used))
            yield block
