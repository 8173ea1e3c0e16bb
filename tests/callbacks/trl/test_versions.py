"""What every supported TRL must do. `make test-trl-0.24` runs these on that version."""

import pytest
import torch

import rlmetrics
from tests.support.tiny_model import save_tiny_model

trl = pytest.importorskip("trl")
from datasets import Dataset  # noqa: E402

from rlmetrics.callbacks.trl import RLMetricsMixin  # noqa: E402

OURS = "rlmetrics/train/"
pytestmark = pytest.mark.filterwarnings("ignore")


def length(completion_ids, **kwargs):
    return [float(len(ids)) for ids in completion_ids]


def train(base, config, tmp_path, **options):
    class Trainer(RLMetricsMixin, base):
        pass

    rows = {"prompt": ["a", "b c", "d e f", "g h i a"] * 8, "source": ["x", "y"] * 16}
    sizes = {"per_device_train_batch_size": 64, "num_generations": 8, "max_completion_length": 12}
    logging = {"logging_steps": 1, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    trainer = Trainer(
        model=save_tiny_model(tmp_path / "model"),
        reward_funcs=length,
        train_dataset=Dataset.from_dict(rows),
        args=config(tmp_path, max_steps=2, use_cpu=True, bf16=False, **sizes, **logging, **options),
        rlmetrics_settings={"by": ["source"]},
    )
    trainer.train()
    return trainer


@pytest.mark.parametrize("name", ["GRPO", "RLOO"])
def test_the_keys_equal_trls_own(name, tmp_path):
    trainer = train(getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config"), tmp_path)
    pairs = {
        "reward": "reward",
        "mean_gen_tokens_per_sample": "completions/mean_length",
        "truncation_rate": "completions/clipped_ratio",
        "cumulative_tokens": "num_tokens",
        "zero_variance_group_fraction": "frac_reward_zero_std",
    }
    for row in trainer.state.log_history[:2]:
        found = {theirs: row[OURS + ours] for ours, theirs in pairs.items()}
        assert found == pytest.approx({theirs: row[theirs] for theirs in found})
        assert sum(row.get(f"{OURS}by_source/{x}/num_samples", 0) for x in "xy") == 64
    assert len(rlmetrics.load_run(tmp_path)) == 2


@pytest.mark.skipif(not trl.__version__.startswith("0."), reason="test_mixin.py covers TRL 1")
@pytest.mark.parametrize("iterations", [1, 2])
@pytest.mark.parametrize("scale,cause", [(1.0, "exact"), (0.6, "temperature")])
def test_the_samplers_logprobs_of_trl_0_24_are_compared(tmp_path, iterations, scale, cause):
    @torch.no_grad()
    def as_vllm(self, prompts, images):
        prompt_ids = self.processing_class(prompts)["input_ids"]
        completions, logprobs = [[] for _ in prompts], [[] for _ in prompts]
        for prompt, ids, row in zip(prompt_ids, completions, logprobs, strict=True):
            while len(ids) < 12 and ids[-1:] != [1]:
                logits = self.model(torch.tensor([prompt + ids])).logits[0, -1]
                sampler = torch.distributions.Categorical(logits=logits / scale)
                ids.append(int(sampler.sample()))
                row.append(float(sampler.logits[ids[-1]]))
        return prompt_ids, completions, logprobs, {}

    base = type("WithEngine", (trl.GRPOTrainer,), {"_generate_single_turn": as_vllm})
    trainer = train(base, trl.GRPOConfig, tmp_path, num_iterations=iterations)
    row = trainer.state.log_history[0]
    assert row[OURS + "compared_tokens"] == row[OURS + "num_gen_tokens"]
    assert trainer.rl_tracker.diagnose().cause == cause
