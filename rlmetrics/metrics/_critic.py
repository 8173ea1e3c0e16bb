"""How well a critic's values predict the returns."""

from dataclasses import dataclass
from typing import Any

from rlmetrics._inputs.call import Call
from rlmetrics._inputs.convert import By, Data
from rlmetrics._inputs.tokens import read_tokens
from rlmetrics._signatures import takes_arguments_of
from rlmetrics._state.fields import Moments
from rlmetrics._state.layout import FieldTotals
from rlmetrics._state.measurement import Measurement
from rlmetrics.metrics._keys import Key
from rlmetrics.metrics._limiter import CardinalityLimiter
from rlmetrics.metrics._spec import BuiltinSpec
from rlmetrics.metrics._standalone.metric import StandaloneMetric


def _explained_variance(totals: FieldTotals) -> float | None:
    returns = totals["returns"]
    # The mean of equal returns may be rounded, which leaves them a spread of that size.
    is_constant = returns.std <= 1e-13 * abs(returns.mean)
    return None if is_constant else 1 - totals["errors"].variance / returns.variance


@dataclass(frozen=True)
class CriticSpec(BuiltinSpec):
    name = "critic"
    fields = (Moments("values"), Moments("returns"), Moments("errors"))
    keys = (
        Key("value_mean", "the critic's value", lambda t: t["values"].mean, per_slice=True),
        Key("return_mean", "the return", lambda t: t["returns"].mean, per_slice=True),
        Key(
            "value_explained_variance",
            "`1 - var(returns - values) / var(returns)`; absent if the returns are constant",
            _explained_variance,
            per_slice=True,
        ),
        Key(
            "invalid_critic_tokens",
            "tokens whose value or return is not finite; absent if none",
            lambda t: int(t["invalid"]) or None,
            why_invalid="tokens have a value or a return that is NaN or infinite",
        ),
    )

    def measure(
        self,
        values: Data,
        returns: Data,
        mask: Data | None = None,
        *,
        by: By | None = None,
        sample_mask: Data | None = None,
        cu_seqlens: Data | None = None,
    ) -> Call:
        given = {"values": values, "returns": returns}
        return read_tokens(given, mask, sample_mask, cu_seqlens).read_by(by)  # flat is one sample

    def summarise(self, call: Call) -> Measurement:
        predicted, actual = (call.tokens[name].double() for name in ("values", "returns"))
        terms = {"values": predicted, "returns": actual, "errors": actual - predicted}
        return self._reduced(call, call.selected(), (), terms)


class CriticStats(StandaloneMetric):
    """The mean value and return, and the share of the returns' variance that the values explain.

    >>> stats = CriticStats()
    >>> stats.update(values=[[0.5, 1.5]], returns=[[0.0, 2.0]])
    >>> float(stats.compute()["value_explained_variance"])
    0.75
    """

    def __init__(self, *, max_slices: int = CardinalityLimiter.max_slices, **kwargs: Any) -> None:
        super().__init__(CriticSpec(), max_slices=max_slices, **kwargs)

    @takes_arguments_of(CriticSpec.measure)
    def update(self, **arguments: Any) -> None:
        """Add the `[batch, length]` values and returns that `mask` selects."""
        super().update(**arguments)
