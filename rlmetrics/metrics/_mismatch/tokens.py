"""The tokens of one call, and the two ways to read them: all in tiles, or a few by their slots.

A tile lies within one row, so sums per row follow from sums per tile. Its fixed width keeps
float32 sums short and spares the compiler a changing shape. Only one block of tiles is copied at
a time. A slot is a token's place in the flattened tensors.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rlmetrics._tensors import block_size, blocks, joined, padded, working_dtype
from rlmetrics.functional._gaps import LOGPROB_CEILING, LOGPROB_FLOOR

_WIDTH = 256
_COMPILED_BLOCK = 1 << 20  # fused loops need no cache for temporaries
_TOO_FEW_TO_SKIP = 32


class PickedTokens(NamedTuple):
    """A few tokens that were read by their slots. The last three are `None` if not given."""

    trainer: Tensor  # 0 for a token that is left out, as is the sampler's
    sampler: Tensor
    is_left_out: Tensor  # padding, or an invalid log-prob
    trainer_bits: Tensor  # of minus the log-prob as float16, without the sign
    sampler_bits: Tensor
    gap_bits: Tensor  # of the float16 as a signed number, and infinite for a token left out
    entropy_bits: Tensor | None
    token_ids: Tensor | None
    turns: Tensor | None


class TokenFacts(NamedTuple):
    """What one call knows of each token, as `[rows, length]` tensors."""

    trainer: Tensor
    sampler: Tensor
    mask: Tensor
    entropy: Tensor | None
    token_ids: Tensor | None
    turns: Tensor | None

    def gap_sizes(self, slots: Tensor) -> Tensor:
        """Each of these tokens' `abs(d)` in float32, and -1 if it is left out."""
        sides, is_left_out = self._logprobs(slots)
        return (sides[0] - sides[1]).abs_().float().masked_fill_(is_left_out, -1)

    def pick(self, *slots: Tensor) -> list[PickedTokens]:
        """Read several flat lists of slots, with as few operator calls as one would take."""
        at = torch.cat(slots)
        sides, is_left_out = self._logprobs(at)
        trainer, sampler = sides.masked_fill_(is_left_out, 0)
        gap = (trainer - sampler).masked_fill_(is_left_out, math.inf)
        sizes = [-sides]
        if self.entropy is not None:
            sizes.append(_take(self.entropy, at).to(sides.dtype)[None])
        # Rounding may leave a log-prob a little above 0, or an entropy below.
        bits = _half_bits(joined(sizes).clamp_(min=0)) & 0x7FFF
        ids = None
        if self.token_ids is not None:
            ids = _take(self.token_ids, at)
            ids = (ids.double().nan_to_num_(-1) if ids.is_floating_point() else ids).long()
        picked = PickedTokens(
            trainer,
            sampler,
            is_left_out,
            trainer_bits=bits[0],
            sampler_bits=bits[1],
            gap_bits=_half_bits(gap),
            entropy_bits=None if self.entropy is None else bits[2],
            token_ids=ids,
            turns=None if self.turns is None else _take(self.turns, at).long(),
        )
        counts = [len(each) for each in slots]
        columns = ([None] * len(slots) if x is None else x.split_with_sizes(counts) for x in picked)
        return [PickedTokens._make(each) for each in zip(*columns, strict=True)]

    def _logprobs(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Both sides' log-probs, stacked, and which of the tokens are left out."""
        dtype = working_dtype(self.trainer, self.sampler)
        sides = torch.stack([_take(x, slots).to(dtype) for x in (self.trainer, self.sampler)])
        is_logprob = (sides > LOGPROB_FLOOR) & (sides <= LOGPROB_CEILING)
        return sides, ~(is_logprob[0] & is_logprob[1] & self.mask.take(slots))


def _take(values: Tensor, slots: Tensor) -> Tensor:
    if values.itemsize == 1:  # indexing has no kernel for the floats of one byte
        return values.view(torch.uint8).take(slots).view(values.dtype)
    return values.take(slots)


def _half_bits(values: Tensor) -> Tensor:
    """The bits of the values as float16, in signed int64."""
    return values.half().view(torch.int16).long()


class TileBlock(NamedTuple):
    """The tiles that are worked on at once."""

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
        length = values.shape[1]
        return padded(values, length + -length % self.width, 0).reshape(-1, self.width)


class Tiles:
    """The tiles of a mask, numbered row by row."""

    def __init__(self, mask: Tensor, *, compiled: bool) -> None:
        self.rows, self.length = mask.shape
        self.width = _WIDTH if compiled else min(_WIDTH, self.length)
        self.per_row = -(-self.length // self.width)
        size = _COMPILED_BLOCK if compiled else block_size(mask.device)
        self.blocks = list(self._blocks(mask.view(torch.uint8), size))

    def lay_out(self, per_block: list[Tensor]) -> Tensor:
        """Join the blocks' `[..., tiles]` results, with zeros for the tiles that were skipped."""
        pieces = []
        for block, found in zip(self.blocks, per_block, strict=True):
            if block.used is not None:
                zeros = found.new_zeros(*found.shape[:-1], block.size)
                found = zeros.scatter_(-1, block.used.expand_as(found), found)
            pieces.append(found)
        return joined(pieces, -1)

    def _blocks(self, mask: Tensor, size: int) -> Iterator[TileBlock]:
        for at in blocks((self.rows, self.per_row * self.width), size):
            rows, length = mask[at].shape
            block = TileBlock(at, self.width, rows * -(-length // self.width))
            # On a CPU, looking costs no wait, so tiles that hold only padding are skipped.
            if mask.is_cpu and block.size > _TOO_FEW_TO_SKIP:
                is_used = block.cut(mask).amax(1)
                is_used[0] = 1  # so that no block is empty
                if len(used := is_used.nonzero()[:, 0]) < 0.95 * block.size:
                    block = block._replace(used=used)
            yield block
