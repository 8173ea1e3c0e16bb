"""Record labelled rollouts from CTranslate2 and `llama-server`, scored by transformers.

    python -m benchmarks.diagnosis.record SPLIT [--out DIR] [--models DIR]

It needs the packages `ctranslate2` and `gguf`, and `llama-server` and `llama-quantize` on the
path. Never tune on `held_out`. The cases of one rollout share its tokens, so they are not
independent; `rollouts` in each file says which it was made of.
"""

import argparse
import functools
import itertools
import random
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import ctranslate2
import torch

from benchmarks.diagnosis.cases import Case, as_saved
from benchmarks.diagnosis.engines import Reply, Sampling, sample_ctranslate2, sample_llama_server
from benchmarks.diagnosis.faults import Trainer
from benchmarks.diagnosis.gguf_files import gguf_file
from benchmarks.diagnosis.scoring import Row
from benchmarks.diagnosis.splits import CT2, SPLITS, Round, Split

GROUPS = 4


def rollouts(
    trainer: Trainer, plan: Round, settings: list[Sampling], folder: Path
) -> Iterator[list[Row]]:
    precision, group_size, length = plan.precision, plan.group_size, plan.length
    requests = []
    for sampling in settings:
        texts = random.sample(trainer.split.prompts, GROUPS)
        requests.append(([trainer.prompt(t) for t in texts for _ in range(group_size)], sampling))
    sampled: Iterable[list[Reply]]
    if plan.engine == CT2:
        name = trainer.model.name_or_path
        sampled = sample_ctranslate2(name, precision, requests, length, folder)
    else:
        null_byte = trainer.tokenizer.convert_tokens_to_ids("Ā")
        file = gguf_file(trainer.model, null_byte, precision, folder)
        sampled = sample_llama_server(file, requests, length)
    for (prompts, _), replies in zip(requests, sampled, strict=True):
        rows = []
        for prompt, reply in zip(prompts, replies, strict=True):
            tokens, eos = [token for token, _ in reply], trainer.tokenizer.eos_token_id
            end = tokens.index(eos) + 1 if eos in tokens else len(tokens)
            sampler, unscored = torch.tensor([lp for _, lp in reply[:end]]), torch.empty(0)
            rows.append(Row(prompt, tokens[:end], sampler, unscored, unscored))
        yield rows


def kl(rows: list[Row]) -> float:
    gap = torch.cat([row.trainer - row.sampler for row in rows]).double()
    return float((gap.expm1() - gap).mean())


def with_large_batch(
    case: Case, rollout: int, earlier: dict[int, Case]
) -> Iterator[tuple[Case, list[int]]]:
    """Yield the case, and then its rows joined with those of earlier rollouts with its fault."""
    yield case, [rollout]
    earlier[rollout] = case
    # Joined batches would have other padding and other workers than the fault had.
    joinable = "padding" not in case.causes and not case.one_worker and case.pack_size in (None, 4)
    if joinable and len(earlier) > 1:
        yield replace(case, rows=[r for c in earlier.values() for r in c.rows]), list(earlier)


def record(split: Split, folder: Path, first_round: int) -> Iterator[dict[str, Any]]:
    load = functools.cache(lambda name: Trainer(name, split))
    upcoming = {engine: itertools.cycle(values) for engine, values in split.settings.items()}
    pools: dict[tuple[Any, ...], dict[int, Case]] = defaultdict(dict)
    numbers = itertools.count()
    for position, plan in enumerate(split.rounds):
        name, engine, precision = plan.model, plan.engine, plan.precision
        settings = [Sampling()] * plan.plain + list(itertools.islice(upcoming[engine], plan.faulty))
        numbered = [(next(numbers), sampling) for sampling in settings]
        if position < first_round:
            continue
        random.seed(f"{split.seed} {position}")
        trainer, healthy = load(name), list[Row]()
        sampled = rollouts(trainer, plan, settings, folder)
        for (number, sampling), rows in zip(numbered, sampled, strict=True):
            for index, small in enumerate(trainer.cases(rows, sampling)):
                if index == 0 and not small.causes:
                    healthy = small.rows
                pool = pools[name, engine, precision, small.setting]
                for case, sources in with_large_batch(small, number, pool):
                    yield as_saved(case, split.tool_gap) | {
                        # An engine's fault cannot be undone, so the last plain rollout stands in.
                        "noise_kl": kl(healthy),
                        "engine": engine,
                        "model": name,
                        "precision": precision,
                        "rollouts": sources,
                    }
        print(
            f"{time.strftime('%X')} {name}, {engine}, {precision}: KL {kl(healthy):.1e}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=SPLITS)
    parser.add_argument("--out", type=Path, default=Path("build/recorded"))
    parser.add_argument(
        "--models", type=Path, default=Path("build/models"), help="converted models"
    )
    parser.add_argument("--first-round", type=int, default=0, help="go on after an interruption")
    args = parser.parse_args()
    split, out = SPLITS[args.split], args.out / args.split
    done = len(list(out.glob("*.pt")))
    if done and not args.first_round:
        parser.error(f"{out} already holds cases; remove it or choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    args.models.mkdir(parents=True, exist_ok=True)
    random.seed(split.seed)
    torch.manual_seed(split.seed)
    ctranslate2.set_random_seed(split.seed)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for number, case in enumerate(record(split, args.models, args.first_round), done):
        torch.save(case, out / "unfinished")  # so that a reader never meets half a file
        (out / "unfinished").rename(out / f"{number}.pt")


if __name__ == "__main__":
    main()
