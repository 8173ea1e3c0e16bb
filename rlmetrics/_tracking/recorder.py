"""One loop's open step on this rank."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rlmetrics import _transport
from rlmetrics._compile import never_traced
from rlmetrics._families.gradients import GradientFamily
from rlmetrics._families.tokens import count_tokens
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._timing.accelerator import peak_memory
from rlmetrics._timing.stopwatch import Stopwatch
from rlmetrics._timing.timesheet import Lap
from rlmetrics._tracking import refusals
from rlmetrics._tracking.pending import Pending
from rlmetrics._tracking.settings import Settings
from rlmetrics._tracking.times import TIMES, rank_times

_MOST_CAUSES = 64


class Closed(NamedTuple):
    """A step as it was taken from a recorder, in case it has to be put back."""

    data: Snapshot
    lap: Lap
    untimed: bool
    calls: Counter[str]


class Recorder:
    """Takes calls from any thread, and keeps their data where it is until the step is closed.

    Args:
        warn: Shows a warning once per topic, if this is the first rank.
        running: See `Stopwatch`.

    Attributes:
        strict: Raise at bad input. Otherwise the call is left out, counted and warned of.
        calls: How often each family was recorded in this step.
    """

    def __init__(
        self, settings: Settings, warn: Callable[[str, str], None], *, running: bool
    ) -> None:
        self._settings, self._warn = settings, warn
        self.strict = settings.on_bad_input == "raise"
        self.stopwatch = Stopwatch(settings.clock, running=running)
        self.calls: Counter[str] = Counter()
        self._pending = Pending()
        self._causes_sent: set[str] = set()

    def record(
        self, name: str, arguments: Mapping[str, Any], names: Mapping[str, str] | None = None
    ) -> None:
        """Record one call of a family. `names` holds the user's own names for the arguments."""
        try:
            self.add(name, arguments, names)
        except Exception as error:
            self.refuse(error, {name: 1}, names)

    @never_traced
    def add(
        self, name: str, arguments: Mapping[str, Any], names: Mapping[str, str] | None = None
    ) -> None:
        """Like `record`, but what is wrong at the call is always raised."""
        family = self._settings.families[name]
        if name == GradientFamily.name:
            arguments = {**arguments, "update": self.calls[name]}
        with family.without_autograd():
            measurement = family.measure(**arguments).screened()
            faults = refusals.fault_parts(name, measurement, names or {})
            self._pending.add([*measurement.parts, *faults])
        self.calls[name] += bool(measurement.parts or measurement.faults)

    def refuse(
        self, error: Exception, calls: Mapping[str, int], names: Mapping[str, str] | None = None
    ) -> None:
        """Raise the error, or warn of it and count the calls that it cost each family."""
        is_bad_input = type(error) in (TypeError, ValueError)
        if is_bad_input and names:
            error.args = (refusals.in_users_words(str(error), names),)
        if self.strict:
            raise error
        message = str(error)
        if not isinstance(error, TypeError | ValueError):
            message = f"Recording failed with {type(error).__name__}: {message}".splitlines()[0]
        self.notify(refusals.with_outcome(message), calls)

    def notify(self, message: str, calls: Mapping[str, int] | None = None) -> None:
        """Have the first rank warn once: now if it is this one, and else when the step ends."""
        topic = refusals.topic_of(message)
        is_new = topic not in self._causes_sent and len(self._causes_sent) < _MOST_CAUSES
        rank = _transport.rank()
        sent = f"On rank {rank}: " * (rank > 0) + message if is_new else None
        self._pending.add(tables=refusals.notice_tables(sent, calls or {}))
        if is_new:
            self._causes_sent.add(topic)
            self._warn(topic, message)

    def close(self) -> Closed:
        """Take the step's data and times, which waits for the device. Follow it with `resume`."""
        calls, self.calls = self.calls, Counter()
        try:
            data = self._pending.take().read()
        except Exception as error:  # this rank must still join the collective
            self.refuse(error, +calls)
            notices = self._pending.take().only(lambda name, _: name.family == refusals.NOTICES)
            data = notices.read()
        # The clock is read last, so that it includes the wait for the device.
        lap, untimed = self.stopwatch.lap()
        return Closed(data, lap, untimed, calls)

    def as_peer(self, closed: Closed) -> Snapshot:
        """What this rank brings to the merge across ranks."""
        data = self.own_share(closed.data)
        times = rank_times(
            closed.lap,
            self._settings.phases,
            rank=_transport.rank(),
            tokens=None if self._settings.is_replica else count_tokens(data).tokens,
            peak_memory=peak_memory(),
            untimed=closed.untimed,
        )
        return Snapshot({**data.tables, TIMES: times})

    def own_share(self, data: Snapshot) -> Snapshot:
        """Leave out what another rank records too. A replica's refusals may be its alone."""
        if not self._settings.is_replica:
            return data
        kept = (GradientFamily.name, refusals.FAULTS, refusals.NOTICES)
        return data.only(lambda name: name.family in kept)

    def resume(self) -> None:
        """Start the next step's clock."""
        self.stopwatch.resume()

    def reopen(self, closed: Closed) -> None:
        """Put a step back, without the faults that have been raised."""
        data = closed.data.only(lambda name: name.family != refusals.FAULTS)
        self._pending.add(tables=data.tables.items())
        self.calls.update(closed.calls)
        self.stopwatch.resume(carry=closed.lap)

    def open_tokens(self, *, from_devices: bool) -> Snapshot:
        """Look at the open step's token counts, and leave them in it."""
        unread = self._pending.peek(
            lambda name, device: name.family == "tokens" and (from_devices or device == "cpu")
        )
        return self.own_share(unread.read())

    def clear(self) -> None:
        self._pending.take()
        self.calls = Counter()
        self.stopwatch.restart()
