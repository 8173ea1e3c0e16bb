"""The verdict on a whole run, and its text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlmetrics._diagnosis.result import SEVERITIES, Finding, Severity, stored
from rlmetrics._health.check import from_to, number
from rlmetrics._health.trend import RewardCurve, Trend

_INCIDENTS_SHOWN, _WITH_SHOWN = 4, 5


@dataclass(frozen=True)
class Health:
    """Whether a run is healthy, and if not, since when, where and why. Print it for a summary.

    Attributes:
        severity: The highest of the findings that still stand: `"ok"`, `"warning"` or `"error"`.
        trend: Whether the reward is `"rising"`, `"flat"`, `"falling"` or `"unknown"`.
        findings: Those of the whole run, the most severe first. Each has `since_step` and
            `raised_step`, and `until_step` once it has cleared. `estimate` has the level `before`
            and `after`.
        unchecked: Each cause that could not be looked for, and the key or argument that it needs.
        incidents: The same findings, grouped by having begun together and in the order in which
            they began. Incidents that still stand come first.
        reward: The reward's level at the run's start and at its end, or `None` without rewards.
    """

    severity: Severity
    trend: Trend
    findings: tuple[Finding, ...] = ()
    unchecked: Mapping[str, str] = field(default_factory=dict)
    incidents: tuple[tuple[Finding, ...], ...] = ()
    reward: tuple[float, float] | None = None

    def __str__(self) -> str:
        return "\n".join(lines_of(self))


class Verdict(NamedTuple):
    """All of a `Health` but the trend. The run record stores it whenever it changes.

    Attributes:
        alarms: Each finding, with the number of its incident.
    """

    alarms: tuple[tuple[int, Finding], ...]
    unchecked: Mapping[str, str]

    def stored(self) -> dict[str, Any]:
        alarms = [[number, stored(each)] for number, each in self.alarms]
        return {"alarms": alarms, "unchecked": self.unchecked}

    @classmethod
    def from_stored(cls, content: Mapping[str, Any]) -> "Verdict":
        alarms = tuple((int(number), Finding(**each)) for number, each in content["alarms"])
        return cls(alarms, dict(content["unchecked"]))

    def joined_by(self, other: "Verdict", taken: Callable[[Finding], bool]) -> "Verdict":
        """Add some findings of another verdict on the same run, each in the incident it had."""
        ours = {(each.cause, beginning(each)): number for number, each in self.alarms}
        numbers = {
            number: ours[each.cause, beginning(each)]
            for number, each in other.alarms
            if (each.cause, beginning(each)) in ours
        }
        added = [(numbers.get(n, -n), each) for n, each in other.alarms if taken(each)]
        return self._replace(alarms=(*self.alarms, *added))

    def health(self, curve: RewardCurve) -> Health:
        members: dict[int, list[Finding]] = {}
        for incident, finding in sorted(self.alarms, key=lambda alarm: beginning(alarm[1])):
            members.setdefault(incident, []).append(finding)
        incidents = sorted(map(tuple, members.values()), key=_urgency)
        findings = sorted(
            (finding for incident in incidents for finding in incident),
            key=lambda each: (-SEVERITIES.index(each.severity), not stands(each)),
        )
        standing = [finding for finding in findings if stands(finding)]
        trend, reward = curve.trend(), curve.ends()[:2] if curve.rows else None
        for finding in standing:
            if finding.cause == "reward_collapse" and not place_of(finding) and curve.rows:
                latest = sum(curve.latest) / len(curve.latest)
                trend, reward = "falling", (finding.estimate["before"], latest)
        return Health(
            worst(standing), trend, tuple(findings), self.unchecked, tuple(incidents), reward
        )


def beginning(finding: Finding) -> tuple[int, int]:
    """The steps at which a finding of the run began and was raised."""
    return finding.since_step or 0, finding.raised_step or 0


def _urgency(incident: Sequence[Finding]) -> tuple[int, int, tuple[int, int]]:
    now = worst([finding for finding in incident if stands(finding)])
    return -SEVERITIES.index(now), -SEVERITIES.index(worst(incident)), beginning(incident[0])


def stands(finding: Finding) -> bool:
    return finding.until_step is None


def worst(findings: Sequence[Finding]) -> Severity:
    return max((each.severity for each in findings), key=SEVERITIES.index, default="ok")


def place_of(finding: Finding) -> str:
    """As "env code", or empty."""
    return ", ".join(f"{name} {value}" for name, value in finding.place.items() if name != "key")


def when(finding: Finding) -> str:
    since, until = finding.since_step, finding.until_step
    return f"since step {since}" if until is None else f"from step {since}, cleared at step {until}"


def tell_incident(findings: Sequence[Finding]) -> list[str]:
    """One line a finding. Only the first has advice, since the others usually follow from it."""
    first, *others = findings
    lines = [tell(first)]
    lines += [f"with {_title(each)}: {each.seen}" for each in others[:_WITH_SHOWN]]
    if more := others[_WITH_SHOWN:]:
        lines.append(f"with {len(more)} more: {', '.join(dict.fromkeys(f.cause for f in more))}")
    return lines


def tell(finding: Finding) -> str:
    return f"{_title(finding)}: {finding.message}"


def _title(finding: Finding) -> str:
    place = f", {place}" if (place := place_of(finding)) else ""
    return f"{finding.cause} ({finding.severity}{place}) {when(finding)}"


def trend_sentence(health: Health) -> str:
    if health.reward is None:
        return "No reward was found, so most checks could not run."
    if health.trend == "unknown":
        return "There are too few rewards for a trend."
    if health.trend == "flat":
        return f"The reward is flat, near {number(sum(health.reward) / 2)}."
    return f"The reward is {health.trend}, {from_to(*health.reward)}."


def unchecked_sentence(unchecked: Mapping[str, str]) -> str:
    by_need: dict[str, list[str]] = {}
    for cause, need in unchecked.items():
        by_need.setdefault(need, []).append(cause)
    listed = "; ".join(f"{', '.join(causes)} (needs {need})" for need, causes in by_need.items())
    return f"Not checked: {listed}."


def lines_of(health: Health) -> Iterator[str]:
    alarms = [each for each in health.incidents if worst(each) != "ok"]
    standing = sum(any(map(stands, each)) for each in alarms)
    counts = {0: "no alarm stands", 1: "1 incident stands"}.get(standing)
    counts = counts or f"{standing} incidents stand"
    if len(alarms) > standing:
        counts += f", {len(alarms) - standing} cleared"
    yield f"{health.severity}: {counts}. {trend_sentence(health)}"
    for first, *others in map(tell_incident, health.incidents[:_INCIDENTS_SHOWN]):
        yield f"- {first}"
        yield from (f"  {line}" for line in others)
    if more := health.incidents[_INCIDENTS_SHOWN:]:
        causes = dict.fromkeys(finding.cause for incident in more for finding in incident)
        yield f"- {len(more)} more: {', '.join(causes)}"
    if health.unchecked:
        yield unchecked_sentence(health.unchecked)
