"""The admin routes that reload the config, and list the audit."""

from dataclasses import dataclass

import msgspec

from permafrost.api.answers import answer_read
from permafrost.api.arguments import Limit, query_of
from permafrost.dialects.refusal import Refusal
from permafrost.state.accounts import Accounts
from permafrost.state.live_config import LiveConfig
from permafrost.tenants import periods
from permafrost.tenants.leases import reload_complaint
from permafrost.transport.listener import Handler, Request


@dataclass(frozen=True)
class _AuditQuery:
    limit: Limit = 100


@dataclass
class AdminViews:
    live: LiveConfig
    accounts: Accounts

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {
            "audit": {b"GET": self._audit},
            "reload": {b"POST": self._reload},
        }

    async def _audit(self, request: Request) -> None:
        limit, zone = query_of(_AuditQuery, request).limit, self.accounts.config.time_zone
        await self.accounts.write(lambda: None)  # behind any line that is on its way
        await answer_read(
            request,
            self.accounts,
            lambda: (
                msgspec.structs.asdict(event) | {"at": periods.spelt(event.at, zone)}
                for event in self.accounts.reports.each_event(limit, request.actor.team)
            ),
        )

    async def _reload(self, request: Request) -> None:
        waiting = await self.live.reload(request.actor)
        unused = self.accounts.directory.idle_entries()
        result = {"reloaded": True, "needs_restart": waiting, "unused_keys": unused}
        try:
            if behind := await self.accounts.nodes.behind(reloaded=True):
                result["unconfirmed"] = reload_complaint(behind)
        except Refusal as refusal:
            result["unconfirmed"] = f"Only this node is known to have reloaded. {refusal.message}"
        request.answer_json(result)
