"""What the admin routes share: reading a request's fields, and answering from the store."""

import dataclasses
import json
from decimal import Decimal
from typing import Annotated, Any, TypeVar, get_type_hints

from permafrost.dialects.refusal import Refusal
from permafrost.ledger.report import Query
from permafrost.settings.reader import convert, suggestion
from permafrost.settings.values import between
from permafrost.state.accounts import Accounts
from permafrost.tenants.roles import Actor
from permafrost.tenants.roster import MAX_ROWS
from permafrost.tenants.wording import FIELDS
from permafrost.transport.listener import Request

T = TypeVar("T")
Q = TypeVar("Q", bound=Query)

MAX_BODY_BYTES = 2 * 1024 * 1024

Limit = Annotated[int, between(1, 100_000)]


def key_id_in(request: Request) -> str:
    return str(request.path.partition(b"/admin/")[2].split(b"/")[1].decode("latin-1"))


def query_of(kind: type[T], request: Request) -> T:
    """A query of the ledger is confined here to what its caller may read."""
    query = parse(kind, {name: value for name, value in request.arguments.items() if value})
    return confined(query, request.actor) if isinstance(query, Query) else query


def confined(query: Q, actor: Actor) -> Q:
    own: dict[str, Any] = actor.filters
    for name, value in own.items():
        if query.filters.get(name, value).casefold() != value.casefold():
            raise Refusal(403, f"{actor.who} is a {actor.role}, and reads only {name} {value}.")
    return dataclasses.replace(query, **own)


def body_of(request: Request) -> Any:
    body = b"".join(request.take_pieces())
    if len(body) > MAX_BODY_BYTES:
        raise Refusal(413, f"The body is larger than {MAX_BODY_BYTES:,} bytes.")
    try:
        return json.loads(body or b"{}", parse_float=Decimal)
    except (ValueError, RecursionError):
        raise Refusal(400, "The body is not JSON.") from None


def parse_list(kind: type[T], given: Any, plural: str) -> list[T]:
    if not (isinstance(given, list) and len(given) <= MAX_ROWS):
        raise Refusal(400, f"The body must be a list of at most {MAX_ROWS:,} {plural}.")
    return [parse(kind, item) for item in given]


def parse(kind: type[T], given: Any) -> T:
    """Values are checked just as the config's are."""
    if not isinstance(given, dict):
        raise Refusal(400, "The body must be a JSON object.")
    kinds, values = get_type_hints(kind, include_extras=True), {}
    for name, value in given.items():
        if name not in kinds:
            raise Refusal(400, f"There is no field {name[:24]!a}. {suggestion(name, kinds)}")
        try:
            if isinstance(value, list | dict | bool) and kinds[name] is not bool:
                raise ValueError("must be text or a number")
            if value is not None:
                values[name] = convert(kinds[name], str(value))
        except ValueError as error:
            raise _wrong(name, str(error)) from None
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        if field.name not in values and field.default is field.default_factory:
            raise _wrong(field.name, "is missing")
    return kind(**values)


def _wrong(name: str, problem: str) -> Refusal:
    subject = f"The {FIELDS[name]}" if name in FIELDS else name
    return Refusal(400, f"{subject} {problem.removesuffix('.')}.", field=name)


def span_of(query: Query, accounts: Accounts) -> tuple[float, float]:
    if query.since and query.until and query.since > query.until:
        raise Refusal(400, "The period ends before it begins.")
    return query.span(accounts.clock.seconds(), accounts.config.time_zone)
