"""Which model an engine serves, and with how much context, by the engine's own answers."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from permafrost.dialects.dialect import Json, count, name_in, objects
from permafrost.dialects.refusal import Refusal
from permafrost.providers.profile import Profile

# It is given a path, and a body if the call is a POST. It raises Refusal.
Fetch = Callable[[str, Json | None], Awaitable[Json]]

KEY_ADVICE = (
    "In a config file, give the upstream `checks_keys: true` to use the key in "
    "ANTHROPIC_AUTH_TOKEN, or an api_key to use issued keys."
)
_MOST_NAMED = 10


@dataclass(frozen=True)
class Served:
    model: str
    context_tokens: int | None  # for one request


def entries(listing: Json) -> list[Json]:
    return objects(listing.get("data")) or objects(listing.get("models"))


async def served(profile: Profile, wanted: str, fetch: Fetch) -> Served:
    """The model that is wanted, or else the first that is loaded. Raises Refusal."""
    listing = await fetch(profile.loaded_path, None)
    if wanted and not _find(_named(listing), wanted) and profile.load_path:
        await fetch(profile.load_path, {"model": wanted, "stream": False})
        listing = await fetch(profile.loaded_path, None)
    listed = _named(listing)
    name = _find(listed, wanted) if wanted else first_loaded(listing)
    if not name and wanted and listed:
        names = ", ".join(list(listed)[:_MOST_NAMED])
        raise Refusal(404, f"The engine does not serve {wanted[:128]!a}. It serves: {names}.")
    if not name:
        raise Refusal(409, "The engine has no model loaded. Load one, or name one with --model.")
    context = count(listed[name], "max_model_len") or count(listed[name], "context_length")
    if not context and profile.context_path:
        found = await fetch(f"{profile.context_path}?model={quote(name, safe='')}", None)
        context = count(found, "default_generation_settings", "n_ctx")
    return Served(name, context or None)


def first_loaded(listing: Json) -> str:
    """A server that loads models on demand lists the others too."""
    states = ((name, name_in(entry, "status", "value")) for name, entry in _named(listing).items())
    return next((name for name, state in states if state in ("", "loaded")), "")


def _named(listing: Json) -> dict[str, Any]:
    named = ((entry.get("id") or entry.get("name"), entry) for entry in entries(listing))
    return {n: entry for n, entry in named if isinstance(n, str) and n and n.isprintable()}


def _find(listed: dict[str, Any], wanted: str) -> str:
    return next((name for name in listed if name in (wanted, f"{wanted}:latest")), "")
