"""The monitor: the one place that decides what is an alarm, in a live run and in a log alike."""

import copy
import difflib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rlmetrics import _validate
from rlmetrics._diagnosis.result import (
    CAUSE_NAMES,
    DEFAULT_KL_BANDS,
    Finding,
    Severity,
    band_of,
    slices_of,
)
from rlmetrics._health import inputs
from rlmetrics._health.alarms import Alarms
from rlmetrics._health.check import PART, Check, Rows, Subject, checked_symptom, keys_of
from rlmetrics._health.checks import CHECKS
from rlmetrics._health.checks.mismatch import MISMATCH
from rlmetrics._health.result import Health, Verdict, worst
from rlmetrics._health.series import LARGEST, NO_ROWS, Series
from rlmetrics._health.trend import RewardCurve
from rlmetrics._migrations.findings import current_monitor_state

STATE_VERSION = 2

DIAGNOSED_ROWS = 3  # a fault of the diagnosis must last that long; one odd step is no incident
# What a step without the fault takes off that count. So a fault in every tenth step still adds up,
# unless its cause is one that healthy runs have now and then.
_SET_BACK, _SET_BACK_IF_CHANCE, _BY_CHANCE = 0.05, 0.5, ("noise", "outliers")

GONE_ROWS = 20  # of its own, after which a key or a slice that no longer comes has ended

BUILT_IN = (*(check.name for check in CHECKS), *CAUSE_NAMES)

Scopes = dict[str, dict[str, Series]]

_MAX_SCOPES, _MAX_SERIES = 512, 256


