"""Takes a person from sign-in to removal, with the real Claude Code, and prints what happened.

tests/system/test_organisation.py starts this in a network namespace that has only loopback. The
service's clock runs as the real one does, and jumps ahead where a person would wait.
"""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from twisted.internet import task
from twisted.internet.defer import ensureDeferred
from twisted.internet.threads import deferToThread

from permafrost.jobs.notices import NOTICE_S
from tests.support.isolated import EDITS, call
from tests.support.processes import BIN, CLIENTS, emulator, eventually, run
from tests.support.rig import Rig, Scripted
from tests.support.signing_in import Office, identity_provider, web

HOUR, DAY, TICK_S = 3600, 86_400, 0.1
ANA = "ana@example.com"


def story(offices, provider, receiver, folder, way):
    """With two nodes, each step goes to the other one."""
    here, there = offices[0], offices[-1]
    home, seen = folder / "ana", {}
    shop = home / "shop"
    shop.mkdir(parents=True)
    (shop / "price.py").write_text("total = int(cents)\n")
    for words in (["init"], ["remote", "add", "origin", "git@git.example.com:acme/shop.git"]):
        subprocess.run(["git", *words], cwd=shop, env={}, check=True, capture_output=True)

    def permafrost(*words):
        environ = {"HOME": str(home), "PATH": f"{CLIENTS}:{os.environ['PATH']}"}
        return run([BIN / "permafrost", *words], shop, DISABLE_AUTOUPDATER="1", **environ)

    def statuses(key):
        ask = {"model": "deepseek-flash", "max_tokens": 9}
        ask |= {"messages": [{"role": "user", "content": "hi"}]}
        options = {"json": ask, "headers": {"x-api-key": key}, "timeout": 60}
        return [web().post(f"{o.base}/v1/messages", **options).status_code for o in offices]

    def stored_key():
        return json.loads((home / ".permafrost/login.json").read_text())["key"]

    def set_budget(office, key, dollars):
        budget = {"scope": "developer", "name": ANA, "daily_usd": dollars}
        office.call("admin/budgets", budget, key)

    provider.employ("ana", "eng")
    provider.employ("lee", "leads")
    seen["login"] = here.login(home, "ana", way)
    first = stored_key()
    here.wait(HOUR)
    seen["lapsed"] = statuses(first)

    def nap():
        """The key that Claude Code holds expires in the middle of the task."""
        with (shop / "gate").open("w"):
            here.wait(HOUR)

    os.mkfifo(shop / "gate")
    threading.Thread(target=nap, daemon=True).start()
    done = permafrost("wrap", "--allowedTools", "Read,Edit,Bash(cp *)", "-p", "Fix the rounding.")
    assert (shop / "copy.py").exists(), done.stdout + done.stderr
    seen["task"] = [done.stdout.strip(), (shop / "copy.py").read_text()]
    seen["report"] = there.admin("report?by=project,developer,team,key&since=2000-01-01")
    key = stored_key()

    lead = there.call("signin/finish", here.answer("lee"))["key"]
    set_budget(there, there.rig.token, "0.000001")
    seen["over"] = eventually(lambda: 200 not in (found := statuses(key)) and found)
    here.wait(NOTICE_S)
    eventually(lambda: receiver.count)
    set_budget(here, lead, 20)
    seen["raised"] = statuses(key)

    provider.remove("ana")
    here.wait(HOUR)
    seen["removed"] = statuses(key)
    helper = permafrost("print-key")
    seen["helper"] = [helper.stderr, statuses(helper.stdout.strip())]
    seen["notices"] = [call.json() for call in receiver.calls.pending]
    seen["audit"] = there.admin("audit")
    return seen


class Receiver(Scripted):
    def render(self, request):
        super().render(request)
        return b"ok"


def set_up(provider, upstream, folder, database):
    rigs = [Rig(folder / "one", database)]
    rigs += [Rig(folder / "two", database, rigs[0].clock)] if database else []
    morning = (time.time() // DAY + 1) * DAY  # so that no daily budget begins anew on the way
    rigs[0].clock.advance(morning - rigs[0].clock.seconds())
    offices, receiver = [Office(rig, provider) for rig in rigs], Receiver()
    provider.reset(offices[-1].base)  # so a sign-in comes back to the other node
    text = (
        f"notices: {{teams: {{Platform: ['json://127.0.0.1:{rigs[0].listen(receiver.site())}']}}}}\n"
        "teams: {Platform: {daily_usd: 100}}\nown_keys: false\n"
    )
    for office in offices:
        office.rig.folder.mkdir(parents=True)
        office.rig.url = upstream.removesuffix("/anthropic")
        office.start(text, offices[-1].base)
    return offices, receiver


async def main(reactor, folder, database):
    folder, found = Path(folder), {}
    script = [
        call(9, "Bash", command="cp gate passed"),
        *EDITS,
        [{"type": "text", "text": "Rounded."}],
    ]
    (folder / "script.json").write_text(json.dumps(script))
    with identity_provider() as provider, emulator(folder, "--script", "script.json") as upstream:
        for name, url, way in (("sqlite", None, "--device"), ("postgres", database, "--browser")):
            offices, receiver = set_up(provider, upstream, folder / name, url)
            ticking = task.LoopingCall(offices[0].rig.clock.advance, TICK_S)
            ticking.start(TICK_S)
            found[name] = await deferToThread(
                story, offices, provider, receiver, folder / name, [way]
            )
            for office in offices:
                await office.rig.stop()
            ticking.stop()
    print(json.dumps(found))


if __name__ == "__main__":
    task.react(lambda reactor: ensureDeferred(main(reactor, *sys.argv[1:])))
