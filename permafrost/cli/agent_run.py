"""Runs an author's command with its SDKs pointed at the emulator, and ends all that it started."""

import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import psutil
from twisted.internet.threads import deferToThread

from permafrost.cli.claude_code import BYPASSES
from permafrost.settings.spelling import counted

if TYPE_CHECKING:
    from permafrost.emulator.witness import Witness

DUMMY_KEY = "sk-permafrost-test"

_BASE_URLS = {
    **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), "/v1"),
    **dict.fromkeys(("DEEPSEEK_BASE_URL", "DEEPSEEK_API_BASE"), "/v1"),
    **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "GOOGLE_GEMINI_BASE_URL"), ""),
}
_KEYS = [f"{name}_API_KEY" for name in ("OPENAI", "ANTHROPIC", "GEMINI", "GOOGLE", "DEEPSEEK")]
_OTHER_KEYS = ("ANTHROPIC_AUTH_TOKEN", "OPENAI_ADMIN_KEY")
# These would send a client elsewhere, or may hold a key.
_REMOVED = (
    *BYPASSES,
    *("GOOGLE_GENAI_USE_VERTEXAI", "GOOGLE_GENAI_USE_ENTERPRISE", "ANTHROPIC_CUSTOM_HEADERS"),
)
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
_LOOPBACK = "127.0.0.1,localhost"
_STDERR = 2


def environment(given: Mapping[str, str], url: str, allow_network: bool) -> dict[str, str]:
    exempt = [given.get(name) for name in ("NO_PROXY", "no_proxy")] if allow_network else []
    proxies = {} if allow_network else dict.fromkeys(_PROXIES, url)
    proxies["NO_PROXY"] = "*" if "*" in exempt else ",".join(filter(None, [*exempt, _LOOPBACK]))
    return {
        **{name: value for name, value in given.items() if name not in _REMOVED},
        **{name: url + path for name, path in _BASE_URLS.items()},
        **dict.fromkeys([*_KEYS, *given.keys() & _OTHER_KEYS], DUMMY_KEY),
        **proxies,
        **{name.lower(): value for name, value in proxies.items()},
    }


async def run_agent(
    reactor: Any, witness: "Witness", command: Sequence[str], timeout_s: float, allow_network: bool
) -> str:
    """Returns what went wrong with the command, if anything did. Its output goes to stderr."""
    port = reactor.listenTCP(0, witness.site(), backlog=1024, interface="127.0.0.1")
    environ = environment(os.environ, f"http://127.0.0.1:{port.getHost().port}", allow_network)
    program = shutil.which(command[0]) or command[0]  # Windows would not find `npm.cmd`
    try:
        process = subprocess.Popen(
            [program, *command[1:]], env=environ, stdout=_STDERR, start_new_session=True
        )
    except OSError as error:
        port.stopListening()
        return f"Cannot run {command[0]}: {error.strerror}."
    witness.full.addCallback(lambda _: _end(process))
    try:
        code = await deferToThread(process.wait, timeout_s)
    except subprocess.TimeoutExpired:
        return f"The command had not ended after {timeout_s:g} s, which --timeout can raise."
    finally:
        _end(process)
        port.stopListening()
    if witness.full.called:
        requests = counted(len(witness.records), "request")
        return f"The command was stopped after {requests}. If it loops, end it with --script."
    if code < 0:
        return f"The command was ended by signal {-code}."
    return f"The command exited with {code}." if code else ""


def _end(process: "subprocess.Popen[bytes]") -> None:
    family: list[psutil.Process] = []
    if process.returncode is None:
        with suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    if hasattr(os, "killpg"):  # for those whose parent has gone
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
