"""Finds the key for an agent, and asks the service what that key can use."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from urllib.parse import urlencode

import click
import msgspec
from msgspec.structs import replace

from permafrost.cli import credentials, discovery, engine, network, renewal
from permafrost.cli.agents.agent import Access, Agent, named_model
from permafrost.cli.claude_code import claude_codes_key
from permafrost.cli.custom_headers import project_in
from permafrost.cli.discovery import GEMINI_BASE, GEMINI_KEY, OWN_KEY
from permafrost.providers import DEEPSEEK
from permafrost.providers.for_clients import Offer
from permafrost.tenants import projects
from permafrost.warmth.endings import RUN_HEADER


class _Reply(msgspec.Struct):
    offers: dict[str, Offer]
    refusals: dict[str, str]


def ask_offers(
    url: str, key: str, models: Iterable[str], timeout: float = network.PROOF_S
) -> _Reply:
    route = f"permafrost/offers?{urlencode({'models': ','.join(models)}, errors='replace')}"
    reply = network.ask(url, route, key, discovery.secret_for(url, os.environ), timeout=timeout)
    try:
        return msgspec.json.decode(reply, type=_Reply)
    except msgspec.DecodeError:
        raise click.ClickException(f"{url} gave no list of models. Is it Permafrost?") from None


def access_for(agent: Agent, url: str, arguments: Sequence[str], run: str = "") -> Access:
    """`run` is the id of one run. A whole shell has none, and so no one project either."""
    engine.check_in_force(url, os.environ)
    _check_served(agent, url)
    key, model = _key(agent, url), named_model(arguments).removeprefix("permafrost/")
    reply = ask_offers(url, key, [model])
    offers = {name: reply.offers[name] for name in agent.dialects if name in reply.offers}
    if not offers:
        refusal = reply.refusals.get(agent.dialects[0], "")
        raise network.Refused(403, f"{agent.name} cannot use this key here. {refusal}")
    if not (offers := {name: each for name, each in offers.items() if _may_have(key, each)}):
        raise click.ClickException(
            f"DEEPSEEK_API_KEY would go to another provider. Put your key for it in {OWN_KEY}."
        )
    context, first = None, next(iter(offers))
    if offers[first].self_hosted:
        served = engine.served(url, key, model)
        offers[first] = replace(offers[first], model=served["model"])
        context = served["context_tokens"]
    headers = {RUN_HEADER: run, projects.HEADER: run and project_in(Path.cwd())}
    renews = key.startswith(discovery.SIGNED_IN) and renewal.signed_in(url)
    command = renewal.helper_words(url) if renews else ()
    return Access(url, key, offers, {n: v for n, v in headers.items() if v}, command, context)


def _check_served(agent: Agent, url: str) -> None:
    """This is asked with no key, which a service that has no use for it must not get."""
    if (found := network.health(url)) is None:
        raise network.no_answer(url)
    if "dialects" not in found:
        raise click.ClickException(f"The service at {url} is too old to set {agent.name} up.")
    if set(found["dialects"]).isdisjoint(agent.dialects):
        how = "Run `permafrost down`, and set PERMAFROST_PROVIDER or PERMAFROST_CONFIG"
        raise click.ClickException(
            f"{agent.name} needs an upstream that serves the dialect {agent.dialects[0]}, and the "
            f"service at {url} has none. "
            f"{'Ask its operator' if discovery.shared_url(os.environ) else how}."
        )


def _key(agent: Agent, url: str) -> str:
    key = discovery.permafrost_key(url, os.environ)
    claudes = claude_codes_key(url, os.environ)
    if is_gemini := agent.dialects == ("gemini",):
        # Any other vendor's key would be forwarded to Google.
        geminis = _gemini_key(url, os.environ)
        if key == os.environ.get("DEEPSEEK_API_KEY", "").strip():
            key = None
        issued = (each for each in (key, claudes) if each and each.startswith("pf-"))
        key = next(issued, None) or discovery.login_key(url, os.environ) or geminis or key
    else:
        key = key or claudes
    if not (key := credentials.key_at(url, key and renewal.tested(url, key, network.call))):
        unused = f" {GEMINI_KEY} is not used while {GEMINI_BASE} names another gateway."
        raise click.ClickException(
            f"You have no key for {url}. Set {GEMINI_KEY if is_gemini else OWN_KEY}, or run "
            f"`permafrost login URL`.{unused * (is_gemini and GEMINI_KEY in os.environ)}"
            + credentials.key_hint(url)
        )
    return key


def _gemini_key(url: str, environ: Mapping[str, str]) -> str | None:
    base = environ.get(GEMINI_BASE) or url
    return environ.get(GEMINI_KEY, "").strip() if discovery.is_same(base, url) else None


def _may_have(key: str, offer: Offer) -> bool:
    """The service cannot tell DeepSeek's key from another vendor's that looks the same."""
    is_only_deepseeks = key == os.environ.get("DEEPSEEK_API_KEY", "").strip() and (
        key != os.environ.get(OWN_KEY, "").strip()
    )
    return not (is_only_deepseeks and offer.forwards_key and offer.vendor != DEEPSEEK.name)
