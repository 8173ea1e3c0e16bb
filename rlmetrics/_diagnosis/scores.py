"""Small statistics that several causes use."""

import math

import numpy as np

from rlmetrics._state.fields import Array


def quantile(values: Array, share: float) -> float:
    """As `np.quantile`, which takes several times longer to start than this takes to end."""
    place = share * (len(values) - 1)
    low = int(place)
    below, *above = np.sort(values)[low : low + 2].tolist()
    return float(below + (above[0] - below) * (place - low) if place > low else below)


def squared_deviation(values: Array) -> float:
    """The variance times the count."""
    centred = values - values.sum() / len(values)
    return float(centred @ centred)


def rank_sigmas(values: Array, chosen: Array) -> float:
    """The Mann-Whitney statistic of the chosen values against the others, as a z-score."""
    _, index, ties = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (ties.cumsum() - (ties + 1) / 2)[index] - (len(values) - 1) / 2
    spread = math.sqrt(chosen.sum() * (~chosen).sum() * (len(values) + 1) / 12)
    return float(ranks[chosen].sum()) / spread


def shortfall(ratios: Array) -> tuple[float, float]:
    """How far the ratios' mean lies below 1, and its z-score."""
    cut = 1 - float(ratios.sum() / len(ratios))
    spread = math.sqrt(squared_deviation(ratios) / len(ratios))
    return cut, cut * math.sqrt(len(ratios)) / max(spread, 1e-9)
