"""Fits the gaps as a temperature would make them, so that other tests can look at what is left."""

import math
from typing import NamedTuple

import numpy as np

from rlmetrics._diagnosis.scores import quantile, squared_deviation
from rlmetrics._diagnosis.tokens import Tokens
from rlmetrics._state.fields import Array

MIN_TOKENS_TO_FIT = 32


class Fit(NamedTuple):
    log_temperature: float
    temperature_sigmas: float
    explained: float  # the share of the fitted gaps' variance
    has_entropy: bool
    residuals: Array  # of all informative tokens, also those that were not fitted


def fit(tokens: Tokens, among: Array | None = None) -> Fit | None:
    """Fit a temperature to the gaps.

    Scaling the logits by `b` gives `d = (1 - b) t + log Z`, and `log Z` follows the entropy.

    Without the entropy, it works in log-odds, where `log Z` nearly cancels. `among` chooses the
    informative tokens to fit.
    """
    some = tokens.informative
    among = np.ones(len(some), dtype=bool) if among is None else among
    if among.sum() < MIN_TOKENS_TO_FIT:
        return None
    entropy, ones = some.facts.entropy, np.ones(len(some))
    has_entropy = bool(np.isfinite(entropy).all())
    if has_entropy:
        target, columns = some.gap, [some.trainer, entropy, np.sqrt(entropy), ones]
    else:
        odds = _log_odds(some.trainer)
        target, columns = odds - _log_odds(some.sampler), [odds, ones]
    design = np.stack(columns, axis=1)
    slopes, errors, kept = _robust_least_squares(design.compress(among, 0), target[among])
    residuals = target - design @ slopes
    unexplained, spread = (squared_deviation(x[among][kept]) for x in (residuals, target))
    return Fit(
        log_temperature=-math.log(max(1 - slopes[0], 1e-3)),
        temperature_sigmas=abs(slopes[0]) / errors[0],
        explained=1 - unexplained / max(spread, 1e-30),
        has_entropy=has_entropy,
        residuals=residuals if has_entropy else residuals * some.uncertainty,
    )


def fit_upper_edge(tokens: Tokens) -> Fit | None:
    """Fit a temperature to the highest gaps.

    Renormalising only ever lowers a gap, so the highest gaps show the temperature alone.
    """
    fitted = fit(tokens)
    for _ in range(4):
        if fitted is None:
            break
        fitted = fit(tokens, fitted.residuals >= quantile(fitted.residuals, 0.6)) or fitted
    return fitted


def _log_odds(logprobs: Array) -> Array:
    odds: Array = logprobs - np.log(-np.expm1(np.minimum(logprobs, -1e-4)))
    return odds


def _pseudo_inverse(symmetric: Array) -> Array:
    """As `np.linalg.pinv`, in a third of its time."""
    values, vectors = np.linalg.eigh(symmetric)
    values[abs(values) <= 1e-15 * values[-1]] = math.inf
    inverse: Array = vectors / values @ vectors.T
    return inverse


def _robust_least_squares(design: Array, target: Array) -> tuple[Array, Array, Array]:
    """Refit without what lies far off. Return the slopes, their errors, and what stayed."""
    distances = abs(target - quantile(target, 0.5))
    kept = distances <= 12 * quantile(distances, 0.75)
    for _ in range(3):
        fitted, rows = kept, design.compress(kept, 0)
        inverse = _pseudo_inverse(rows.T @ rows)
        slopes = inverse @ (rows.T @ target[fitted])
        misses = abs(target - design @ slopes)
        kept = misses <= 6 * quantile(misses, 0.75)
        if (kept == fitted).all():
            break
    # The errors allow for noise whose size differs from token to token.
    influence = rows @ inverse * misses[fitted, None]
    return slopes, np.sqrt((influence.T @ influence).diagonal()) + 1e-12, kept
