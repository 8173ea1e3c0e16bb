"""Runs the causes' tests in order: which causes hold, and in which part of the tokens."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rlmetrics._diagnosis.cause import Observation
from rlmetrics._diagnosis.causes import (
    greedy,
    hidden_sampling,
    misaligned,
    penalty,
    sampling_filter,
    some_samples,
    split_causes,
    temperature,
)
from rlmetrics._diagnosis.scores import quantile
from rlmetrics._diagnosis.splits import Split, best_split
from rlmetrics._diagnosis.temperature_fit import Fit, fit, fit_upper_edge
from rlmetrics._diagnosis.tokens import Tokens
from rlmetrics._state.fields import Array

# These give a part's gap a better name than that of the split.
_NAMES_A_PART = ("shifted", "temperature", "sampling_filter", "penalty", "greedy")
# A fault in all tokens can be this many times stronger in some, as a filter is in flat text.
MAX_UNEVENNESS = 6.0
_SPLITS = (split_causes.candidates, some_samples.candidates)


def find_faults(tokens: Tokens, *, is_part: bool = False) -> list[Observation]:
    """Find the faults that these tokens show.

    A part of the samples is searched once more, since two workers may have a fault each.
    """
    everywhere, fitted = _faults_in(tokens)
    causes = {each.cause for each in everywhere}
    found = [best_split(tokens, gaps, _SPLITS) for gaps in _gaps_to_split(tokens, fitted, causes)]
    splits = [split for split in found if split]
    if any(each.cause == "penalty" and not _mimics_penalty(each) for each in everywhere):
        # Repeats, and so the penalty, pile up along a sample.
        splits = [s for s in splits if s.observation.cause not in ("position", "later_turns")]
    if fitted and not fitted.has_entropy:  # what the fit leaves then follows each sample's entropy
        splits = [s for s in splits if s.is_of_raw_gaps or s.observation.cause != "some_samples"]
    if is_part:
        splits = [s for s in splits if s.observation.cause == "some_samples"]
    if not splits:
        is_renormalised = causes & {"penalty", "sampling_filter"} and "temperature" not in causes
        is_lowered = is_renormalised and tokens.gap.mean() < 0
        rising = some_samples.against_renormalising(tokens) if is_lowered else None
        tails = None if everywhere or is_part else misaligned.shifted_tails(tokens)
        return [each for each in (rising, tails, *everywhere) if each]
    split = max(splits, key=lambda split: split.score)
    if not split.is_of_raw_gaps:
        text = f"Apart from what a temperature would explain, {_as_clause(split.observation)}"
        split = split._replace(observation=replace(split.observation, text=text))
    faults = _on_each_side(tokens, split, everywhere)
    if (
        is_part
        or split.observation.cause != "some_samples"
        or not any(s.is_partial for s in faults)
    ):
        return faults
    return _with_second_part(tokens, split, faults)


def _mimics_penalty(found: Observation) -> bool:
    """A sampler that has lost its context no longer sees that it repeats itself."""
    return found.evidence.get("repeated_token_gap", 0) < 0


def _with_second_part(tokens: Tokens, split: Split, faults: list[Observation]) -> list[Observation]:
    """Add the fault of a second set of samples.

    Two sets of samples may have a fault each, on both sides of the split or on the worse.
    """
    first, *others = faults
    if first.cause != "some_samples":
        inner = find_faults(tokens[~split.is_worse], is_part=True)
        if not inner or not inner[0].is_partial or inner[0].cause in ("some_samples", first.cause):
            return faults
        # Its share and text are of the other samples.
        share = inner[0].samples_share * (1 - first.samples_share)
        second = replace(
            inner[0], text=f"Of the others, {_as_clause(inner[0])}", samples_share=share
        )
        return [first, second, *(each for each in others if each.cause != second.cause)]
    worse = tokens[split.is_worse]
    if others or (is_worst := some_samples.worse_half(worse)) is None:
        return faults
    named = []
    for is_in_half in (is_worst, ~is_worst):
        half = worse[is_in_half]
        subject = f"In samples with {len(half) / len(tokens):.0%} of the tokens, "
        share = first.samples_share * worse.share_of(is_in_half)
        named += [
            replace(each, text=subject + _as_clause(each), is_partial=True, samples_share=share)
            for each in _faults_in(half)[0][:1]
            if each.cause in _NAMES_A_PART
        ]
    return named if len({each.cause for each in named}) == 2 else faults


def _as_clause(each: Observation) -> str:
    """An observation's text, as the second half of a sentence."""
    return each.text[0].lower() + each.text[1:]


