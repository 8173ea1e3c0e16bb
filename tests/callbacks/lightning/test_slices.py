"""Slices, groups and own values through the dict that a Lightning step returns."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from rlmetrics.callbacks import RLMetricsCallback, get_tracker
from tests.callbacks.lightning.test_training import ours
from tests.support.data import Clock
from tests.support.fitting import Scripted, fit, loader, make_trainer, tokens

ONES = torch.ones(4, 5)
BATCH = {
    "env": ["math", "code", "math", "code"],
    "prompt_lengths": [2] * 4,
    "generation_mask": torch.tensor([[1, 1, 0, 1, 1]] * 3 + [[1, 0, 0, 0, 0]]),
    "loss_mask": torch.tensor([[1, 0, 0, 1, 1]] * 3 + [[1, 0, 0, 0, 0]]),
    "trainer_logprobs": -ONES,
    "sampler_logprobs": -ONES,
    "rewards": [1.1, 0.1, 0.1, 0.1],
    "reward_parts": {"correct": [1, 0, 0, 0]},
    "passed": [True, False, False, False],
    "group_ids": ["a", "b", "a", "b"],
    "pg_loss": ONES * torch.arange(5),
    "latency": [1.0, 2.0, 3.0, 4.0],
    "lr": 0.5,
}
EXPECTED = {
    "by_env/math/pass_at_1": 0.5,
    "by_env/math/pass_at_2": 1,
    "by_env/code/pass_at_2": 0,
    "by_env/math/reward_part/correct": 0.5,
    "by_env/code/num_gen_tokens": 5,
    "by_env/code/mean_turns": 1.5,
    "by_turn/0/compared_tokens": 4,
    "by_turn/1/compared_tokens": 6,
    "pg_loss": 2.1,
    "by_env/code/pg_loss": 1.75,
    "latency_max": 4,
    "by_env/math/latency_sum": 4,
    "lr": 0.5,
}
VALUES = {"pg_loss": ["mean"], "latency": ["max", "sum"], "lr": ["mean"]}


def returning(outputs):
    return Scripted(lambda *_: outputs)


@pytest.mark.filterwarnings("error:rlmetrics")
def test_every_loop_gets_the_keys_and_a_checkpoint_can_follow_one(tmp_path):
    callback = RLMetricsCallback(by=["env"], values=VALUES, prog_bar=["by_env/math/reward", "lr"])
    best = ModelCheckpoint(tmp_path, monitor="val/by_env/math/pass_at_1", mode="max")
    settings = {"enable_checkpointing": True, "num_sanity_val_steps": 1}
    trainer = fit([0], callback, best, module=returning(BATCH), val=[[0]], **settings)
    assert best.best_model_score == 0.5
    assert trainer.progress_bar_metrics.keys() == {"health", "by_env/math/reward", "lr"}
    tester = make_trainer(callback)
    tester.test(returning(BATCH), loader([0]), verbose=False)
    logged = {k: v for row in (*trainer.logger.rows, *tester.logger.rows) for k, v in row.items()}
    for loop in ("train", "val", "test"):
        assert {key: logged[f"{loop}/{key}"] for key in EXPECTED} == pytest.approx(EXPECTED)
    assert callback.tracker.summary().splitlines()[-3:] == [
        "  by env, whole run    samples     length     reward         KL",
        "    code                     2        2.5        0.1          0",
        "    math                     2        4.0        0.6          0",
    ]


@pytest.mark.filterwarnings("ignore:rlmetrics")
def test_a_row_of_several_steps():
    clock = Clock()

    def step(module, index):
        tracker = get_tracker(module)
        clock.wait(1)
        tracker.record("x", [index, torch.nan], stats=["sum", "count", "p100"], by={"env": index})
        if index == 1:
            tracker.record_tokens(**tokens(4), stage="trained")
        return tokens(10) | {"rewards": [index - 1] * 2, "group_ids": [0, 0]}

    callback = RLMetricsCallback(every_n_steps=2, clock=clock, prefix="")
    (row,) = fit([1, 2], callback, module=Scripted(step)).logger.rows
    assert [row[key] for key in ("x_sum", "x_count", "x_invalid")] == [1.5, 1, 2]
    assert (row["x_p100"], row["by_env/2/x_sum"]) == (pytest.approx(2, rel=0.01), 1)
    assert row["zero_variance_group_fraction"] == 1  # an id means another group in the next step
    assert row["training_throughput_per_gpu"] == (4 + 10) / 2


@pytest.mark.parametrize(
    "entry",
    [
        {"passed": [3, 0, 0, 2]},
        {"passed": 0.25},
        {"group_ids": [0.5] * 4},
        {"group_ids": ["a", "b"]},
        {"reward_parts": torch.ones(4, 2)},
        {"reward_parts": {"format": 0.5}},
    ],
)
def test_a_bad_entry_raises_in_the_first_step_and_later_costs_the_call(entry):
    good, (name,) = {"rewards": [1, 0, 0, 0]}, entry
    with pytest.raises((TypeError, ValueError), match=name):
        fit([0], module=returning(good | entry))
    with pytest.warns(UserWarning) as caught:
        module = Scripted(lambda _, is_bad: good | entry if is_bad else good)
        logger = fit([0, 1, 1], module=module).logger
    assert [name in message for message in ours(caught)] == [True]
    assert (logger.steps("train/reward"), logger.steps("train/refused_calls")) == ([0], [1, 2])


@pytest.mark.filterwarnings("error:rlmetrics")
@pytest.mark.parametrize(
    ("opted_out", "expected"), [([], 1 / 3), (["group_ids"], 0.5), (["group_ids", "passed"], 1)]
)
def test_beside_group_size_ids_and_verdicts_are_read_unless_opted_out_of(opted_out, expected):
    outputs = {"rewards": [1] * 4, "passed": [1, 1, 0, 0], "group_ids": [0, 0, 1, 2]}
    callback = RLMetricsCallback(group_size=2, input_names=dict.fromkeys(opted_out))
    logger = fit([0], callback, module=returning(outputs)).logger
    assert logger.column("train/pass_at_1") == [pytest.approx(expected)]


@pytest.mark.filterwarnings("error:rlmetrics")
def test_an_entry_that_is_opted_out_of_is_neither_checked_nor_missed():
    callback = RLMetricsCallback(input_names={"passed": None, "sampler_logprobs": None})
    (row,) = fit([0], callback, module=returning(BATCH | {"passed": "mostly"})).logger.rows
    assert row["train/reward"] == pytest.approx(0.35) and "train/compared_tokens" not in row


def test_verdicts_that_stop_fitting_cost_the_call_and_give_no_other_pass_rate():
    module = Scripted(lambda _, last: BATCH | {"passed": [True, False, False, last or None]})
    with pytest.warns(UserWarning, match="`passed`"):
        logger = fit([1, 0], module=module).logger
    assert (logger.column("train/pass_at_1"), logger.steps("train/refused_calls")) == ([0.5], [1])


def test_a_generation_mask_of_another_shape_gives_the_mismatch_no_turns():
    outputs = BATCH | {"generation_mask": torch.ones(4, 9)}
    (row,) = fit([0], module=returning(outputs)).logger.rows
    assert row["train/compared_tokens"] == 10 and not any("by_turn" in key for key in row)


def test_the_loss_as_an_own_value_is_not_divided_by_the_accumulation():
    class Module(Scripted):
        def loss(self):
            return 0 * super().loss() + 3

    callback = RLMetricsCallback(values=["loss"], rename={"loss": "objective"})
    logger = fit([1, 1], callback, module=Module(), accumulate_grad_batches=2).logger
    assert logger.column("train/objective") == [3]


def test_an_axis_or_a_value_that_the_dict_lacks_is_warned_of():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit([1, 2], RLMetricsCallback(by=["env"], values=["kl"]))
    (message,) = ours(caught)
    assert "'env'" in message and "'kl'" in message


@pytest.mark.parametrize(
    "setting",
    [
        {"by": "env"},
        {"values": {"x": ["median"]}},
        {"values": [3]},
        {"max_slices": 10**6},
        {"ratio_bounds": (2, 0.5)},
    ],
)
def test_bad_settings_fail_in_the_constructor(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))}|stats"):
        RLMetricsCallback(**setting)
