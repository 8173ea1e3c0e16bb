"""Sample real models and cause each sampler-trainer fault on purpose.

    python -m benchmarks.diagnosis.make_rollouts {tune,held_out} [--out DIR]

The two splits share no model, seed, temperature or filter setting. Develop rules on `tune`; after
a change that `held_out` prompted, give it a new seed. Every fault lies on top of a sampler with
reduced precision.
"""

import argparse
import copy
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = {
    "low entropy": [
        "Count upwards: 1, 2, 3, 4, 5, 6, 7, 8, 9,",
        "List the days of the week, twice. Monday, Tuesday, Wednesday,",
        "Repeat this: the red fox sleeps. the red fox sleeps. the red fox sleeps. the red",
        "Write a Python function that adds two numbers.\ndef add(a, b):",
        "The months are January, February, March,",
        "Continue the table. 2 x 1 = 2, 2 x 2 = 4, 2 x 3 = 6, 2 x 4 = 8, 2 x 5 =",
        "Say the alphabet: a, b, c, d, e,",
        "Go on: one, two, three, four, five, six, seven, eight,",
    ],
    "high entropy": [
        "Tell a story.",
        "Write a strange poem about a lighthouse that has forgotten the sea.",
        "Invent a dish that nobody has cooked before, and describe its taste.",
        "What would a city built by birds look like?",
        "Explain why the sky is blue, then why sunsets are red, in words a child would follow.",
        "Give advice to someone starting a new job.",
        "Describe the worst holiday you can imagine, from the first morning to the trip home.",
        "Argue that winter is the best season.",
    ],
}
SHAPES = [(16, 32), (8, 64), (32, 16), (16, 32), (4, 128), (16, 64)]
NOISES = ["kl=1e-3", "bfloat16", "kl=1e-3", "int8", "kl=1e-3", "kl=1e-4", "kl=1e-3"]


@dataclass(frozen=True)
class Split:
    seed: int
    rounds: dict[str, int]  # per model; a round samples each of the four kinds of rollout once
    temperatures: tuple[float, ...]
    filters: tuple[dict[str, float], ...]
    misrouted: tuple[float, ...]


SPLITS = {
    "tune": Split(
        seed=1,
        rounds={"distilbert/distilgpt2": 14, "HuggingFaceTB/SmolLM2-135M-Instruct": 21},
        temperatures=(0.7, 1.2, 0.9, 0.5, 1.1),
        filters=({"top_p": 0.9}, {"top_k": 50}, {"top_p": 0.97}, {"top_k": 10}, {"top_p": 0.7}),
        misrouted=(0.01, 0.03),
    ),
    "held_out": Split(
        seed=3,
        rounds={
            "EleutherAI/pythia-160m": 10,
            "openai-community/gpt2": 5,
            "HuggingFaceTB/SmolLM2-360M-Instruct": 5,
        },
        temperatures=(0.6, 1.3, 0.85, 0.8, 1.15),
        filters=({"top_p": 0.95}, {"top_k": 20}, {"top_p": 0.8}, {"top_k": 100}, {"top_k": 40}),
        misrouted=(0.015, 0.025),
    ),
}


