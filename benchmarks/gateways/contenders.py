"""Installs and starts each gateway, with an empty environment, in front of one upstream."""

import ctypes
import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import trustme

from benchmarks.gateways.traffic import KEYS
from tests.support.processes import BIN, ROOT, eventually, free_port, need

PEERS = {"LiteLLM": "litellm[proxy]==1.108.22"}

_LITELLM_TABLES = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)
_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 8192; }}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    upstream provider {{ server {upstream}; keepalive 256; }}
    server {{
        listen 127.0.0.1:{port} backlog=4096 {ssl};
        {tls}
        location / {{
            proxy_pass {scheme}://provider;
            proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering off; proxy_request_buffering off; client_max_body_size 0;
        }}
    }}
}}
"""
_NGINX_TLS = """
ssl_protocols TLSv1.3; ssl_certificate {certificate}; ssl_certificate_key {key};
proxy_ssl_protocols TLSv1.3; proxy_ssl_name localhost;
proxy_ssl_verify on; proxy_ssl_trusted_certificate {authority};
"""


@dataclass
class Tls:
    """The files of the one certificate that every server shows."""

    authority: Path
    certificate: Path
    key: Path

    @classmethod
    def issue(cls, folder):
        files = cls(folder / "authority.pem", folder / "cert.pem", folder / "key.pem")
        authority = trustme.CA()
        issued = authority.issue_cert("localhost", "127.0.0.1")
        authority.cert_pem.write_to_path(files.authority)
        issued.cert_chain_pems[0].write_to_path(files.certificate)
        issued.private_key_pem.write_to_path(files.key)
        return files


@dataclass
class Running:
    url: str
    process: psutil.Process

    def cpu_s(self):
        return sum(_cpu_s(process.pid) for process in self._family())

    def memory_mb(self):
        return sum(process.memory_info().rss for process in self._family()) / 1e6

    def _family(self):
        return [self.process, *self.process.children(recursive=True)]


def _cpu_s(pid):
    """From the process's own clock, since /proc counts in steps of 10 ms."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise psutil.NoSuchProcess(pid)
    return time.clock_gettime(clock.value)


def install(name):
    """Each peer has a virtual environment of its own. This needs the network."""
    folder = _home(name)
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", PEERS[name]], check=True)
        (folder / "installed").touch()


def _home(name):
    return ROOT / ".peers" / name.lower()


def _nginx(folder, port, upstream, tls):
    scheme, _, address = upstream.partition("://")
    secure = (
        {"ssl": "ssl", "tls": _NGINX_TLS.format(**vars(tls))} if tls else {"ssl": "", "tls": ""}
    )
    config = _NGINX.format(port=port, scheme=scheme, upstream=address, **secure)
    (folder / "nginx.conf").write_text(config)
    return [need("nginx", "nginx-light"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"], {}


def _litellm(folder, port, upstream, tls):
    target = {"model": "anthropic/deepseek-flash", "api_base": upstream, "api_key": "sk-dummy"}
    config = {
        "model_list": [{"model_name": "deepseek-flash", "litellm_params": target}],
        "general_settings": {"master_key": KEYS[0]},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    flags = "--config", "config.yaml", "--host", "127.0.0.1", "--port", port
    environ = {f"LITELLM_LOCAL_{table}": "True" for table in _LITELLM_TABLES}
    return [_home("LiteLLM") / "bin/litellm", *flags], environ | {
        "LITELLM_TELEMETRY_DISABLED": "true"
    }


def _permafrost(folder, port, upstream, tls):
    """The defaults, with issued keys under a budget."""
    config = {
        "upstreams": {"deepseek": {"messages_url": upstream, "api_key": "sk-dummy"}},
        "organisation": {"daily_usd": 1_000_000},
        "keys": {f"k{n}": {"developer": f"dev{n}", "key": key} for n, key in enumerate(KEYS)},
    }
    flags = ["--config", "config.yaml", "--metrics-port", 0]
    if tls:
        files = f"privateKey={tls.key}:certKey={tls.certificate}"
        config["listen"] = f"ssl:{port}:interface=127.0.0.1:{files}"
        config["upstreams"]["deepseek"]["ca_file"] = str(tls.authority)
    else:
        flags += ["--port", port]
    (folder / "config.yaml").write_text(json.dumps(config))
    return [BIN / "twistd", "permafrost", *flags], {}


COMMANDS = {"nginx": _nginx, "Permafrost": _permafrost, "LiteLLM": _litellm}


def gateway(name, folder, upstream, tls=None):
    port = free_port()
    return _started(*COMMANDS[name](folder, port, upstream, tls), folder, port, tls)


def provider(folder, tls=None):
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.gateways.upstream", port]
    command += [tls.certificate, tls.key] if tls else []
    return _started(command, {"PYTHONPATH": str(ROOT)}, folder, port, tls)


@contextmanager
def _started(command, environ, folder, port, tls=None):
    log, environ = folder / f"{port}.log", environ | {"HOME": str(folder)}
    with log.open("w") as output:
        process = psutil.Popen(
            list(map(str, command)), cwd=folder, env=environ, stdout=output, stderr=output
        )

    def listens():
        assert process.poll() is None, log.read_text()[-4000:]
        socket.create_connection(("127.0.0.1", port)).close()
        return True

    try:
        eventually(listens, 180)
        yield Running(f"{'https' if tls else 'http'}://127.0.0.1:{port}", process)
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()
