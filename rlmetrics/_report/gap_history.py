"""What the diagnoses in a run record found, step by step and together."""

from dataclasses import dataclass, field
from typing import Any

from rlmetrics._diagnosis.profile import EDGES
from rlmetrics._diagnosis.result import SEVERITIES, Finding, slices_of

_NO_FAULTS = ("exact", "noise", "stale", "unknown")


@dataclass
class Sightings:
    """The steps whose diagnosis had a cause in one slice. Only the monitor makes it an alarm."""

    finding: Finding  # the first at its highest severity
    step: int  # of that finding
    loop: str  # empty for training
    steps: list[int] = field(default_factory=list)

    @property
    def slices(self) -> dict[str, str | int]:
        return slices_of(self.finding)

    @property
    def is_fault(self) -> bool:
        return self.finding.cause not in _NO_FAULTS

    @property
    def rank(self) -> tuple[bool, int, int]:
        return self.is_fault, SEVERITIES.index(self.finding.severity), len(self.steps)


class GapHistory:
    """The gap between sampler and trainer over a run.

    Attributes:
        profiles: Tokens and summed gaps per bin, apart for the steps with and without a fault.
    """

    def __init__(self) -> None:
        self.diagnosed_steps = self.last_step = 0
        self.last_finding: Finding | None = None
        self._sightings: dict[tuple[Any, ...], Sightings] = {}
        self.profiles: dict[tuple[str, bool], list[list[float]]] = {
            (name, has_fault): [[0.0] * len(edges), [0.0] * len(edges)]
            for name, edges in EDGES.items()
            for has_fault in (False, True)
        }

    @property
    def sightings(self) -> list[Sightings]:
        """The most important first."""
        return sorted(self._sightings.values(), key=lambda each: each.rank, reverse=True)

    def add(self, line: dict[str, Any]) -> None:
        if "loop" in line:
            self._add_findings(line)
        elif line.get("findings"):
            self._add_diagnosis(line)

    def _add_findings(self, row: dict[str, Any]) -> list[Finding]:
        findings = [Finding(**each) for each in row.get("findings", ())]
        step, loop = row["step"], str(row.get("loop", ""))
        for finding in findings:
            if finding.severity == "ok":
                continue
            key = (loop, finding.cause, *sorted(slices_of(finding).items()))
            seen = self._sightings.setdefault(key, Sightings(finding, step, loop))
            if SEVERITIES.index(finding.severity) > SEVERITIES.index(seen.finding.severity):
                seen.finding, seen.step = finding, step
            if seen.steps[-1:] != [step]:
                seen.steps.append(step)
        return findings

    def _add_diagnosis(self, row: dict[str, Any]) -> None:
        findings = self._add_findings(row)
        self.diagnosed_steps, self.last_step = self.diagnosed_steps + 1, row["step"]
        self.last_finding = findings[0] if findings else self.last_finding
        has_fault = any(each.severity != "ok" and each.cause != "stale" for each in findings)
        for name, added in (row.get("profile") or {}).items():
            for sums, values in zip(self.profiles.get((name, has_fault), ()), added, strict=False):
                for index, value in enumerate(values):
                    sums[index] += value
