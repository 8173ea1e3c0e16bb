"""Make many labelled cases of one rollout, since sampling is what costs."""

import itertools
import random
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.diagnosis.cases import WORKERS, Case
from benchmarks.diagnosis.engines import Sampling
from benchmarks.diagnosis.make_rollouts import jittered
from benchmarks.diagnosis.scoring import Row, score
from benchmarks.diagnosis.splits import Split

# Each of these takes another forward pass, so the rollouts take turns at them.
_PASSES = itertools.cycle(
    (
        "padding",
        "packing",
        "later_turns",
        "position",
        "no_pattern",
        "unrelated",
        "packing",
        "later_turns",
        "position",
        "padding",
        "no_pattern",
    )
)
_SECOND_FAULTS = itertools.cycle(("padding", None, "position", None, "later_turns", None, None))


def engine_causes(sampling: Sampling) -> tuple[str, ...]:
    """What is wrong if the trainer knows nothing of the engine's settings."""
    if sampling.penalises:
        return ("penalty",)  # CTranslate2 applies it to its log-probs, unlike the other settings
    if not sampling.processed:
        return () if sampling == Sampling() else ("hidden_sampling",)
    if sampling.temperature == 0 or sampling.top_k == 1:
        return ("greedy",)
    return ("temperature",) * (sampling.temperature != 1) + ("sampling_filter",) * sampling.filters


