"""Missed tokens a request of an agent that attaches 16 KB of context to its newest turn.

The real SDKs talk to the real service and the emulator, in a namespace that has only loopback.
The service is restarted after the second turn.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.processes import emulator, in_a_namespace, service
from tests.support.tails import TURNS, Attacher

MODELS = {"deepseek": "deepseek-flash", "anthropic": "claude-sonnet-4-5"}
DIALECTS = {"deepseek": ("chat", "responses", "messages"), "anthropic": ("messages",)}


def missed(agent, url):
    """Plays the agent's next turn."""
    import anthropic
    import openai

    request = agent.request()
    agent.advance()
    if agent.dialect == "messages":
        usage = anthropic.Anthropic(base_url=url, api_key="k").messages.create(**request).usage
        return usage.input_tokens + (usage.cache_creation_input_tokens or 0)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="k")
    if agent.dialect == "chat":
        usage = client.chat.completions.create(**request).usage
        return usage.prompt_tokens - usage.prompt_cache_hit_tokens
    usage = client.responses.create(**request).usage
    return usage.input_tokens - usage.input_tokens_details.cached_tokens


def measure(folder, provider):
    agents = {
        (dialect, way): Attacher(dialect, way.replace("proxied", "as_written"), MODELS[provider])
        for dialect in DIALECTS[provider]
        for way in ("as_written", "split", "proxied")
    }
    totals = dict.fromkeys(agents, 0)
    for number, agent in enumerate(agents.values()):  # so that no two share a cached prefix
        agent.system = f"Agent {number}. {agent.system}"
    with emulator(folder, "--provider", provider) as url:
        upstream = {"provider": provider, "url": url}
        (folder / "c.yaml").write_text(json.dumps({"upstreams": {provider: upstream}}))
        for turns in (2, TURNS - 2):
            with service(folder, url, "--config", "c.yaml") as (process, base):
                for name, agent in agents.items():
                    to = base if name[1] == "proxied" else url
                    totals[name] += sum(missed(agent, to) for _ in range(turns))
                process.terminate()
                process.wait()
    return {f"{provider} {' '.join(name)}": round(n / TURNS) for name, n in totals.items()}


if __name__ == "__main__" and sys.argv[1:]:
    with TemporaryDirectory() as made:
        print(json.dumps(measure(Path(made), sys.argv[1])))
elif __name__ == "__main__":
    for name in MODELS:
        print(json.dumps(in_a_namespace("benchmarks.tails", name), indent=2))
