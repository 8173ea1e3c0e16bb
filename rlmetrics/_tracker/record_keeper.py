"""Decides what of each step goes into the run record, and never lets that fail the run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from rlmetrics._diagnosis.profile import gap_profile
from rlmetrics._diagnosis.result import stored
from rlmetrics._health.monitor import Monitor
from rlmetrics._record.format import SUM
from rlmetrics._record.slice_totals import SliceTotals, add_slices
from rlmetrics._record.writer import RecordWriter, paths_to
from rlmetrics._tracker.closed_step import ClosedStep
from rlmetrics._tracker.kept_samples import SampleSchedule
from rlmetrics._tracker.run_totals import RunTotals
from rlmetrics._tracker.settings import Settings
from rlmetrics.metrics._keys import Values


class RecordKeeper:
    """One run's record. Only the first rank writes, but all know where.

    Attributes:
        log_dir: Where the latest step went. A checkpoint holds it, for a resume to point to.
    """

    def __init__(self, settings: Settings, warn: Callable[[str, str], None], log_dir: Any) -> None:
        self._settings, self._warn = settings, warn
        self.log_dir = log_dir if isinstance(log_dir, str) else None
        self._writer: RecordWriter | None = None
        self._restarts, self._schedule = False, SampleSchedule()

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_writer": None,
            "_schedule": SampleSchedule(),
        }  # a copy starts files of its own

    def restart(self) -> None:
        """Go on in new files, which replace whatever has been written past the run's totals.

        Call this after rolling a step back, and in a forked child. It touches no file.
        """
        self._restarts = True

    def before_step(
        self,
        log_dir: str | None,
        totals: RunTotals,
        *,
        writes: bool,
        trainer_dir: str | None = None,
    ) -> None:
        if log_dir is None or not writes:
            self._writer = None
        elif self._writer is None or self._writer.log_dir != log_dir:
            header = {
                "first_step": totals.number,
                "seconds": totals.step_seconds,
                "earlier": paths_to(self.log_dir, log_dir),
                "settings": self._settings.recorded,
            }
            self._writer = RecordWriter(log_dir, header, trainer_dir)
        self._finish_restart(totals)
        self.log_dir = log_dir or self.log_dir

    def add_step(
        self, report: ClosedStep, values: Values, totals: RunTotals, monitor: Monitor
    ) -> None:
        if (writer := self._writer) is None:
            if report.texts and self.log_dir is None:
                self._warn("texts", "samples are kept in the run record, which needs `log_dir`.")
            return
        with self._failure_as_warning():
            step, findings = totals.number - 1, report.findings
            row: dict[str, Any] = {"step": step, "seconds": totals.step_seconds}
            if findings and report.evidence:
                row["findings"] = list(map(stored, findings))
                row["profile"] = gap_profile(report.evidence.tokens)
            labels = report.limiter.changed_names()
            writer.write_row(row, {**values, **_slice_sums(report)}, labels, monitor.verdict())
            for number, texts, is_for_alarm in self._schedule.due(
                step, report.texts, monitor.alarms.events
            ):
                writer.write_samples({"step": number, "samples": texts}, is_for_alarm=is_for_alarm)
            # A declared lag raises no alarm, so the first wide gap keeps its tokens too.
            if monitor.alarms.has_new_gap or (report.worst_severity and not writer.has_tokens):
                tokens = _worst_tokens(report, with_ids=bool(self._settings.keep_samples))
                writer.write_tokens({"step": step, **tokens})

    def add_evaluation(self, loop: str, report: ClosedStep, totals: RunTotals) -> None:
        self._finish_restart(totals)
        if self._writer is None:
            return
        with self._failure_as_warning():
            findings = list(map(stored, report.findings or ()))
            row = {"step": totals.number - 1, "loop": loop, "findings": findings}
            self._writer.write_row(row, report.row, {})

    def _finish_restart(self, totals: RunTotals) -> None:
        if self._restarts and self._writer is not None:
            self._writer = self._writer.successor(totals.number, totals.step_seconds)
        self._restarts = False

    @contextmanager
    def _failure_as_warning(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(
                "record",
                f"the run record in {self.log_dir} cannot be written, and training goes on. Steps "
                f"are missing from it for as long as this lasts: {type(error).__name__}: {error}",
            )


def _worst_tokens(report: ClosedStep, *, with_ids: bool) -> dict[str, Any]:
    """The tokens with the largest gaps, and those around them. Their ids are training text."""
    worst, excerpts = [asdict(x) for x in report.diagnosis.worst], report.metrics.excerpts()
    if not with_ids:
        worst = [token | {"token_id": None} for token in worst]
        excerpts = [
            excerpt | {"tokens": [(None, *logprobs) for _, *logprobs in excerpt["tokens"]]}
            for excerpt in excerpts
        ]
    return {"worst": worst, "excerpts": excerpts}


def _slice_sums(report: ClosedStep) -> Mapping[str, float]:
    """A table over the whole run needs these, since a mean of each step's means would be wrong."""
    sums: SliceTotals = {}
    add_slices(sums, report.metrics.slices)
    return {
        f"{SUM}{axis}/{name}/{what}": value
        for axis, rows in sums.items()
        for name, row in rows.items()
        for what, value in row.items()
    }
