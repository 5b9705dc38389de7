"""The files in deploy/, each checked by the program that reads it."""

import json
import os
import re
import sys
from base64 import b64encode
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import trustme
import yaml

from permafrost.config.sources import load
from tests.support.cluster import exercise
from tests.support.processes import (
    NOWHERE,
    ROOT,
    eventually,
    free_port,
    need,
    run,
    service,
    started,
)

DEPLOY = ROOT / "deploy"


def checked(folder, *command, **environ):
    result = run(command, folder, PATH=os.environ["PATH"], **environ)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def stack(folder, *more):
    compose = need("docker-compose", "docker-compose"), "-f", DEPLOY / "compose.yaml", *more
    return json.loads(checked(folder, *compose, "config", "--format", "json").stdout)["services"]


def test_the_unit_is_valid_and_hardened(tmp_path):
    analyze, unit = need("systemd-analyze", "systemd"), DEPLOY / "permafrost.service"
    assert "permafrost" not in checked(tmp_path, analyze, "verify", unit).stderr
    checked(tmp_path, analyze, "security", "--offline=true", "--threshold=25", unit)


@pytest.mark.parametrize("more", [[], ["-f", DEPLOY / "compose.demo.yaml"]])
def test_the_compose_stack_is_valid_and_all_that_it_mounts_exists(tmp_path, more):
    services = stack(tmp_path, *more)
    mounts = [v for service in services.values() for v in service["volumes"] if v["type"] == "bind"]
    assert [(ROOT / mount["source"]).exists() for mount in mounts] == [True] * 5
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", ())} == {
        "127.0.0.1"
    }


def make_secrets(folder, **environ):
    """Runs the stack's first service, with `folder` for its volumes."""
    pytest.importorskip("bcrypt", reason="needs bcrypt: pip install bcrypt")
    for volume in ("secrets", ".permafrost"):
        (folder / volume).mkdir(exist_ok=True)
    command = [sys.executable, DEPLOY / "make_secrets.py", "secrets"]
    return run(command, folder, PERMAFROST_CONFIG=str(DEPLOY / "permafrost.yaml"), **environ)


def test_each_stack_has_passwords_of_its_own_and_keeps_them(tmp_path):
    def made(name, **environ):
        (tmp_path / name).mkdir(exist_ok=True)
        assert make_secrets(tmp_path / name, **environ).returncode == 0
        files = ("grafana_password", "prometheus_password", "metrics_token")
        return [(tmp_path / name / "secrets" / file).read_text() for file in files]

    first = made("a")
    assert len({*first, *made("b")}) == 6 and min(map(len, first)) >= 32
    assert made("a") == first
    checked(
        tmp_path / "a",
        need("amtool", "prometheus-alertmanager"),
        "check-config",
        "secrets/alertmanager.yml",
    )
    chosen = {"GRAFANA_PASSWORD": "my own", "PERMAFROST_METRICS_TOKEN": "t" * 20}
    assert made("a", **chosen) == ["my own", first[1], "t" * 20]
    refused = make_secrets(tmp_path, GRAFANA_PASSWORD="admin")
    assert refused.returncode == 1 and "GRAFANA_PASSWORD" in refused.stderr


def test_one_setting_gives_the_stacks_alertmanager_its_receivers(tmp_path):
    amtool, config = need("amtool", "prometheus-alertmanager"), "secrets/alertmanager.yml"
    slack, hook = "https://hooks.slack.com/services/T/B/s3cret", "http://127.0.0.1:1/s3cret"
    mail = "smtp://me:p%40ss@localhost?from=a@example.com&to=b+ops@example.com"
    assert make_secrets(tmp_path, ALERTS_TO=f"{slack} {hook} {mail}").returncode == 0
    checked(tmp_path, amtool, "check-config", config)
    (found,) = json.loads((tmp_path / config).read_text())["receivers"]
    (to_slack,), (to_mail,) = found["slack_configs"], found["email_configs"]
    assert (to_slack["api_url"], found["webhook_configs"][0]["url"]) == (slack, hook)
    wanted = {"smarthost": "localhost:587", "auth_password": "p@ss", "to": "b+ops@example.com"}
    assert (wanted | {"require_tls": True}).items() <= to_mail.items()
    alert = {"annotations": {"summary": "R&D <!channel>", "action": "Act."}}
    (tmp_path / "data").write_text(json.dumps({"alerts": [alert]}))
    flags = "--template.glob=none", "--template.data=data", f"--template.text={to_slack['text']}"
    shown = checked(tmp_path, amtool, "template", "render", *flags).stdout
    assert shown.strip() == "R&amp;D &lt;!channel&gt; Act."

    refused = make_secrets(tmp_path, ALERTS_TO=f"{hook} smtp://me:s3cret@localhost")
    assert refused.returncode == 1 and "address 2 of ALERTS_TO" in refused.stderr
    assert "s3cret" not in refused.stderr


