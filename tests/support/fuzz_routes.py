"""What must hold of the admin routes and the page, whatever their fields and queries say.

The calls block, so the reactor must be running in another thread.
"""

import json
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

from permafrost.tenants.roles import ACCESS
from tests.support.rig import Rig
from tests.support.signing_in import on_the_reactor

HIDDEN, MARKUP = "zq-of-another-team", b"<zq'\""
CALLS_TO_A_SERVICE = 1000  # so that what earlier inputs stored stays small
WORDS = [MARKUP, b"%00", b"%ff", b"%ed%a0%80", b"&", b"=", b"true", b"\\u0000", b"1e30", b"@"]

_SPAN = "since=2026-12-01&until=2026-12-31"
_WHOSE = f"{_SPAN}&developer=ana&team=web&payer=org"
_LIMITS = {"daily_usd": 5, "monthly_usd": "50.5", "daily_tokens": 9000, "monthly_tokens": 90000}
_NEW = {"developer": "bo", "team": "web", "expires": "2027-02-01", "project": "shop", **_LIMITS}
_MODEL = {"upstream": "deepseek", "model": "deepseek-flash"}
_COUNTS = {"hit": 1, "miss": 2, "write": 0, "output": 3}
_TABLE = "search=a&sort=developer&order=asc"
_VIEWS = "saving", "keys", "people", "budgets", "audit", "notices"
# A query and a body for each route. Any other admin route starts with neither.
_EXAMPLES = [
    *(("GET page/view", f"view={view}&period=month&offset=0&{_TABLE}", "") for view in _VIEWS),
    ("GET page/view", "period=month&by=developer&search=a&sort=requests&order=asc&offset=0", ""),
    ("GET page/view", f"{_SPAN}&team=web&developer=ana&session=s&by=turn&turn=1&cause=x", ""),
    ("GET page/view", "view=budgets&scope=team&name=web&key=k&caused=1&project=&model=m", ""),
    ("GET usage", f"{_SPAN}&by=developer&team=web&format=csv&offset=0&limit=5", ""),
    *((f"GET {own}", f"{_SPAN}&session=s", "") for own in ("turns", "statusline", "stats")),
    ("POST project", "session=s&name=ssh://git@example.com/acme/shop.git", ""),
    ("GET admin/report", f"{_WHOSE}&by=day,team,model&form=dated", ""),
    ("GET admin/report", f"{_SPAN}&form=focus", ""),
    ("GET admin/ledger", f"{_WHOSE}&limit=5", ""),
    ("GET admin/export", f"{_SPAN}&limit=1", ""),
    ("GET admin/export", "after=1798286400.0_a", ""),
    ("GET admin/saving", _WHOSE, ""),
    ("GET admin/timeline", "by=team&days=30", ""),
    ("GET admin/reconcile", f"{_SPAN}&upstream=deepseek&top_ups=5&rate=7.1", ""),
    ("GET admin/reprice", f"{_SPAN}&rows=all", ""),
    ("GET admin/prices", "model=deepseek-flash", ""),
    ("GET admin/notices", "team=web&limit=5", ""),
    ("GET admin/audit", "limit=5", ""),
    *((route, _TABLE, "") for route in ACCESS if route.endswith(".csv")),
    ("POST admin/keys", "", _NEW | {"request_id": "0123456789abcdef0123456789abcdef"}),
    ("POST admin/keys", "", {"developer": "cy", "sha256": "ab" * 32, "kind": "issued"}),
    ("POST admin/import", "missing=list&max_stops=1", [_NEW | {"email": "b@example.com"}]),
    ("POST admin/keys/*/rotate", "", {"overlap_hours": 1, "expires": "2027-02-01"}),
    ("POST admin/keys/*/expiry", "", {"expires": "2027-02-01"}),
    ("POST admin/keys/*/name", "", {"developer": "di", "team": "web"}),
    ("POST admin/budgets", "", {"scope": "developer", "name": "ana", **_LIMITS}),
    *((f"POST admin/{verb}", "", {"developer": "bo"}) for verb in ("stop", "resume")),
    ("POST admin/move", "", {"developer": "bo", "team": "data"}),
    ("POST admin/tokens", "", {"name": "ci", "role": "viewer", "expires": "2027-02-01"}),
    ("POST admin/reprice", "", {"since": "2026-12-01", "rows": "all"}),
    ("POST admin/probes", "", [_MODEL | {"at": 1798286400, "final": True, **_COUNTS}]),
    ("POST admin/findings", "", _MODEL | {"server": "ab", "answers": {}, "finished": True}),
    ("POST admin/findings/drop", "", _MODEL),
]
ROUTES = sorted({route for route, *_ in _EXAMPLES} | {r for r in ACCESS if " admin/" in r})
_EXAMPLES += [(route, "", "") for route in ROUTES if all(route != e[0] for e in _EXAMPLES)]
CALLS = [
    bytes([ROUTES.index(route), caller]) + f"{query}\n{json.dumps(body) if body else ''}".encode()
    for route, query, body in _EXAMPLES
    for caller in range(3)
]