class Monitor:
    """A run's health so far. `plus` returns a new one, so a step can be taken back.

    Args:
        checks: The user's own.
        diagnosed_rows: In how many steps the diagnosis must find a fault, for an alarm.
    """

    def __init__(
        self,
        *,
        mute: Sequence[str] = (),
        checks: Sequence[Check] = (),
        kl_bands: Sequence[float] = DEFAULT_KL_BANDS,
        diagnosed_rows: int = DIAGNOSED_ROWS,
    ) -> None:
        self._mute, self._kl_bands, self._diagnosed_rows = frozenset(mute), kl_bands, diagnosed_rows
        every = (*CHECKS, *checks)
        self._checks = [each for each in every if each.name not in self._mute]
        self._of_slices = [each for each in self._checks if each.per_slice]
        self._kept = keys_of(every) | {"refused_calls"}
        self._kept_in_slices = keys_of(each for each in every if each.per_slice)
        self._forget()

    def _forget(self) -> None:
        self._scopes: Scopes = {}
        self.curve, self._diagnosed = RewardCurve(), 0
        self.alarms, self._failed = Alarms(), frozenset[str]()

    def plus(
        self,
        step: int,
        row: Mapping[str, float | None],
        diagnosis: Sequence[Finding] | None = None,
        *,
        warn: Callable[[str, str], None],
    ) -> "Monitor":
        """Add a row, under our keys without a prefix.

        Args:
            diagnosis: The step's findings, if it was diagnosed.
            warn: Called with a topic and a message when a test fails.
        """
        new = copy.copy(self)
        new.alarms, new._scopes = self.alarms.copy(), dict(self._scopes)
        latest, standing = inputs.by_scope(row), new.alarms.standing
        if sum(scope.startswith(PART) for scope in latest) > 1:
            latest[""]["health/parts"] = 1.0
        for scope, values in latest.items():
            new._remember(step, scope, values)
        new.curve = self.curve.plus(latest[""].get("reward", math.nan))
        for scope in latest:
            if scope in new._scopes:
                rows = Rows(step, latest, scope, new._scopes, standing, self._kl_bands, diagnosis)
                new._test(rows, scope, warn)
        for subject in list(standing):
            found = new._scopes.get(subject.scope) if subject.scope.startswith("by_") else None
            if found and all(_is_gone(series, step) for series in found.values()):
                new.alarms.not_seen(subject, 1, step)
        # Once the diagnosis is turned off, its alarms give way to the check of the gap's size.
        if diagnosis is not None or row.get("gen_kl_error") is not None:
            new._diagnosed += diagnosis is not None
            new._add_diagnosis(step, diagnosis or (), row.get("gen_kl_error"))
        return new

    @property
    def has_rows(self) -> bool:
        """Whether anything has been recorded that a verdict could rest on."""
        found = self._scopes.get("", {})
        return bool(self._diagnosed or self.alarms.standing) or any(
            not key.startswith(("time/", "step_time", "refused_calls")) for key in found
        )

    @property
    def keys(self) -> set[str]:
        return self._kept | set(inputs.SOURCES)

    @property
    def severity(self) -> Severity:
        return worst([alarm.finding for alarm in self.alarms.standing.values()])

    def verdict(self) -> Verdict:
        alarms = tuple((each.incident, each.finding) for each in self.alarms.every)
        return Verdict(alarms, dict(self._unchecked()))

    def health(self) -> Health:
        return self.verdict().health(self.curve)

    def state(self) -> str:
        """JSON text, which takes one line of a trainer's own JSON file and not thousands."""
        scopes = {
            scope: {key: series._asdict() for key, series in found.items()}
            for scope, found in self._scopes.items()
        }
        state = {"version": STATE_VERSION, "scopes": scopes, "curve": self.curve._asdict()}
        state |= {"diagnosed": self._diagnosed, **self.alarms.state()}
        return json.dumps(state, separators=(",", ":"), default=list)

    def with_state(self, text: Any) -> "Monitor":
        """Go on from `state`, or from nothing if that is empty. Muted causes are dropped."""
        new = copy.copy(self)
        new._forget()
        try:
            version = new._load(current_monitor_state(json.loads(text))) if text else STATE_VERSION
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise ValueError(f"The state's `health` is damaged: {error!r:.200}.") from None
        if version > STATE_VERSION:
            raise ValueError(
                f"The state's `health` has version {version}, and this rlmetrics reads up to "
                f"{STATE_VERSION}. Upgrade rlmetrics."
            )
        checked = {each.name for each in self._checks}
        new.alarms.standing = {
            subject: alarm
            for subject, alarm in new.alarms.standing.items()
            if subject.cause in checked
            or (subject.source == "diagnosis" and not self._mutes_gap(subject.cause))
        }
        return new

    def _load(self, state: Mapping[str, Any]) -> int:
        """Return the state's version. One that is too new is not read."""
        if state["version"] <= STATE_VERSION:
            self._scopes = {
                scope: {key: Series.from_state(series) for key, series in found.items()}
                for scope, found in state["scopes"].items()
            }
            curve = state["curve"]
            self.curve = RewardCurve(**curve | {n: tuple(curve[n]) for n in ("sums", "latest")})
            self._diagnosed, self.alarms = int(state["diagnosed"]), Alarms.from_state(state)
        return int(state["version"])

    def _remember(self, step: int, scope: str, values: Mapping[str, float]) -> None:
        if scope not in self._scopes and len(self._scopes) >= _MAX_SCOPES:
            return
        found, kept = (
            dict(self._scopes.get(scope, ())),
            self._kept_in_slices if scope else self._kept,
        )
        for key, value in values.items():
            is_kept = key in kept or (not scope and key[:5] == "time/" and _has_room(found, key))
            if is_kept and -LARGEST < value < LARGEST:
                found[key] = found.get(key, NO_ROWS).plus(step, value)
        if found or not scope:
            self._scopes[scope] = found

    def _test(self, rows: Rows, scope: str, warn: Callable[[str, str], None]) -> None:
        alarms, found = self.alarms, self._scopes[scope]
        for check in self._of_slices if scope else self._checks:
            for need in check.needs:
                series = found.get(need)
                if series and series.rows >= check.min_rows and series.steps[-1] == rows.step:
                    break
            else:
                continue
            subject = Subject(check.name, scope, "note" if check.severity == "ok" else "check")
            alarm = alarms.standing.get(subject)
            if scope and not alarm and (check.name, "", subject.source) in alarms.standing:
                continue  # what holds in the whole run is not told again for each slice
            rows.alarm = alarm.finding if alarm else None
            if finding := self._finding(check, rows, scope, warn):
                alarms.seen(subject, finding, check.for_rows, rows.step, self._stride())
            elif alarm or subject in alarms.pending:
                alarms.not_seen(subject, check.clear_rows, rows.step)

    def _finding(
        self, check: Check, rows: Rows, scope: str, warn: Callable[[str, str], None]
    ) -> Finding | None:
        try:
            result = check.test(rows)
            if result is None or not (symptom := checked_symptom(result)):
                return None
            return Finding(
                check.name,
                symptom.get("severity", check.severity),
                symptom["text"],
                inputs.where_of(scope) | symptom["where"],
                symptom["estimate"],
                headline=check.headline,
                advice=check.advice,
            )
        except Exception as error:
            why = f"{type(error).__name__}: {error}"[:300]
            warn(
                f"check {check.name}",
                f"the check {check.name!r} failed, and is left out of that row. {why}",
            )
            self._failed |= {check.name}
            return None

    def _add_diagnosis(self, step: int, findings: Sequence[Finding], kl: float | None) -> None:
        alarms, seen = self.alarms, set()
        for finding in (self._graded(each, kl) for each in findings):
            # A declared lag is the run's design, however large a gap it makes.
            if (
                finding.severity == "ok"
                or finding.cause == "stale"
                or self._mutes_gap(finding.cause)
            ):
                continue
            scope = str(sorted(slices_of(finding).items()))
            seen.add(subject := Subject(finding.cause, scope, "diagnosis"))
            for_rows = self._diagnosed_rows
            if finding.severity == "error":  # one from the first step on needs no waiting
                for_rows = min(for_rows, self._diagnosed)
            alarms.seen(subject, finding, for_rows, step, self._stride())
        for subject in (*alarms.standing, *alarms.pending):
            if subject.source == "diagnosis" and subject not in seen:
                set_back = _SET_BACK_IF_CHANCE if subject.cause in _BY_CHANCE else _SET_BACK
                alarms.not_seen(subject, Check.clear_rows, step, set_back=set_back)

    def _graded(self, finding: Finding, kl: float | None) -> Finding:
        """Apply this monitor's bands, which may be others than a stored diagnosis had."""
        if not finding.by_kl or kl is None:
            return finding
        severity = finding.by_kl[band_of(kl, self._kl_bands)]
        if severity == finding.severity:
            return finding
        advice = MISMATCH.advice if finding.severity == "ok" else finding.advice
        return replace(finding, severity=severity, advice=advice)

    def _mutes_gap(self, cause: str) -> bool:
        return cause in self._mute or MISMATCH.name in self._mute

    def _stride(self) -> float:
        steps = max((each.steps for each in self._scopes[""].values()), key=len, default=())
        return max(1.0, (steps[-1] - steps[0]) / (len(steps) - 1)) if len(steps) > 1 else 1.0

    def _unchecked(self) -> Iterator[tuple[str, str]]:
        def rows_of(key: str) -> int:
            scopes = (
                (self._scopes.get("", {}),)
                if key in self._scopes.get("", ())
                else self._scopes.values()
            )
            return max((found[key].rows for found in scopes if key in found), default=0)

        whole = self._scopes.get("", {})
        newest = max((series.steps[-1] for series in whole.values()), default=0)
        raised = {alarm.finding.cause for alarm in self.alarms.standing.values()}
        for check in self._checks:
            if check.name in raised:
                continue
            rows, what = max(map(rows_of, check.needs)), check.needs_text or check.needs[0]
            needed = [whole[key] for key in check.needs if key in whole]
            if check.name in self._failed:
                yield check.name, "a test that does not fail"
            elif needed and all(_is_gone(series, newest) for series in needed):
                yield check.name, f"{what} after step {max(each.steps[-1] for each in needed)}"
            elif not rows:
                yield check.name, what
            elif lacking := [key for key in check.requires if not rows_of(key)]:
                yield check.name, lacking[0]
            elif rows < check.min_rows:
                yield check.name, "more rows"
        refused = whole.get("refused_calls")
        if refused and refused.values[-1] > 0 and newest - refused.steps[-1] < GONE_ROWS:
            lost = f"{refused.values[-1]:,.0f} left out in step {refused.steps[-1]}"
            yield "refused_calls", f"valid input: {lost}"
        for subject, (_, since) in self.alarms.pending.items():
            if subject.source == "diagnosis" and subject.cause not in raised:
                yield subject.cause, f"more steps, to confirm a finding of step {since}"


def checked_mute(mute: Any, own_causes: Iterable[str]) -> tuple[str, ...]:
    """Refuse a misspelt cause, which would mute nothing."""
    known = dict.fromkeys((*BUILT_IN, *own_causes))
    for cause in (given := _validate.items("mute", mute or ())):
        if not isinstance(cause, str) or cause not in known:
            close = difflib.get_close_matches(str(cause), known, 1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"Use {', '.join(known)}."
            raise ValueError(f"`mute` got the unknown cause {cause!r}. {remedy}")
    return tuple(sorted(set(given)))


def _is_gone(series: Series, step: int) -> bool:
    steps = series.steps
    return len(steps) > 1 and step - steps[-1] > GONE_ROWS * (steps[-1] - steps[0]) / (
        len(steps) - 1
    )


def _has_room(found: Mapping[str, Series], key: str) -> bool:
    return key in found or len(found) < _MAX_SERIES
