"""Sends a held request again, closes its reply as soon as that has begun, and books it."""

from twisted.internet.defer import CancelledError
from twisted.web.iweb import IResponse

from permafrost.config.settings import Timeouts
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.reply import StreamScanner, WholeScanner
from permafrost.web.dispatch import Dispatch
from permafrost.web.keepalive import Busy, Held
from permafrost.web.parts import Parts
from permafrost.web.relay import Relay, discard, is_stream
from permafrost.web.settlement import settle
from permafrost.web.slip import Slip
from permafrost.web.upstream import UpstreamFailed


async def replay(parts: Parts, held: Held, yielding: bool) -> Slip:
    """If it is `yielding`, raises Busy rather than take room that real traffic could need."""
    first, setup, now = held.slip, parts.live.setup, parts.clock.seconds()
    slip = Slip(first.caller, "messages", now, first.upstream, first.credential, kind="keepalive")
    slip.client, slip.lineage, slip.expected = first.client, first.lineage, held.usage
    slip.model_name, slip.model = first.model_name, first.model
    slip.request_bytes, slip.max_tokens = (
        first.request_bytes,
        0 if first.streamed else first.max_tokens,
    )
    try:
        slip.caller = parts.accounts.directory.caller(first.key, now)
        upstream = setup.config.upstreams.get(slip.upstream)
        if (
            upstream is None
            or upstream.base_url != first.base_url
            or (first.credential and first.credential not in upstream.credentials)
        ):
            raise Refusal(409, "The request's upstream or credential has left the config.")
        if yielding and not parts.gate.has_room(
            slip.caller, slip.upstream, slip.model, setup.config
        ):
            raise Busy
        if yielding:
            parts.gate.check_money(slip.caller)
        else:  # asked for by the client, so it counts as one of its requests
            parts.gate.screen(slip.caller, "messages")
            parts.gate.count_in(slip.caller, slip.held)
        response = await Dispatch(held.envelope, slip, setup, parts).send(held.outgoing)
        await _read_start(response, slip, parts, setup.config.timeouts)
    except UpstreamFailed as failure:
        slip.outcome, slip.reason = "upstream_failed", failure.message
        slip.reached &= failure.reached
    except Refusal as refusal:
        if yielding and refusal.status == 429:
            slip.held.close()
            raise Busy from None
        slip.outcome, slip.reason = "refused", refusal.message
    except CancelledError:
        slip.outcome = "shutdown" if yielding else "client_left"
    except Busy:
        raise
    except Exception:
        settle(slip, setup.config, parts)
        raise
    settle(slip, setup.config, parts)
    return slip


async def _read_start(response: IResponse, slip: Slip, parts: Parts, timeouts: Timeouts) -> None:
    if response.code >= 300:
        slip.outcome = "upstream_error"
        discard(response)
        return
    scanner = slip.scanner = StreamScanner() if is_stream(response) else WholeScanner()

    def read(data: bytes) -> None:
        scanner.feed(data)
        if scanner.usage.prompt or scanner.failed:
            relay.end("ended")

    relay = Relay(response, read, parts.clock, timeouts)
    await relay.start()
    scanner.close()
    slip.outcome = "ok" if scanner.usage.prompt and not scanner.failed else "upstream_error"
