"""Puts the rules together: which causes hold, and in which part of the tokens."""

from dataclasses import replace

from rlmetrics._diagnosis import scoring_faults
from rlmetrics._diagnosis.causes import Seen
from rlmetrics._diagnosis.sampling_fits import Fit, fit, sampling_settings
from rlmetrics._diagnosis.splits import Split, best_split
from rlmetrics._diagnosis.tokens import Tokens

# These give a part's gap a better name than that of the split.
_NAMES_A_PART = ("shifted", "temperature", "sampling_filter", "penalty", "greedy")
# A fault in all tokens can be this many times stronger in some, as a filter is in flat text.
_UNEVENNESS = 6.0


def find_faults(tokens: Tokens) -> list[Seen]:
    everywhere, fitted = _faults_in(tokens)
    split = best_split(tokens)
    if (
        split is None
        and fitted
        and any(seen.cause in ("temperature", "penalty") for seen in everywhere)
    ):
        split = best_split(tokens, fitted.residuals)
    has_penalty = any(seen.cause == "penalty" for seen in everywhere)
    if split and has_penalty and split.seen.cause in ("position", "later_turns"):
        split = None  # repeats, and so the penalty, pile up along a sample
    return everywhere if split is None else _on_each_side(tokens, split, everywhere)


def _faults_in(tokens: Tokens) -> tuple[list[Seen], Fit | None]:
    """Faults that break everything come before the subtle ones."""
    if seen := scoring_faults.shifted(tokens.sums):
        return [seen], None
    fitted = fit(tokens)
    settings = sampling_settings(tokens, fitted)
    is_explained = any(seen.cause == "greedy" for seen in settings) or (
        fitted is not None and fitted.explained > 0.8 and abs(fitted.log_temperature) < 1.5
    )
    if not is_explained and (
        seen := scoring_faults.unrelated(tokens.sums, is_lagged=tokens.is_lagged)
    ):
        return [seen], None
    return settings, fitted


def _on_each_side(tokens: Tokens, split: Split, everywhere: list[Seen]) -> list[Seen]:
    in_better, _ = _faults_in(tokens[~split.is_worse])
    in_worse, _ = _faults_in(tokens[split.is_worse])
    shared = {seen.cause for seen in in_better}
    if split.ratio < _UNEVENNESS and shared & {seen.cause for seen in in_worse} - {
        "hidden_sampling"
    }:
        return everywhere or in_better
    # Hidden sampling needs more tokens than one side may have, but each under its own entropy.
    if "hidden_sampling" not in shared and split.seen.cause != "some_samples":
        in_better += [
            seen for seen in everywhere if seen.evidence.get("excess_logprob_sigmas", 0) > 0
        ]
    own = [seen for seen in in_worse if seen.cause in _NAMES_A_PART and seen.cause not in shared]
    # Attended padding or neighbours change the context, which can look like any of those.
    if not own or (split.seen.cause in ("padding", "packing") and own[0].cause != "shifted"):
        return [split.seen, *(replace(seen, explains=seen.explains / 2) for seen in in_better)]
    placed = [
        replace(
            seen,
            text=f"{split.seen.text} There, {seen.text[0].lower()}{seen.text[1:]}",
            where=split.seen.where,
            is_partial=True,
            samples_share=split.seen.samples_share,
        )
        for seen in own
    ]
    return [*placed, *(replace(seen, explains=seen.explains / 2) for seen in in_better)]
