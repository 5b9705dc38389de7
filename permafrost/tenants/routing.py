"""Which upstream and model a request is for, and which credential pays for it."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from xxhash import xxh3_64_intdigest

from permafrost.config.tenants import Policy
from permafrost.config.upstream import Upstream
from permafrost.dialects.refusal import Refusal
from permafrost.dialects.targets import Target
from permafrost.profiles import OTHER, Profile

_MAX_MODEL_NAME = 256


def upstream_for(target: Target, policy: Policy, upstreams: Mapping[str, Upstream]) -> str:
    """The first that the key may use, of those that serve the dialect."""
    allowed = [policy.upstream] if policy.upstream else policy.upstreams or upstreams
    wanted = [target.dialect.name]
    if target.route == "models" and wanted != ["gemini"]:  # the three share one path
        wanted += ["chat", "responses", "messages"]
    for dialect in wanted:
        for name in allowed:
            if dialect in upstreams[name].profile.dialects:
                return name
    raise Refusal(404, f"No upstream that this key may use serves the dialect {wanted[0]}.")


def check_own_keys(presented: Collection[bytes], upstream: Upstream) -> None:
    """Claude Code sends its login, or any key for Anthropic that it finds, to any base URL."""
    lead = b"sk-ant-" if upstream.root == upstream.profile.url else b"sk-ant-oat"
    if upstream.provider == "deepseek" and any(key.startswith(lead) for key in presented):
        advice = "Unset it, and set ANTHROPIC_AUTH_TOKEN to your key for DeepSeek or this service."
        raise Refusal(
            401, f"That is a key or login for Anthropic, so it was not sent to DeepSeek. {advice}"
        )


def model_for(asked: str, policy: Policy, profile: Profile) -> str:
    """The name to send. An allowed list is checked against the model that would be billed."""
    aliases = (policy.aliases or {}).items()
    short = asked[:_MAX_MODEL_NAME]
    name = policy.model or next((to for alias, to in aliases if fnmatchcase(short, alias)), asked)
    if policy.models is not None:
        model = profile.model(name)
        billed = name[:_MAX_MODEL_NAME] if model is OTHER else model.name
        allowed = [*policy.models, *(profile.model(entry).name for entry in policy.models)]
        if not any(fnmatchcase(billed, entry) for entry in allowed if entry != OTHER.name):
            this = "" if model is OTHER else f" That name is billed as {model.name}."
            listed = ", ".join(policy.models) or "no model"
            raise Refusal(403, f"This key may use only: {listed}.{this}")
    return name


def credential_for(key: str, names: Collection[str], wanted: str | None, earlier: str) -> str:
    """A conversation stays on its credential. A new one goes where its key's others went."""
    if wanted in names:
        return wanted or ""
    if earlier in names:
        return earlier
    # By highest hash, so that adding or removing a credential moves no other's keys.
    return max(names, key=lambda name: xxh3_64_intdigest(f"{key} {name}".encode()))
