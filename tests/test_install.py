"""Installed outside the checkout, `twistd permafrost` serves requests."""

import os
import shutil
import subprocess
import sys
from urllib.request import urlopen

import pytest

from tests.processes import ROOT, emulator, run, service
from tests.test_process import post


def pip(bin, *arguments):
    command = [bin / "python", "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


def wheel(bin, folder):
    pip(bin, "wheel", "--no-deps", "--wheel-dir", folder / "dist", ROOT)
    (built,) = (folder / "dist").iterdir()
    return built


def git_url(bin, folder):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs git, and a clone of the repository")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_serves_requests(tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True, env=os.environ)
    bin = tmp_path / "env/bin"
    pip(bin, "install", "--no-compile", source(bin, tmp_path))
    with emulator(tmp_path) as url, service(tmp_path, url, bin=bin) as (_, base):
        assert b"message_stop" in post(base).getresponse().read()
        assert b"<title>" in urlopen(f"{base}/permafrost/").read()
    assert "all together" in run([bin / "permafrost", "bench", "--turns", "2"], tmp_path).stdout
