"""The route that tells a client the model and the context window of its engine."""

from dataclasses import asdict, dataclass

from twisted.internet.interfaces import IReactorTime

from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import TO_MESSAGES
from permafrost.proxy.admit import routed
from permafrost.state.accounts import Accounts
from permafrost.state.live_config import LiveConfig
from permafrost.tenants import keys
from permafrost.tenants.routing import check_model, model_for
from permafrost.transport.listener import Request
from permafrost.upstream.attempts import destination
from permafrost.upstream.engine import ask_engine


@dataclass
class Engine:
    live: LiveConfig
    accounts: Accounts
    clock: IReactorTime

    async def describe(self, request: Request) -> None:
        """The engine is chosen, and is sent a key, as for one of the caller's requests."""
        setup, directory, now = self.live.setup, self.accounts.directory, self.clock.seconds()
        caller = directory.caller(request.label.key, now)
        name = routed(request, caller, TO_MESSAGES, setup.config, directory)
        upstream, policy = setup.config.upstreams[name], caller.policy
        directory.spender(caller.key, upstream, now)
        if not upstream.profile.self_hosted:
            raise Refusal(404, "This key's requests do not go to an engine.")
        wanted = request.arguments.get("model") or policy.model
        wanted = model_for(wanted, policy, upstream.profile) if wanted else ""
        upstreams = setup.config.upstreams
        key = destination(caller, upstreams, name, wanted, policy.credential).key_for(caller)
        if key is None:
            key = keys.presented(request.header_values, request.query)[0].decode("latin-1")
        found = await ask_engine(upstream, setup.connectors[name], key, wanted, self.clock)
        if not wanted:
            check_model(found.model, policy, upstream.profile, f" The engine has {found.model}.")
        request.answer_json(asdict(found) | {"context_advice": upstream.profile.context_advice})
