"""What one call knows of each token, and the reading of the few that are kept as evidence."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from rlmetrics._arrays import (
    AnyArray,
    as_array,
    as_tensor,
    at_least,
    bits_of,
    cast,
    fill,
    fits_numpy,
    joined,
    stacked,
)
from rlmetrics._tensors import working_dtype
from rlmetrics.functional._gaps import LOGPROB_CEILING, LOGPROB_FLOOR


class ReadTokens(NamedTuple):
    """One entry per token. The last three are `None` if the call did not have them."""

    trainer: AnyArray  # 0 for a token that is left out, as is the sampler's
    sampler: AnyArray
    is_left_out: AnyArray  # padding, or an invalid log-prob
    trainer_bits: AnyArray  # of minus the log-prob as float16, without the sign
    sampler_bits: AnyArray
    gap_bits: AnyArray  # of the float16 as a signed number, and infinite for a token left out
    entropy_bits: AnyArray
    token_ids: AnyArray
    turns: AnyArray


class TokenFacts(NamedTuple):
    """`[rows, length]` tensors, of which all but the first three may be `None`.

    A slot is a token's place in the flattened tensors.
    """

    trainer: Tensor
    sampler: Tensor
    mask: Tensor
    entropy: Tensor | None
    token_ids: Tensor | None
    turns: Tensor | None

    def gap_sizes(self, slots: AnyArray) -> AnyArray:
        """Each token's `abs(d)` in float32, and -1 if it is left out."""
        (trainer, sampler), is_left_out = self._logprobs(slots)
        return fill(cast(abs(trainer - sampler), "float32"), is_left_out, -1)

    def read(self, *slots: AnyArray) -> list[ReadTokens]:
        """Read several flat lists of slots, with as few operator calls as one would take."""
        at = joined(list(slots))
        sides, is_left_out = self._logprobs(at)
        sides = fill(sides, is_left_out, 0)
        gap = fill(sides[0] - sides[1], is_left_out, math.inf)
        sizes = [-sides]
        if self.entropy is not None:
            sizes.append(cast(_take(self.entropy, at), self._dtype)[None])
        # Rounding may leave a log-prob a little above 0, or an entropy below.
        halves = bits_of(at_least(joined(sizes), 0), "float16") & 0x7FFF
        ids = turns = None
        if self.token_ids is not None:
            ids = _take(self.token_ids, at)
            if self.token_ids.is_floating_point():
                ids = fill(ids, ids != ids, -1)
            ids = cast(ids, "int64")
        if self.turns is not None:
            turns = cast(_take(self.turns, at), "int64")
        entropy = None if self.entropy is None else halves[2]
        found = *sides, is_left_out, *halves[:2], bits_of(gap, "float16"), entropy, ids, turns
        ends = list(itertools.accumulate(map(len, slots), initial=0))
        return [
            ReadTokens(*(x if x is None else x[start:end] for x in found))
            for start, end in itertools.pairwise(ends)
        ]

    @property
    def _dtype(self) -> str:
        return str(working_dtype(self.trainer, self.sampler)).removeprefix("torch.")

    def _logprobs(self, slots: AnyArray) -> tuple[AnyArray, AnyArray]:
        dtype = self._dtype
        sides = stacked([cast(_take(x, slots), dtype) for x in (self.trainer, self.sampler)])
        is_logprob = (sides > LOGPROB_FLOOR) & (sides <= LOGPROB_CEILING)
        return sides, ~(is_logprob[0] & is_logprob[1] & _take(self.mask, slots))


def _take(values: Tensor, slots: AnyArray) -> AnyArray:
    if values.itemsize == 1 and values.is_floating_point():  # indexing has no kernel for these
        return as_array(values.view(torch.uint8).take(as_tensor(slots)).view(values.dtype))
    if fits_numpy(values) and values.is_contiguous():
        return as_array(values).take(slots)
    return as_array(values.take(as_tensor(slots)))  # NumPy would first copy all the values
