"""The templates, and the filters that they may use. Every value is escaped."""

from datetime import datetime, tzinfo
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup

from permafrost.ledger import shown
from permafrost.page.views import Values
from permafrost.settings.spelling import counted


def prose(text: str) -> Markup:
    """A message of ours, with what it has between backticks set as code."""
    parts = text.split("`")
    if len(parts) % 2 == 0:  # the last one has no partner
        parts[-2:] = ["`".join(parts[-2:])]
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if n % 2 else part for n, part in enumerate(parts))


def words(name: str) -> str:
    return name.replace("_", " ").capitalize()


@pass_context
def when(context: Context, at: float | str, form: str = "%b %d, %H:%M") -> str:
    """In the operator's zone, by which periods and budgets run. Text is an ISO 8601 time."""
    zone: tzinfo | None = context["zone"]
    seconds = datetime.fromisoformat(at).timestamp() if isinstance(at, str) else at
    return datetime.fromtimestamp(seconds, zone).astimezone(zone).strftime(form)


_FILTERS: dict[str, Any] = {
    "prose": prose,
    "words": words,
    "when": when,
    "number": shown.tokens,
    "counted": counted,
    "money": shown.money,
    "spend": shown.spend,
    "hit_rate": shown.hit_rate,
    "prompt_tokens": shown.prompt_tokens,
}
_TEMPLATES = Environment(
    loader=PackageLoader("permafrost.page"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters.update(_FILTERS)


def render(name: str, values: Values) -> bytes:
    return _TEMPLATES.get_template(f"{name}.html").render(values).encode(errors="replace")
