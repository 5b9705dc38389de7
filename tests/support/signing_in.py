"""A real identity provider, and people who sign in at it. Calls block, so tests use a thread."""

import json
import re
import subprocess
import time
from contextlib import contextmanager
from urllib.parse import parse_qsl, urljoin, urlsplit

import pytest
import requests
from twisted.internet import reactor
from twisted.internet.defer import ensureDeferred
from twisted.internet.threads import blockingCallFromThread

from tests.support.processes import BIN, ROOT, free_port, need

MODULES = ROOT / ".clients/node_modules"
SECRET = "dummy+client/secret"
GROUPS = {
    "eng": {"team": "Platform"},
    "data": {"team": "Data"},
    "leads": {"team": "Platform", "role": "lead"},
    "finance": {"role": "viewer"},
}


def need_provider():
    if not (MODULES / "oidc-provider").exists():
        pytest.skip("needs oidc-provider: run `make clients`")
    return need("node", "Node.js")


def web():
    session = requests.Session()
    session.trust_env = False
    return session


class IdentityProvider:
    def __init__(self, issuer):
        self.issuer, self.people = issuer, {}

    def control(self, **change):
        return web().post(f"{self.issuer}/control", json=change, timeout=20).json()

    def reset(self, *bases):
        self.people = {}
        redirects = [f"{base}/permafrost/signin/callback" for base in bases]
        self.control(people={}, redirects=redirects, forge=None, replay=False, down="", refreshes=0)

    def employ(self, subject, *groups, **claims):
        address = {"email": f"{subject}@example.com", "email_verified": True}
        self.people[subject] = address | {"groups": groups} | claims
        self.control(people=self.people)

    def remove(self, subject):
        del self.people[subject]
        self.control(people=self.people)

    def settings(self, base, **more):
        found = {"url": base, "issuer": self.issuer, "client_id": "permafrost"}
        return (
            f"sign_in: {json.dumps(found | {'client_secret': SECRET, 'groups': GROUPS} | more)}\n"
        )

    def visit(self, url, subject, until="\0"):
        """Does what a browser would. Gives the first address that has `until` in it, unvisited."""
        self.control(next=subject)
        browser, form = web(), None
        while until not in url:
            assert urlsplit(url).hostname == "127.0.0.1", url
            method = "POST" if form else "GET"
            reply = browser.request(method, url, data=form, allow_redirects=False, timeout=20)
            assert reply.status_code < 400, reply.text
            form = dict(re.findall(r'name="(\w+)" value="([^"]*)"', reply.text))
            if not (form or reply.is_redirect):
                break
            url = url.partition("?")[0] if form else urljoin(url, reply.headers["location"])
        return url


@contextmanager
def identity_provider():
    command = [need_provider(), ROOT / "tests/support/identity_provider.cjs", MODULES]
    options = {"env": {}, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, **options) as process:
        try:
            lines = (line.strip() for line in process.stdout if line.startswith("http://"))
            yield IdentityProvider(next(lines))
        finally:
            process.kill()


def on_the_reactor(job):
    async def run():
        result = job()
        return await result if hasattr(result, "__await__") else result

    return blockingCallFromThread(reactor, lambda: ensureDeferred(run()))


class Office:
    """A rig with sign-in, as those outside it see it."""

    def __init__(self, rig, provider):
        self.rig, self.provider, self.port = rig, provider, free_port()
        self.base = f"http://127.0.0.1:{self.port}"

    def start(self, text="", public=None, **settings):
        rig = self.rig
        rig.write_config(self.provider.settings(public or self.base, **settings) + text)
        path = rig.folder / "c.yaml"
        path.write_text(path.read_text().replace("tcp:0", f"tcp:{self.port}", 1))
        rig.clock.advance(max(0, time.time() - rig.clock.seconds()))
        rig.start_from_file()
        return self

    def call(self, route, body=None, key=None, status=200, **headers):
        headers |= {"authorization": f"Bearer {key}"} if key else {}
        method, url = "GET" if body is None else "POST", f"{self.base}/permafrost/{route}"
        reply = web().request(method, url, json=body, headers=headers, timeout=60)
        assert reply.status_code == status, reply.text
        return reply.json()

    def refusal(self, status, route, body=None, key=None, **headers):
        return self.call(route, body, key, status, **headers)["error"]["message"]

    def admin(self, route, body=None):
        return self.call(f"admin/{route}", body, self.rig.token)

    def answer(self, subject, port=9):
        """What `signin/finish` takes, once the person has been to the provider."""
        begun = self.call("signin/begin", {"port": port})
        back = urlsplit(self.provider.visit(begun["url"], subject, f":{port}/?" if port else "#"))
        return {"ticket": begun["ticket"], **dict(parse_qsl(back.query or back.fragment))}

    def sign_in(self, subject, status=200):
        return self.call("signin/finish", self.answer(subject), status=status)

    def renew(self, issued, status=200):
        return self.call("signin/renew", {"renewal": issued["renewal"]}, status=status)

    def wait(self, seconds):
        on_the_reactor(lambda: self.rig.pause(seconds))

    def login(self, home, subject, way):
        """`permafrost login`, with the person doing as it says. Gives what it then prints."""
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE) | {"stdin": subprocess.DEVNULL}
        command = [BIN / "permafrost", "login", self.base, *way]
        with subprocess.Popen(command, cwd=home, env={"HOME": str(home)}, text=True, **pipes) as p:
            try:
                said = p.stderr.readline()
                address = re.search(r"http://\S+(client_id|user_code)\S+", said)
                assert address, said
                self.provider.visit(address[0], subject)
                return "".join(p.communicate(timeout=60))
            finally:
                p.kill()
