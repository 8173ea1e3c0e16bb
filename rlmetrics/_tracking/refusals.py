"""Refused calls, as tables: they merge like any data, so every rank learns of them.

`FAULTS` were found on the device, and a strict tracker has yet to raise them. `NOTICES` only need
a warning. Each has a table that counts calls, and one whose labels are the messages.
"""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from rlmetrics._families.values import Concern
from rlmetrics._inputs.faults import RefusedInputError, explain
from rlmetrics._state.fields import Sum
from rlmetrics._state.layout import Layout
from rlmetrics._state.measurement import Labels, Measurement, Part
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Table, TableName

FAULTS, NOTICES = "faults", "notices"
COUNT = Layout(Sum("count"))
_MESSAGES = "messages"
_LONGEST_MESSAGE = 600


def fault_parts(measurement: Measurement, names: Mapping[str, str]) -> Iterator[Part]:
    if measurement.faults:
        yield Part(TableName(FAULTS), COUNT, measurement.is_refused().double().view(1, 1))
    for argument, fault in measurement.faults.items():
        labels = Labels((in_users_words(explain(argument), names),))
        yield Part(TableName(FAULTS, _MESSAGES), COUNT, fault.double().view(1, 1), labels)


def notice_tables(message: str | None, calls: int) -> Iterator[tuple[TableName, Table]]:
    if calls:
        yield TableName(NOTICES), Table.single(COUNT, np.full(1, float(calls)))
    if message:
        text = message[:_LONGEST_MESSAGE]
        yield TableName(NOTICES, _MESSAGES), Table.single(COUNT, np.ones(1), text)


def raise_faults(snapshot: Snapshot) -> None:
    if table := snapshot.tables.get(TableName(FAULTS, _MESSAGES)):
        raise RefusedInputError.of(map(str, table.labels))


def faults_as_notices(snapshot: Snapshot) -> Snapshot:
    if TableName(FAULTS) not in snapshot.tables:
        return snapshot
    return Snapshot.of(
        (name._replace(family=NOTICES) if name.family == FAULTS else name, table)
        for name, table in snapshot.tables.items()
    )


def refused_calls(snapshot: Snapshot) -> int:
    table = snapshot.tables.get(TableName(NOTICES))
    return int(table.totals()["count"]) if table else 0


def concerns(snapshot: Snapshot) -> Iterator[Concern]:
    if table := snapshot.tables.get(TableName(NOTICES, _MESSAGES)):
        yield from (concern(str(message)) for message in table.labels)


def concern(message: str) -> Concern:
    """Messages that differ only in their numbers, or in the rank that they name, have one cause."""
    topic = re.sub(r"^On rank \d+: |\[[^\]]*\]|[-\d.,]+", "", message)[: _LONGEST_MESSAGE // 4]
    outcome = "The call is left out and counted as `refused_calls`, and so are more like it."
    return Concern(topic, f"{message} {outcome}")


def in_users_words(message: str, names: Mapping[str, str]) -> str:
    """Call each argument by the name under which an adapter found it."""
    mentioned = [names[word] for word in re.findall(r"`(\w+)", message) if word in names]
    if not mentioned:
        return message
    message = re.sub(r"(?<=`)\w+", lambda word: names.get(word[0], word[0]), message)
    return f"{message} See {', '.join(map(repr, dict.fromkeys(mentioned)))} in the step's dict."
