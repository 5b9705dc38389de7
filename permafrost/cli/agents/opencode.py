"""opencode takes a config from a variable, and lays it over the user's and the project's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import click

from permafrost.cli import discovery
from permafrost.cli.agents.agent import Access, Agent, Start, named_model, no_model
from permafrost.cli.claude_settings import write_private
from permafrost.cli.discovery import OWN_KEY
from permafrost.cli.engine import MOST_OUTPUT
from permafrost.providers.for_clients import Offer

CONFIG, OURS = "OPENCODE_CONFIG_CONTENT", "permafrost"

# For these vendors opencode has providers of its own, which know their models: the name and path.
_BUILT_IN = {
    ("messages", "anthropic"): ("anthropic", "v1"),
    ("responses", "openai"): ("openai", "v1"),
    ("gemini", "gemini"): ("google", "v1beta"),
}
_RENEWING_PLUGIN = """\
import { execFile } from "node:child_process";
import { promisify } from "node:util";

const [command, ...words] = JSON.parse(process.env.PERMAFROST_KEY_COMMAND);
let key, asked = 0;

export const Permafrost = async () => ({
  "chat.headers": async ({ model }, { headers }) => {
    if (Date.now() - asked > 60_000) {
      key = (await promisify(execFile)(command, words)).stdout.trim();
      asked = Date.now();
    }
    const name = { anthropic: "x-api-key", google: "x-goog-api-key" }[model.providerID];
    headers[name ?? "Authorization"] = name ? key : `Bearer ${key}`;
  },
});
"""


def _set_up(access: Access, arguments: Sequence[str], environ: Mapping[str, str]) -> Start:
    options = {"apiKey": f"{{env:{OWN_KEY}}}", "headers": access.headers}
    providers: dict[str, Any] = {
        name: {"options": options | {"baseURL": f"{access.url}/{path}"}}
        for (dialect, vendor), (name, path) in _BUILT_IN.items()
        if dialect in access.offers and access.offers[dialect].vendor == vendor
    }
    config, named = _given(environ), named_model(arguments)
    if (offer := access.offers.get("chat")) and offer.vendor not in providers:
        ours = named.removeprefix(f"{OURS}/") if named.startswith(f"{OURS}/") else ""
        if model := ours or offer.model:
            # Each model has its own cache, so it pays to use only one.
            config |= dict.fromkeys(("model", "small_model"), f"{OURS}/{model}")
        elif not providers:
            raise no_model(offer.prices, f"{OURS}/")
        providers[OURS] = {
            "name": "Permafrost",
            "npm": "@ai-sdk/openai-compatible",
            "options": options | {"baseURL": f"{access.url}/v1"},
            "models": {
                name: _model(name, offer, access.context_tokens)
                for name in (*offer.prices, *filter(None, [model]))
                if "{" not in name  # opencode would fill in {file:...}
            },
        }
    if not providers:
        raise click.ClickException("opencode has no provider for this service's upstreams.")
    if named and named.partition("/")[0] not in providers:
        allowed = " or ".join(f"{name}/NAME" for name in providers)
        raise click.ClickException(f"Through this service, --model must be {allowed}.")
    config |= {"provider": providers, "enabled_providers": list(providers)}
    # Those plugins would send a request to the provider that the user has signed in to.
    variables = {"OPENCODE_DISABLE_DEFAULT_PLUGINS": "1"}
    if access.key_command:
        plugin = discovery.home(environ).absolute() / "opencode-renewal.mjs"
        write_private(plugin, _RENEWING_PLUGIN)
        config["plugin"] = list(dict.fromkeys([*config.get("plugin", ()), plugin.as_uri()]))
        variables["PERMAFROST_KEY_COMMAND"] = json.dumps(access.key_command)
    return Start(arguments, variables | {CONFIG: json.dumps(config)})


def _given(environ: Mapping[str, str]) -> dict[str, Any]:
    try:
        return dict(json.loads(environ.get(CONFIG) or "{}"))
    except (ValueError, TypeError):
        raise click.ClickException(f"{CONFIG} must be a JSON object, with no comments.") from None


def _model(name: str, offer: Offer, context: int | None) -> dict[str, object]:
    model: dict[str, object] = {"interleaved": {"field": "reasoning_content"}}
    if each := offer.prices.get(name):
        cached = {"cache_read": each.hit, "cache_write": each.write}
        model["cost"] = {"input": each.miss, "output": each.output, **cached}
    if context and name == offer.model:
        model["limit"] = {"context": context, "output": min(MOST_OUTPUT, context // 8)}
    return model


OPENCODE = Agent(
    "opencode", "opencode", "opencode-ai", ("chat", "responses", "messages", "gemini"), _set_up
)
