"""Admit: who is asking, which upstream is theirs, and whether they may spend."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct

from permafrost.align.plan import ModeSetting
from permafrost.align.scope import CacheScope
from permafrost.config.schema import Config
from permafrost.dialects.targets import Target
from permafrost.state.accounts import Accounts
from permafrost.state.live_config import LiveConfig, Setup
from permafrost.tenants import keys
from permafrost.tenants.directory import Caller, Directory
from permafrost.tenants.routing import upstream_for
from permafrost.transport.listener import Request
from permafrost.upstream.call import Cleanup
from permafrost.upstream.limiter import Limiter


class Incoming(Struct, frozen=True, eq=False):
    """A request whose key has been checked, and whose body has come."""

    http: Request
    caller: Caller
    target: Target
    mode: ModeSetting | None
    started: float
    started_steady: float  # the same moment, for durations
    is_forgotten: Callable[[], bool]  # its key has had its text erased since


class Admitted(Struct, frozen=True):
    incoming: Incoming
    caller: Caller  # with the budgets that bind them at the upstream
    upstream: str
    scope: CacheScope
    setup: Setup


def routed(
    http: Request, caller: Caller, target: Target, config: Config, directory: Directory
) -> str:
    """The upstream that this request's keys lead to. Raises Refusal if they may not use it."""
    own_keys = keys.presented(http.header_values, http.query) if caller.payer == "own" else ()
    name = upstream_for(target, caller.policy, config.upstreams, own_keys)
    if caller.payer == "own" and config.upstreams[name].is_keyless:
        directory.admit_unchecked(caller.key, config.listens_on_loopback)
    return name


@dataclass
class Admission:
    live: LiveConfig
    accounts: Accounts
    limiter: Limiter

    def admit(self, incoming: Incoming, cleanup: Cleanup) -> Admitted:
        caller, target, http = incoming.caller, incoming.target, incoming.http
        setup, directory = self.live.setup, self.accounts.directory
        upstream = routed(http, caller, target, setup.config, directory)
        if target.spends:
            if caller.payer == "own":
                caller = directory.spender(
                    caller.key, setup.config.upstreams[upstream], incoming.started
                )
                self.limiter.check_money(caller)
            self.limiter.count_in(caller, cleanup)
        scope = CacheScope(directory.salt, caller.developer, caller.team)
        return Admitted(incoming, caller, upstream, scope, setup)
