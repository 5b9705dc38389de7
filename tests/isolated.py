"""Runs a real client through the service and the emulator, and prints what happened as JSON.

tests/test_clients.py starts this in a network namespace that has only loopback.
"""

import json
import sys
from pathlib import Path

from tests.processes import BIN, emulator, run, service

KEY = "sk-dummy"


def call(number, name, **arguments):
    thinking = {"type": "thinking", "thinking": f"Step {number}.", "signature": f"s{number}"}
    return [
        thinking,
        {"type": "tool_use", "id": f"call_{number}", "name": name, "input": arguments},
    ]


def claude_code(folder, base, program, path):
    """Two developers with awkward homes do the same task."""
    for name in ("first dev", "z\u00f6\u00eb"):
        home = folder / name
        (home / "shop").mkdir(parents=True)
        (home / "shop/price.py").write_text("total = int(cents)\n")
        result = run(
            [program, "-p", f"Fix the rounding, {name}.", "--allowedTools", "Read,Edit,Bash"],
            home / "shop",
            PATH=path,
            HOME=str(home),
            CLAUDE_CONFIG_DIR=str(home / ".claude"),
            ANTHROPIC_AUTH_TOKEN=KEY,
            ANTHROPIC_BASE_URL=base,
            ANTHROPIC_MODEL="deepseek-flash",
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            DISABLE_AUTOUPDATER="1",
        )
        yield [result.stdout.strip() or result.stderr, (home / "shop/copy.py").read_text()]


def sdk(folder, base):
    import anthropic

    client = anthropic.Anthropic(base_url=base, api_key=KEY, max_retries=0)
    tools = [
        {"name": name, "input_schema": {"type": "object"}} for name in ("Read", "Edit", "Bash")
    ]
    options = {"model": "deepseek-flash", "tools": tools, "system": "Be careful. " * 400}
    for streamed in (False, True):
        turns = [{"role": "user", "content": f"Fix the rounding ({streamed})."}]
        while turns[-1]["role"] == "user":
            if streamed:
                with client.messages.stream(**options, max_tokens=99, messages=turns) as stream:
                    message = stream.get_final_message()
            else:
                message = client.messages.create(**options, max_tokens=99, messages=turns)
            turns.append({"role": "assistant", "content": message.content})
            if message.stop_reason == "tool_use":
                result = {
                    "type": "tool_result",
                    "tool_use_id": message.content[1].id,
                    "content": "ok",
                }
                turns.append({"role": "user", "content": [result]})
        yield [message.content[0].text, len(turns)]
    yield client.messages.count_tokens(**options, messages=turns[:1]).input_tokens
    yield sorted(model.id for model in client.models.list())


def main(client, folder, *arguments):
    folder = Path(folder)
    script = [
        call(0, "Read", file_path="price.py"),
        call(1, "Edit", file_path="price.py", old_string="int(", new_string="round("),
        call(2, "Bash", command="cp price.py copy.py"),
        [{"type": "text", "text": "Rounded."}],
    ]
    (folder / "script.json").write_text(json.dumps(script))
    with (
        emulator(folder, "--script", "script.json") as url,
        service(folder, url) as (process, base),
    ):
        results = list({"claude": claude_code, "sdk": sdk}[client](folder, base, *arguments))
        command = [BIN / "permafrost", "doctor", "--format", "json"]
        doctor = run(command, folder, PERMAFROST_URL=base, ANTHROPIC_API_KEY=KEY).stdout
        process.terminate()
        log = [line for line in process.stdout if "route=messages" in line]
    print(json.dumps({"results": results, "doctor": json.loads(doctor), "log": log}))


if __name__ == "__main__":
    main(*sys.argv[1:])
