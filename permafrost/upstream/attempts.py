"""Decides where a call goes first, and whether it is sent again. Nothing here does I/O."""

from collections.abc import Mapping, Sequence

from permafrost.dialects.refusal import Refusal
from permafrost.providers.settings import Upstream
from permafrost.tenants.directory import Caller
from permafrost.tenants.routing import credential_for
from permafrost.upstream.call import Attempt, Call, Destination, Result

# No answer, a dead key, no balance, too many requests or the provider's own fault.
_WORTH_A_FALLBACK = frozenset({0, 401, 402, 429, *range(500, 600)})
_OBJECT_REFUSED = (400, 403, 404)
REWRITE_REFUSED = (400, 422)


def next_attempt(results: Sequence[Result], fallback: Destination | None) -> Attempt | None:
    """The first row that fits decides. Each can fit only once, so the attempts come to an end."""
    last = results[-1]
    if fallback and len(results) == 1 and last.status in _WORTH_A_FALLBACK:
        return Attempt("fallback", fallback)
    if last.cache_use and last.status in _OBJECT_REFUSED:
        return Attempt("whole", last.attempt.to)
    if last.planned and last.planned.rewritten and last.status in REWRITE_REFUSED:
        return Attempt("unaligned", last.attempt.to)
    return None


def destination(
    caller: Caller,
    upstreams: Mapping[str, Upstream],
    name: str,
    model: str,
    wanted: str | None = None,
    earlier: str = "",
) -> Destination:
    """`wanted` is a credential. `earlier` is what served the conversation's last turn."""
    upstream, credential = upstreams[name].for_model(model), ""
    if caller.payer == "org" and (upstream.credentials or not upstream.is_keyless):
        if not upstream.credentials:
            raise Refusal(403, f"The operator has set no api_key for the upstream {name}.")
        last = earlier.removeprefix(f"{name}/")
        credential = credential_for(caller.key, upstream.credentials, wanted, last)
    return Destination(name, upstream, credential, upstream.profile.model(model))


def fallback_for(call: Call, first: Destination, now: float) -> Destination | None:
    name, upstreams = call.caller.policy.fallback, call.setup.config.upstreams
    may_move = call.kind == "request" and call.target.spends and not call.names_stored_ids
    if name is None or name == first.name or not may_move:
        return None
    if not (upstreams[name].credentials or upstreams[name].is_keyless):
        return None
    to = destination(call.caller, upstreams, name, call.model)
    profile = to.upstream.profile
    is_known = profile.rates(to.model, now) is not None or to.is_free(now)
    affordable = is_known or not call.caller.is_capped_in_dollars
    return to if call.target.dialect.name in profile.dialects and affordable else None
