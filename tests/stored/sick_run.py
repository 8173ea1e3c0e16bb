"""The run that release 0.3.0 stored. The expected values rest on it, so it stays as it is.

After `STEPS` steps, one alarm has cleared, four stand, and one is a step from being raised. The
faults last for that one step more.
"""

from safetensors.torch import load_file

from rlmetrics.extend import Check
from tests.stored.calls import Doubt
from tests.stored.files import DATA

STEPS, RECOVERY_STEPS = 36, 40


def failing_tools(rows):
    share = rows["tool_errors"][-1]
    if share <= 0.5:
        return None
    return {"text": f"{share:.0%} of the tool calls fail.", "estimate": {"after": share}}


def long_queue(rows):
    return "The queue is long." if rows["queue"][-1] > 100 else None


TOOLS = Check(
    "tools_down",
    failing_tools,
    needs=["tool_errors"],
    clear_rows=2,
    headline="The sandbox is down",
    advice="Restart the sandbox.",
)
QUEUE = Check("queue_long", long_queue, needs=["queue"], for_rows=3)
SETTINGS = {"checks": [TOOLS, QUEUE], "metrics": [Doubt()], "on_alarm": "ignore"}


def rollout(name):
    tensors = load_file(DATA / "rollouts" / f"{name}.safetensors")
    return tensors | {"mask": tensors.pop("generation_mask").bool()}


def record_step(tracker, step):
    def is_sick(since):
        return since <= step <= STEPS

    given = rollout("shifted__early" if is_sick(32) else "noise__bf16_sampler")
    mask, by = given["mask"], {"env": ["math"] * 12 + ["code"] * 4}
    truncated = [is_sick(20)] * 16
    tracker.record_tokens(prompt_lengths=[5] * 16, generation_mask=mask, truncated=truncated, by=by)
    ids = mask.flatten().cumsum(0).view_as(mask)
    tracker.record_logprobs(**given, token_ids=ids, by=by)
    tracker.record_metric("doubt", given["sampler_logprobs"], mask)

    math = [float((row + step) % 4 > 0) for row in range(48)]
    code = [0.0] * 16 if is_sick(24) else math[:16]
    tracker.record_rewards(math + code, group_size=8, by={"env": ["math"] * 48 + ["code"] * 16})

    tracker.record("loss", float("nan") if 3 <= step <= 6 else 0.5)
    tracker.record("tool_errors", 0.75 if is_sick(28) else 0.0)
    tracker.record("queue", 500 if is_sick(STEPS - 2) else 5)


def trl_trainer(model, max_steps, *, is_sick):
    """It saves to `out/` after its last step. If it is sick, rewards are 0 and its tools fail."""
    import trl
    from datasets import Dataset

    from rlmetrics.callbacks.trl import RLMetricsMixin
    from tests.support.data import Clock

    class Trainer(RLMetricsMixin, trl.GRPOTrainer):
        pass

    def graded(completion_ids, **kwargs):
        clock.wait(1)
        trainer.rl_tracker.record("tool_errors", 0.75 if is_sick else 0.0)
        return [0.0 if is_sick else float(row % 2) for row in range(len(completion_ids))]

    clock = Clock()
    config = trl.GRPOConfig(
        "out",
        max_steps=max_steps,
        per_device_train_batch_size=24,
        num_generations=2,
        max_completion_length=4,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to="none",
        disable_tqdm=True,
    )
    settings = {"clock": clock, "checks": [TOOLS], "mute": ["truncated"], "on_alarm": "ignore"}
    trainer = Trainer(
        model=model,
        reward_funcs=[graded],
        args=config,
        train_dataset=Dataset.from_dict({"prompt": ["a", "b c", "d e f", "g h i a"] * 3}),
        rlmetrics_settings=settings,
    )
    return trainer
