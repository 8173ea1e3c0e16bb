"""All that stands behind a tracker: its open steps, how they end, and what outlasts them."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlmetrics import _validate
from rlmetrics._diagnosis.history import History
from rlmetrics._diagnosis.result import SEVERITIES, Finding
from rlmetrics._inputs.bad_values import RefusedInputError
from rlmetrics._state.collective import Peers
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._tracker import forks, refusals
from rlmetrics._tracker.alarms import Announcer, RunStopped
from rlmetrics._tracker.closed_step import ClosedStep, all_keys
from rlmetrics._tracker.evaluation import OpenEvaluation
from rlmetrics._tracker.exchange import Exchange, RankFailedError, SettingsDifferError
from rlmetrics._tracker.key_history import KeyHistory, read_histories
from rlmetrics._tracker.naming import Naming, all_prefixes, prefix_of
from rlmetrics._tracker.open_step import OpenStep, RankStep
from rlmetrics._tracker.record_keeper import RecordKeeper
from rlmetrics._tracker.run_totals import RunTotals
from rlmetrics._tracker.settings import Settings
from rlmetrics._tracker.times import with_trained_load
from rlmetrics._tracker.workers import WorkerMerger
from rlmetrics._warnings import WarnOnce
from rlmetrics.metrics._keys import Values
from rlmetrics.metrics._limiter import CardinalityLimiter
from rlmetrics.metrics._own_values.spec import OwnValueSpec, check_name, check_stats, own_value_spec
from rlmetrics.metrics._texts import TEXTS, read_texts
from rlmetrics.metrics._tokens import TokenTotals, count_tokens
from rlmetrics.metrics._values import close_step

Logs = dict[str, int | float]

_MAX_OWN_SPECS = 4096
# A step replaces these and changes none in place, so that it can be taken back.
_CHANGED_BY_A_STEP = (
    "totals",
    "limiter",
    "_key_histories",
    "last",
    "last_with_logprobs",
    "stopped_by",
    "monitor",
)


class RunState:
    """What it keeps of ended steps is the same on every rank.

    Args:
        is_driven: An adapter ends the steps, and says when the clock runs.
        loops: The adapter's evaluation loops.
        group_size: The default of `record_rewards`.
        declared: Own values that the adapter knows beforehand.

    Attributes:
        is_training: Training is under way, also while an evaluation interrupts it.
        log_dir: Where the run record goes, if anywhere.
        trainer_dir: The framework's own folder for this run, if it has one.
        stopped_by: The error of the latest step, if the user wants the run to end at it.
        last: The latest training step.
        last_with_logprobs: The latest one that compared log-probs.
    """

    def __init__(
        self,
        settings: Settings,
        process_group: Any = None,
        *,
        is_driven: bool = False,
        loops: Sequence[str] = (),
        group_size: int | None = None,
        declared: Sequence[OwnValueSpec] = (),
    ) -> None:
        self.settings, self.peers = settings, Peers(process_group)
        self.is_driven, self.is_training = is_driven, not is_driven
        self.group_size, self._announcer = group_size, Announcer(settings.on_alarm, self.warn)
        rename = settings.rename or {}
        prefixes = all_prefixes(settings.prefix, loops, rename)
        self.naming = Naming(
            all_keys(settings), prefixes, rename, settings.metrics, declared, settings.keys
        )
        self.exchange = Exchange(self.peers, settings.shared)
        self.worker_merger = WorkerMerger(settings, self.naming)
        self.warn_here = WarnOnce()
        self._own_specs: dict[Any, OwnValueSpec] = {}
        self.log_dir = str(settings.log_dir) if settings.log_dir else None
        self.trainer_dir: str | None = None
        self.forget_run()
        self.training = OpenStep(self, running=not is_driven)
        self.evaluation: OpenEvaluation | None = None
        forks.live[id(self)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        forks.live[id(self)] = self

    def forget_run(self) -> None:
        self.totals, self.monitor = RunTotals(), self.settings.new_monitor()
        self.record = RecordKeeper(self.settings, self.warn, None)
        self._history = History()
        self.limiter = CardinalityLimiter(self.settings.max_slices)
        self._key_histories: Mapping[str, KeyHistory] = {}  # by loop
        self.last = ClosedStep(self.settings, Snapshot(), self.limiter)
        self.last_with_logprobs: ClosedStep | None = None
        self._unreturned: Logs | None = None
        self.stopped_by: Finding | None = None

    def start_empty(self) -> None:
        """Leave a forked parent its open step, its record's files, and the locks that it held."""
        forks.inherited.append((self.training, self.evaluation))
        self.worker_merger = WorkerMerger(self.settings, self.naming)
        self.training, self.evaluation = OpenStep(self, running=not self.is_driven), None
        self.record.restart()

    def warn(self, topic: str, message: str) -> None:
        """Warn once per topic, on the first rank."""
        if self.peers.is_first:
            self.warn_here(topic, message)

    def require_own_loop(self, method: str) -> None:
        if self.is_driven:
            raise RuntimeError(
                "This tracker belongs to a trainer, which ends each step and logs it. Leave out "
                f"the call to `{method}()`, or make an `RLTracker` of your own."
            )

    def own_spec(self, name: Any, stats: Any) -> OwnValueSpec:
        """The metric of an own value. It raises if the name or the stats are bad, or taken."""
        try:
            return self._own_specs[name, stats]
        except (KeyError, TypeError):
            spec = own_value_spec(check_name("name", name), check_stats(stats))
        self.naming.check_own(spec)
        if len(self._own_specs) < _MAX_OWN_SPECS:
            self._own_specs[spec.key, spec.stats] = spec
        return spec

    def open_step(self) -> OpenStep:
        """The step that takes the caller's data. An evaluation keeps training's threads out."""
        evaluation = self.evaluation
        if evaluation is not None and (evaluation.holds_caller or not self.is_training):
            return evaluation.current
        return self.training

    def end_evaluation(self) -> None:
        if self.evaluation is not None:
            self.evaluation.end()
        self.evaluation = None

    def end_step(self, seconds: float | None = None) -> Logs:
        """End the training step on all ranks, and return its logs.

        Whatever interrupts this, each call counts once: the step either stays open, or has
        counted on every rank.
        """
        with self.training.ending, np.errstate(under="ignore"):  # the user's may be "raise"
            logs = self._end_step(seconds)
            if self.stopped_by and not self.is_driven:
                raise RunStopped(logs, self.stopped_by)
            return logs

    def _end_step(self, seconds: float | None) -> Logs:
        unreturned, self._unreturned = self._unreturned, None
        if unreturned is not None and not self.training.calls_of_this_thread:
            return unreturned
        self.stopped_by = None
        before = {name: getattr(self, name) for name in _CHANGED_BY_A_STEP}
        closed: list[RankStep] = []
        gathered: list[Snapshot] = []
        try:
            self._gather([self.training], seconds, closed, gathered)
            return self._count_step(gathered[0])
        except BaseException as error:
            vars(self).update(before)
            is_interrupt = not isinstance(error, Exception)
            was_refused = isinstance(error, RefusedInputError)
            if gathered and is_interrupt:
                self.record.restart()
            if gathered and is_interrupt and self.peers.count > 1:  # the others have counted it
                self._unreturned = self._count_step(gathered[0])
            elif gathered and not is_interrupt and not was_refused:  # it would fail again
                self.training.finish()
            else:
                self.training.put_back(next(iter(closed), None), without_bad_values=was_refused)
            if is_interrupt or self.training.strict or isinstance(error, SettingsDifferError):
                raise
            self._warn_of_failure("ending a step", error, is_own=not gathered)
            return {}

    def evaluation_logs(
        self, loop: str, evaluation: OpenEvaluation, *, is_final: bool = True
    ) -> list[Logs]:
        """Gather all dataloaders at once. One for which nothing was recorded logs nothing."""
        steps, closed, gathered = evaluation.steps, list[RankStep](), list[Snapshot]()
        names = [f"{loop} {index}" for index in range(len(steps))] if len(steps) > 1 else [loop]
        try:
            self._gather(steps, None, closed, gathered)
            evaluation.results = results = [
                self._close(each, loop=name) for each, name in zip(gathered, names, strict=True)
            ]
        except Exception as error:
            for step, each in zip(steps, closed, strict=False):
                step.put_back(each, without_bad_values=isinstance(error, RefusedInputError))
            if steps[0].strict or isinstance(error, SettingsDifferError):
                raise
            self._warn_of_failure("ending an evaluation", error, is_own=not gathered)
            return [{} for _ in steps]
        rows, prefix = [], prefix_of(loop, self.settings.prefix)
        for index, (name, step, result) in enumerate(zip(names, steps, results, strict=True)):
            has_data = result.recorded or result.values["refused_calls"]
            users = result.history.claims(result.users_values)
            rows.append(
                self.naming.logs(result.values, prefix, users, self.warn) if has_data else {}
            )
            if not is_final:
                step.put_back(closed[index], without_bad_values=False)
                continue
            step.finish()
            self._remember_keys(name, result)
            self._warn_of_concerns(result)
            if has_data:
                self.record.add_evaluation(name, result, self.totals)
        return rows

    def open_tokens(self, *, across_ranks: bool) -> TokenTotals:
        """Count the tokens of the open training step, and leave them in it."""
        # While an error is being handled, the device may be broken.
        own = self.training.tokens_so_far(from_devices=sys.exc_info()[0] is None)
        merged: list[Snapshot] = []
        if across_ranks:
            self.exchange.across_ranks(1, lambda: [own], merged)
        return count_tokens(merged[0] if merged else own)

    def training_logs(self, step: ClosedStep) -> Logs:
        ours = self._training_values(step) | self._verdict(step)
        users = step.history.claims(self._users_values(step))
        return self.naming.logs(ours, self.settings.prefix, users, self.warn)

    def summary(self) -> str:
        latest = self.last_with_logprobs.diagnosis if self.last_with_logprobs else None
        health = self.monitor.health() if self.monitor.has_rows else None
        return self.totals.summary(health, latest)

    def state(self) -> dict[str, Any]:
        state = self.totals.state() | {
            "names": self.limiter.state(),
            "keys": {loop: history.state() for loop, history in self._key_histories.items()},
            "health": self.monitor.state(),
        }
        return state | {"log_dir": self.record.log_dir} if self.record.log_dir else state

    def load_state(self, state: Mapping[str, Any]) -> None:
        totals, monitor = RunTotals.from_state(state), self.monitor.with_state(state.get("health"))
        limiter = self.limiter.with_state(state.get("names", ()))
        self._key_histories = read_histories(state.get("keys", {}))
        self.totals, self.monitor, self.limiter = totals, monitor, limiter
        self.record = RecordKeeper(self.settings, self.warn, state.get("log_dir"))
        self._history = History()
        self.training.stopwatch.restart()

    def _gather(
        self,
        steps: Sequence[OpenStep],
        seconds: float | None,
        closed: list[RankStep],
        gathered: list[Snapshot],
    ) -> None:
        """Merge the steps across ranks. The two lists tell how far that got, if it raises."""

        def bring() -> list[Snapshot]:
            checked = None
            try:
                checked = None if seconds is None else _validate.seconds("seconds", seconds)
            except ValueError as error:
                steps[0].refuse(error, {"time": 1})
            closed.extend(step.close() for step in steps)
            return [step.as_peer(each, checked) for step, each in zip(steps, closed, strict=True)]

        self.exchange.across_ranks(len(steps), bring, gathered)
        for step, snapshot in zip(steps, gathered, strict=True):
            if step.strict:
                refusals.raise_faults(snapshot)

    def _close(self, gathered: Snapshot, *, loop: str = "train") -> ClosedStep:
        gathered = with_trained_load(refusals.faults_as_notices(gathered))
        self.limiter, gathered = close_step(gathered, self.settings.specs, self.limiter)
        if texts := read_texts(gathered.tables.get(TEXTS)):  # a row of several steps needs none
            gathered = gathered.only(lambda name: name != TEXTS)
        earlier = self._key_histories.get(loop, KeyHistory())
        return ClosedStep(self.settings, gathered, self.limiter, texts=texts, earlier=earlier)

    def _remember_keys(self, loop: str, step: ClosedStep) -> None:
        self._key_histories = {**self._key_histories, loop: step.history}

    def _count_step(self, gathered: Snapshot) -> Logs:
        step = self._close(gathered)
        if self.settings.diagnose and step.evidence:
            step.remembered = self._history.add(self.totals.number, step.evidence)
        self.record.before_step(
            self.log_dir, self.totals, writes=self.peers.is_first, trainer_dir=self.trainer_dir
        )
        self.totals, self.last = self.totals.plus(step), step
        if self.settings.specs.mismatch.name in step.recorded:
            self.last_with_logprobs = step
        self._remember_keys("train", step)
        ours = self._training_values(step) | step.health_inputs()
        row = step.history.row(ours, self._users_values(step))
        row |= {key: x for key, x in self.training.for_health.items() if row.get(key) is None}
        self.monitor = self.monitor.plus(self.totals.number - 1, row, step.findings, warn=self.warn)
        row |= self._verdict(step)
        self.record.add_step(step, row, self.totals, self.monitor)
        logs = self.training_logs(step)
        self._act_on_alarms(step)
        self.training.finish()
        return logs

    def _act_on_alarms(self, step: ClosedStep) -> None:
        on_alarm, alarms = self.settings.on_alarm, self.monitor.alarms
        is_raised = any(e.is_news and e.alarm.finding.cause == "nonfinite" for e in alarms.events)
        is_told = is_raised and on_alarm in ("warn", "stop") and step.values.get("invalid_rewards")
        if is_told:  # the alarm's warning says it
            self.warn_here.skip("invalid_rewards")
        self._warn_of_concerns(step)
        self.stopped_by = alarms.new_error if on_alarm == "stop" else None
        if self.peers.is_first:
            self._announcer.announce(alarms, step)

    def _verdict(self, step: ClosedStep) -> Values:
        """A step without data logs no all-clear."""
        severity = SEVERITIES.index(self.monitor.severity)
        is_known = severity or (step.recorded and self.monitor.has_rows)
        return {"health_severity": severity} if is_known else {}

    def _users_values(self, step: ClosedStep) -> Values:
        return step.users_values | self.totals.cumulative_values(self.settings.metrics, self.warn)

    def _training_values(self, step: ClosedStep) -> Values:
        values = dict(step.values)
        if self.settings.specs.tokens.name in step.recorded or self.totals.cumulative_tokens:
            values["cumulative_tokens"] = self.totals.cumulative_tokens
        return values

    def _warn_of_concerns(self, step: ClosedStep) -> None:
        for concern in step.concerns():
            self.warn(*concern)

    def _warn_of_failure(self, action: str, error: BaseException, *, is_own: bool) -> None:
        """A rank shows an error of its own, and the first rank shows everyone's."""
        warn = self.warn_here if is_own and not isinstance(error, RankFailedError) else self.warn
        warn(action, f"{action} failed, and training goes on. {refusals.one_line(error)}")
