"""Adds up time while several threads and tasks are each in a phase of their own."""

from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

OTHER = "other"
PAUSED = "paused"


class Lap(NamedTuple):
    """The seconds since the step began.

    Attributes:
        active: The step's time, without its pauses.
        busy: The part of `active` in which some phase was open, and all time measured elsewhere.
        paused: The pauses of the one who steps, or `None` if there were none.
        phases: For each phase that was entered, the time in which it was someone's innermost.
    """

    active: float
    busy: float
    paused: float | None
    phases: dict[str, float]

    @property
    def idle(self) -> float:
        return max(0.0, self.active - self.busy)


class _Span:
    """Wall time, the part of it in which the clock ran, and the part with an open phase."""

    wall = running = busy = 0.0

    def add(self, seconds: float, is_running: bool, is_busy: bool) -> None:
        self.wall += seconds
        if is_running:
            self.running += seconds
        if is_busy:
            self.busy += seconds


class Timesheet:
    """Follows each owner's label: a phase, `PAUSED`, `OTHER` to keep the clock running, or `None`.

    Who steps is known only when the step ends, so every owner's pauses are kept until then.

    Attributes:
        unfinished: The lap before this sheet, until its step has counted.
        reporter: Who is paused meanwhile.
    """

    def __init__(self, now: float) -> None:
        self._now = now
        self._owners: dict[str, set[Hashable]] = defaultdict(set)  # of each label
        self.unfinished: Lap | None = None
        self.reporter: Any = None
        self.clear()

    def after(self, lap: Lap, reporter: Hashable | None) -> "Timesheet":
        """Return the next lap's empty sheet, in which every other owner keeps its label."""
        sheet = Timesheet(self._now)
        sheet._owners.update((label, set(owners)) for label, owners in self._owners.items())
        sheet.unfinished, sheet.reporter = lap, reporter
        if reporter is not None:
            sheet.switch(reporter, PAUSED)
        return sheet

    def clear(self, *, phases: bool = True) -> None:
        self._whole = _Span()
        self._pauses: dict[Hashable, _Span] = defaultdict(_Span)
        if phases:
            self._phases: dict[str, float] = defaultdict(float)
            self._elsewhere = 0.0

    def advance(self, now: float) -> None:
        seconds, self._now = max(0.0, now - self._now), max(now, self._now)
        labels = [label for label, owners in self._owners.items() if owners and label != PAUSED]
        phases = [label for label in labels if label != OTHER]
        for phase in phases:
            self._phases[phase] += seconds
        for span in (self._whole, *(self._pauses[owner] for owner in self._owners[PAUSED])):
            span.add(seconds, bool(labels), bool(phases))

    def switch(self, owner: Hashable, label: str | None) -> None:
        for owners in self._owners.values():
            owners.discard(owner)
        if label is not None:
            self._owners[label].add(owner)

    def add_measured(self, phase: str, seconds: float) -> None:
        self._phases[phase] += seconds
        self._elsewhere += seconds

    def add(self, lap: Lap, stepper: Hashable) -> None:
        self._whole.running += lap.active
        self._whole.busy += lap.busy
        if lap.paused is not None:
            self._pauses[stepper].wall += lap.paused
        for phase, seconds in lap.phases.items():
            self._phases[phase] += seconds

    def lap(self, steppers: Collection[Hashable]) -> Lap:
        """Take the pauses of these owners out of the step."""
        whole = self._whole
        pauses = [self._pauses[each] for each in steppers if each in self._pauses]
        return Lap(
            active=max(0.0, whole.running - sum(pause.running for pause in pauses)),
            busy=max(0.0, whole.busy - sum(pause.busy for pause in pauses)) + self._elsewhere,
            paused=sum(pause.wall for pause in pauses) if pauses else None,
            phases=dict(self._phases),
        )
