"""One-shot runs of the real Claude Code under keepalive. Prints their replays as JSON.

tests/system/test_clients.py starts this in a network namespace that has only loopback.
"""

import json
import os
import sys
from pathlib import Path
from urllib.request import Request, urlopen

from tests.support.commands import PLUGIN
from tests.support.processes import BIN, CLIENTS, emulator, eventually, run, service
from tests.support.rig import ask

KEY = "sk-dummy"


def main(folder, runs):
    folder, ended = Path(folder), {}
    (folder / "c.yaml").write_text("keepalive: {enabled: true, interval_s: 2, idle_stop_s: 600}")
    with emulator(folder) as url, service(folder, url, "--config", "c.yaml") as (_, base):
        environ = {"PATH": f"{CLIENTS}:{BIN}:{os.environ['PATH']}", "DISABLE_AUTOUPDATER": "1"}
        environ |= {"PERMAFROST_URL": base, "ANTHROPIC_BASE_URL": base, "ANTHROPIC_AUTH_TOKEN": KEY}

        def call(path, body=None):
            with urlopen(Request(base + path, body, {"x-api-key": KEY})) as reply:
                return json.load(reply)

        def held():
            return call("/permafrost/replays")["sessions"]

        for name, command in {
            "wrap": [BIN / "permafrost", "wrap"],
            "plugin": ["claude", "--plugin-dir", PLUGIN],
        }.items():
            for _ in range(int(runs)):
                result = run([*command, "-p", "Say hello."], folder, **environ)
                assert result.returncode == 0, result.stdout + result.stderr
                ended.setdefault(name, []).append(eventually(lambda: held()[-1]["stopped"]))
        before = sum(session["replays"] for session in held())
        # A client that tells of no exit shows that replays would have come by now.
        call("/v1/messages", ask(system="Be careful. " * 4000, stream=False))
        untold = eventually(lambda: held()[-1]["replays"])
        after = sum(session["replays"] for session in held()[:-1]) - before
        shown = [
            run([BIN / "permafrost", c], folder, **environ).stdout for c in ("keepalive", "status")
        ]
    found = {"ended": ended, "replays_after_exit": after, "replays_untold": untold}
    print(json.dumps(found | {"shown": shown}))


if __name__ == "__main__":
    main(*sys.argv[1:])
