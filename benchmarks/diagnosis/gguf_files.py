"""Write a Llama or a GPT-2 from transformers as a file for llama.cpp."""

import subprocess
from pathlib import Path
from typing import Any

import gguf


def gguf_file(model: Any, unused_token: int, precision: str, folder: Path) -> Path:
    """Return the model's file at `precision`: `F32`, or a type that `llama-quantize` knows."""
    stem = Path(model.name_or_path).name
    exact, wanted = folder / f"{stem}.F32.gguf", folder / f"{stem}.{precision}.gguf"
    if not exact.exists():
        _write(model, unused_token, exact)
    if not wanted.exists():
        command = ["llama-quantize", str(exact), str(wanted), precision, "1"]
        subprocess.run(command, check=True, capture_output=True)
    return wanted


def _write(model: Any, unused_token: int, path: Path) -> None:
    config = model.config
    heads, width = config.num_attention_heads, config.hidden_size
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(heads)
    if config.model_type == "llama":
        architecture = gguf.MODEL_ARCH.LLAMA
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(width // heads)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    else:
        architecture = gguf.MODEL_ARCH.GPT2
        writer.add_feed_forward_length(4 * width)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)

    # Only ids travel, so the tokens get ASCII stand-ins: the server gives no log-prob for a token
    # that ends inside a character. No row stops early either, which keeps the batch large.
    size = config.vocab_size
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<0x{i:02X}>" if i < 256 else f"t{i}" for i in range(size)])
    writer.add_token_scores([0.0] * size)
    writer.add_token_types([gguf.TokenType.NORMAL] * size)
    writer.add_eos_token_id(unused_token)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, and transformers the two halves of a head.
            halves = weight.reshape(-1, 2, width // heads // 2, width)
            weight = halves.transpose(1, 2).reshape(weight.shape)
        elif name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight")):
            weight = weight.T
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if theirs is None:
            raise ValueError(f"llama.cpp has no name for {name}; use a Llama or a GPT-2")
        writer.add_tensor(theirs, weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
