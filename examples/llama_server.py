"""Writes a transformers Llama as a GGUF file, and samples from it with llama.cpp's server."""

import contextlib
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import gguf

PROGRAM = "llama-server"
HOST = "127.0.0.1"
SLOTS = 16  # requests that the server decodes together
SLOT_TOKENS = 256
TIMEOUT = 60.0  # seconds, for the start and for each reply


def write_gguf(model: Any, vocabulary: Sequence[str], path: Path) -> None:
    """Write the matrices with 8 bits a weight. The server is sent ids, so no text is split."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("llama")
    writer.add_token_list(vocabulary)
    writer.add_eos_token_id(config.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    eight_bits = gguf.GGMLQuantizationType.Q8_0
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            # RoPE pairs neighbouring rows in llama.cpp, and a head's two halves in transformers.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        theirs = f"{names.get_name(name.removesuffix('.weight'))}.weight"
        if weight.ndim == 1:
            writer.add_tensor(theirs, weight.numpy())
        else:
            quantised = gguf.quantize(weight.numpy(), eight_bits)
            writer.add_tensor(theirs, quantised, raw_dtype=eight_bits)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def serving(model: Path) -> Iterator[int]:
    """Run a server for the block's duration, and give its port. Its log is beside the model."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    command = [PROGRAM, "--model", model, "--host", HOST, "--port", port, "--threads", 1]
    command += ["--parallel", SLOTS, "--ctx-size", SLOTS * SLOT_TOKENS, "--kv-unified"]
    command += ["--no-context-shift", "--no-cache-prompt", "--cache-ram", 0, "--no-warmup"]
    log = model.with_suffix(".log")
    with log.open("w") as output:
        server = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + TIMEOUT
        while not is_ready(port):
            if server.poll() is not None or time.monotonic() > deadline:
                ending = log.read_text(errors="replace")[-2000:]
                raise RuntimeError(f"{PROGRAM} did not start. Its log ends with:\n{ending}")
            time.sleep(0.02)
        yield port
    finally:
        server.kill()  # it holds nothing that must be saved
        server.wait()


def is_ready(port: int) -> bool:
    try:
        return request(port, "/health")[0] == 200
    except ConnectionError:
        return False


def complete(
    port: int, prompt: list[int], settings: Mapping[str, Any]
) -> tuple[list[int], list[float]]:
    """The generated ids, and their log-probs from before any sampling setting."""
    body = {"prompt": prompt, "n_probs": 1, "return_tokens": True, **settings}
    status, reply = request(port, "/completion", body)
    if status != 200:
        raise RuntimeError(f"{PROGRAM} refused a request: {reply}")
    # A token that ends inside a UTF-8 character has no entry, so the lists may differ in length.
    entries = reply["completion_probabilities"]
    if [entry["id"] for entry in entries] != reply["tokens"]:
        raise RuntimeError("Some tokens have no log-prob. See docs/engines.md on matching them.")
    return reply["tokens"], [entry["logprob"] for entry in entries]


def request(port: int, path: str, body: Mapping[str, Any] | None = None) -> tuple[int, Any]:
    # Unlike urllib, this client never sends the request to a proxy named in the environment.
    with contextlib.closing(HTTPConnection(HOST, port, timeout=TIMEOUT)) as connection:
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        return response.status, json.load(response)
