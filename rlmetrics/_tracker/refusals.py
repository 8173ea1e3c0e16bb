"""Refused calls, as tables: they merge like any data, so every rank learns of them.

`FAULTS` were found on the device, and a strict tracker has yet to raise them. `NOTICES` only need
a warning. Each has a table that counts calls by metric, and one whose labels are the messages.
"""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from rlmetrics._inputs.bad_values import RefusedInputError, explain
from rlmetrics._state.measurement import DeviceRows, Labels
from rlmetrics._state.sketch import COUNT
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Label, Table, TableName
from rlmetrics.metrics._keys import Concern

FAULTS, NOTICES = "faults", "notices"
_MESSAGES = "messages"
_LONGEST_MESSAGE = 600


def fault_parts(
    metric: str, faults: Mapping[str, Tensor], names: Mapping[str, str]
) -> Iterator[DeviceRows]:
    """The rows that count faults. Each is a bool for one call, or a bool per call of several."""
    if faults:
        refused = torch.stack(list(faults.values())).any(0).sum(dtype=torch.float64).view(1, 1)
        yield DeviceRows(TableName(FAULTS), COUNT, refused, Labels((metric,)))
    for argument, fault in faults.items():
        labels = Labels((in_users_words(explain(argument), names),))
        yield DeviceRows(
            TableName(FAULTS, _MESSAGES), COUNT, fault.sum(dtype=torch.float64).view(1, 1), labels
        )


def notice_tables(
    message: str | None, calls: Mapping[str, int]
) -> Iterator[tuple[TableName, Table]]:
    for metric, count in calls.items():
        yield TableName(NOTICES), Table.single(COUNT, np.full(1, float(count)), metric)
    if message:
        yield TableName(NOTICES, _MESSAGES), Table.single(COUNT, np.ones(1), message)


def raise_faults(snapshot: Snapshot) -> None:
    if table := snapshot.tables.get(TableName(FAULTS, _MESSAGES)):
        raise RefusedInputError.of(map(str, table.labels))


def faults_as_notices(snapshot: Snapshot) -> Snapshot:
    if TableName(FAULTS) not in snapshot.tables:
        return snapshot
    tables = []
    for name, table in snapshot.tables.items():
        if name == TableName(FAULTS, _MESSAGES):
            table = table.relabelled([with_outcome(str(message)) for message in table.labels])
        tables.append((name._replace(metric=NOTICES) if name.metric == FAULTS else name, table))
    return Snapshot.of(tables)


def refused_calls(snapshot: Snapshot) -> dict[Label, int]:
    """Count the refused calls by metric."""
    table = snapshot.tables.get(TableName(NOTICES))
    return dict(zip(table.labels, map(int, table.rows[:, 0]), strict=True)) if table else {}


def concerns(snapshot: Snapshot) -> Iterator[Concern]:
    if table := snapshot.tables.get(TableName(NOTICES, _MESSAGES)):
        yield from (Concern(topic_of(str(message)), str(message)) for message in table.labels)


def topic_of(message: str) -> str:
    """A message without its numbers and its rank, which is the same for all of one cause."""
    return re.sub(r"^On rank \d+: |\[[^\]]*\]|[-\d.,]+", "", message)[: _LONGEST_MESSAGE // 4]


def describe(error: Exception) -> str:
    """The warning for a call that raised."""
    is_bad_input = isinstance(error, TypeError | ValueError)
    return with_outcome(str(error) if is_bad_input else f"Recording failed with {one_line(error)}")


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:_LONGEST_MESSAGE]


def with_outcome(message: str) -> str:
    outcome = "The call is left out and counted as `refused_calls`, and so are more like it."
    return f"{_sentence(message[:_LONGEST_MESSAGE])} {outcome}"


def _sentence(message: str) -> str:
    return message if message.endswith((".", "?")) else f"{message}."


def in_users_words(message: str, names: Mapping[str, str]) -> str:
    """Call each argument by the name under which an adapter found it."""
    mentioned = [names[word] for word in re.findall(r"`(\w+)", message) if word in names]
    if not mentioned:
        return message
    message = re.sub(r"(?<=`)\w+", lambda word: names.get(word[0], word[0]), message)
    entries = ", ".join(map(repr, dict.fromkeys(mentioned)))
    return f"{_sentence(message)} See {entries} in the step's dict."