class Trainer:
    """One model, and the mistakes that can be made in scoring with it."""

    def __init__(self, name: str, split: Split) -> None:
        self.split = split
        self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

    @cached_property
    def other_weights(self) -> Any:
        probe = torch.tensor([self.encode(" ".join(self.split.prompts[:6]))])
        return jittered(self.model, self.split.other_weights_kl, probe)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def prompt(self, text: str) -> list[int]:
        if self.tokenizer.chat_template:  # ChatML, without the long default system message
            return self.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
        return [self.tokenizer.bos_token_id, *self.encode(text)]

    def cases(self, rows: list[Row], sampling: Sampling) -> Iterator[Case]:
        """The first case is the rollout as a correct trainer at temperature 1 scores it."""
        causes = engine_causes(sampling)
        if not causes:
            yield from self._of_healthy(rows)
            return
        drawn_at, other = sampling.temperature, random.choice(self.split.trainer_temperatures)
        only_temperature = drawn_at not in (0, 1) and not sampling.filters
        second = drawn_at if only_temperature else other
        scored = score(self.model, rows, (1.0, second))
        temperature = drawn_at if "temperature" in causes else None
        plain = Case(causes, str(sampling), scored[1.0], temperature)
        yield from (plain, plain)  # each gets a layout and a lag of its own
        if causes == ("greedy",):
            return

        setting = f"{sampling}; trainer at {second}"
        if only_temperature and sampling.processed:
            yield from [Case((), setting, scored[second])] * 3
        elif only_temperature:
            # The tokens follow what the trainer reports, but not what the engine does.
            yield Case(("temperature",), setting, scored[second], 1 / second, causes)
        elif temperature is None and sampling.processed | sampling.penalises:
            yield Case((*causes, "temperature"), setting, scored[second], 1 / second)
        if len(causes) == 1:
            fault = next(_SECOND_FAULTS)
            found = self._wrong_pass(fault, rows) if fault else self._old_worker(plain.rows)
            for case in itertools.islice(found, 1):
                both, setting = causes + case.causes, f"{sampling}; {case.setting}"
                yield replace(case, causes=both, setting=setting, temperature=temperature)

    def _of_healthy(self, rows: list[Row]) -> Iterator[Case]:
        others = random.sample(self.split.trainer_temperatures, 2)
        scored = score(self.model, rows, (1.0, *others))
        rows = scored[1.0]
        for layout in ("padded", "padded", "turns", "packed"):
            yield Case((), "plain", rows, layouts=(layout,))
        for draw in range(3):
            yield Case((), f"plain, eight rows, draw {draw}", random.sample(rows, 8))
        for other in others:
            yield Case(("temperature",), f"trainer at {other}", scored[other], 1 / other)

        step = random.choice((1, -1))
        shifted = [
            replace(r, trainer=r.trainer.roll(step), entropy=r.entropy.roll(step)) for r in rows
        ]
        yield Case(("shifted",), f"trainer rolled by {step}", shifted)
        swapped = []
        for row, wrong in zip(rows, rows[5:] + rows[:5], strict=True):
            slots = torch.arange(len(row.tokens)) % len(wrong.tokens)
            swapped.append(replace(row, trainer=wrong.trainer[slots], entropy=wrong.entropy[slots]))
        yield Case(("unrelated",), "rows reordered", swapped)

        bad = random.sample(range(len(rows)), len(rows) // WORKERS)
        setting = f"a quarter rolled by {step}"
        yield Case(("shifted",), setting, _mixed(rows, {i: shifted[i] for i in bad}))
        far = max(others, key=lambda other: abs(other - 1))
        some = _mixed(rows, {i: scored[far][i] for i in bad})
        yield Case(("temperature",), f"a quarter at {far}", some, 1 / far, one_worker=tuple(bad))
        yield from self._old_worker(rows)
        for fault in itertools.islice(_PASSES, 3):
            yield from self._wrong_pass(fault, rows, others[0])

    def _old_worker(self, rows: list[Row]) -> Iterator[Case]:
        bad = random.sample(range(len(rows)), len(rows) // WORKERS)
        scored = score(self.other_weights, [rows[i] for i in bad])[1.0]
        pairs = list(zip(bad, scored, strict=True))
        causes, quarter = ("some_samples",), _mixed(rows, dict(pairs))
        yield Case(causes, "one worker on other weights", quarter, one_worker=tuple(bad))
        yield Case(causes, "a quarter on other weights", quarter)
        yield Case(causes, "two rows on other weights", _mixed(rows, dict(pairs[:2])))

    def _wrong_pass(self, fault: str, rows: list[Row], other: float = 1.0) -> Iterator[Case]:
        """Cause a fault in the forward pass: alone, and then with the `other` temperature."""
        case, options = Case((fault,), "", rows), dict[str, Any]()
        start, end = self.split.tool_gap
        if fault == "padding":
            width, pad = max(len(row.prompt) for row in rows), self.tokenizer.eos_token_id
            options["seen"] = [[pad] * (width - len(r.prompt)) + r.prompt + r.tokens for r in rows]
            case = replace(case, setting="left padding attended to", layouts=("padded", "turns"))
        elif fault == "packing":
            size = options["pack"] = random.choice((4, 4, len(rows)))
            case = replace(case, setting=f"packs of {size}", layouts=("packed",), pack_size=size)
        elif fault == "later_turns":
            tool = self.encode(self.split.tool_text)[: end - start]
            changed = random.choice((1, end - start))
            options["seen"] = [
                r.prompt
                + (r.tokens[:start] + tool[:changed] + r.tokens[start + changed :])[: len(r.tokens)]
                for r in rows
            ]
            case = replace(case, setting=f"{changed} tool tokens differ", layouts=("turns",))
        elif fault == "position":
            prompt = statistics.median_low(len(row.prompt) for row in rows)
            options["window"] = prompt + self.split.window_after
            case = replace(case, setting="sliding window", layouts=("padded", "padded", "packed"))
        elif fault == "unrelated":
            options["lookahead"] = 1
            case = replace(case, setting="logits not shifted")
        else:
            options["seen"] = [row.prompt[:1] + row.prompt + row.tokens for row in rows]
            case = replace(case, setting="two BOS")
        if fault in ("later_turns", "position") and sum(len(r.tokens) > end + 8 for r in rows) < 4:
            return  # too few replies reach the fault
        if fault in ("unrelated", "no_pattern"):
            other = 1.0
        scored = score(self.model, rows, (1.0, other), **options)
        yield replace(case, rows=scored[1.0])
        if other != 1 and random.random() < 0.5:
            yield replace(
                case,
                causes=(fault, "temperature"),
                setting=f"{case.setting}; trainer at {other}",
                rows=scored[other],
                temperature=1 / other,
            )


def _mixed(rows: list[Row], changed: dict[int, Row]) -> list[Row]:
    return [changed.get(index, row) for index, row in enumerate(rows)]
