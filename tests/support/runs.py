"""Short runs with a record, and ways to read their report."""

import html
import re
from pathlib import Path

import torch
from click.testing import CliRunner

from rlmetrics import RLTracker
from rlmetrics._cli import main
from rlmetrics._record.reader import Record
from tests.diagnosis.test_cases import simulated
from tests.support.data import Clock


def command(*arguments):
    return CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False
    )


def page_of(log_dir, *options):
    output = log_dir / "report.html"
    result = command("report", log_dir, "-o", output, *options)
    assert result.exit_code == 0, result.output
    return output.read_text()


def text_of(page):
    body = re.sub(r"<(style|script).*?</\1>", "", page, flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def take_steps(tracker, steps, *, faulty=(), names=("w0", "w1"), clock=None, ids=None):
    """In the `faulty` steps, the second worker's log-probs are off by one token."""
    rows = []
    for step in steps:
        batch, by = simulated(seed=step), {"worker": [names[0]] * 12 + [names[1]] * 4}
        if step in faulty:
            batch["trainer_logprobs"][12:] = batch["trainer_logprobs"][12:].roll(1, 1)
        with tracker.phase("generation"):
            if clock:
                clock.wait(2)
        tracker.record_tokens(prompt_lengths=[5] * 16, generation_mask=batch["mask"], by=by)
        tracker.record_logprobs(**batch, by=by, sample_ids=ids)
        tracker.record_rewards(torch.full((16,), step / 10), by=by)
        rows.append(tracker.step())
    return rows


def write_fixture_run(log_dir):
    """Six steps with a fault from the fourth on, and a resume at the fifth."""
    clock = Clock()
    first, second = (RLTracker(log_dir=log_dir, clock=clock) for _ in range(2))
    take_steps(first, range(4), faulty=[3], clock=clock)
    second.load_state_dict({k: v for k, v in first.state_dict().items() if k != "log_dir"})
    take_steps(second, range(4, 6), faulty=[4, 5], clock=clock)


def kept_samples(log_dir):
    """The completions in a record, by step."""
    lines = Record(Path(log_dir)).evidence(".samples.jsonl")
    return {line["step"]: line["samples"] for line in lines}
