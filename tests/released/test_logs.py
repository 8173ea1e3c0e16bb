"""Every key that release 0.1.0 logged keeps its value and its type."""

import pytest

from tests.released.compare import assert_keeps_rows
from tests.released.programs import LOGS, read_json

RELEASED_LOGS = read_json("logs")


@pytest.mark.parametrize("program", RELEASED_LOGS)
def test_values_and_types(program):
    assert_keeps_rows(LOGS[program](), RELEASED_LOGS[program])
