"""The tokens were not drawn from the distribution whose log-probs the sampler reports."""

import math
from dataclasses import replace

import numpy as np

from rlmetrics._diagnosis.cause import PROCESSED_LOGPROBS, Cause, Observation
from rlmetrics._diagnosis.evidence import LARGEST_WEIGHING_GAP, Axes
from rlmetrics._diagnosis.gaps import ENOUGH_TOKENS
from rlmetrics._diagnosis.tokens import Tokens

HIDDEN_SAMPLING = Cause(
    "hidden_sampling",
    needs={"trainer_entropy": "to check for hidden sampling"},
    headline="The sampler uses a temperature or filter that its log-probs do not show",
    advice="Check whether the engine returns log-probs from before its temperature and filters, as "
    "vLLM, llama.cpp and CTranslate2 do by default, and SGLang does for filters. "
    "Sample with `temperature=1`, `top_p=1`, `top_k=0` and "
    f"`min_p=0`, or apply the same in the trainer and use {PROCESSED_LOGPROBS}. Also check that "
    "`trainer_entropy` is of the distribution that gave the trainer's log-probs.",
    rule="The sampled tokens are likelier or rarer than draws from the reported distribution "
    "would be. This can happen at a KL of 0.",
    origin="The engine reports log-probs from before its temperature and filters.",
)

# A shift is a share of the mean entropy. A temperature of 0.9, or a top-p of 0.95, gives more.
MIN_SHIFT_UP, MIN_SIGMAS_UP = 0.08, 5.0
MIN_SHIFT_DOWN, MIN_SIGMAS_DOWN = 0.16, 6.0  # noise and lag make tokens look a little rare
# The ratios under a temperature have a long tail, which a few thousand tokens do not reach.
STRICTNESS_BESIDE_TEMPERATURE = 2.0
# Copies of a sample count once, so where they are common, rare tokens are overrepresented.
MIN_DISTINCT_SHARE = 0.9

MIN_SLICE_ENTROPY = 64.0  # summed, in the slice and outside it
MIN_SLICE_SIGMAS = 5.5  # a little more than for all tokens, since there are many slices to try
MIN_SLICE_RATIO = 3.0  # over the other slices' shift, or the fault is not the slice's own


def detect(tokens: Tokens, *, beside_temperature: bool) -> Observation | None:
    """The excess is that of `draw_terms`, but over these tokens only."""
    some = tokens[np.isfinite(tokens.facts.entropy)]
    entropy = float(some.facts.entropy.sum())
    if len(some) < ENOUGH_TOKENS or not entropy:
        return None
    excess = (some.trainer + some.facts.entropy) * np.exp(some.gap.clip(max=LARGEST_WEIGHING_GAP))
    # A policy that is nearly certain may draw no rare token at all, so the spread has a floor.
    sigmas = float(excess.sum()) / math.sqrt(max(float((excess * excess).sum()), entropy))
    shift = float(excess.sum()) / entropy
    strictness = STRICTNESS_BESIDE_TEMPERATURE if beside_temperature else 1
    too_likely = sigmas >= MIN_SIGMAS_UP * strictness and shift >= MIN_SHIFT_UP * strictness
    too_rare = -sigmas >= MIN_SIGMAS_DOWN * strictness and -shift >= MIN_SHIFT_DOWN
    has_few_copies = some.is_distinct.mean() > MIN_DISTINCT_SHARE and entropy > len(some)
    if not (too_likely or (too_rare and has_few_copies)):
        return None
    found = _off_policy(sigmas, shift, "The tokens", {})
    alike = " Beside a temperature, a reported top-k or top-p looks the same."
    return replace(found, text=found.text + alike * beside_temperature)


def in_a_slice(axes: Axes) -> Observation | None:
    """Find a slice whose tokens are too likely or too rare, where the others' are not."""
    found = []
    for axis, sums in axes.items():
        excess = sum(each.excess for each in sums.values())
        entropy = sum(each.entropy for each in sums.values())
        for label, own in sums.items():
            if min(own.entropy, entropy - own.entropy) < MIN_SLICE_ENTROPY:
                continue
            sigmas = own.excess / math.sqrt(max(own.excess_squared, own.entropy))
            shift = own.excess / own.entropy
            others = (excess - own.excess) / (entropy - own.entropy)
            least = max(
                MIN_SHIFT_UP if shift > 0 else MIN_SHIFT_DOWN, MIN_SLICE_RATIO * abs(others)
            )
            if abs(sigmas) >= MIN_SLICE_SIGMAS and abs(shift) >= least:
                found.append((sigmas, shift, axis, label))
    if not found:
        return None
    sigmas, shift, axis, label = max(found, key=lambda each: abs(each[0]))
    return _off_policy(sigmas, shift, f"The tokens of {axis} {label!r}", {axis: label})


def _off_policy(
    sigmas: float, shift: float, subject: str, where: dict[str, str | int]
) -> Observation:
    return HIDDEN_SAMPLING.observed(
        f"{subject} are {'likelier' if shift > 0 else 'rarer'} than draws from the reported "
        f"distribution would be, by {abs(shift):.0%} of its entropy, so they are off-policy "
        "whatever the KL says.",
        {"excess_logprob_sigmas": sigmas},
        where=where,
        explains=0.0,
    )