def with_weights(model: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Copy the model with every matrix inside its blocks changed."""
    changed = copy.deepcopy(model)
    for weight in changed.parameters():
        if weight.ndim == 2 and model.config.vocab_size not in weight.shape:
            weight.copy_(change(weight))
    return changed


def jittered(model: Any, kl: float, probe: Tensor) -> Any:
    """Copy the model with random weight error scaled to about `kl` on the probe's tokens."""

    def jitter(scale: float) -> Any:
        return with_weights(model, lambda w: w * (1 + scale * torch.randn_like(w)))

    trial = 3e-3
    exact, noisy = (m(probe).logits.log_softmax(-1) for m in (model, jitter(trial)))
    measured = float((noisy.exp() * (noisy - exact)).sum(-1).mean())
    return jitter(trial * (kl / measured) ** 0.5)


def to_int8(weight: Tensor) -> Tensor:
    step = weight.abs().amax(-1, keepdim=True) / 127
    return (weight / step).round() * step


def noisy_sampler(model: Any, noise: str, probe: Tensor) -> Any:
    if noise == "int8":
        return with_weights(model, to_int8)
    if noise.startswith("kl="):
        return jittered(model, float(noise[3:]), probe)
    # Rounding weights and layer outputs gives bfloat16's error at float32's speed on a CPU.
    sampler = with_weights(model, lambda w: w.bfloat16().float())
    for layer in sampler.base_model.modules():
        if hasattr(layer, "weight"):
            layer.register_forward_hook(lambda _layer, _in, out: out.bfloat16().float())
    return sampler


@contextmanager
def misrouting(model: Any, tokens: Tensor) -> Iterator[None]:
    """Give `tokens` another token's output in the last MLPs, as a different expert would."""

    def swap(_layer: nn.Module, _inputs: Any, out: Tensor) -> Tensor:
        return torch.where(tokens[..., None], out.roll(3, dims=1), out)

    mlps = [layer for name, layer in model.named_modules() if name.endswith(".mlp")]
    hooks = [mlp.register_forward_hook(swap) for mlp in mlps[-max(2, len(mlps) // 4) :]]
    yield
    for hook in hooks:
        hook.remove()


class Rollout:
    """One sampled batch, with the ways of scoring it."""

    def __init__(self, model: Any, sampler: Any, prompts: Any, length: int, **sampling: Any):
        eos = model.config.eos_token_id
        settings = {"temperature": 1.0, "top_k": 0, "top_p": 1.0} | sampling
        out = sampler.generate(
            **prompts,
            **settings,
            do_sample=True,
            max_new_tokens=length,
            pad_token_id=eos,
            output_scores=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
        self.model, self.ids, self.prompt_mask = model, out.sequences, prompts["attention_mask"]
        self.tokens = self.ids[:, self.prompt_mask.shape[1] :]
        ended = self.tokens == eos
        self.mask = ended.cumsum(1) - ended.long() == 0
        scores = torch.stack(out.scores, 1)
        self.kept = scores.isfinite()
        self.processed = self.pick(scores)
        self.raw = self.pick(torch.stack(out.logits, 1))
        self.all_logits = self.forward()
        self.logits = self.all_logits[:, :-1]
        self.trainer = self.pick(self.logits)

    def pick(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1).gather(-1, self.tokens[..., None])[..., 0]

    def forward(self, model: Any = None, attend_to_padding: bool = False) -> Tensor:
        attention = torch.cat([self.prompt_mask, torch.ones_like(self.tokens)], 1)
        if attend_to_padding:
            attention = torch.ones_like(attention)
        logits: Tensor = (model or self.model)(
            self.ids,
            attention_mask=attention,
            position_ids=(attention.cumsum(1) - 1).clamp(min=0),
            logits_to_keep=self.tokens.shape[1] + 1,
        ).logits
        return logits

    def case(self, cause: str, setting: str, trainer: Tensor, sampler: Tensor) -> dict[str, Any]:
        gap = (self.trainer - self.raw)[self.mask].double()
        return {
            "cause": cause,
            "setting": setting,
            "noise_kl": float((gap.expm1() - gap).mean()),
            "trainer_logprobs": trainer,
            "sampler_logprobs": sampler,
            "mask": self.mask,
            "prompt_mask": self.prompt_mask,
            "policy_lag": 2 if cause == "stale" else 0,
        }


def round_of_cases(
    sample: Callable[..., Rollout], split: Split, index: int
) -> Iterator[dict[str, Any]]:
    temperature = split.temperatures[index % len(split.temperatures)]
    token_filter = split.filters[index % len(split.filters)]
    share = split.misrouted[index % len(split.misrouted)]

    r = sample()
    yield r.case("noise", "plain", r.trainer, r.raw)
    yield r.case("shifted", "trainer late", r.trainer.roll(1, 1), r.raw)
    yield r.case("unrelated", "logits not shifted", r.pick(r.all_logits[:, 1:]), r.raw)
    yield r.case("padding", "no mask", r.pick(r.forward(attend_to_padding=True)[:, :-1]), r.raw)
    yield r.case("temperature", f"trainer {temperature}", r.pick(r.logits / temperature), r.raw)
    newer = jittered(r.model, 3e-3, r.ids[:1])
    yield r.case("stale", "other weights", r.pick(r.forward(newer)[:, :-1]), r.raw)

    r = sample()
    yield r.case("noise", "plain", r.trainer, r.raw)
    yield r.case("shifted", "trainer early", r.trainer.roll(-1, 1), r.raw)
    yield r.case("unrelated", "rows reordered", r.trainer.roll(1, 0), r.raw)
    with misrouting(r.model, torch.rand(r.ids.shape) < share):
        yield r.case("outliers", f"{share} misrouted", r.pick(r.forward()[:, :-1]), r.raw)

    r = sample(temperature=temperature)
    scaled = r.pick(r.logits / temperature)
    yield r.case("noise", f"both at {temperature}", scaled, r.processed)
    yield r.case("temperature", f"sampler {temperature}", r.trainer, r.processed)
    yield r.case("temperature", f"trainer {temperature}, raw sampler", scaled, r.raw)

    r = sample(**token_filter)
    filtered = r.pick(r.logits.masked_fill(~r.kept, -torch.inf))
    yield r.case("noise", f"neither renormalised, {token_filter}", r.trainer, r.raw)
    yield r.case("sampling_filter", f"sampler {token_filter}", r.trainer, r.processed)
    yield r.case("sampling_filter", f"trainer {token_filter}", filtered, r.raw)


def cases_of(name: str, split: Split) -> Iterator[dict[str, Any]]:
    tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    probe = tokenizer(" ".join(PROMPTS["high entropy"]), return_tensors="pt")["input_ids"]

    for index, noise in zip(range(split.rounds[name]), itertools.cycle(NOISES)):
        sampler = noisy_sampler(model, noise, probe)
        text, (rows, length) = random.choice(list(PROMPTS)), random.choice(SHAPES)

        def sample(**sampling: Any) -> Rollout:
            prompts = random.sample(PROMPTS[text] * 4, rows)  # noqa: B023
            if tokenizer.chat_template:
                chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
                prompts = tokenizer.apply_chat_template(
                    chats, tokenize=False, add_generation_prompt=True
                )
            batch = tokenizer(prompts, return_tensors="pt", padding=True)
            return Rollout(model, sampler, batch, length, **sampling)  # noqa: B023

        for case in round_of_cases(sample, split, index):
            yield case | {"model": name, "noise": noise, "text": text}
        print(f"{name}: round {index + 1} of {split.rounds[name]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=SPLITS)
    parser.add_argument("--out", type=Path, default=Path("build/rollouts"))
    args = parser.parse_args()
    split = SPLITS[args.split]
    (args.out / args.split).mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    for name in split.rounds:
        random.seed(f"{split.seed} {name}")
        torch.manual_seed(split.seed)
        torch.save(list(cases_of(name, split)), args.out / args.split / f"{Path(name).name}.pt")


if __name__ == "__main__":
    main()
