"""Acts with a role: over the rig's routes, or straight on the admin's operations."""

import json

from permafrost.tenants.admin import Admin
from permafrost.tenants.directory import Directory
from permafrost.tenants.records import Change, Registry
from permafrost.tenants.roles import Actor
from permafrost.tenants.settings import Tenancy


async def call(rig, key, route, body=None, method=None):
    path = route if route.startswith("/") else f"/permafrost/{route}"
    method = method or ("GET" if body is None else "POST")
    data = b"" if body is None else json.dumps(body).encode()
    return await (await rig.send(data, path, method, key)).reply()


async def token(rig, role, name=None, **more):
    return await rig.admin("tokens", {"name": name or f"the {role}", "role": role, **more})


def admin_of(*members, keys=()):
    registry = Registry().after(Change(list(keys), list(members)), b"")
    return Admin(Directory(Tenancy(), registry, b"", b"t"), 0, Actor("root", "admin"))
