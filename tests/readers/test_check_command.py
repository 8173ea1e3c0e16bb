"""`rlmetrics check`."""

import json
from pathlib import Path

import click.testing
import pytest

from rlmetrics._cli import main
from tests.health.rows import broken, healthy
from tests.support.ranks import run_python
from tests.support.runs import command


@pytest.fixture(autouse=True)
def logs(_seeded_in_a_scratch_folder):
    for name, rows in {"good": healthy(0), "bad": broken("reward_collapse")}.items():
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def test_the_verdict_fits_a_screen_and_sets_the_exit_code():
    assert command("check", "good.jsonl").exit_code == 0
    result = command("check", "bad.jsonl")
    assert result.exit_code == 1 and len(result.stdout.splitlines()) < 24
    wanted = (
        "ERROR: 1 incident",
        "falling",
        "since step 150",
        "Not checked: reward_hack",
        "Columns",
    )
    assert all(words in result.stdout for words in wanted)
    assert command("check", "bad.jsonl", "--mute", "reward_collapse").exit_code == 0
    assert command("check", "bad.jsonl", "--name", "reward=ref_kl").exit_code == 0


@pytest.mark.parametrize("step", ["step", "Step", "iteration"])
def test_a_search_mentions_a_file_with_steps_but_no_known_metric(step):
    Path("top").mkdir()
    row = {f"x{n}": n for n in range(20)}
    Path("top/mine.jsonl").write_text("\n".join(json.dumps(row | {step: n}) for n in (1, 2)))
    Path("top/data.jsonl").write_text("\n".join(json.dumps(row) for _ in (1, 2)))
    message = command("check", "top").stderr
    assert "passed over top/mine.jsonl" in message and "data.jsonl" not in message


def test_one_bad_file_does_not_hide_the_others():
    Path("broken.csv").write_text("step,reward\n1,a lot\n")
    result = command("check", "--json", "good.jsonl", "broken.csv", "missing", "bad.jsonl")
    good, bad = map(json.loads, result.stdout.splitlines())
    assert (good["run"], good["severity"], bad["trend"]) == ("good.jsonl", "ok", "falling")
    assert bad["findings"][0]["where"]["since_step"] == 150 and "duplicates" in bad["unchecked"]
    assert (
        result.exit_code == 2
        and "broken.csv, line 2" in result.stderr
        and "missing" in result.stderr
    )


@pytest.mark.parametrize("option", ["--mute=colapse", "--name=reward", "--name=rewrd=ref_kl"])
def test_a_bad_option_is_refused(option):
    result = command("check", "good.jsonl", option)
    assert result.exit_code == 2 and not result.stdout


def test_colour_is_only_for_a_terminal_and_a_log_has_none():
    name = "rewards/\x1b]0;title\x07\u202e/mean"
    Path("a.json").write_text(
        json.dumps([{"step": 9 * n, "reward": 1, name: 0} for n in range(40)])
    )
    assert not {"\x1b", "\x07", "\u202e"} & set(command("check", "a.json").output)
    shown = click.testing.CliRunner().invoke(main, ["check", "a.json"], color=True).output
    assert "\x1b[33m" in shown and "\x1b]" not in shown and "dead_part" in shown


def test_it_imports_neither_torch_nor_numpy():
    code = """
import atexit, sys
atexit.register(lambda: print([name for name in ("torch", "numpy") if name in sys.modules]))
from rlmetrics._cli import main
main(["check", "good.jsonl"])
"""
    assert run_python("-c", code).split()[-1] == "[]"
