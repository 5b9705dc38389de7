"""Which upstream and model a request is for, and which credential pays for it."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from xxhash import xxh3_64_intdigest

from permafrost.dialects.refusal import KeyWanted, Refusal
from permafrost.dialects.targets import Target
from permafrost.providers import Profile
from permafrost.providers.settings import Upstream
from permafrost.tenants.keys import is_litellms
from permafrost.tenants.settings import Policy
from permafrost.tenants.vendors import has_keys_of_its_own, host_owner, vendor_at

_MAX_MODEL_NAME = 256


def upstream_for(
    target: Target,
    policy: Policy,
    upstreams: Mapping[str, Upstream],
    own_keys: Collection[bytes] = (),
) -> str:
    """The first that the key may use, of those that serve the dialect.

    `own_keys` will be forwarded, so one in a vendor's shape goes only to that vendor. Claude Code
    sends its login, or any key for Anthropic that it finds, to any base URL. A keyless engine is
    sent none of them.
    """
    wanted = [target.dialect.name]
    if target.route == "models" and wanted != ["gemini"]:  # the three share one path
        wanted += ["chat", "responses", "messages"]
    allowed = _allowed(policy, upstreams)
    serving = [n for dialect in wanted for n in allowed if dialect in upstreams[n].profile.dialects]
    if not serving:
        raise Refusal(404, f"No upstream that this key may use serves the dialect {wanted[0]}.")
    first = upstreams[serving[0]]
    if any(map(is_litellms, own_keys)) and not (first.is_keyless or has_keys_of_its_own(first)):
        raise Refusal(
            401,
            "That looks like a LiteLLM key which this service does not know, so it was not sent "
            "to the provider. Ask the operator to import it, or to set `checks_keys: true` if "
            "the upstream is LiteLLM.",
        )
    shapes = {first.known.issuers_of(key) for key in own_keys}
    has_unknown, shapes = frozenset() in shapes, shapes - {frozenset()}
    # A key of no known shape is meant for the first, and must not follow another key elsewhere.
    fitting = [
        name
        for name in (serving[:1] if has_unknown else serving)
        if all(vendor_at(upstreams[name]) in issuers for issuers in shapes)
    ]
    rivals = serving if has_unknown and host_owner(first) else fitting if shapes else []
    if len({vendor_at(upstreams[name]) for name in rivals}) > 1:
        shape = "no known shape" if has_unknown else "a common shape"
        raise Refusal(
            401,
            f"The request holds a key of {shape}, which may be for any of several vendors, "
            "so it was not sent. Ask the operator for a pf- key, or to set this key's `upstream`.",
        )
    if fitting:
        return fitting[0]
    vendors = first.known.vendors
    are_common = all(vendors[name].key_shape_is_common for issuers in shapes for name in issuers)
    if first.is_keyless or (are_common and has_keys_of_its_own(first)):
        return serving[0]
    foreign = min(" or ".join(sorted(each)) for each in shapes if vendor_at(first) not in each)
    raise KeyWanted(
        f"The request holds a key or login for {foreign}, so it was not sent to the upstream "
        f"{serving[0]}. Unset that key, and give the client one for that upstream or this "
        "service."
    )


def may_use(name: str, policy: Policy, upstreams: Mapping[str, Upstream]) -> bool:
    return name in _allowed(policy, upstreams) or name == policy.fallback


def _allowed(policy: Policy, upstreams: Mapping[str, Upstream]) -> Collection[str]:
    return [policy.upstream] if policy.upstream else policy.upstreams or upstreams


def model_for(asked: str, policy: Policy, profile: Profile) -> str:
    """The name to send. An allowed list is checked against the model that would be billed."""
    aliases = (policy.aliases or {}).items()
    short = asked[:_MAX_MODEL_NAME]
    name = policy.model or next((to for alias, to in aliases if fnmatchcase(short, alias)), asked)
    check_model(name, policy, profile)
    return name


def check_model(name: str, policy: Policy, profile: Profile, role: str = "") -> None:
    """Refuses a model that the key may not use. `role` says where the request named it."""
    if policy.models is not None:
        model = profile.model(name)
        billed = profile.proper_name(name)
        allowed = [*policy.models, *map(profile.proper_name, policy.models)]
        names = [billed, name[:_MAX_MODEL_NAME]] if model.matches else [billed]
        if not any(fnmatchcase(n, e) for n in names for e in allowed):
            this = f" That name is billed as {billed}." if billed == model.name else ""
            listed = ", ".join(policy.models) or "no model"
            raise Refusal(403, f"This key may use only: {listed}.{role}{this}")


def credential_for(key: str, names: Collection[str], wanted: str | None, earlier: str) -> str:
    """A conversation stays on its credential. A new one goes where its key's others went."""
    if wanted in names:
        return wanted or ""
    if earlier in names:
        return earlier
    # By highest hash, so that adding or removing a credential moves no other's keys.
    return max(names, key=lambda name: xxh3_64_intdigest(f"{key} {name}".encode()))
