"""The routes by which a key lists and stops its own keepalive replays."""

from dataclasses import dataclass

from twisted.internet.interfaces import IReactorTime

from permafrost.dialects.refusal import Refusal
from permafrost.jobs.keepalive import Keepalive, KeptRequest
from permafrost.ledger.rows import label
from permafrost.state.accounts import Accounts
from permafrost.transport.clocks import steady
from permafrost.transport.listener import Handler, Request
from permafrost.warmth.endings import End


@dataclass
class Replays:
    accounts: Accounts
    keepalive: Keepalive
    clock: IReactorTime

    @property
    def routes(self) -> dict[str, dict[bytes, Handler]]:
        return {"replays": {b"GET": self.show, b"DELETE": self.stop}}

    async def show(self, request: Request) -> None:
        accounts, now = self.accounts, self.clock.seconds()
        caller = accounts.directory.caller(request.label.key, now)
        settings = accounts.config.keepalive.under(caller.policy.keepalive)
        held = self.keepalive.of_key(caller.key) if settings.enabled else []
        request.answer_json(
            {
                "enabled": settings.enabled,
                "daily_usd": settings.daily_usd,
                "spent_today_usd": accounts.spending.replayed(caller.developer, now),
                "sessions": [_shown(kept, steady(self.clock).seconds()) for kept in held],
            }
        )

    async def stop(self, request: Request) -> None:
        given, store = request.arguments, self.accounts.store
        if list(given) not in ([], ["session"], ["run"]) or not all(given.values()):
            raise Refusal(400, "Give ?session=ID or ?run=ID, or neither to stop all your replays.")
        session, run = (label(given.get(name, "")) for name in ("session", "run"))
        end = End(request.label.key, self.clock.seconds(), session, run)
        stopped = self.keepalive.end(end)
        if store.shared:
            await self.accounts.write(lambda: store.announce_end(end))
        request.answer_json({"stopped": [kept.name[1] for kept in stopped]})


def _shown(kept: KeptRequest, now: float) -> dict[str, object]:
    is_waiting = kept.usage and not (kept.stopped or kept.paused_by)
    return {
        "session": kept.name[1],
        "model": kept.sent.call.model,
        "prompt_tokens": kept.usage.prompt if kept.usage else None,
        "idle_s": round(now - kept.idle_since, 1) if kept.usage else 0,
        "replays": kept.sent_again,
        "cost_usd": kept.spent,
        "next_in_s": round(max(0, kept.due - now), 1) if is_waiting else None,
        "stopped": kept.stopped,
    }
