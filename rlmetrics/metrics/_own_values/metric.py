"""Statistics of a user's own values."""

from collections.abc import Sequence
from typing import Any

from rlmetrics._signatures import takes_arguments_of
from rlmetrics.metrics._limiter import CardinalityLimiter
from rlmetrics.metrics._own_values.spec import OwnValueSpec, check_stats
from rlmetrics.metrics._standalone.metric import StandaloneMetric


class MaskedStats(StandaloneMetric):
    """Exact statistics of any values, with each stat's name as its key.

    Args:
        stats: Any of `mean`, `sum`, `count`, `std`, `min`, `max`, and quantiles such as `p95`,
            which are within 1%.
        max_slices: The values of an axis that get keys of their own.

    >>> stats = MaskedStats(stats=("mean", "max"))
    >>> stats.update([[1.0, 3.0, 99.0]], mask=[[1, 1, 0]])
    >>> {key: float(value) for key, value in stats.compute().items()}
    {'mean': 2.0, 'max': 3.0}
    """

    def __init__(
        self,
        stats: Sequence[str] = OwnValueSpec.stats,
        *,
        max_slices: int = CardinalityLimiter.max_slices,
        **kwargs: Any,
    ) -> None:
        metric = OwnValueSpec(stats=check_stats(stats))
        super().__init__(metric, *metric.stats, max_slices=max_slices, **kwargs)
        self.stats = metric.stats

    @takes_arguments_of(OwnValueSpec.measure)
    def update(self, **arguments: Any) -> None:
        """Add one number, `[batch]` or `[batch, length]`.

        `None` is a missing value. NaN and infinities are left out, and counted as `invalid`.

        Args:
            weight: For a mean that you already took: how many values it stands for.
        """
        super().update(**arguments)
