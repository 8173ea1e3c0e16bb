"""A tracker whose steps are ended by a framework, not by the user."""

from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, Literal, NoReturn

from rlmetrics import _checks
from rlmetrics._diagnosis.result import Diagnosis
from rlmetrics._tracking.report import Report
from rlmetrics._tracking.run_totals import RunTotals
from rlmetrics._tracking.stopwatch import OTHER
from rlmetrics._tracking.tracker import RLTracker

OnMismatch = Literal["warn", "stop", "ignore"]


class ManagedTracker(RLTracker):
    """Collects finished steps into rows for the loggers, and acts on their diagnoses."""

    def __init__(self, on_mismatch: OnMismatch = "warn", **settings: Any) -> None:
        super().__init__(**settings)
        self._on_mismatch = _checks.choice("on_mismatch", on_mismatch, ("warn", "stop", "ignore"))
        self._window: Report | None = None
        self._alarms: Counter[str] = Counter()
        self._training = self._recorder
        self._set_background(None)
        self.start()

    def step(self) -> NoReturn:
        raise RuntimeError(
            "This tracker belongs to a trainer, which ends each step and logs it. Leave out the "
            "call to `step()`, or make an `RLTracker` of your own."
        )

    def diagnose(self) -> Diagnosis:
        """Diagnose the latest step that had log-probs. A reused rollout brings none."""
        return (self._last_with_logprobs or self._last).diagnosis

    def summary(self) -> str:
        alarms = ", ".join(f"{alarm} in {steps:,}" for alarm, steps in self._alarms.items())
        return super().summary() + (f"\n  alarms      {alarms} of the steps" if alarms else "")

    def _set_background(self, label: str | None) -> None:
        """Say what the loop is doing outside the user's phases. `None` stops the clock."""
        self._recorder.stopwatch.set_background(label and self._declared(label))

    def _loop_phase(self, name: str) -> AbstractContextManager[None]:
        return self._recorder.stopwatch.phase(self._declared(name))

    def _declared(self, phase: str) -> str:
        """The user's `phases` may leave out one that an adapter marks."""
        return phase if phase in self._settings.phases else OTHER

    def _start_new_run(self, *, keep_totals: bool) -> None:
        """Drop what an interrupted run left behind."""
        self._training.clear()
        self._window = None
        if not keep_totals:
            self._totals, self._last_with_logprobs = RunTotals(), None
            self._alarms.clear()

    def _close_step(self) -> Report:
        """End the step, and add it to the next row."""
        self._set_background(OTHER)
        report = self._end_step()
        self._window = report if self._window is None else self._window + report
        return report

    def _take_row(self) -> dict[str, int | float]:
        """Return the logs of the steps since the last row."""
        window, self._window = self._window, None
        return {} if window is None else self._logs(window)

    def _must_stop(self, report: Report) -> bool:
        """Warn of a mismatch. All ranks hold the same report, so they stop at the same step."""
        if self._on_mismatch == "ignore" or "logprobs" not in report.states:
            return False
        diagnosis = report.diagnosis
        if not diagnosis.evidence["compared_tokens"] and diagnosis.severity != "error":
            return False  # a step may have an empty mask
        stop = self._on_mismatch == "stop" and diagnosis.severity == "error"
        if diagnosis.severity != "ok":
            self._alarms[f"{diagnosis.cause} ({diagnosis.severity})"] += 1
            self._warn(
                f"{diagnosis.cause} {stop}",
                f"sampler and trainer disagree. Cause: {diagnosis}"
                + (' Training stops, as on_mismatch="stop" asks.' if stop else ""),
                self.process_group,
            )
        return stop
