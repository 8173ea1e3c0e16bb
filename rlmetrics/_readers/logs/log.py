"""One run's log, whatever container it came in."""

import bisect
import math
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

from rlmetrics._diagnosis.result import Finding
from rlmetrics._readers.errors import NotALogError, ReadError, UnknownMetricsError
from rlmetrics._readers.logs.columns import STEPS, Columns, match, plain

MAX_COLUMNS, MAX_RUNS = 100_000, 1000
RUN_COLUMNS = ("run", "run_id", "run_name", "run_uuid", "arm", "experiment")
# A script may mark its evaluations in one of these columns, and name their values as in training.
KIND_COLUMNS, _EVALUATION_KINDS = ("type", "split", "phase"), ("eval", "val", "validation", "test")
_ROWS_TO_DECIDE = 2000  # a file that has shown no known column by then is no log
_MAX_DEPTH = 8  # of dicts within a row
_MAX_EVALUATIONS = 256
_REPEATS_OF_SAMPLES = 3  # per step, on average

_SPLIT = "To check them as separate runs, give the column that tells them apart: `--name run={}`."

Names = tuple[str, ...]
Packed = tuple[Names, "array[float]"]


class Entry(NamedTuple):
    """One step. A run record also has its diagnosis."""

    step: int
    values: Mapping[str, float | None]
    diagnosis: Sequence[Finding] | None = None


@dataclass
class Log:
    """One run's rows.

    Attributes:
        run: Its name within a file that holds several.
        rows, span: How many steps it has, and the first and the last. A record has yet to be read.
        taken: The column that stands for each of our keys.
        notes: What a reader should know about how the log was read.
        evaluations: Each evaluation key's steps and values.
        settings: Those of the tracker, for a run record.
    """

    name: str
    framework: str
    run: str = ""
    rows: int = 0
    span: tuple[int, int] = (0, 0)
    taken: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    evaluations: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    settings: dict[str, Any] = field(default_factory=dict)

    def entries(self, *, all_columns: bool = False) -> Iterator[Entry]:
        """Yield the steps in order, with our keys and perhaps the log's other columns."""
        raise NotImplementedError


class RawRows:
    """Rows under the log's own names, packed at eight bytes a value."""

    def __init__(self, names: Mapping[str, str], wanted: Collection[str] = ()) -> None:
        self.rows: list[Packed] = []
        self.notes: list[str] = []
        self.columns: dict[str, None] = {}
        self.names, self.wanted, self._layouts = names, wanted, dict[Names, Names]()

    def add(self, row: Mapping[str, Any]) -> None:
        """Add a dict. What is no number is left out, and dicts within it are flattened."""
        try:
            values = array("d", row.values())
        except (TypeError, OverflowError):
            row = dict(_numbers(row))
            values = array("d", row.values())
        self.add_packed(tuple(row), values)

    def add_packed(self, names: Names, values: "array[float]") -> None:
        if (known := self._layouts.get(names)) is None:
            known = self._layouts[names] = tuple(map(str, names))
            self.columns |= dict.fromkeys(known)
            if len(self.columns) > MAX_COLUMNS:
                raise ReadError(f"it has over {MAX_COLUMNS:,} columns, which is the limit.")
        self.rows.append((known, values))
        if len(self.rows) == _ROWS_TO_DECIDE and not self.names:
            self.matched()

    def matched(self) -> Columns:
        columns = match(self.columns, self.names, self.wanted)
        if not columns.ours:
            has = (
                f"It has {list(self.columns)[:12]!r:.400}" if self.columns else "It has no numbers"
            )
            raise (UnknownMetricsError if columns.steps else NotALogError)(
                f"none of its columns is a known training metric. {has}. Name yours, as in "
                "`--name reward=COLUMN`."
            )
        return columns


def _numbers(
    row: Mapping[Any, Any], start: str = "", depth: int = 0
) -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            # verl's file logger, and many a script, put the metrics one level down.
            inner = start if name in ("data", "metrics", "logs") else f"{start}{name}/"
            yield from _numbers(value, inner, depth + 1) if depth < _MAX_DEPTH else ()
        elif value is None and depth and not start:  # verl's file logger writes NaN as null
            yield str(name), math.nan
        elif isinstance(value, str | Real) or getattr(value, "ndim", None) == 0:
            # ms-swift writes its step as "5/100".
            given = (
                value.partition("/")[0]
                if name == "global_step/max_steps" and isinstance(value, str)
                else value
            )
            try:
                yield f"{start}{name}", float(given)
            except (ValueError, OverflowError):
                continue


