"""Plays a trace in each mode, each request at the provider that it went to, and reports on it."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from permafrost.align.plan import Mode
from permafrost.config.schema import Config
from permafrost.dialects import bodies
from permafrost.dialects.names import DialectName
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.trace import Record
from permafrost.emulator.accounts import account_at
from permafrost.emulator.base import BaseProvider, Rejected
from permafrost.emulator.replay import Place, Player
from permafrost.providers.settings import Upstream

MAX_REASONS = 20
NO_CALL = "Only calls to a model are played."
NO_REPLY = "A request with no reply is taken to have failed."

Router = Callable[[Record, DialectName, str], Upstream]


class Analysis:
    """`mode` is the one that is diagnosed. Of the `others`, only the totals are reported."""

    def __init__(
        self, config: Config, route: Router, now: float, mode: Mode, others: Iterable[Mode]
    ) -> None:
        self.mode = mode
        self.players = {each: Player(now, config.rules_in_force) for each in (*others, mode)}
        self._config = config
        self._route = route
        self._accounts: dict[tuple[object, ...], BaseProvider] = {}
        self._providers: dict[tuple[str, str], Counter[str]] = {}
        self._skipped: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()

    @property
    def chosen(self) -> Player:
        return self.players[self.mode]

    def add(self, record: Record) -> None:
        if record.lost:
            self._lost.update(record.lost)
        elif (target := record.target) is None:
            self._skip(NO_CALL)
        elif record.reply is None:
            self._skip(NO_REPLY)
        else:
            try:
                body = bodies.read(record.body.encode(errors="replace"), target)
                dialect = target.dialect.name
                upstream = self._route(record, dialect, record.model or body.model)
            except (Rejected, Refusal) as error:
                self._skip(str(error))
            else:
                self._play(record, dialect, upstream)

    def _play(self, record: Record, dialect: DialectName, upstream: Upstream) -> None:
        profile, served_by = upstream.profile, record.upstream or upstream.provider
        for mode, player in self.players.items():
            # A cache of markers is emulated in one way for Messages, and in another for the rest.
            name = mode, served_by, id(profile), profile.cache == "ephemeral" and dialect
            if name not in self._accounts:
                self._accounts[name] = account_at(profile, dialect)
            plan = self._config.plan(mode, upstream, dialect)
            try:
                played = player.play_at(
                    Place(plan, self._accounts[name], profile, served_by), record
                )
            except (Rejected, Refusal) as error:
                player.rejected += 1
                if mode == self.mode:
                    self._skip(f"The emulator of {profile.name} said: {error}")
                continue
            if mode == self.mode:
                counts = self._providers.setdefault((profile.name, profile.cache), Counter())
                counts.update(requests=1, unpriced_requests=int(played.unpriced))

    def _skip(self, reason: str) -> None:
        has_room = reason in self._skipped or len(self._skipped) < MAX_REASONS
        self._skipped[reason if has_room else "Further reasons are not listed."] += 1

    def report(self) -> dict[str, Any]:
        chosen, direct = self.chosen, self.players["off"].totals.cost
        keys = [{"key": key, **chosen.by_key.of(key).diagnoses.report()} for key in chosen.keys]
        causes = [cause for key in keys for cause in key["causes"]]
        return {
            "emulated": True,
            "mode": self.mode,
            "providers": [
                {"provider": name, "cache": cache, **counts}
                for (name, cache), counts in self._providers.items()
            ],
            "rejected_requests": chosen.rejected,
            "undiagnosed_requests": chosen.undiagnosed,
            "skipped": [{"reason": why, "requests": n} for why, n in self._skipped.items()],
            "lost": dict(self._lost),
            "avoidable_tokens": sum(c["missed_tokens"] for c in causes if c["avoidable"]),
            "modes": {
                name: {
                    **player.totals.report(),
                    "saved_usd": float(round(direct - player.totals.cost, 6)),
                }
                for name, player in self.players.items()
            },
            "keys": keys,
        }
