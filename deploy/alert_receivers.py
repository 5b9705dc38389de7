"""Turns the one setting ALERTS_TO into Alertmanager's config. No error quotes an address."""

from email.utils import getaddresses
from typing import Any
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit

from permafrost.settings.reader import ConfigError

FORMS = (
    "Slack's webhook URL, the URL of another webhook, or "
    "smtp://user:password@host:587?from=a@example.com&to=b@example.com"
)
# Slack reads <...> as a link or a mention, and a summary can hold a team's name.
_ESCAPED = " | ".join(
    f'reReplaceAll "{sign}" "&{name};"' for sign, name in (("&", "amp"), ("<", "lt"), (">", "gt"))
)
_SLACK_TEXT = (
    f"{{{{ range .Alerts }}}}{{{{ .Annotations.summary | {_ESCAPED} }}}} "
    "{{ .Annotations.action }}\n{{ end }}"
)


def alertmanager_config(addresses: str) -> dict[str, Any]:
    receiver: dict[str, Any] = {"name": "operators"}
    for number, address in enumerate(addresses.split(), 1):
        try:
            kind, settings = _receiver(address, urlsplit(address))
        except (ValueError, KeyError):
            raise ConfigError(f"address {number} of ALERTS_TO must be {FORMS}") from None
        receiver.setdefault(f"{kind}_configs", []).append(settings | {"send_resolved": True})
    route = {"receiver": "operators", "group_by": ["alertname", "team"], "repeat_interval": "24h"}
    return {"route": route, "receivers": [receiver]}


def _receiver(address: str, url: SplitResult) -> tuple[str, dict[str, Any]]:
    if not url.hostname or url.port == 0:
        raise ValueError
    if url.scheme == "https" and url.hostname == "hooks.slack.com":
        title = "{{ .Status }}: {{ .CommonLabels.alertname }}"
        shown = {"title": title, "fallback": title, "text": _SLACK_TEXT, "mrkdwn_in": ["pretext"]}
        return "slack", {"api_url": address} | shown
    if url.scheme in ("http", "https"):
        return "webhook", {"url": address}
    query = parse_qs(url.query.replace("+", "%2B"))
    mail = {name: ", ".join(query[name]) for name in ("from", "to")}
    if url.scheme != "smtp" or not all("@" in to for _, to in getaddresses([*mail.values()])):
        raise ValueError
    port = url.port or 587
    host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
    # Port 465 has TLS from the start. Only a relay that wants no password may do without it.
    mail |= {"smarthost": f"{host}:{port}", "require_tls": bool(url.password) and port != 465}
    login = {"auth_username": url.username, "auth_password": url.password}
    return "email", mail | {name: unquote(value) for name, value in login.items() if value}
