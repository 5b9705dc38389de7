"""Gives the Compose stack its passwords, scrape token and receivers of alerts. It runs first.

Usage: make_secrets.py FOLDER. The folder is a volume. Every file in it is readable, because each
container has a user of its own; on the host, only Docker's owner can reach a volume.
"""

import json
import os
import secrets
import sys
from pathlib import Path

import bcrypt
from alert_receivers import alertmanager_config

from permafrost.config.sources import load
from permafrost.settings.reader import ConfigError
from permafrost.state.folder import metrics_token


def main(folder: Path) -> None:
    def write(name: str, text: str) -> str:
        (folder / name).write_text(text)
        (folder / name).chmod(0o644)
        return text

    def password(name: str, given: str = "") -> str:
        kept = (folder / name).read_text() if (folder / name).exists() else ""
        return write(name, given or kept or secrets.token_hex(16))

    config, chosen = load({}, os.environ), os.environ.get("GRAFANA_PASSWORD", "")
    if chosen == "admin":
        raise ConfigError(
            "GRAFANA_PASSWORD is the one that everybody knows: change it, or unset it"
        )
    password("grafana_password", chosen)
    hashed = bcrypt.hashpw(password("prometheus_password").encode(), bcrypt.gensalt(10))
    write("prometheus_login.yml", json.dumps({"basic_auth_users": {"admin": hashed.decode()}}))
    write("metrics_token", config.metrics.token or metrics_token(config.state_dir).decode())
    addresses = os.environ.get("ALERTS_TO", "")
    write("alertmanager.yml", json.dumps(alertmanager_config(addresses), ensure_ascii=False))
    if not addresses.strip():
        print("ALERTS_TO is not set, so alerts reach nobody.")


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except ConfigError as error:
        sys.exit(f"permafrost: {error}")
