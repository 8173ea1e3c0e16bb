"""The sample of raw tokens that the mismatch keeps for the diagnosis, as the host reads it."""

from typing import NamedTuple

from rlmetrics._state.fields import Array

TOKEN_HASHES = 0x7FF  # a token's id is known only modulo this


class SampledTokens(NamedTuple):
    """The columns of the sample of tokens. Flags are -1, and floats NaN, where not known."""

    sample: Array
    position: Array  # among its sample's selected tokens
    turn: Array
    is_padded: Array
    follows_in_pack: Array
    lag: Array
    sampler: Array
    gap: Array  # infinite for an invalid token
    entropy: Array
    token: Array