def _gaps_to_split(tokens: Tokens, fitted: Fit | None, causes: set[str]) -> Iterator[Array]:
    """The informative tokens' gaps, and what is left of them without a fault that hides a split."""
    some = tokens.informative
    yield some.gap
    # Noise tilts the fit one way, and so can cancel a temperature that tilts it the other.
    if fitted is None or not (_is_tilted(fitted) or quantile(abs(some.gap), 0.5) > 0.2):
        return
    # The fit's own error does not shrink with `1 - p`, as an error in the logits does.
    weights = (some.uncertainty / 0.6).clip(max=1)
    if causes & {"temperature", "penalty"}:
        yield fitted.residuals * weights
    # A broken context pulls the fit, so also fit where each such fault would not reach.
    facts = some.facts
    early = facts.position <= np.quantile(facts.position, 0.25)
    for spared in (facts.is_padded == 0, facts.follows_in_pack == 0, facts.turn == 0, early):
        if not spared.all() and (part := fit(tokens, spared)) and _is_tilted(part):
            yield part.residuals * weights


def _is_tilted(fitted: Fit) -> bool:
    return abs(fitted.log_temperature) > 0.04 and fitted.temperature_sigmas > 3


def _faults_in(tokens: Tokens) -> tuple[list[Observation], Fit | None]:
    """The faults of all these tokens, and the temperature's fit.

    Faults that break everything come before the subtle ones.
    """
    if shifted := misaligned.shifted(tokens.sums):
        return [shifted], None
    fitted = fit(tokens)
    if certain := greedy.detect(tokens):
        return [certain], fitted
    if len(tokens) and tokens.has_few_contexts:
        return [], None
    is_explained = fitted and fitted.explained > 0.8 and abs(fitted.log_temperature) < 1.5
    unrelated = not is_explained and misaligned.unrelated(tokens.sums, is_lagged=tokens.is_lagged)
    return ([unrelated], None) if unrelated else (_sampling_settings(tokens, fitted), fitted)


def _sampling_settings(tokens: Tokens, fitted: Fit | None) -> list[Observation]:
    """Name every setting that reshapes one side's distribution, or the draws from both."""
    penalised = fitted and penalty.detect(tokens, fitted)
    if penalised:  # a penalty moves the other tokens far less
        tokens = tokens[~tokens.is_repeat]
        fitted = fit_upper_edge(tokens)
    scaled = temperature.detect(tokens, fitted, beside_penalty=bool(penalised))
    cut = sampling_filter.detect(tokens, temperature=scaled, beside_penalty=bool(penalised))
    hidden = None
    if not cut and not penalised:
        hidden = hidden_sampling.detect(tokens, beside_temperature=bool(scaled))
    return [each for each in (scaled, penalised, cut, hidden) if each]


def _on_each_side(tokens: Tokens, split: Split, everywhere: list[Observation]) -> list[Observation]:
    """Run the tests on both sides of a split. A fault of the worse side alone names the split."""
    in_better, _ = _faults_in(tokens[~split.is_worse])
    if not in_better and (cut := split.observation.where.get("position")):
        # Prompts differ in length, so in some samples the fault begins before the cut.
        in_better, _ = _faults_in(tokens[tokens.facts.position < 0.6 * int(cut)])
    in_worse, _ = _faults_in(tokens[split.is_worse])
    shared = {each.cause for each in in_better}
    on_both_sides = (shared & {each.cause for each in in_worse}) - {"hidden_sampling"}
    if split.is_of_raw_gaps and split.ratio < MAX_UNEVENNESS and on_both_sides:
        return everywhere or in_better
    # Hidden sampling needs more tokens than one side may have, but each under its own entropy.
    if "hidden_sampling" not in shared and split.observation.cause != "some_samples":
        in_better += [
            each for each in everywhere if each.evidence.get("excess_logprob_sigmas", 0) > 0
        ]
    # One side may have too few repeats. A broken context mimics a penalty in the trainer only.
    if "penalty" not in shared and split.observation.cause in ("padding", "packing"):
        in_better += [
            each for each in everywhere if each.evidence.get("repeated_token_gap", 0) > 0.5
        ]
    elsewhere = [replace(each, explains=each.explains / 2) for each in in_better]
    own = [each for each in in_worse if each.cause in _NAMES_A_PART and each.cause not in shared]
    if split.observation.cause in ("position", "later_turns"):
        own = [each for each in own if not _mimics_penalty(each)]
    # Attended padding or neighbours change the context, which can look like any of those.
    if not own or (split.observation.cause in ("padding", "packing") and own[0].cause != "shifted"):
        return [split.observation, *elsewhere]
    placed = [
        replace(
            each,
            text=f"{split.observation.text} There, {_as_clause(each)}",
            where=split.observation.where,
            is_partial=True,
            samples_share=split.observation.samples_share,
        )
        for each in own
    ]
    return [*placed, *elsewhere]
