"""Steps take much longer for the same tokens."""

from rlmetrics._health.check import Check, Rows, Symptom, from_to, symptom
from rlmetrics._health.inputs import LENGTH, TIME_PER_TOKEN
from rlmetrics._health.series import CHUNK_ROWS, Series, quantile

SLOW_ROWS = 8  # a checkpoint, an evaluation or a compilation slows only a row or two
MIN_FACTOR = 2.0  # step times wander by a half on a shared machine
MIN_SECONDS = 0.5  # a step of a fraction of a second follows the machine's other work
# One phase can be blamed sooner, since a busy machine slows all alike.
MIN_PHASE_FACTOR, MIN_PHASE_SHARE = 2.4, 0.25  # over the other phases' factor; of the earlier step


def _usual(series: Series) -> float:
    earlier = series.chunks_before(SLOW_ROWS)
    return quantile((chunk.median for chunk in earlier), 0.4) if earlier else 0.0


def _lately(series: Series) -> float:
    """What all but one of the latest rows have reached."""
    return sorted(series.values[-SLOW_ROWS:])[min(1, series.rows - 1)]


def _slowdown(rows: Rows) -> Symptom | None:
    times, costs = rows.series("step_time"), rows.series(TIME_PER_TOKEN)
    if rows.alarm:  # the usual time is by now the slow one
        before, after = (rows.alarm.estimate[name] for name in ("before", "after"))
        return (
            {"text": "It is still slow."}
            if times.median(SLOW_ROWS) > (before + after) / 2
            else None
        )
    before, after = _usual(times), _lately(times)
    if not before or after < (1 + MIN_PHASE_SHARE) * before:
        return None
    # Fewer tokens excuse nothing, and more excuse as much more time.
    work = (
        after / before * _usual(costs) / _lately(costs) if _usual(costs) and _lately(costs) else 1.0
    )
    lengths = rows.series(LENGTH)
    work = max(1.0, work, lengths.median(SLOW_ROWS) / _usual(lengths) if _usual(lengths) else 1.0)
    phases = {
        name: (_usual(series), _lately(series))
        for name, series in rows.series_under("time/").items()
        if name != "paused" and series.steps[-1] == rows.step
    }
    name = max(phases, key=lambda phase: phases[phase][1] - phases[phase][0], default="")
    was, now = phases.get(name, (0.0, 0.0))
    rest = times.median(SLOW_ROWS) - (rows.series(f"time/{name}").median(SLOW_ROWS) if name else 0)
    others = max(work, rest / (before - was) if before > 1.05 * was else 1.0)
    is_local = now >= MIN_PHASE_FACTOR * others * was and now - was >= MIN_PHASE_SHARE * before
    is_slow = after >= MIN_FACTOR * work * before and after - before >= MIN_SECONDS
    # A busy machine can only be ruled out against other phases, and these two are mostly waiting.
    is_sure = name not in ("data", "other") and before > 1.05 * was
    if not (is_slow or (is_local and (is_sure or now - was >= MIN_SECONDS))):
        return None
    since, after = times.change(before, after)
    text = f"A step's time grew {from_to(before, after)} s, without as many more tokens."
    if now - was < (_lately(times) - before) / 2:
        return symptom(text, since, before, after)
    text += f" The phase `{name}` grew {from_to(was, now)} s."
    return symptom(text, since, before, after, where={"phase": name})


SLOWDOWN = Check(
    "slowdown",
    _slowdown,
    needs=["step_time"],
    reads=[TIME_PER_TOKEN, LENGTH],
    min_rows=CHUNK_ROWS + SLOW_ROWS,
    for_rows=1,
    headline="Steps have become much slower",
    advice="Look for a slow worker or tool, a full KV cache, swapping, or another job.",
    rule=f"For {SLOW_ROWS} rows, a step takes {MIN_FACTOR:g} times as long and "
    f"{MIN_SECONDS:g} s more, and more tokens do not explain it. One phase is enough if "
    f"it takes {MIN_PHASE_FACTOR:g} times as long and adds {MIN_PHASE_SHARE:.0%} to the "
    "step. The finding then names that phase.",
    why="The run wastes GPU time, and a leak or a failing worker may later crash it.",
    mute_if="other people share the machine",
)
