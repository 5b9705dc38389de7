"""Turns a request's credential and address into an `Actor`."""

from permafrost.dialects.refusal import Refusal
from permafrost.state.accounts import Accounts
from permafrost.tenants import keys
from permafrost.tenants.addresses import real_address
from permafrost.tenants.roles import Actor
from permafrost.transport.listener import Request


def actor_of(request: Request, accounts: Accounts, now: float) -> Actor:
    """Raises Refusal unless the request has the admin token, or a credential with a role."""
    presented = keys.presented(request.header_values, request.query)
    try:
        return accounts.directory.actor(presented, address_of(request, accounts), now)
    except Refusal as refusal:
        if refusal.status != 401:
            raise
        configured = accounts.config.admin_token
        where = "the config's admin_token" if configured else "in admin.token in its state_dir"
        message = (
            f"{refusal.message} This needs a credential with a role, or the service's admin "
            f"token, which is {where}. Commands take it from PERMAFROST_ADMIN_TOKEN."
        )
        raise Refusal(403 if presented else 401, message) from None


def address_of(request: Request, accounts: Accounts) -> str:
    peer = getattr(request.getClientAddress(), "host", None)
    forwarded = request.header_values(b"x-forwarded-for")
    return real_address(peer, forwarded, accounts.config.trusted_proxies)
