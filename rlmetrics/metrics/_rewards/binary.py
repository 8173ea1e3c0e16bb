"""Tells rewards that only say pass or fail from shaped ones, by their extremes and moments."""

from collections.abc import Sequence

from rlmetrics._state.layout import FieldTotals

# A binary reward is 1 for a pass, and always the same one of these for a failure.
FAILING_REWARDS = (0, -1)
BETWEEN_FAIL_AND_PASS = 0.5
_ROUNDING = 1e-11  # of a variance that was merged from millions of calls


def possible_failing_rewards(totals: FieldTotals, candidates: Sequence[int]) -> tuple[int, ...]:
    """Keep each candidate for which all rewards are either it or 1. Shaped rewards leave none.

    The variance of values from `low` to 1 is at most `(1 - mean) * (mean - low)`, and reaches that
    only if no value lies in between (Bhatia and Davis, 2000).
    """
    count, mean, squared_deviation = totals["reward"].tolist()
    if not count:
        return tuple(candidates)
    return tuple(
        low
        for low in candidates
        if {totals["smallest"], totals["largest"]} <= {low, 1}
        and (1 - mean) * (mean - low) - squared_deviation / count <= _ROUNDING
    )