class _Layout(NamedTuple):
    """Where a row of these names has what."""

    steps: list[int]
    ours: list[int]
    evaluations: list[int]
    is_training: bool


class TableLog(Log):
    """The rows of one step are merged. Where a resume repeats steps, the later rows win."""

    def __init__(self, name: str, raw: RawRows) -> None:
        self._columns = columns = raw.matched()
        taken = {key: column for column, key in columns.ours.items()}
        super().__init__(name, columns.framework, taken=taken, notes=list(raw.notes))
        self._layouts: dict[int, _Layout] = {}
        self._by_step: dict[int, list[Packed]] = {}
        self._steps: list[int] = []
        self._repeats = self._went_back = self._dropped = self._rival_rewards = 0
        counted = -1 if columns.framework == "rlmetrics" else 0  # as the tracker counts
        for row in raw.rows:
            layout = self._layout(row[0])
            is_training = layout.is_training and not _is_filler(layout, row[1])
            counted += is_training and bool(layout.ours)
            step = _step_of(layout, row) if columns.steps else counted
            if step is not None:
                self._add_evaluations(step, layout, row)
                if is_training:
                    self._add(step, row)
        self._conclude()

    def entries(self, *, all_columns: bool = False) -> Iterator[Entry]:
        columns = self._columns
        left_out = {*columns.evaluations, *columns.steps, *self.taken, "step"}
        plans: dict[int, list[tuple[str, int]]] = {}
        inverted = [columns.ours[column] for column in columns.complements]
        for step in self._steps:
            found: dict[str, float] = {}
            for names, values in self._by_step[step]:
                if (plan := plans.get(id(names))) is None:
                    plan = plans[id(names)] = [
                        (columns.ours.get(name, name), at)
                        for at, name in enumerate(names)
                        if name in columns.ours or (all_columns and name not in left_out)
                    ]
                # In rows of one step, a NaN beside a number only fills a table's gap.
                found |= {
                    k: values[at] for k, at in plan if values[at] == values[at] or k not in found
                }
            found |= {key: 1 - found[key] for key in inverted if key in found}
            yield Entry(step, found)

    def _layout(self, names: Names) -> _Layout:
        if (layout := self._layouts.get(id(names))) is None:
            columns, places = self._columns, {name: at for at, name in enumerate(names)}
            steps = [places[name] for name in columns.steps if name in places]
            ours = [at for name, at in places.items() if name in columns.ours]
            evaluations = [at for name, at in places.items() if name in columns.evaluations]
            # The Trainer's last row sums the run up.
            is_summary = (
                any(plain(name).endswith("train_runtime") for name in names) and len(ours) < 2
            )
            is_training = not is_summary and (bool(ours) or not evaluations)
            layout = self._layouts[id(names)] = _Layout(steps, ours, evaluations, is_training)
        return layout

    def _add_evaluations(self, step: int, layout: _Layout, row: Packed) -> None:
        for at in layout.evaluations:
            name, value = row[0][at], row[1][at]
            if math.isfinite(value) and (
                name in self.evaluations or len(self.evaluations) < _MAX_EVALUATIONS
            ):
                self.evaluations[name][step] = value

    def _add(self, step: int, row: Packed) -> None:
        earlier = self._by_step.get(step)
        if earlier is None:
            self._by_step[step] = [row]
            bisect.insort(self._steps, step)
            return
        ours = self._finite(row)
        clashing = [each for each in earlier if self._finite(each).keys() & ours.keys()]
        if not clashing:
            earlier.append(row)
            return
        if any(self._finite(each) == ours for each in clashing):
            return  # as from several ranks, or a line that was printed twice
        if any(_seed(each) != _seed(row) for each in clashing):
            raise ReadError(f"it has several seeds at step {step}. {_SPLIT.format('seed')}")
        self._repeats += 1
        self._by_step[step] = [*(each for each in earlier if each not in clashing), row]
        # What came after the checkpoint belongs to the attempt that was given up.
        abandoned = self._steps[bisect.bisect_right(self._steps, step) :]
        self._went_back += bool(abandoned)
        self._dropped += len(abandoned) + 1
        self._rival_rewards += not abandoned and self.taken.get("reward") in ours
        del self._steps[len(self._steps) - len(abandoned) :]
        for later in abandoned:
            del self._by_step[later]

    def _finite(self, row: Packed) -> dict[str, float]:
        names, values = row
        return {
            names[at]: values[at] for at in self._layout(names).ours if values[at] == values[at]
        }

    def _conclude(self) -> None:
        self._steps = [
            step
            for step in self._steps
            if any(self._layout(n).ours for n, _ in self._by_step[step])
        ]
        if not self._steps:
            raise NotALogError("it has no row with both a step and a training metric.")
        if (
            self._repeats > _REPEATS_OF_SAMPLES * len(self._steps)
            and self._went_back < self._repeats / 2
        ):
            raise NotALogError(
                "it has many different rows for each step, as a file of samples does. Give a log "
                "with one row a step."
            )
        if self._rival_rewards > max(2, 0.9 * len(self._steps)):
            raise NotALogError(f"it has several rewards for each step. {_SPLIT.format('COLUMN')}")
        self.rows, self.span = len(self._steps), (self._steps[0], self._steps[-1])
        if not self._columns.steps:
            self.notes.append(f"The log has no step, so its rows are numbered from {self.span[0]}.")
        if self._repeats:
            self.notes.append(
                "Some steps come more than once, as after a resume. The later rows count, and "
                f"{self._dropped:,} earlier ones were dropped."
            )
        if "reward" not in self.taken:
            self.notes.append("If a column holds the reward, name it: `--name reward=COLUMN`.")


