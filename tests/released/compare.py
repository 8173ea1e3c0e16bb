"""Compares results with released ones. Keys may be added, and nothing else may change."""

import pytest

from tests.released.programs import typed


def assert_keeps(values, released):
    assert released
    current = typed(values)
    expected = {
        key: [kind, value if isinstance(value, int) else pytest.approx(value, rel=1e-6, abs=0)]
        for key, (kind, value) in released.items()
    }
    assert {key: current.get(key) for key in released} == expected


def assert_keeps_rows(rows, released):
    assert len(rows) == len(released)
    for row, expected in zip(rows, released, strict=True):
        assert_keeps(row, expected)
