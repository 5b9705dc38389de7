"""The routes that need no key."""

from dataclasses import dataclass

import msgspec

from permafrost import __version__
from permafrost.config.schema import Config
from permafrost.providers.for_clients import client_facts
from permafrost.providers.settings import Upstream
from permafrost.state.accounts import Accounts
from permafrost.state.lineages import Lineages
from permafrost.tenants import proof
from permafrost.tenants.settings import Policy
from permafrost.tenants.vendors import vendor_at
from permafrost.transport.listener import Handler, Request


@dataclass
class Health:
    accounts: Accounts
    lineages: Lineages

    @property
    def routes(self) -> dict[str, Handler]:
        return {
            "/permafrost/health": self.health,
            "/permafrost/ready": self.ready,
            proof.ROUTE: self.prove,
            "/api/hello": self.hello,
        }

    async def health(self, request: Request) -> None:
        address, config = request.getHost(), self.accounts.config
        upstream = upstream_of(config, Policy())
        takes_any = self.accounts.directory.takes_any_key(config.listens_on_loopback)
        request.answer_json(
            {
                "ok": True,
                "version": __version__,
                **setting(config, Policy(), upstream),
                "dialects": sorted(
                    {d for u in config.upstreams.values() for d in u.profile.dialects}
                ),
                **store_fault(self.accounts),
                "needs_key": not (upstream.is_keyless and takes_any),
                "host": getattr(address, "host", None),
                "port": getattr(address, "port", None),
            }
        )

    async def hello(self, request: Request) -> None:
        """Claude Code asks for this as it starts."""
        request.answer_json({"message": "hello"})

    async def ready(self, request: Request) -> None:
        # A node that is cut off hears of no revocation, so it is only for when no other is left.
        accounts, last_resort = self.accounts, request.arguments.get("last_resort") == "1"
        serves = accounts.directory.complete and not request.site.leaving
        ready = serves and (
            last_resort or not (accounts.health.is_cut_off or accounts.ledger_writer.is_full("org"))
        )
        store = "ok" if self.lineages.healthy and accounts.health.is_up else "failing"
        request.answer_json(
            {"ready": ready, "store": store, **store_fault(accounts)}, 200 if ready else 503
        )

    async def prove(self, request: Request) -> None:
        address, accounts = request.getHost(), self.accounts
        reply = proof.reply(
            (accounts.own_secret, accounts.admin_token),
            request.arguments.get("challenge", ""),
            getattr(address, "host", ""),
            getattr(address, "port", 0),
        )
        request.answer(200, reply, "text/plain")


def store_fault(accounts: Accounts) -> dict[str, str]:
    return {"store_fault": fault} if (fault := accounts.health.fault) else {}


def setting(config: Config, policy: Policy, upstream: Upstream) -> dict[str, object]:
    return {
        "mode": policy.mode or config.mode,
        "upstream": upstream.shown_url,
        "provider": upstream.provider,
        "late_tools": config.late_tools,
        "self_hosted": upstream.profile.self_hosted,
        "confines_calls": upstream.profile.confines_calls,
        "inline_models": upstream.inline_models,
        **msgspec.to_builtins(client_facts(upstream.profile, vendor_at(upstream), upstream.known)),
    }


def upstream_of(config: Config, policy: Policy) -> Upstream:
    """The one that Claude Code would reach, if there is such a one."""
    names = [policy.upstream] if policy.upstream else policy.upstreams or config.upstreams
    return max((config.upstreams[n] for n in names), key=lambda u: "messages" in u.profile.dialects)
