"""A few of a step's prompts and completions. They merge across calls, workers and ranks."""

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlmetrics._inputs.convert import to_list, to_tensor
from rlmetrics._inputs.slices import read_labels
from rlmetrics._state.fields import Max
from rlmetrics._state.layout import Layout
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Label, Table, TableName

TEXTS = TableName("texts")
# A row's label is its sample as JSON. Of each kind, the row with the highest score is kept. The
# typical one has the median reward of its call, and a hash decides between calls.
KINDS = ("best", "worst", "longest", "typical")
SCORES = Layout(*map(Max, KINDS))
MAX_PROMPT, MAX_COMPLETION = 2000, 6000  # characters


def choose_texts(prompts: Any, completions: Any, rewards: Any, by: Any) -> Table | None:
    """Check a call of `record_samples`, and keep its best, worst, longest and typical sample."""
    texts = [_text("completions", each) for each in _listed("completions", completions)]
    prompts, count = _listed("prompts", prompts), len(texts)
    values = (
        [math.nan] * count if rewards is None else to_tensor("rewards", rewards).flatten().tolist()
    )
    for name, given in (("prompts", prompts), ("rewards", values)):
        if len(given) != count:
            raise ValueError(f"`{name}` has {len(given)} entries, and `completions` has {count}.")
    if not isinstance(by or {}, Mapping):
        raise TypeError(f'`by` must be a dict such as {{"env": labels}}, got {by!r:.60}.')
    axes = {str(axis): _labels(axis, x, count) for axis, x in (by or {}).items() if x is not None}
    if not count:
        return None
    # A hash breaks ties, so that it is not always the batch's first and last slice that is shown.
    ties = [zlib.crc32(ascii((row, text[:200])).encode()) for row, text in enumerate(texts)]
    finite = (row for row in range(count) if math.isfinite(values[row]))
    ranked = sorted(finite, key=lambda row: (values[row], ties[row]))
    longest = max(range(count), key=lambda row: len(texts[row]))
    typical = ranked[len(ranked) // 2] if ranked else count // 2
    scores: list[tuple[int, str, float]] = [(longest, "longest", len(texts[longest]))]
    scores += [(typical, "typical", ties[typical])]
    if ranked:
        scores += [
            (ranked[-1], "best", values[ranked[-1]]),
            (ranked[0], "worst", -values[ranked[0]]),
        ]
    tables = []
    for row, kind, score in scores:
        sample = {
            "prompt": _shortened(_text("prompts", prompts[row]), MAX_PROMPT),
            "completion": _shortened(texts[row], MAX_COMPLETION),
            "reward": float(values[row]) if math.isfinite(values[row]) else None,
            "by": {axis: str(x[row])[:200] for axis, x in axes.items() if x[row] is not None},
        }
        tables.append(Table.single(SCORES, SCORES.row({kind: score}), json.dumps(sample)))
    return Table.concat(tables).merged()


def bound_texts(snapshot: Snapshot) -> Snapshot:
    table = snapshot.tables.get(TEXTS)
    if table is None or len(table) <= len(KINDS):
        return snapshot
    is_kept = np.isin(np.arange(len(table)), table.rows.argmax(0))
    return Snapshot({**snapshot.tables, TEXTS: table.where(is_kept).merged()})


def of_worker(table: Table, worker: Label) -> Table:
    samples = [json.loads(str(label)) for label in table.labels]
    return table.relabelled(
        [json.dumps(s | {"by": {"worker": str(worker), **s["by"]}}) for s in samples]
    )


def read_texts(table: Table | None) -> list[dict[str, Any]]:
    """Each kept sample, with the `kinds` that it won."""
    if table is None:
        return []
    won: dict[int, list[str]] = {}
    for column, row in enumerate(table.rows.argmax(0).tolist()):
        if table.rows[row, column] > -math.inf:
            won.setdefault(row, []).append(KINDS[column])
    return [
        json.loads(str(table.labels[table.codes[row]])) | {"kinds": kinds}
        for row, kinds in won.items()
    ]


def _listed(name: str, values: Any) -> Sequence[Any]:
    if isinstance(values, str) or not hasattr(values, "__len__"):
        raise TypeError(f"`{name}` must be a list with one text per sample, got {values!r:.60}.")
    return values if isinstance(values, list | tuple) else list(to_list(values))


def _labels(axis: Any, labels: Any, count: int) -> Sequence[Any]:
    read_labels(f"by[{axis!r}]", labels, count)
    listed = labels.tolist() if hasattr(labels, "tolist") else labels
    return [listed] * count if isinstance(listed, str | int) else list(listed)


def _text(name: str, value: Any) -> str:
    """A string, or a chat's messages."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and all(isinstance(each, Mapping) for each in value):
        return "\n".join(map(_message, value))
    raise TypeError(
        f"`{name}` must hold strings or chats. Decode token ids first; got {value!r:.60}."
    )


def _message(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list):
        content = " ".join(
            str(x.get("text", f"[{x.get('type')}]") if isinstance(x, Mapping) else x)
            for x in content
        )
    calls = message.get("tool_calls")
    parts = message.get("reasoning_content"), content, calls and json.dumps(calls, default=str)
    return f"{message.get('role', '')}: " + "\n".join(str(part) for part in parts if part)


def _shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return (
        f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-limit // 2 :]}"
    )