def test_the_stacks_prometheus_has_the_token_and_wants_the_login_that_grafana_has(tmp_path):
    program, services = need("prometheus", "prometheus"), stack(tmp_path)
    assert make_secrets(tmp_path).returncode == 0

    def here(text):
        text = text.replace("/var/lib/secrets", str(tmp_path / "secrets"))
        return text.replace("=/etc/prometheus", "=.").replace("=/prometheus", "=data")

    for name in ("prometheus", "grafana"):
        mounts = {(volume["source"], volume["target"]) for volume in services[name]["volumes"]}
        assert ("secrets", "/var/lib/secrets") in mounts
    admin = here(services["grafana"]["environment"]["GF_SECURITY_ADMIN_PASSWORD__FILE"])
    assert (tmp_path / admin).read_text() != "admin"
    sources = here((ROOT / "grafana/provisioning/datasources/prometheus.yaml").read_text())
    (source,) = yaml.safe_load(sources)["datasources"]
    file = re.fullmatch(r"\$__file\{(.*)\}", source["secureJsonData"]["basicAuthPassword"])[1]
    grafanas = f"{source['basicAuthUser']}:{(tmp_path / file).read_text()}"

    port, metrics_port = free_port(), free_port()
    config = here((DEPLOY / "prometheus/prometheus.yml").read_text()).replace("15s", "500ms")
    config = config.replace("permafrost:9787", f"127.0.0.1:{metrics_port}")
    config = config.replace("alertmanager:9093", f"127.0.0.1:{free_port()}")
    (tmp_path / "prometheus.yml").write_text(config)
    (tmp_path / "rules.yml").symlink_to(DEPLOY / "prometheus/rules.yml")
    flags = [
        *map(here, services["prometheus"]["command"]),
        f"--web.listen-address=127.0.0.1:{port}",
    ]

    def spend(login):
        url = f"http://127.0.0.1:{port}/api/v1/query?query=permafrost_cost_usd_total"
        headers = {"authorization": f"Basic {b64encode(login.encode()).decode()}"} if login else {}
        with urlopen(Request(url, headers=headers)) as response:
            return json.load(response)["data"]["result"]

    with (
        service(tmp_path, NOWHERE, "--metrics-port", str(metrics_port)),
        started([program, *flags], tmp_path),
    ):
        eventually(lambda: spend(grafanas))
        for login in ("", "admin:admin"):
            with pytest.raises(HTTPError, match="401"):
                spend(login)


def test_by_the_manuals_steps_only_the_units_group_can_read_the_config(tmp_path):
    manual, folder = (ROOT / "docs/deploying.md").read_text(), tmp_path / "etc"
    group = re.search(r"SupplementaryGroups=(.+)", (DEPLOY / "permafrost.service").read_text())[1]
    assert re.search(rf"(?m)^groupadd .* {group}\b", manual)
    steps = "\n".join(re.findall(r"(?m)^(?:install|\(umask) .*", manual))
    steps = steps.replace("/etc/permafrost", str(folder)).replace(group, str(os.getgid()))
    checked(ROOT, "/bin/sh", "-ec", steps)
    modes = {path.name: path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())}
    assert modes == {"etc": 0o750, "permafrost.yaml": 0o640, "secrets.env": 0o600}


@pytest.mark.parametrize("key", ["", "sk-dummy"])
def test_the_containers_config_works_with_a_key_and_without(key):
    config = load({"config": str(DEPLOY / "permafrost.yaml")}, {"DEEPSEEK_API_KEY": key})
    assert (config.upstream.api_key, config.database) == (key or None, None)


def test_the_proxies_accept_their_configs_with_tls(tmp_path):
    certificate = trustme.CA().issue_cert("localhost")
    for name in ("cert.pem", "key.pem"):
        certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / name)
    haproxy = need("haproxy", "haproxy"), "-c", "-f", DEPLOY / "haproxy.cfg"
    assert "WARNING" not in checked(tmp_path, *haproxy, PERMAFROST_CERT="cert.pem").stderr
    server = re.sub("/etc/permafrost", str(tmp_path), (DEPLOY / "nginx.conf").read_text())
    server = server.replace("listen 8443", f"listen unix:{tmp_path}/socket")
    (tmp_path / "nginx.conf").write_text(f"pid pid; events {{}} http {{ {server} }}")
    checked(
        tmp_path, need("nginx", "nginx"), "-t", "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"
    )


def test_three_nodes_behind_haproxy_outlast_restarts_a_kill_and_an_outage(tmp_path, postgres):
    seen = exercise(tmp_path, postgres, outage_s=8)  # long enough for every node to turn unready
    assert seen["failed in the rolling restart"] == seen["failed in the outage"] == 0
    assert seen["failed after the kill"] <= seen["streams on the killed node"]
    assert seen["prefixes broken"] == 0
    assert seen["replies not booked"] == seen["final rows not billed"] == 0
    assert seen["billed"] <= seen["rows"]
    # A killed stream has an estimate, or a final row if only its last chunk was still to go.
    assert seen["rows"] - seen["replies"] <= seen["failed after the kill"]
    assert 0 <= seen["overspent, in requests"] <= 1
    assert seen["nodes per key"] == 1 < seen["nodes used"]
