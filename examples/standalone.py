"""The metrics as plain torchmetrics objects, with no trainer."""

import torch

import rlmetrics

torch.manual_seed(0)
counts, jsd, step_time = rlmetrics.TokenCounts(), rlmetrics.JSDivergence(), rlmetrics.StepTime()

for _ in range(4):
    with step_time.measure():
        # A made-up rollout, drawn by a sampler that holds the trainer's logits in bfloat16.
        logits = 3 * torch.randn(16, 64, 100)
        sampler = torch.distributions.Categorical(logits=logits.bfloat16().float())
        tokens = sampler.sample()
        sampler_logprobs = sampler.log_prob(tokens)
        trainer_logprobs = torch.distributions.Categorical(logits=logits).log_prob(tokens)
        mask, truncated = rlmetrics.functional.build_generation_mask(tokens, eos_token_id=0)

    counts.update(prompt_lengths=[12] * 16, generation_mask=mask, truncated=truncated)
    jsd.update(trainer_logprobs, sampler_logprobs, mask)

for key, value in counts.compute().items():
    print(f"{key:30}{value.item():g}")
print(f"{'js_divergence_error':30}{jsd.compute():.3g}")
print(f"{'step_time':30}{step_time.compute():.3g}")

print("\nThe last rollout:", rlmetrics.diagnose(trainer_logprobs, sampler_logprobs, mask))
hotter = torch.distributions.Categorical(logits=logits / 1.3).log_prob(tokens)
print("\nScored at another temperature:", rlmetrics.diagnose(hotter, sampler_logprobs, mask))
