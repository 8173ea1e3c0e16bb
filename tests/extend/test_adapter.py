"""An adapter for a made-up trainer, from public names only. Ours use no others either."""

import inspect
import json
import re

import pytest
import torch

from rlmetrics import RLTracker
from rlmetrics.callbacks import RLMetricsCallback
from rlmetrics.extend import Run
from tests.support.fitting import tokens
from tests.support.ranks import ROOT


class Trainer:
    """It logs every second step, and validates and saves at the end."""

    def __init__(self, hooks):
        self.hooks, self.rows = hooks, []

    def fit(self, batches, checkpoint=None):
        self.hooks.begin(checkpoint)
        for step, batch in enumerate(batches, 1):
            stops = self.hooks.after_step(batch)
            if stops or step % 2 == 0:
                self.rows.append(self.hooks.row())
            if stops:
                break
        self.rows.append(self.hooks.validate(tokens(9)))
        return json.dumps(self.hooks.end())


class Adapter:
    def __init__(self, **settings):
        self.run = Run(loops=["val"], **settings)
        self.row = self.run.take_row

    def begin(self, checkpoint):
        if checkpoint:
            self.run.load_state_dict(json.loads(checkpoint))
        self.run.start(is_resumed=bool(checkpoint))

    def after_step(self, outputs):
        self.run.end_batch(outputs)
        self.run.end_step()
        return self.run.should_stop

    def validate(self, outputs):
        self.run.begin_evaluation()
        self.run.end_batch(outputs)
        (logs,) = self.run.evaluation_logs("val")
        self.run.end_evaluation()
        return logs

    def end(self):
        self.run.stop()
        return self.run.state_dict()


def test_rows_evaluations_and_a_resume():
    first, second = Trainer(Adapter()), Trainer(Adapter())
    second.fit([tokens(1), tokens(1)], first.fit([tokens(n) for n in (2, 4, 10, 20)]))
    assert [row["train/total_num_tokens"] for row in first.rows[:2]] == [3, 15]
    assert first.rows[2]["val/total_num_tokens"] == 9
    assert second.rows[0]["train/cumulative_tokens"] == 38


def test_bad_input_warns_and_an_alarm_stops():
    logprobs, trainer = -3 * torch.rand(16, 32), Trainer(Adapter(on_alarm="stop"))
    shifted = {"trainer_logprobs": logprobs.roll(1, 1), "sampler_logprobs": logprobs}
    with pytest.warns(UserWarning) as shown:
        trainer.fit([tokens(1), {"rewards": "bad"}, shifted, tokens(1)])
    assert trainer.rows[0]["train/refused_calls"] and len(trainer.rows) == 3
    assert any("Training stops" in str(each.message) for each in shown)


def test_adapters_docs_and_examples_import_nothing_private():
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.py")]
    files += [*ROOT.glob("callbacks/**/*.py"), *ROOT.glob("tests/extend/*.py")]
    private = r"^\s*(?:from|import) rlmetrics(?!\.callbacks)(?:[\w.]*\._|\S* import .*\b_).*"
    assert [line for file in files for line in re.findall(private, file.read_text(), re.M)] == [
        # Lightning's callback declares its arguments with these.
        "from rlmetrics._signatures import takes_fields_of",
        "from rlmetrics._tracker.settings import Settings",
    ]


def test_the_callback_has_the_trackers_settings_and_defaults():
    ours, theirs = (inspect.signature(each).parameters for each in (RLMetricsCallback, RLTracker))
    differing = [name for name, each in theirs.items() if ours[name].default != each.default]
    assert differing == ["is_replica"]


def test_none_is_an_adapters_default_for_bad_input():
    assert Run(on_bad_input=None).settings["on_bad_input"] == "warn"
