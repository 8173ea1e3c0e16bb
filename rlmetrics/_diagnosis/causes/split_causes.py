"""The causes that break the context of some tokens, and are told by which tokens those are."""

import math
from collections.abc import Iterator

from rlmetrics._diagnosis.cause import Cause
from rlmetrics._diagnosis.splits import Candidate, best_cut
from rlmetrics._diagnosis.tokens import Tokens
from rlmetrics._state.fields import Array

PADDING = Cause(
    "padding",
    needs={"prompt_mask": "to check the padding"},
    headline="Padding changes what the model predicts",
    advice="Check that both sides get the attention mask, and position ids that skip the padding.",
    rule="Rows with a padded prompt disagree far more than the others.",
    origin="A missing attention mask, or position ids that count the padding.",
)
PACKING = Cause(
    "packing",
    needs={"cu_seqlens": "to check the packing"},
    headline="Packed samples can see each other",
    advice="Keep attention within each packed sample: pass `cu_seqlens` or a block-diagonal mask "
    "to the model, and restart the position ids at each sample.",
    rule="Samples that follow another in their pack disagree far more than a pack's first.",
    origin="Attention across the samples of a pack.",
)
LATER_TURNS = Cause(
    "later_turns",
    headline="Sampler and trainer see different text after the first turn",
    advice="Train on the very token ids that the sampler saw. Look for history that was tokenised "
    "again, tool headers that the template renders differently, and reasoning that it drops.",
    rule="The gap jumps at a turn, which the finding gives as `turn`.",
    origin="The history was tokenised again, or the chat template renders it differently.",
)
POSITION = Cause(
    "position",
    headline="Sampler and trainer part ways late in each sample",
    advice="Compare both sides' sliding window and RoPE scaling, and run llama-server with "
    "`--no-context-shift`. Also check that `mask` leaves out the padding.",
    rule="The gap jumps at a `position`, or is large at the same few `positions` of every "
    "sample. Both count a sample's compared tokens from 0, and so skip a tool's output.",
    origin="For a jump: a sliding window, RoPE scaling or a context shift. For a few "
    "positions: the edges of shards under context parallelism, chunked scoring, or "
    "speculative decoding.",
)

MIN_RATIO = 2.3  # the positions of healthy rollouts differ by a factor of 1.2, and rows by 2.2
MIN_TURN_RATIO = 1.8  # a changed token or two fade within a turn
MIN_GAP = 0.1  # relative; a broken context moves the logits by more


def candidates(tokens: Tokens, sizes: Array) -> Iterator[Candidate]:
    facts = tokens.facts
    if (facts.is_padded >= 0).all():
        text = "Rows with a padded prompt disagree {} as much as unpadded rows."
        yield Candidate(PADDING, text, facts.is_padded > 0, MIN_RATIO, MIN_GAP)
    if (facts.follows_in_pack >= 0).all():
        text = "Samples that follow another in their pack disagree {} as much as a pack's first."
        yield Candidate(PACKING, text, facts.follows_in_pack > 0, MIN_RATIO, MIN_GAP)
    for turn in range(1, int(facts.turn.max()) + 1):
        text = f"From turn {turn} on, tokens disagree {{}} as much as before."
        is_later = facts.turn >= turn
        yield Candidate(LATER_TURNS, text, is_later, MIN_TURN_RATIO, MIN_GAP, {"turn": turn})
    if cut := best_cut(facts.position[tokens.is_informative], sizes):
        text = f"From generated token {cut} on, tokens disagree {{}} as much as before."
        # Turns begin at about the same position, and are the likelier cause of the two.
        cost = math.log(1 + facts.position.max())
        if facts.turn.any():
            cost += 0.1 * len(sizes)
        is_later = facts.position >= cut
        yield Candidate(POSITION, text, is_later, MIN_RATIO, MIN_GAP, {"position": cut}, cost)
