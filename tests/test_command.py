"""What scripts take from `diagnose` and `report`: exit codes, first words, JSON and files."""

import json
import shutil
from pathlib import Path

import pytest

from tests.stored.files import DATA, STORED
from tests.support.runs import command

EXACT = DATA / "rollouts" / "exact__fp32.safetensors"
SHIFTED = DATA / "rollouts" / "shifted__early.safetensors"


def is_page(path):
    return Path(path).read_text(encoding="utf-8").lower().startswith("<!doctype html")


@pytest.mark.parametrize(
    ("files", "code", "start"),
    [
        ([EXACT], 0, "exact (ok): "),
        ([SHIFTED], 1, "shifted (error): "),
        ([SHIFTED, SHIFTED], 1, "shifted (error): "),
    ],
)
def test_diagnose_starts_with_the_verdict_and_writes_nothing(files, code, start):
    result = command("diagnose", *files)
    assert (result.exit_code, result.stdout[: len(start)]) == (code, start)
    assert list(Path().iterdir()) == []


def test_diagnose_writes_a_page_and_keeps_its_json_clean():
    result = command("diagnose", SHIFTED, "--json", "-o", "gap.html")
    printed = json.loads(result.stdout)
    assert (result.exit_code, printed["cause"], printed["severity"]) == (1, "shifted", "error")
    assert printed.keys() >= {"message", "findings", "worst", "values"}
    assert printed["findings"][0].keys() >= {"cause", "severity", "message", "where", "estimate"}
    assert "Wrote gap.html" in result.stderr.splitlines() and is_page("gap.html")


@pytest.mark.parametrize(
    "line",
    ["diagnose", "diagnose missing.jsonl", "diagnose empty", "report missing", "report empty"],
)
def test_input_that_cannot_be_read_exits_with_2(line):
    Path("empty").mkdir()
    result = command(*line.split())
    assert result.exit_code == 2 and result.stderr


@pytest.mark.parametrize(("options", "output"), [([], "report.html"), (["-o", "a.html"], "a.html")])
def test_report_says_where_it_wrote_the_page(options, output):
    result = command("report", shutil.copytree(STORED / "0.3.0" / "record", "run"), *options)
    assert result.exit_code == 0
    assert f"Wrote {output}" in result.stdout.splitlines() and is_page(output)
