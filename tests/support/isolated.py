"""Runs a real client through the service and the emulator, and prints what happened as JSON.

tests/system/test_clients.py starts this in a network namespace that has only loopback.
"""

import json
import os
import sys
from pathlib import Path
from urllib.request import urlopen

from tests.support.processes import BIN, CLIENTS, NOWHERE, ROOT, emulator, run, service

KEY = "sk-dummy"
TOOLS = "Read", "Edit", "Bash"
SYSTEM = "Be careful. " * 400


def call(number, name, **arguments):
    thinking = {"type": "thinking", "thinking": f"Step {number}.", "signature": f"s{number}"}
    return [
        thinking,
        {"type": "tool_use", "id": f"call_{number}", "name": name, "input": arguments},
    ]


def claude_code(folder, base):
    """Two developers with awkward homes do the same task."""
    for name in ("first dev", "z\u00f6\u00eb"):
        home = folder / name
        (home / "shop").mkdir(parents=True)
        (home / "shop/price.py").write_text("total = int(cents)\n")
        result = run(
            [
                CLIENTS / "claude",
                "-p",
                f"Fix the rounding, {name}.",
                "--allowedTools",
                "Read,Edit,Bash",
            ],
            home / "shop",
            PATH=os.environ["PATH"],
            HOME=str(home),
            CLAUDE_CONFIG_DIR=str(home / ".claude"),
            ANTHROPIC_AUTH_TOKEN=KEY,
            ANTHROPIC_BASE_URL=base if name == "first dev" else f"{base}/anthropic",
            ANTHROPIC_MODEL="deepseek-flash",
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            DISABLE_AUTOUPDATER="1",
        )
        yield [result.stdout.strip() or result.stderr, (home / "shop/copy.py").read_text()]


def plugin(folder, base):
    """Claude Code installs the plugin from the checkout, and works through `wrap`."""
    (folder / "price.py").write_text("total = int(cents)\n")
    environ = {"PATH": f"{CLIENTS}:{os.environ['PATH']}", "DISABLE_AUTOUPDATER": "1"}
    environ |= {"PERMAFROST_URL": base, "ANTHROPIC_AUTH_TOKEN": KEY}
    for arguments in (
        ["validate", "--strict", ROOT],
        ["validate", "--strict", ROOT / "deploy/claude-plugin"],
        ["marketplace", "add", f"{ROOT}/"],
        ["install", "permafrost@permafrost"],
    ):
        result = run(["claude", "plugin", *arguments], folder, **environ)
        assert result.returncode == 0, result.stdout + result.stderr
    wrap = [BIN / "permafrost", "wrap", "--allowedTools", "Read,Edit,Bash(cp *)", "-p"]
    # At Claude's prices, this budget would end the task at its first request.
    task = ["Fix the rounding.", "--max-budget-usd", "0.02", "--output-format", "json"]
    done = json.loads(run([*wrap, *task], folder, **environ).stdout)
    booked = json.loads(run([wrap[0], "status", "--format", "json"], folder, **environ).stdout)
    assert abs(done["total_cost_usd"] - booked["cost_usd"]) < 1e-6 < booked["cost_usd"], done
    yield done["result"]
    yield (folder / "copy.py").read_text()
    for command in ("status", "doctor"):
        run([*wrap, f"/permafrost:{command}"], folder, **environ)
    said = "".join(path.read_text() for path in folder.glob(".claude/projects/*/*.jsonl"))
    yield ["cache hit rate  " in said, f"goes through {base}" in said, KEY in said]

    # With only the settings block, the hook starts a service for the session.
    del environ["PERMAFROST_URL"]
    environ["PERMAFROST_HOME"] = str(folder / "own")
    environ["PERMAFROST_UPSTREAM"] = json.loads(urlopen(f"{base}/permafrost/health").read())[
        "upstream"
    ]
    block = json.loads(
        run([BIN / "permafrost", "env", "--format", "settings"], folder, **environ).stdout
    )
    settings = folder / ".claude/settings.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | block))
    try:
        yield run(["claude", *wrap[2:], "Fix it again."], folder, **environ).stdout.strip()
    finally:
        yield run([BIN / "permafrost", "down"], folder, **environ).stdout.split()[0]


def anthropic_sdk(folder, base):
    import anthropic

    client = anthropic.Anthropic(base_url=base, api_key=KEY, max_retries=0)
    tools = [{"name": name, "input_schema": {"type": "object"}} for name in TOOLS]
    options = {"model": "claude-sonnet-5-5", "tools": tools, "system": SYSTEM}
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
    yield [model.id for model in client.models.list()]


def openai_sdk(folder, base):
    import openai

    client = openai.OpenAI(base_url=f"{base}/v1", api_key=KEY, max_retries=0)
    functions = [{"name": name, "parameters": {"type": "object"}} for name in TOOLS]
    for streamed in (False, True):
        opening = [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": f"Fix it ({streamed})."},
        ]
        turns = list(opening)
        options = {
            "model": "gpt-6.2-sol",
            "tools": [{"type": "function", "function": f} for f in functions],
        }
        while turns[-1]["role"] != "assistant":
            if streamed:
                chunks = client.chat.completions.create(**options, messages=turns, stream=True)
                deltas = [chunk.choices[0].delta for chunk in chunks]  # no chunk lacks a choice
                words = "".join(delta.content or "" for delta in deltas)
                calls = [call for delta in deltas for call in delta.tool_calls or ()]
            else:
                message = (
                    client.chat.completions.create(**options, messages=turns).choices[0].message
                )
                words, calls = message.content, message.tool_calls or []
            turns.append(
                {"role": "assistant", "content": words, "tool_calls": [c.to_dict() for c in calls]}
            )
            turns += [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in calls]
        yield [words, len(turns)]

        items, outputs = [], opening
        options["tools"] = [{"type": "function", **function} for function in functions]
        while outputs:
            items += outputs
            if streamed:
                with client.responses.stream(**options, input=items) as stream:
                    response = stream.get_final_response()
            else:
                response = client.responses.create(**options, input=items)
            items += response.output
            calls = [item for item in response.output if item.type == "function_call"]
            outputs = [
                {"type": "function_call_output", "call_id": c.call_id, "output": "ok"}
                for c in calls
            ]
        yield [response.output_text, len(items)]
    yield "gpt-6.2-sol" in [model.id for model in client.models.list()]