def _seed(row: Packed) -> list[float]:
    return [value for name, value in zip(*row, strict=True) if name.lower() == "seed"]


def _is_filler(layout: _Layout, values: "array[float]") -> bool:
    """A table that came through pandas has NaN in the training columns of an evaluation's row."""
    return any(values[at] == values[at] for at in layout.evaluations) and not any(
        values[at] == values[at] for at in layout.ours
    )


def _step_of(layout: _Layout, row: Packed) -> int | None:
    for at in layout.steps:
        if abs(step := row[1][at]) < 2**53:
            if step % 1:
                raise ReadError(f"the step {step:g} in {row[0][at]!r} is no whole number.")
            return int(step)
    return None


def with_kind(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give the values of a row that is marked as an evaluation the names of one."""
    if any(row.get(name) in _EVALUATION_KINDS for name in KIND_COLUMNS):
        return {k if plain(str(k)) in STEPS else f"eval/{k}": x for k, x in row.items()}
    return row


class Runs:
    """The rows of each run in one file."""

    def __init__(self, names: Mapping[str, str], wanted: Collection[str] = ()) -> None:
        self.names, self.wanted = {k: x for k, x in names.items() if k != "run"}, wanted
        self.run_columns = (plain(names["run"]),) if "run" in names else RUN_COLUMNS
        self._is_named, self._column_of = bool(names.get("run")), dict[Any, Any]()
        self._rows: dict[str, RawRows] = {}

    def of(self, run: str) -> RawRows:
        if run not in self._rows:
            if len(self._rows) == MAX_RUNS:
                raise ReadError(f"it holds over {MAX_RUNS:,} runs, which is the limit.")
            self._rows[run] = RawRows(self.names, self.wanted)
        return self._rows[run]

    def add(self, row: Mapping[str, Any]) -> None:
        if (names := tuple(row)) not in self._column_of:
            self._column_of = {names: self.run_column(names)}
        column = self._column_of[names]
        self.of("" if column is None else str(row[column])).add(with_kind(row))

    def run_column(self, names: Sequence[Any]) -> Any:
        simple = {plain(str(name)): name for name in names}
        return next((simple[name] for name in self.run_columns if name in simple), None)

    def has_known_column(self) -> bool:
        columns = {column for raw in self._rows.values() for column in raw.columns}
        return len(match(columns, self.names, strict=False).ours) > 1

    def logs(self, name: str, notes: Iterable[str] = ()) -> list[Log]:
        if not self._rows:
            raise NotALogError("it holds no row.")
        if self._is_named and list(self._rows) == [""]:
            raise ReadError(f"there is no column {self.run_columns[0]!r} for the run.")
        logs: list[Log] = []
        for run, raw in self._rows.items():
            logs.append(log := TableLog(f"{name} [{run}]" if len(self._rows) > 1 else name, raw))
            log.run = run
            log.notes += [f"{note[0].upper()}{note[1:]}" for note in notes]
        return logs
