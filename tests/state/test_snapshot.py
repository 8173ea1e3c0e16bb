"""The value and its two merges, on tables whose keys nobody declared."""

from collections import defaultdict

import numpy as np
import pytest
import torch

from rlmetrics._state.collective import FIRST_ENVELOPE, Envelope
from rlmetrics._state.encoding import decode_many, encode
from rlmetrics._state.fields import LogSum, Lowest, Max, Min, Moments, Slowest, Sum, Tally
from rlmetrics._state.layout import Layout
from rlmetrics._state.snapshot import Snapshot
from rlmetrics._state.table import Table, TableName
from tests.support.ranks import Collectives, on_ranks

LAYOUT = Layout(Sum("total"), Slowest("seconds"), Max("high"), Min("low"), Moments("moments"))
LABELS = ["", "math", "数学", 3, "3", -7, None]
NAMES = [TableName("a"), TableName("a", "groups", "env"), TableName("b", "sketch")]


def entries(seed, count=60):
    random = np.random.default_rng(seed)
    items = [0, 1, -5, 2**62, -(2**63)] if seed % 2 else [0, 1, 2]
    return [
        (
            NAMES[random.integers(3)],
            LABELS[random.integers(7)],
            items[random.integers(len(items))],
            1e6 + random.normal(),
        )
        for _ in range(count)
    ]


def snapshot_of(entries):
    def row(x):
        return LAYOUT.row({"total": x, "seconds": x, "high": x, "low": x, "moments": (1, x, 0)})

    return Snapshot.of((n, Table.single(LAYOUT, row(x), key, item)) for n, key, item, x in entries)


def contents(snapshot):
    return {
        (name, table.labels[code], item): LAYOUT.read(row)
        for name, table in snapshot.tables.items()
        for code, item, row in zip(table.codes, table.items.tolist(), table.rows, strict=True)
    }


def grouped(entries):
    groups = defaultdict(list)
    for *key, value in entries:
        groups[tuple(key)].append(value)
    return groups


def assert_holds(snapshot, entries, seconds):
    found = contents(snapshot)
    assert found.keys() == grouped(entries).keys()
    for key, values in grouped(entries).items():
        totals = found[key]
        assert (totals["high"], totals["low"]) == (max(values), min(values))
        assert (totals["total"], totals["seconds"]) == pytest.approx((sum(values), seconds(key)))
        expected = [len(values), np.mean(values), np.var(values) * len(values)]
        assert totals["moments"] == pytest.approx(expected, rel=1e-6, abs=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_any_tree_of_merges_gives_the_same_value(seed):
    data, random = entries(seed), np.random.default_rng(seed)
    pool = [snapshot_of([entry]) for entry in data] + [Snapshot()]
    while len(pool) > 1:
        random.shuffle(pool)
        count = random.integers(2, 6)
        pool[:count] = [Snapshot.across_steps(pool[:count])]
    assert_holds(pool[0], data, lambda key: sum(grouped(data)[key]))


@pytest.mark.parametrize("seed", range(6))
def test_peers_with_other_tables_labels_and_sizes_decode_together(seed):
    ranks = [entries(10 * seed + rank, count) for rank, count in enumerate([40, 0, 1, 40, 9])]
    ranks += ranks[:2]
    messages = [encode(snapshot_of(data).tables, {}) for data in ranks]
    rows = np.zeros((len(ranks), max(map(len, messages))), dtype=np.uint8)
    for row, message in zip(rows, messages, strict=True):
        row[: len(message)] = np.frombuffer(message, dtype=np.uint8)
    merged = Snapshot.across_peers(Snapshot(*content) for _, content in decode_many(rows))
    everything = [entry for data in ranks for entry in data]
    assert_holds(merged, everything, lambda key: max(sum(grouped(data)[key]) for data in ranks))


def _gather_sizes(rank, size):
    envelope, found = Envelope(), []
    for length in (0, FIRST_ENVELOPE - 8, 100_000, 100_000, 110_000, *[10] * 257):
        message = bytes([rank + 1]) * (length if rank else 3)
        with Collectives() as collectives:
            rows, sizes = envelope.gather(message)
        assert [row[:n].tobytes() for row, n in zip(rows, sizes, strict=True)] == [
            b"\1" * 3,
            b"\2" * length,
        ]
        found.append(collectives.count)
    return found[:6], set(found[6:]), envelope.size


def test_the_envelope_grows_at_the_cost_of_one_collective_and_shrinks_for_free():
    assert on_ranks(2, _gather_sizes) == [([1, 1, 2, 1, 1, 1], {1}, FIRST_ENVELOPE)] * 2


@pytest.mark.parametrize("needed", [80_000, 102_400, 1_000_003])
def test_an_envelope_grows_to_the_next_kibibyte_a_quarter_above_the_need(needed):
    size = Envelope()._with_room(needed)
    assert size % 1024 == 0
    assert 0 <= size - needed * 5 // 4 < 1024


@pytest.mark.parametrize("form", [np.asarray, torch.from_numpy])
def test_calls_and_tables_merge_by_the_same_rules(form):
    random = np.random.default_rng(0)
    layout = Layout(*LAYOUT.fields, LogSum("log"), Lowest("first", (2, 40)), Tally("tally", (40,)))
    values = random.normal(size=(30, 5))
    keys = np.sort([random.permutation(500)[:40] for _ in values]).astype(float)
    keys[::3, 25:] = np.inf
    terms = dict.fromkeys(("total", "seconds", "high", "low", "log"), values[:, 0])
    terms["moments"] = np.stack([np.full(30, 5), values.mean(1), 5 * values.var(1)], 1)
    terms |= {"first": np.stack([keys, 2 * keys], 1), "tally": keys * Tally.COUNTS + 1}
    rows = np.vstack([layout.row(terms, (30,)), layout.empty_row])

    found = layout.read(np.asarray(layout.merge(form(rows))))

    first = values[:, 0]
    assert (found["total"], found["seconds"]) == pytest.approx((first.sum(), first.sum()))
    assert (found["high"], found["low"]) == (first.max(), first.min())
    assert found["log"] == pytest.approx(np.log(np.exp(first).sum()))
    assert found["moments"] == pytest.approx([150, values.mean(), 150 * values.var()])
    lowest, counts = (x[:40] for x in np.unique(keys, return_counts=True))
    assert found["first"].tolist() == [lowest.tolist(), (2 * lowest).tolist()]
    assert found["tally"].tolist() == (lowest * Tally.COUNTS + counts).tolist()
    empty = np.stack([layout.empty_row] * 2)
    assert layout.merge(form(empty)).tolist() == layout.empty_row.tolist()
