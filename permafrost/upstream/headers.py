"""Which headers cross the proxy. Their values travel as bytes."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from twisted.web.http_headers import Headers

from permafrost.dialects.names import DialectName
from permafrost.providers import Profile
from permafrost.tenants import keys, projects
from permafrost.warmth.endings import RUN_HEADER

_HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"content-length",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)
_OURS = {b"x-forwarded-for", b"x-permafrost-mode", RUN_HEADER.encode(), projects.HEADER.encode()}
_NOT_SENT_ON = _HOP_BY_HOP | _OURS | {b"host", b"expect", b"content-encoding"}
# A cookie set through a shared proxy would be the proxy's; other services are not the client's.
_NOT_RELAYED = _HOP_BY_HOP | {b"set-cookie", b"alt-svc"}
_CHOOSE_AN_ACCOUNT = (
    *keys.KEY_HEADERS,
    b"openai-organization",
    b"openai-project",
    b"anthropic-workspace-id",
    b"x-goog-user-project",
    b"x-goog-fieldmask",
)
_NOT_SENT_UNDER_OURS = _NOT_SENT_ON.union(_CHOOSE_AN_ACCOUNT)
_GEMINI_QUERY = (b"alt=sse", b"alt=json", b"pageSize=", b"pageToken=")


class Envelope(Struct, frozen=True):
    """What goes with a client's body."""

    query: bytes
    headers: Headers


def as_text(headers: Headers) -> dict[str, str]:
    """Latin-1 gives each byte a character, so a value can be turned back into the same bytes."""
    return {
        name.decode().lower(): b",".join(values).decode("latin-1")
        for name, values in headers.getAllRawHeaders()
    }


def key_in(query: bytes) -> bytes:
    return b"&".join(pair for pair in query.split(b"&") if keys.is_key(pair))


def query_for_upstream(query: bytes, dialect: DialectName, secret: str | None) -> bytes:
    if secret is None or not query:
        return query
    pairs = (pair for pair in query.split(b"&") if not keys.is_key(pair))
    # Google's `fields` and `alt` could take the counts out of a reply.
    return b"&".join(p for p in pairs if dialect != "gemini" or p.startswith(_GEMINI_QUERY))


def for_upstream(
    headers: Headers,
    betas: tuple[str, ...] | None,
    secret: str | None,
    profile: Profile,
    affinity: str = "",
) -> Headers:
    """`betas` replaces the client's flags, and `secret` its keys, unless they are None."""
    dropped = _NOT_SENT_ON if secret is None else _NOT_SENT_UNDER_OURS
    result = Headers(dict(_without(headers, dropped)))
    if affinity and profile.affinity_header:
        result.setRawHeaders(profile.affinity_header, [affinity])
    if secret:
        lead = "Bearer " if profile.key_header == "authorization" else ""
        result.setRawHeaders(profile.key_header, [lead + secret])
    result.setRawHeaders(b"accept-encoding", [b"identity"])
    if betas:
        result.setRawHeaders(b"anthropic-beta", [",".join(betas).encode("latin-1")])
    return result


def for_client(headers: Headers, secret: str) -> Iterator[tuple[bytes, Sequence[bytes]]]:
    quoted = secret.encode()
    for name, values in _without(headers, _NOT_RELAYED):
        if not (quoted and quoted in b",".join(values)):
            yield name, values


def _without(headers: Headers, dropped: frozenset[bytes]) -> list[tuple[bytes, Sequence[bytes]]]:
    if named := headers.getRawHeaders(b"connection"):
        dropped = dropped.union(b",".join(named).lower().replace(b" ", b"").split(b","))
    return [pair for pair in headers.getAllRawHeaders() if pair[0].lower() not in dropped]
