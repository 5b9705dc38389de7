"""Installed outside the checkout, `twistd permafrost` serves requests."""

import json
import os
import re
import shutil
import subprocess
import sys
from urllib.request import urlopen

import pytest

from tests.support.plain_http import post
from tests.support.processes import ROOT, emulator, run, service

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


def shell(command, folder):
    command = command.replace("/opt/permafrost", f"{folder}/env").replace(
        "python ", f"{sys.executable} "
    )
    command = command.replace("pip install", "pip install --no-compile")  # which halves the time
    result = subprocess.run(
        command, shell=True, cwd=folder, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr


def as_the_dockerfile_does(folder):
    """Its first stage, which builds a wheel and installs that."""
    for step, words in re.findall(
        r"^(COPY|RUN) (.*)", DOCKERFILE.split("\nFROM ")[1], re.MULTILINE
    ):
        *sources, target = words.split()
        copy = f"cp -r {' '.join(f'{ROOT}/{name}' for name in sources)} {target}"
        shell(copy if step == "COPY" else words, folder)
    assert next(folder.glob("env/lib/*/site-packages/twisted/plugins/dropin.cache"), None)
    for name in ("permafrost", "twisted"):
        shutil.rmtree(folder / name)


def from_a_git_url(folder):
    """In place of the copy that is there, whose dependencies it needs too."""
    shell("env/bin/pip uninstall -q -y permafrost", folder)
    shell(f"env/bin/pip install -q git+{ROOT.as_uri()}", folder)


def test_an_installed_copy_serves_requests_passes_the_health_check_and_runs_bench(tmp_path):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git, and a clone of the repository")
    for install in (as_the_dockerfile_does, from_a_git_url):
        install(tmp_path)
        use(tmp_path)


def use(tmp_path):
    bin, check = (
        tmp_path / "env/bin",
        json.loads(re.search(r"HEALTHCHECK .* CMD (.*)", DOCKERFILE)[1]),
    )
    with emulator(tmp_path) as url, service(tmp_path, url, bin=bin) as (_, base):
        assert b"message_stop" in post(base).getresponse().read()
        assert b"<title>" in urlopen(f"{base}/permafrost/").read()
        token = (tmp_path / ".permafrost/admin.token").read_text().strip()
        assert b"Cache hit rate" in urlopen(f"{base}/permafrost/page/view?key={token}").read()
        environ = {"PATH": f"{bin}:{os.defpath}", "PERMAFROST_URL": base}
        assert run(check, tmp_path, **environ).returncode == 0
    assert run(check, tmp_path, **environ).returncode == 1
    assert "all together" in run([bin / "permafrost", "bench", "--turns", "2"], tmp_path).stdout
