"""A real llama-server, with a model so small that it is written afresh for each run.

Its tokens are single bytes, so a count of cached tokens shows exactly where two prompts part.
Run as a module, it plays a guessing game and prints the counts.
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

import gguf
import numpy

from tests.support.processes import eventually, free_port, service, started

TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]\n{{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
SYSTEM = "Answer briefly, and say so when you do not know. " * 6
PIN, GUESSES = "4821", ("9999", "4999", "4899", "4821")


def write_model(path, template=TEMPLATE, reply=None):
    """With a `reply`, which is one token, the model says that and stops, whatever it is asked."""
    kinds = gguf.TokenType
    vocabulary = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    vocabulary |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)} | {"\u2581": kinds.NORMAL}
    vocabulary |= {reply.replace(" ", "\u2581"): kinds.NORMAL} if reply else {}
    model, width = gguf.GGUFWriter(path, "llama"), 32
    for name, value in {
        "context_length": 32768 if reply else 4096,
        "block_count": 1,
        "embedding_length": width,
        "feed_forward_length": width,
        "attention.head_count": 1,
    }.items():
        model.add_uint32(f"llama.{name}", value)
    model.add_layer_norm_rms_eps(1e-6)
    model.add_tokenizer_model("llama")
    model.add_token_list(list(vocabulary))
    model.add_token_types(list(vocabulary.values()))
    model.add_chat_template(template)
    tensors = {"token_embd": (len(vocabulary), width), "output_norm": width}
    for part in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{part}"] = width, width
    tensors |= {"blk.0.attn_norm": width, "blk.0.ffn_norm": width}
    weights = {name: numpy.zeros(shape, "float32") for name, shape in tensors.items()}
    if reply:  # the last token alone decides the next
        weights["token_embd"][:-1, 0] = weights["token_embd"][-1, 1] = weights["output_norm"][:] = 1
        weights["output"] = numpy.zeros_like(weights["token_embd"])
        weights["output"][-1, 0] = weights["output"][list(vocabulary).index("</s>"), 1] = 10
    for name, values in weights.items():
        model.add_tensor(f"{name}.weight", values)
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()


@contextmanager
def llama_server(program, folder, template=TEMPLATE, reply=None):
    """Its `/slots` shows the last prompt as it was rendered."""
    write_model(folder / "model.gguf", template, reply)
    port = free_port()
    flags = "--jinja", "--parallel", "1", "--threads", "1", "--cache-ram", "0", "--log-disable"
    command = [program, "--model", "model.gguf", "--port", str(port), *flags]
    logged = ["/bin/sh", "-c", 'echo; exec "$@" >log 2>&1', "-", *command]
    with started(logged, folder, LLAMA_SERVER_SLOTS_DEBUG="1"):
        eventually(lambda: urlopen(f"http://127.0.0.1:{port}/health").read())
        yield f"http://127.0.0.1:{port}"


def cached(base, key, pin):
    turns = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": f"PIN {pin} fails."},
    ]
    # The grammar keeps the reply to valid text, whatever the weights would make of it.
    body = {"model": "tiny", "max_tokens": 1, "grammar": 'root ::= "a"', "messages": turns}
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    with urlopen(
        Request(f"{base}/v1/chat/completions", json.dumps(body).encode(), headers)
    ) as reply:
        return json.load(reply)["timings"]["cache_n"]


def guessed(base, guesser):
    """The guesser's count for each guess, just after the owner has typed the PIN."""
    return [(cached(base, "sk-owner", PIN), cached(base, guesser, guess))[1] for guess in GUESSES]


def main(program, folder):
    folder = Path(folder)
    with llama_server(program, folder) as engine:
        counts = {"direct": guessed(engine, "sk-colleague")}
        for share in ("org", "developer"):
            upstream = f"{{provider: compatible, url: '{engine}/v1'}}"
            (folder / "c.yaml").write_text(f"share: {share}\nupstreams: {{main: {upstream}}}")
            with service(folder, engine, "--config", "c.yaml") as (_, base):
                counts[share] = guessed(base, "sk-colleague")
                counts[f"{share}, own"] = guessed(base, "sk-owner")
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
