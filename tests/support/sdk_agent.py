"""The agent of tails.py on the real SDKs, which know only what their environment tells them."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.processes import BIN, ROOT, run
from tests.support.tails import Attacher

TURNS = 4


def talk(dialect, style):
    import anthropic
    import openai

    client = anthropic.Anthropic() if dialect == "messages" else openai.OpenAI()
    assert "real" not in client.api_key
    agent = Attacher(dialect, style, f"any-model-for-{dialect}")
    for turn in range(TURNS):
        if dialect == "messages":
            create = client.messages.create
        else:
            create = (client.chat.completions if dialect == "chat" else client.responses).create
        reply = create(**agent.request(), stream=bool(turn % 2))
        assert "Scripted" in str(list(reply))
        agent.advance()


def main(folder):
    """Tests an agent that talks in three dialects at once."""
    script = Path(folder, "replies.json")
    script.write_text(json.dumps(["Scripted"] * TURNS))
    agent = [sys.executable, "-m", __spec__.name, "agent", "as_written"]
    real = {"OPENAI_API_KEY": "real", "ANTHROPIC_API_KEY": "real"}
    real |= dict.fromkeys(("OPENAI_BASE_URL", "https_proxy", "http_proxy"), "http://127.0.0.1:1")
    command = [BIN / "permafrost", "test", "--format", "json", "--script", script, "--", *agent]
    result = run(command, ROOT, PATH=os.defpath, **real)
    print(json.dumps([result.returncode, result.stdout, result.stderr]))


if __name__ == "__main__" and sys.argv[1] == "agent":
    print("This is the agent's own output.")
    import anthropic.resources  # noqa: F401  Their lazy imports are not safe in threads.
    import openai.resources.chat  # noqa: F401

    with ThreadPoolExecutor() as pool:
        list(pool.map(talk, ("chat", "responses", "messages"), [sys.argv[2]] * 3))
elif __name__ == "__main__":
    main(sys.argv[1])
