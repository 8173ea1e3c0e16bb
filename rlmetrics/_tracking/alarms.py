"""Acts on each step's diagnosis: warns, counts, and says when to stop."""

from collections import Counter
from collections.abc import Callable
from typing import Literal

from rlmetrics import _checks
from rlmetrics._tracking.report import Report

OnMismatch = Literal["warn", "stop", "ignore"]


class Alarms:
    def __init__(self, on_mismatch: OnMismatch) -> None:
        self._on_mismatch = _checks.choice("on_mismatch", on_mismatch, ("warn", "stop", "ignore"))
        self._steps: Counter[str] = Counter()

    def clear(self) -> None:
        self._steps.clear()

    def must_stop(self, report: Report, warn: Callable[[str, str], None]) -> bool:
        """Warn of a mismatch. All ranks hold the same report, so they stop at the same step."""
        if self._on_mismatch == "ignore" or "logprobs" not in report.recorded:
            return False
        diagnosis = report.diagnosis
        if not diagnosis.evidence["compared_tokens"] and diagnosis.severity != "error":
            return False  # a step may have an empty mask
        stop = self._on_mismatch == "stop" and diagnosis.severity == "error"
        if diagnosis.severity != "ok":
            self._steps[f"{diagnosis.cause} ({diagnosis.severity})"] += 1
            warn(
                f"{diagnosis.cause} {stop}",
                f"sampler and trainer disagree. Cause: {diagnosis}"
                + (' Training stops, as on_mismatch="stop" asks.' if stop else ""),
            )
        return stop

    def summary(self) -> str:
        alarms = ", ".join(f"{alarm} in {steps:,}" for alarm, steps in self._steps.items())
        return f"{alarms} of the steps" if alarms else ""
