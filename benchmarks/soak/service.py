"""The service under soak, on a small disk of its own, and what can befall it."""

import asyncio
import json
import signal
import socket
import subprocess
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import psutil

from benchmarks.soak.people import KEYS
from tests.support.processes import BIN, eventually, free_port, need

TOKEN = "pf-admin-token-for-the-soak"


class Service:
    def __init__(self, folder, upstream, provider, receiver):
        self.port, self.metrics_port = free_port(), free_port()
        self.log, self.up = folder / "service.log", asyncio.Event()
        self.url = f"http://127.0.0.1:{self.port}"
        self.kills, self.reloads, self.cpu_s = [], 0, 0
        self._disk_changes, self._soon = 0, datetime.now(UTC).date() + timedelta(days=3)
        self._sign_in, self._receiver = provider.settings(self.url), receiver
        self.disk, self._config, self._upstream = folder / "disk", folder / "c.yaml", upstream
        self.disk.mkdir()
        mount = [need("mount", "mount"), "-t", "tmpfs", "-o", "size=400m", "tmpfs", self.disk]
        subprocess.run(mount, check=True)
        self._write_config()
        self._start()
        self.up.set()

    @property
    def expiring(self):
        """Each reload brings a key that is about to expire, and so a notice."""
        return [f"leaver{n}" for n in range(self.reloads + 1)]

    async def watch(self):
        """Gives a test of whether there has been neither a kill nor a full disk since."""
        await self.up.wait()
        before = len(self.kills), self._disk_changes
        return lambda: before == (len(self.kills), self._disk_changes) and not before[1] % 2

    def close(self):
        self._end()
        subprocess.run([need("umount", "mount"), self.disk], check=True)

    def reload(self):
        self.reloads += 1
        self._write_config()
        self.process.send_signal(signal.SIGHUP)

    async def kill(self):
        self.up.clear()
        self.kills.append(time.monotonic())
        self._end()
        await asyncio.to_thread(self._start)
        self.up.set()

    async def fill_disk(self, seconds):
        ballast = self.disk / "ballast"
        self._disk_changes += 1
        with suppress(OSError), ballast.open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
                await asyncio.sleep(0)
        await asyncio.sleep(seconds)
        ballast.unlink()
        await asyncio.sleep(2)
        self._disk_changes += 1

    def _end(self):
        self.cpu_s += sum(self.process.cpu_times()[:2])
        self.process.kill()
        self.process.wait()

    def _write_config(self):
        """The tables are small, so that they fill and then have to make room."""
        keys = {f"k{n}": {"developer": f"dev{n}", "key": key} for n, key in enumerate(KEYS)}
        for name in self.expiring:
            keys[name] = {
                "developer": name,
                "key": f"pf-soak-key-of-the-{name}",
                "expires": self._soon,
            }
        config = {
            "admin_token": TOKEN,
            "upstreams": {"deepseek": {"url": self._upstream, "api_key": "sk-dummy"}},
            "organisation": {"daily_usd": 1000 + self.reloads},
            "teams": {team: {"daily_usd": 1000} for team in ("Platform", "Data")},
            "developers": {f"dev{n}": {"team": ("Data", "Platform")[n % 2]} for n in range(100)},
            "keys": keys,
            "holdout": 0.2,
            "notices": {"to": [f"json://127.0.0.1:{self._receiver.port}"]},
            "timeouts": {"first_byte_s": 5, "silence_s": 5},
            "lineages": {"memory_mib": 8, "disk_mib": 32},
        }
        lines = (f"{name}: {json.dumps(value, default=str)}\n" for name, value in config.items())
        (new := self._config.with_suffix(".new")).write_text("".join(lines) + self._sign_in)
        new.replace(self._config)

    def _start(self):
        flags = "--config", self._config, "--state-dir", self.disk / "state"
        ports = "--port", str(self.port), "--metrics-port", str(self.metrics_port)
        with self.log.open("a") as log:
            command = [BIN / "twistd", "permafrost", *flags, *ports]
            self.process = psutil.Popen(
                command, env={}, cwd=self.log.parent, stdout=log, stderr=log
            )
        eventually(self._is_listening)

    def _is_listening(self):
        assert self.process.poll() is None, self.log.read_text()[-2000:]
        return socket.create_connection(("127.0.0.1", self.port)).close() is None
