"""One key's past in bounded memory: its latest rows, and summaries of the earlier ones."""

import math
from array import array
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple, cast

LARGEST = 1e150  # of the values that are kept; its square is still finite
WINDOW = 40
CHUNK_ROWS = 8
_CHUNKS = 16
_CAUTION = 2.5  # standard errors by which a level must beat the best so far


class Level(NamedTuple):
    """The mean of a stretch of rows, how many rows came before it, and the noise at that time."""

    mean: float
    rows: int
    start: int = 0
    noise: float = 0.0


class Chunk(array):  # type: ignore[type-arg]
    """`CHUNK_ROWS` successive rows, as four doubles, which take a third of a tuple's memory.

    Attributes:
        top: The second largest value, which a single spike does not move.
        variance: Of one row, from first differences. Unlike deviations from a mean they ignore a
            trend, and unlike a median deviation they are not 0 for a sparse reward.
    """

    __slots__ = ()
    mean: float
    median: float
    top: float
    variance: float
    mean, median, top, variance = cast(Any, [property(itemgetter(at)) for at in range(4)])


class Series(NamedTuple):
    """It is never changed: `plus` returns a new one.

    Attributes:
        steps, values: The latest `WINDOW` rows that had a finite value.
        rows: How many there have been in all.
        least, most: The extremes of all of them.
        chunks: The latest `_CHUNKS` whole chunks.
        high, low: The highest and the lowest level that the key has clearly held.
        noise: One row's standard deviation.
    """

    steps: tuple[int, ...] = ()
    values: tuple[float, ...] = ()
    rows: int = 0
    first_step: int = 0
    least: float = 0.0
    most: float = 0.0
    chunks: tuple[Chunk, ...] = ()
    high: Level = Level(0.0, 0)
    low: Level = Level(0.0, 0)
    noise: float = 0.0

    def plus(self, step: int, value: float) -> "Series":
        steps, values, rows, first_step, least, most, chunks, high, low, noise = self
        if not rows:
            first_step, least, most = step, value, value
        elif value < least:
            least = value
        elif value > most:
            most = value
        steps, values, rows = (*steps[1 - WINDOW :], step), (*values[1 - WINDOW :], value), rows + 1
        if not rows % CHUNK_ROWS:
            chunks, high, low, noise = self._summaries(values)
        return Series(steps, values, rows, first_step, least, most, chunks, high, low, noise)

    def mean(self, rows: int) -> float:
        latest = self.values[-rows:]
        return sum(latest) / len(latest)

    def median(self, rows: int) -> float:
        return quantile(self.values[-rows:], 0.5)

    def chunks_before(self, rows: int) -> tuple[Chunk, ...]:
        """The chunks that hold none of the latest `rows`."""
        touched = max(0, math.ceil((rows - self.rows % CHUNK_ROWS) / CHUNK_ROWS))
        return self.chunks[: max(0, len(self.chunks) - touched)]

    def sigmas(self, level: Level, rows: int) -> float:
        """How far the latest `rows` lie above a level, in standard errors."""
        # The floor stands for rounding, which alone must not count as a change.
        noise = max(self.noise, level.noise, 1e-9 * max(abs(self.least), abs(self.most)), 1e-300)
        return (self.mean(rows) - level.mean) / noise / math.sqrt(1 / rows + 1 / level.rows)

    def rows_since(self, level: Level) -> int:
        """Only rows after a level's start can have fallen from it."""
        return self.rows - level.start

    def change(self, before: float, after: float, within: int = WINDOW) -> tuple[int, float]:
        """The step at which the key most likely left one level for another, and its mean since."""
        middle, sign = (before + after) / 2, math.copysign(1, after - before)
        total, best, rows = 0.0, -math.inf, 1
        for count, value in enumerate(reversed(self.values[-within:]), 1):
            total += sign * (value - middle)
            if total > best:
                best, rows = total, count
        return self.steps[-rows], self.mean(rows)

    def _summaries(self, values: tuple[float, ...]) -> list[Any]:
        ordered, latest = sorted(values[-CHUNK_ROWS:]), values[-CHUNK_ROWS - 1 :]
        variance = sum((b - a) * (b - a) for a, b in pairwise(latest)) / (2 * len(latest) - 2)
        chunk = Chunk(
            "d", (sum(ordered) / CHUNK_ROWS, ordered[CHUNK_ROWS // 2], ordered[-2], variance)
        )
        chunks = (*self.chunks[1 - _CHUNKS :], chunk)
        noise = math.sqrt(sum(each.variance for each in chunks) / len(chunks))
        means = [each.mean for each in chunks]
        spans = [n for n in (1, 2, 4, 8, 16) if n <= len(chunks)]
        levels = [
            Level(sum(means[-n:]) / n, n * CHUNK_ROWS, self.rows + 1 - n * CHUNK_ROWS, noise)
            for n in spans
        ]
        if self.chunks:
            levels += [self.high, self.low]
        margin = _CAUTION * noise
        high = max(levels, key=lambda level: level.mean - margin / math.sqrt(level.rows))
        low = min(levels, key=lambda level: level.mean + margin / math.sqrt(level.rows))
        return [chunks, high, low, noise]

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Series":
        """Read what `_asdict` gave, after it has been through JSON."""
        series = cls(**{name: state[name] for name in cls._fields if name in state})
        return series._replace(
            steps=tuple(map(int, series.steps)),
            values=tuple(map(float, series.values)),
            chunks=tuple(Chunk("d", chunk) for chunk in series.chunks),
            high=Level(*series.high),
            low=Level(*series.low),
        )


NO_ROWS = Series()


def quantile(values: Any, share: float) -> float:
    """The value below which that share lies, without interpolation."""
    ordered = sorted(values)
    return float(ordered[min(int(share * len(ordered)), len(ordered) - 1)])
