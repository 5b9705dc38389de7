"""Whose fault a failure at the provider is. Nothing here does I/O."""

import re

from permafrost.telemetry.metrics import Blame
from permafrost.upstream.call import Result

KEY_REFUSED = (401, 402)
ERROR_BYTES = 2048  # of an error's body, which are searched

# Google's APIs answer a dead key with 400. A request's text, if quoted, has its quotes escaped.
_BAD_KEY = re.compile(rb'[{,]\s*"reason"\s*:\s*"API_KEY_INVALID"')


def names_a_bad_key(error: bytes) -> bool:
    return _BAD_KEY.search(error) is not None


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
