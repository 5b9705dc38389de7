"""Whose fault a failure at the provider is. Nothing here does I/O."""

from permafrost.telemetry.metrics import Blame
from permafrost.upstream.call import Result

KEY_REFUSED = (401, 402)


def uses_credential(result: Result) -> bool:
    return result.call.caller.payer == "org" and bool(result.attempt.to.credential)


def blame_for(status: int, is_own_key: bool) -> Blame:
    """An own key's balance and rate limit are its holder's affair."""
    if not 400 <= status < 500 or status == 408:
        return "provider"
    if is_own_key:
        return "caller"
    if status in (*KEY_REFUSED, 403):
        return "credential"
    return "provider" if status == 429 else "caller"
