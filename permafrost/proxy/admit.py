"""Admit: who is asking, which upstream is theirs, and whether they may spend."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from permafrost.align.plan import Mode
from permafrost.align.scope import CacheScope
from permafrost.dialects.targets import Target
from permafrost.state.accounts import Accounts
from permafrost.state.live_config import LiveConfig, Setup
from permafrost.tenants import keys
from permafrost.tenants.directory import Caller
from permafrost.tenants.routing import upstream_for
from permafrost.transport.listener import Request
from permafrost.upstream.call import Cleanup
from permafrost.upstream.limiter import Limiter


class Incoming(Struct, frozen=True, eq=False):
    """A request whose key has been checked, and whose body has come."""

    http: Request
    caller: Caller
    target: Target
    mode: Mode | None
    started: float
    is_forgotten: Callable[[], bool]  # its key has had its text erased since


class Admitted(Struct, frozen=True):
    incoming: Incoming
    caller: Caller  # with the budgets that bind them at the upstream
    upstream: str
    scope: CacheScope
    setup: Setup


@dataclass
class Admission:
    live: LiveConfig
    accounts: Accounts
    limiter: Limiter

    def admit(self, incoming: Incoming, cleanup: Cleanup) -> Admitted:
        caller, target, http = incoming.caller, incoming.target, incoming.http
        setup, directory = self.live.setup, self.accounts.directory
        own_keys = keys.presented(http.header_values, http.query) if caller.payer == "own" else ()
        upstream = upstream_for(target, caller.policy, setup.config.upstreams, own_keys)
        if caller.payer == "own" and setup.config.upstreams[upstream].is_keyless:
            directory.admit_unchecked(caller.key, setup.config.listens_on_loopback)
        if target.spends:
            if caller.payer == "own":
                caller = directory.spender(
                    caller.key, setup.config.upstreams[upstream], incoming.started
                )
                self.limiter.check_money(caller)
            self.limiter.count_in(caller, cleanup)
        scope = CacheScope(directory.salt, caller.developer, caller.team)
        return Admitted(incoming, caller, upstream, scope, setup)
