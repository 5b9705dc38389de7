"""Whose service an upstream is, which says what keys it may be sent and whether it checks them."""

from permafrost.providers.settings import Upstream


def host_owner(upstream: Upstream) -> str | None:
    """The vendor whose own host the upstream is at."""
    known = upstream.known
    return known.vendor_with_host(upstream.root) or known.vendor_with_domain(upstream.root)


def vendor_at(upstream: Upstream) -> str:
    """At a host that is no vendor's own, the operator's `provider` says who is behind it."""
    return host_owner(upstream) or upstream.provider


def has_keys_of_its_own(upstream: Upstream) -> bool:
    """Whether it is a server or gateway that does not just hand a key on to a vendor."""
    is_server = upstream.profile.kind == "server" or bool(upstream.checks_keys)
    return is_server and not host_owner(upstream)


def checks_keys(upstream: Upstream) -> bool:
    """Whether the upstream is known to refuse a made-up key."""
    if upstream.checks_keys is not None:
        return upstream.checks_keys
    return upstream.known.vendor_with_host(upstream.root) is not None
