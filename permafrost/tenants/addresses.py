"""A caller's real address, when proxies stand in between."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Annotated

UNIX = "unix"  # in place of a network, for a proxy that connects by a Unix socket


def _network(text: str) -> str:
    try:
        network = None if text == UNIX else ip_network(text)
    except ValueError:
        raise ValueError("must be an address, a network such as 10.0.0.0/24, or unix") from None
    if network and not network.prefixlen:
        raise ValueError("would let every caller choose their own address. Name the proxies")
    return str(network or UNIX)


Network = Annotated[str, _network]


def real_address(peer: str | None, forwarded: Sequence[bytes], trusted: Sequence[str]) -> str:
    """`peer` is None on a Unix socket, and `forwarded` has the X-Forwarded-For headers.

    Each proxy appends whom it heard from, so a hop counts only if a trusted proxy wrote it.
    """
    networks = [ip_network(each) for each in trusted if each != UNIX]
    hops, found = b",".join(forwarded).decode("latin-1").split(","), _address(peer or "")
    while hops and (any(found in n for n in networks) if found else UNIX in trusted):
        if (earlier := _address(hops.pop())) is None:
            break
        found = earlier
    return str(found or "local socket")


def _address(text: str) -> IPv4Address | IPv6Address | None:
    """Some proxies add the port. A zone is dropped, since it may be any text."""
    text = text.strip()
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        address = ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