def genai_sdk(folder, base):
    from google import genai
    from google.genai import types

    client = genai.Client(api_key=KEY, http_options={"base_url": base})
    tools = [{"function_declarations": [{"name": name} for name in TOOLS]}]
    model = "gemini-3.8-flash"
    for streamed in (False, True):
        chat = client.chats.create(
            model=model, config={"system_instruction": SYSTEM * 5, "tools": tools}
        )
        said = f"Fix it ({streamed})."
        while said:
            replies = (
                list(chat.send_message_stream(said)) if streamed else [chat.send_message(said)]
            )
            calls = [call for reply in replies for call in reply.function_calls or ()]
            said = [types.Part.from_function_response(name=c.name, response={}) for c in calls]
        yield [replies[-1].text, replies[-1].usage_metadata.cached_content_token_count > 4000]
    yield client.models.count_tokens(model=model, contents=SYSTEM).total_tokens > 1000
    yield f"models/{model}" in [listed.name for listed in client.models.list()]


def agent(folder, base, arguments, files=None, **environ):
    """`wrap` sets the agent up, against what the user's own files say, and leaves those alone."""
    (folder / "shop").mkdir()
    (folder / "shop/price.py").write_text("total = int(cents)\n")
    for command in ("init -q", "remote add origin https://git.example/acme/shop.git"):
        run(["git", *command.split()], folder / "shop", PATH=os.environ["PATH"])
    for name, text in (files or {}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    environ |= {"PATH": f"{CLIENTS}:{os.environ['PATH']}", "HOME": str(folder)}
    command = [BIN / "permafrost", "wrap", *arguments, "Fix the rounding."]
    result = run(command, folder / "shop", PERMAFROST_URL=base, **environ)
    assert "Rounded." in result.stdout, result.stdout + result.stderr
    assert all((folder / name).read_text() == text for name, text in (files or {}).items())
    yield (folder / "shop/copy.py").read_text()


def opencode(folder, base):
    theirs = {"options": {"baseURL": NOWHERE, "apiKey": "theirs"}}
    settings = {
        "$schema": "https://opencode.ai/config.json",
        "provider": dict.fromkeys(("anthropic", "permafrost"), theirs),
    }
    files = {".config/opencode/opencode.json": json.dumps(settings)}
    environ = {"PERMAFROST_KEY": KEY, "OPENCODE_DISABLE_MODELS_FETCH": "1"}
    return agent(folder, base, ["opencode", "run"], files, **environ)


def codex(folder, base):
    theirs = f"model_provider='own'\n[model_providers.own]\nname='Own'\nbase_url='{NOWHERE}'\n"
    theirs += f"[projects.'{folder}/shop']\ntrust_level='trusted'\n"
    arguments = ["--agent", "codex", "exec", "-c", "sandbox_mode=danger-full-access"]
    return agent(folder, base, arguments, {".codex/config.toml": theirs}, PERMAFROST_KEY=KEY)


def gemini(folder, base):
    settings = {
        "security": {"auth": {"selectedType": "oauth-personal"}},
        "privacy": {"usageStatisticsEnabled": False},
    }
    return agent(
        folder,
        base,
        ["--agent", "gemini", "--yolo", "--prompt"],
        {".gemini/settings.json": json.dumps(settings)},
        GEMINI_API_KEY=KEY,
        GEMINI_CLI_TRUST_WORKSPACE="true",
    )


EDITS = [
    call(0, "Read", file_path="price.py"),
    call(1, "Edit", file_path="price.py", old_string="int(", new_string="round("),
    call(2, "Bash", command="cp price.py copy.py"),
]
COMMANDS = "cat price.py", "sed -i s/int/round/ price.py", "cp price.py copy.py"
CALLS = {
    "opencode": [call(n, "bash", command=c, description="Run") for n, c in enumerate(COMMANDS)],
    "codex": [call(n, "exec_command", cmd=c) for n, c in enumerate(COMMANDS)],
    "gemini": [call(n, "run_shell_command", command=c) for n, c in enumerate(COMMANDS)],
}


def main(client, provider, folder):
    folder = Path(folder)
    script = [*CALLS.get(client, EDITS), [{"type": "text", "text": "Rounded."}]]
    (folder / "script.json").write_text(json.dumps(script))
    (folder / "c.yaml").write_text(f"upstreams: {{main: {{provider: {provider}}}}}")
    with (
        emulator(folder, "--provider", provider, "--script", "script.json") as url,
        service(folder, url, "--config", "c.yaml") as (process, base),
    ):
        results = list(globals()[client](folder, base))
        command = [BIN / "permafrost", "doctor", "--format", "json"]
        doctor = run(command, folder, PERMAFROST_URL=base, DEEPSEEK_API_KEY=KEY).stdout
        process.terminate()
        log = [line for line in process.stdout if " upstream=main " in line]
    print(json.dumps({"results": results, "doctor": json.loads(doctor), "log": log}))


if __name__ == "__main__":
    main(*sys.argv[1:])
