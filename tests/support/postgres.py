"""A PostgreSQL server of the tests' own, on a socket in a folder of its own."""

import os
import shutil
import subprocess
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

import psycopg
import pytest


def programs():
    found = [
        *Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"),
        *filter(None, [shutil.which("pg_ctl")]),
    ]
    if not found:
        pytest.skip("needs PostgreSQL's server: install postgresql")
    return Path(found[0]).parent


class Server:
    def __init__(self, fsync="off"):
        self._fsync, self._spare = fsync, []
        self._programs, self._numbers = programs(), count()
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        self.folder = Path(mkdtemp(dir="/tmp"))
        if self._user:
            shutil.chown(self.folder, self._user)
        self._run(
            "initdb",
            "--no-sync",
            "--auth=trust",
            "--username=test",
            "--encoding=UTF8",
            "--locale=C",
        )
        self.start()

    def start(self):
        options = f"-k {self.folder} -c listen_addresses= -c fsync={self._fsync}"
        self._run("pg_ctl", "start", "--wait", "--log", self.folder / "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode", "fast")

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

    def new_database(self):
        name = f"test{next(self._numbers)}"
        if self._spare:
            self.execute(f"ALTER DATABASE {self._spare.pop()} RENAME TO {name}")
        else:
            self.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def recycle(self, url):
        """Empties it for another test, since a new one is hundreds of files to write and delete.

        It gets another name first, so that nothing which is left of its last user can reach it.
        """
        name = psycopg.conninfo.conninfo_to_dict(url)["dbname"]
        self.let_in(url, False)
        self.execute(
            f"ALTER DATABASE {name} RENAME TO spare_{name};"
            f" ALTER DATABASE spare_{name} ALLOW_CONNECTIONS true"
        )
        self.execute("DROP SCHEMA IF EXISTS public CASCADE; CREATE SCHEMA public", f"spare_{name}")
        self._spare.append(f"spare_{name}")

    def let_in(self, url, allowed):
        """An outage of one database, which leaves the server to the other tests."""
        name = psycopg.conninfo.conninfo_to_dict(url)["dbname"]
        self.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS {allowed}")
        if not allowed:
            self.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM "
                f"pg_stat_activity WHERE datname = '{name}'"
            )

    def execute(self, statement, name="postgres"):
        with psycopg.connect(self._url(name), autocommit=True) as db:
            db.execute(statement)

    def _url(self, name):
        return f"postgresql://test@/{name}?host={self.folder}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self.folder / "data", *arguments]
        subprocess.run(
            command, user=self._user, cwd=self.folder, env={}, check=True, stdout=subprocess.DEVNULL
        )
