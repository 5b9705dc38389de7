"""Says which provider a recorded request went to, and emulates an account there."""

from collections.abc import Iterator
from dataclasses import replace

from permafrost.config.schema import Config
from permafrost.dialects.names import DialectName
from permafrost.dialects.trace import Record
from permafrost.emulator.anthropic import Anthropic
from permafrost.emulator.base import BaseProvider, Rejected
from permafrost.emulator.cache import CacheRule
from permafrost.emulator.gemini import Gemini
from permafrost.emulator.openai import OpenAI
from permafrost.emulator.plain import Plain
from permafrost.emulator.provider import Provider
from permafrost.providers import DEEPSEEK, GEMINI, OPENAI, OTHER, Profile
from permafrost.providers.settings import Upstream

_LIKELIEST = ("deepseek", "openai", "gemini", "anthropic")
ANY_SERVER = "compatible"
NO_URL = "http://127.0.0.1"  # nothing is sent, but an upstream must have one


class Upstreams:
    """`provider` is the user's word, which overrules the trace's."""

    def __init__(self, config: Config, provider: str = "") -> None:
        self._configured = config.upstreams
        self._known = config.upstream.known
        self._provider = provider
        self._made: dict[tuple[str, str], Upstream] = {}

    def of(self, record: Record, dialect: DialectName, model: str) -> Upstream:
        """Raises Rejected."""
        if self._provider:
            upstream = self._at(self._provider)
            profile = upstream.profile
            if dialect not in profile.dialects + profile.optional_dialects:
                raise Rejected(404, f"{profile.name} does not serve the dialect {dialect}.")
        elif record.provider:
            upstream = self._at(record.provider, record.upstream, record.cache)
        else:
            upstream = next(self._guesses(dialect, model))
        return upstream.for_model(model)

    def _guesses(self, dialect: DialectName, model: str) -> Iterator[Upstream]:
        def serves(upstream: Upstream) -> bool:
            return dialect in upstream.profile.dialects

        def knows(upstream: Upstream) -> bool:
            return serves(upstream) and upstream.profile.model(model) is not OTHER

        configured = self._configured.values()
        yield from filter(knows, configured)
        # The default upstream is there even if nobody asked for it.
        yield from (each for each in configured if serves(each) and each != Upstream())
        yield from filter(knows, map(self._at, _LIKELIEST))
        yield self._at(GEMINI.name if dialect == "gemini" else ANY_SERVER)

    def _at(self, provider: str, name: str = "", cache: str = "") -> Upstream:
        """The config's, with its prices and steps, or else one with the provider's own."""
        if provider not in self._known:
            raise Rejected(404, f"The provider {provider} is not known. Give its file as --config.")
        there = {n: u for n, u in self._configured.items() if u.provider == provider}
        if there:
            return there.get(name) or next(iter(there.values()))
        if (provider, cache) not in self._made:
            made = Upstream(provider, url=NO_URL, known=self._known)
            if cache == "ephemeral" and cache in made.profile.optional_caches:
                made = replace(made, cache="ephemeral", dialects=("messages",))
            self._made[provider, cache] = made
        return self._made[provider, cache]


def account_at(profile: Profile, dialect: DialectName) -> BaseProvider:
    """A model that the catalogue lacks is played too, since the real provider answered it."""
    account: BaseProvider
    if profile.cache == "ephemeral" and dialect == "messages":
        account = Anthropic()
    elif profile.name == DEEPSEEK.name:
        account = Provider(CacheRule())
    elif profile.name == OPENAI.name:
        account = OpenAI()
    elif profile.name == GEMINI.name:
        account = Gemini()
    else:
        account = Plain(profile)
    account.profile, account.takes_any_model = profile, True
    return account
