"""Fetches SmolLM2-135M-Instruct, and writes it as a GGUF file in the user's cache."""

import json
import os
from pathlib import Path

import gguf
import numpy
import safetensors
from huggingface_hub import snapshot_download

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 8192

# The model's own template leaves out tools and their calls. This one adds them behind the system
# prompt, where Qwen3's has them, and keeps a late system turn in its place.
TEMPLATE = """\
{%- for message in messages -%}
{{- '<|im_start|>' + message.role + '\\n' + (message.content or '') -}}
{%- if loop.first and tools -%}
{%- for tool in tools -%}{{- '\\n' + (tool | tojson) -}}{%- endfor -%}
{%- endif -%}
{%- for call in message.tool_calls or [] -%}
{{- '<tool_call>' + (call.function | tojson) + '</tool_call>' -}}
{%- endfor -%}
{{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}
"""


def fetched():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "permafrost"
    path = cache / "smollm2-135m-instruct-q8.gguf"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        files = ["config.json", "tokenizer.json", "model.safetensors"]
        convert(Path(snapshot_download(NAME, allow_patterns=files)), path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return path


def convert(folder, path):
    config, model = (
        json.loads((folder / "config.json").read_bytes()),
        gguf.GGUFWriter(path, "llama"),
    )
    model.add_context_length(config["max_position_embeddings"])
    model.add_block_count(config["num_hidden_layers"])
    model.add_embedding_length(config["hidden_size"])
    model.add_feed_forward_length(config["intermediate_size"])
    model.add_head_count(config["num_attention_heads"])
    model.add_head_count_kv(config["num_key_value_heads"])
    model.add_rope_freq_base(config["rope_theta"])
    model.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(model, json.loads((folder / "tokenizer.json").read_bytes()), config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, tensor in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        assert tensor["dtype"] == "BF16", tensor["dtype"]  # the upper half of a float32
        bits = numpy.frombuffer(tensor["data"], "<u2").astype("<u4") << 16
        values = bits.view("<f4").reshape(tensor["shape"])
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbouring pairs
            halves = values.reshape(count, 2, -1, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        kind = gguf.GGMLQuantizationType["Q8_0" if values.ndim == 2 else "F32"]
        name = names.get_name(name, try_suffixes=[".weight"])
        model.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()


def add_tokenizer(model, tokenizer, config):
    vocabulary, kinds = tokenizer["model"]["vocab"], gguf.TokenType
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    model.add_tokenizer_model("gpt2")
    model.add_tokenizer_pre("smollm")
    model.add_token_list(tokens)
    model.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    merges = tokenizer["model"]["merges"]
    model.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    model.add_bos_token_id(config["bos_token_id"])
    model.add_eos_token_id(config["eos_token_id"])
    model.add_add_bos_token(False)
