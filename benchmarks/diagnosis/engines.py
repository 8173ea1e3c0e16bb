"""Sample with CTranslate2 and `llama-server`, and keep the log-probs that they report."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from math import log
from pathlib import Path
from typing import Any

import ctranslate2


@dataclass(frozen=True)
class Sampling:
    """An engine's settings. The defaults draw from the model as it is."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    presence: float = 0.0
    frequency: float = 0.0
    processed: bool = False  # ask llama-server for probabilities from after these settings

    @property
    def filters(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    @property
    def penalises(self) -> bool:
        return self.repetition != 1 or self.presence != 0 or self.frequency != 0

    def __str__(self) -> str:
        changed = [f"{k}={v}" for k, v in vars(self).items() if v != getattr(Sampling, k)]
        return " ".join(changed) or "plain"


Reply = list[tuple[int, float]]  # each token, with its log-prob
Request = tuple[list[list[int]], Sampling]  # one rollout's prompts, and how to sample them


def sample_ctranslate2(
    name: str, precision: str, requests: list[Request], length: int, folder: Path
) -> Iterator[list[Reply]]:
    """`precision` is a compute type, or `int8_weights` for 8-bit weights run in float32."""
    stored = "int8" if precision == "int8_weights" else "float32"
    computed = "float32" if precision == "int8_weights" else precision
    path = folder / f"{Path(name).name}.{stored}.ct2"
    if not path.exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(path), quantization=stored)
    vocabulary = json.loads((path / "vocabulary.json").read_text())
    generator = ctranslate2.Generator(str(path), compute_type=computed, intra_threads=1)
    for prompts, sampling in requests:
        replies: list[Reply] = [[] for _ in prompts]

        def keep(step: Any, replies: list[Reply] = replies) -> bool:
            replies[step.batch_id].append((step.token_id, step.log_prob))
            return len(replies[step.batch_id]) >= length

        results = generator.generate_batch(
            [[vocabulary[token] for token in prompt] for prompt in prompts],
            max_length=length + max(map(len, prompts)),
            include_prompt_in_result=False,
            return_scores=True,
            return_end_token=True,
            callback=keep,
            sampling_temperature=sampling.temperature,
            sampling_topk=sampling.top_k,
            sampling_topp=sampling.top_p,
            repetition_penalty=sampling.repetition,
        )
        for reply, result in zip(replies, results, strict=True):
            if [token for token, _ in reply] != result.sequences_ids[0][-len(reply) :]:
                raise RuntimeError("CTranslate2's callback and its result name different tokens")
        yield replies


@contextmanager
def _server(model: Path, slots: int) -> Iterator[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = (
        f"--host 127.0.0.1 --port {port} --threads 1 --threads-batch 1 --parallel {slots} "
        f"--ctx-size {256 * slots} --threads-http {slots + 2} --cache-ram 0 --no-warmup "
        "--flash-attn off --cache-type-k f32 --cache-type-v f32"
    )
    output = model.with_suffix(".log")
    with output.open("w") as file:
        command = ["llama-server", "--model", str(model), *options.split()]
        process = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        for _ in range(600):
            if process.poll() is not None:
                break
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
            except OSError:
                time.sleep(0.1)
            else:
                yield f"http://127.0.0.1:{port}"
                return
        raise RuntimeError(f"llama-server did not start; see {output}")
    finally:
        process.kill()
        process.wait()


def _complete(url: str, prompts: list[list[int]], s: Sampling, length: int) -> list[Reply]:
    def one(prompt: list[int]) -> Reply:
        body = {
            "prompt": prompt,
            "n_predict": length,
            "n_probs": 1,
            "return_tokens": True,
            "cache_prompt": False,
            "post_sampling_probs": s.processed,
            "temperature": s.temperature,
            "top_k": s.top_k,
            "top_p": s.top_p,
            "min_p": s.min_p,
            "repeat_penalty": s.repetition,
            "presence_penalty": s.presence,
            "frequency_penalty": s.frequency,
        }
        with urllib.request.urlopen(f"{url}/completion", json.dumps(body).encode(), 900) as answer:
            reply = json.load(answer)
        entries = reply["completion_probabilities"]
        if [entry["id"] for entry in entries] != reply["tokens"]:
            raise RuntimeError("llama-server left a token without its log-prob")
        return [(e["id"], log(e["prob"]) if s.processed else e["logprob"]) for e in entries]

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(one, prompts))


def sample_llama_server(model: Path, requests: list[Request], length: int) -> list[list[Reply]]:
    """Serve all rollouts at once, since llama.cpp hands 32 rows or more to a fast BLAS."""
    slots = sum(len(prompts) for prompts, _ in requests)
    with _server(model, slots) as url, ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda r: _complete(url, r[0], r[1], length), requests))
