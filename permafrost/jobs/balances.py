"""Reads each account's balance from the provider, for the metric and for `reconcile`."""

from collections.abc import Iterator
from contextlib import suppress

import msgspec
from treq.client import HTTPClient
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.logger import LogLevel
from twisted.web.http_headers import Headers

from permafrost.dialects.refusal import Refusal
from permafrost.ledger.reconcile import Balance
from permafrost.state.accounts import Accounts
from permafrost.state.live_config import LiveConfig, Setup
from permafrost.telemetry.logs import log
from permafrost.telemetry.metrics import Metrics
from permafrost.transport.relay import read_start

TIMEOUT_S = 30
MAX_REPLY_BYTES = 16 * 1024

_CURRENCIES = ("USD", "CNY")


class _Reply(msgspec.Struct):
    balance_infos: list[Balance]


class Balances:
    def __init__(
        self, live: LiveConfig, accounts: Accounts, clock: IReactorTime, metrics: Metrics
    ) -> None:
        self._live = live
        self._accounts = accounts
        self._clock = clock
        self._latest: dict[str, tuple[float, tuple[Balance, ...]]] = {}
        metrics.watch_each(
            "account_balance", "What the account has left.", ("upstream", "currency"), self._samples
        )

    def upstreams(self) -> list[str]:
        upstreams = self._live.config.upstreams.items()
        return [name for name, u in upstreams if u.credentials and u.profile.balance_path]

    def readings(self) -> list[tuple[str, float, tuple[Balance, ...]]]:
        """The latest of each upstream that has one, with its time."""
        return [(name, *self._latest[name]) for name in self.upstreams() if name in self._latest]

    async def poll(self) -> None:
        for name in self.upstreams():
            with suppress(Refusal):
                await self.read(name)

    async def read(self, name: str) -> None:
        """Takes a reading and stores it. Raises Refusal."""
        fetching = Deferred.fromCoroutine(self._fetch(self._live.setup, name))
        timer = self._clock.callLater(TIMEOUT_S, fetching.cancel)
        try:
            balances = await fetching
        except Exception as error:
            if timer.active() and fetching.called and _was_cancelled(error):
                raise CancelledError from None
            reason = str(error) if isinstance(error, Refusal) else type(error).__name__
            self._latest.pop(name, None)
            log("balance_unknown", LogLevel.warn, upstream=name, reason=reason)
            raise Refusal(502, f"The balance of {name} cannot be read: {reason}.") from None
        finally:
            if timer.active():
                timer.cancel()
        store, now = self._accounts.store, self._clock.seconds()
        self._latest[name] = now, balances
        await self._accounts.write(lambda: store.note_balance(name, now, balances))

    async def _fetch(self, setup: Setup, name: str) -> tuple[Balance, ...]:
        upstream = setup.config.upstreams[name]
        secret = next(iter(upstream.credentials.values()))
        response = await HTTPClient(setup.connectors[name].fresh_agent).get(
            f"{upstream.root}{upstream.profile.balance_path}",
            headers=Headers({"authorization": [f"Bearer {secret}"]}),
            allow_redirects=False,
            unbuffered=True,
        )
        body = await read_start(response, MAX_REPLY_BYTES, self._clock, setup.config.timeouts)
        if response.code != 200:
            raise Refusal(502, f"the provider answered with status {response.code}")
        listed = msgspec.json.decode(body, type=_Reply).balance_infos
        known = {
            b.currency: b
            for b in listed
            if b.currency in _CURRENCIES and b.total_balance.is_finite()
        }
        if not known:
            raise Refusal(502, "the provider listed none in USD or CNY")
        return tuple(known.values())

    def _samples(self) -> Iterator[tuple[tuple[str, ...], float]]:
        for name, _, balances in self.readings():
            for balance in balances:
                yield (name, balance.currency), float(balance.total_balance)


def _was_cancelled(error: BaseException) -> bool:
    reasons = getattr(error, "reasons", ())
    return isinstance(error, CancelledError) or any(_was_cancelled(r.value) for r in reasons)
