"""Reads a request's body, and holds it to its key's policy. This is all that even `off` does."""

from dataclasses import dataclass

from permafrost.config.settings import Config
from permafrost.dialects import bodies, rawjson
from permafrost.dialects.bodies import Body
from permafrost.dialects.chat import CHAT
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import Target
from permafrost.tenants.directory import Caller
from permafrost.tenants.routing import model_for


@dataclass(frozen=True)
class Intake:
    """`named` are the ids of stored things that have to be the key's own."""

    body: Body
    target: Target
    hides_usage: bool
    stores: bool
    named: list[str]


def take_in(data: bytes, target: Target, caller: Caller, upstream: str, config: Config) -> Intake:
    body, policy = bodies.read(data, target), caller.policy
    profiles = [config.upstreams[name].profile for name in (upstream, policy.fallback) if name]
    model = model_for(body.model, policy, profiles[0])
    if caller.payer == "org" or policy.models is not None or model != body.model:
        body, target = bodies.for_model(body, model), target.for_model(model)
    fields = body.fields or {}
    if (
        target.route == "responses"
        and fields.get("background") == rawjson.TRUE
        and not body.streamed
    ):
        raise Refusal(400, "A background response cannot be fetched here. Ask for a stream.")
    must_ask = target.route == "chat" and any(profile.must_ask_usage for profile in profiles)
    must_ask &= config.upstreams[upstream].ask_usage is not False
    if asking := CHAT.asking_usage(fields) if must_ask else None:
        body = bodies.with_fields(body, asking)
    shared = caller.payer == "org" and any(profile.keeps_state for profile in profiles)
    try:
        named = body.dialect.references(fields) if shared else []
    except UnicodeDecodeError:
        raise Refusal(400, "The request body is not valid UTF-8.") from None
    return Intake(body, target, bool(asking), body.dialect.stores(fields), named)
