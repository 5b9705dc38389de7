"""The route that tells a client which dialects and models its key can use, and at what prices."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from twisted.internet.interfaces import IReactorTime

from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import DIALECTS, Target
from permafrost.providers import Profile
from permafrost.providers.for_clients import Offer, TokenPrices
from permafrost.proxy.admit import routed
from permafrost.state.accounts import Accounts
from permafrost.tenants.routing import model_for
from permafrost.tenants.settings import Policy
from permafrost.tenants.vendors import vendor_at
from permafrost.transport.listener import Request

MAX_NAMED = 16


@dataclass
class Offers:
    accounts: Accounts
    clock: IReactorTime

    async def describe(self, request: Request) -> None:
        config, directory, now = self.accounts.config, self.accounts.directory, self.clock.seconds()
        caller = directory.caller(request.label.key, now)
        named = [name for name in request.arguments.get("models", "").split(",") if name]
        offers, refusals, policy = {}, {}, caller.policy
        for name, dialect in DIALECTS.items():
            try:
                chosen = routed(request, caller, Target("", name, dialect), config, directory)
            except Refusal as refusal:
                refusals[name] = refusal.message
                continue
            upstream = config.upstreams[chosen]
            profile = upstream.profile
            prices = dict(_prices(named[:MAX_NAMED], policy, profile, now))
            usual = profile.probe_model if profile.probe_model in prices else None
            offers[name] = Offer(
                vendor=vendor_at(upstream),
                self_hosted=profile.self_hosted,
                forwards_key=caller.payer == "own" and not upstream.is_keyless,
                model=policy.model or usual,
                prices=prices,
            )
        request.answer_json({"offers": msgspec.to_builtins(offers), "refusals": refusals})


def _prices(
    named: Sequence[str], policy: Policy, profile: Profile, now: float
) -> Iterator[tuple[str, TokenPrices]]:
    """A name has the price of the model that it would be billed as."""
    usual = [model.name for model in profile.usual_models if not model.is_catch_all]
    for name in (*usual, *named):
        with suppress(Refusal):
            if rates := profile.rates(profile.model(model_for(name, policy, profile)), now):
                each = rates.hit, rates.miss, rates.write, rates.output
                yield name, TokenPrices(*map(float, each))