class _Service:
    """It has two teams that have spent something. Its callers are an admin, a lead and a key."""

    def __init__(self):
        self.calls, self.rig = 0, None

    async def start(self):
        self._folder = TemporaryDirectory()
        self.rig = rig = Rig(Path(self._folder.name)).start_for_org("holdout: 0.5")
        keys = [await rig.issue("ana", team="web"), await rig.issue(HIDDEN, team="data")]
        for key in keys * 2:
            await rig.exchange(key=key, headers={"x-claude-code-session-id": "s"})
        lead = await rig.admin("tokens", {"name": "lee", "role": "lead", "team": "web"})
        self.callers = rig.token, lead["token"], keys[0]
        self.key_id = (await rig.admin("keys", {"developer": "bo", "team": "web"}))["id"]

    async def stop(self):
        rig, self.rig, self.calls = self.rig, None, 0
        if rig:
            with self._folder:
                await rig.close()

    def call(self, method, path, caller=0, body=None):
        with closing(HTTPConnection("127.0.0.1", self.rig.port, timeout=15)) as connection:
            bearer = {"authorization": f"Bearer {self.callers[caller]}"}
            connection.request(method, f"/permafrost/{path}", body, bearer)
            reply = connection.getresponse()
            return reply.status, reply.getheader("content-type", ""), reply.read()

    def records(self):
        return [self.call("GET", f"admin/{table}") for table in ("keys", "budgets", "tokens")]


SERVICE = _Service()


def calling(data):
    """No call fails, shows another team or becomes markup, and a refusal changes nothing."""
    if SERVICE.calls % CALLS_TO_A_SERVICE == 0:
        on_the_reactor(SERVICE.stop)
        on_the_reactor(SERVICE.start)
    SERVICE.calls += 1
    number, caller = data[:2].ljust(2, b"\0")
    method, route = ROUTES[number % len(ROUTES)].split()
    query, _, body = data[2:].partition(b"\n")
    query = quote(query, safe="&=%+,")
    if route == "page/view":
        query = f"width={caller * 9}&place={quote(query)}"
    before = SERVICE.records() if method == "POST" else None
    path = f"{route.replace('*', SERVICE.key_id)}?{query}"
    status, kind, reply = SERVICE.call(method, path, caller % 3, body if before else None)
    assert status < 500, (reply, SERVICE.rig.logged("internal_error"))
    if "json" in kind:
        found = json.loads(reply, parse_constant=int)
        assert status < 400 or found["error"]["message"]
    assert "html" not in kind or MARKUP[:3] not in reply
    if caller % 3 and status == 200 and HIDDEN.encode() not in data:
        assert HIDDEN.encode() not in reply
    if before and status >= 400:
        assert SERVICE.records() == before
    if before and HIDDEN.encode() in data.lower():  # they may have been moved to the lead's team
        SERVICE.calls = 0
