"""Whose requests may hit a request's cache, and the id or the line of text that sees to it."""

from contextlib import suppress

from msgspec import Struct

from permafrost.align.plan import Plan, Share
from permafrost.align.scope import LOOKALIKE, CacheScope
from permafrost.dialects import rawjson
from permafrost.dialects.bodies import Body
from permafrost.dialects.memo import memoised
from permafrost.dialects.parts import text_of
from permafrost.dialects.refusal import Refusal
from permafrost.providers import Profile

_START = "<!--cachescope"  # of a marker, without its spaces


class Fence(Struct, frozen=True):
    """With neither an id nor a marker, the provider's account is the scope."""

    user_id: str = ""
    marker: str = ""
    required: bool = False  # the operator has asked for it
    salt: str = ""  # it stands beside the marker, since an engine may ignore it


def fence(
    plan: Plan, marked: bool, body: Body, scope: CacheScope, profile: Profile, share: Share
) -> Fence:
    """`marked`: the prompt has its developer's marker. `share` is the setting as it is now."""
    by_id = profile.splits_by_user
    names_the_group = by_id and "stable_bytes" in plan.steps
    is_salted = body.dialect.name in profile.cache_salt
    group: Share | None
    if plan.share is None:  # its cache is under the id that it has always had
        group = share if names_the_group else None
    elif "private" in profile.steps and _imitates_a_marker(body):
        salt = scope.salt("developer") * is_salted
        return Fence(scope.id_of("developer") * by_id, scope.marker(), share != "org", salt)
    elif plan.is_control and by_id:
        return _of_a_control(plan.share, marked, body, scope, is_salted)
    elif marked:
        group = plan.share if names_the_group or plan.share != "org" else None
    elif (
        "private" in plan.steps
        or names_the_group
        or (by_id and plan.share != "org")
        or (by_id and _claims_the_organisation(body, scope))
    ):
        group = "developer"
    else:
        group = None if plan.share == "org" else plan.share
    salted = group or plan.share or share
    if salted == "org" and not marked and "cache_salt" in (body.fields or {}):
        salted = "developer"  # the client's own would have kept it apart, and nothing else does
    salt = scope.salt(salted) if is_salted else ""
    if group is None:
        return Fence(salt=salt)
    if by_id:
        return Fence(user_id=scope.id_of(group), required=share != "org", salt=salt)
    return Fence(marker=scope.marker(group), required=share != "org", salt=salt)


def own_id(body: Body) -> str:
    """The user id that the client has given."""
    with suppress(*rawjson.UNREADABLE):
        return " ".join(sorted(body.dialect.user_ids(body.fields or {})))
    return ""


def _of_a_control(
    share: Share, marked: bool, body: Body, scope: CacheScope, is_salted: bool
) -> Fence:
    """Its cache is split as it would be going direct, and is never that of aligned requests.

    An id that names a session can stay, since no colleague could guess it.
    """
    own, group = own_id(body), share if marked else "developer"
    salt = scope.salt(group) * is_salted
    if share == "org" and (marked or "session" in own) and scope.id_of("org") not in own:
        return Fence(salt=salt)
    return Fence(scope.control_id(group, own), required=share != "org", salt=salt)


def _claims_the_organisation(body: Body, scope: CacheScope) -> bool:
    """Its id is no secret, and conversations that have no marker yet are cached under it."""
    with suppress(*rawjson.UNREADABLE):
        return scope.id_of("org") in body.dialect.user_ids(body.fields or {})
    return False


def labelled(fields: rawjson.Object, body: Body, fence: Fence) -> rawjson.Object:
    """With the parts of the fence that are no part of the prompt."""
    if fence.user_id:
        fields = body.dialect.with_user(fields, fence.user_id)
    return {**fields, "cache_salt": rawjson.raw(fence.salt)} if fence.salt else fields


def behind(data: bytes, body: Body, fence: Fence) -> bytes:
    """`data` is a spelling of `body`. Raises Refusal if a required fence cannot be put up."""
    if not (fence.user_id or fence.marker or fence.salt):
        return data
    try:
        fields = labelled(rawjson.split_object(data), body, fence)
        if fence.marker:
            fields = body.dialect.with_line(fields, fence.marker)
        return rawjson.join_object(fields)
    except rawjson.UNREADABLE as error:
        if fence.required:
            message = f"The request cannot be kept apart from other developers' cache: {error}"
            raise Refusal(400, message) from None
        return data


def _imitates_a_marker(body: Body) -> bool:
    if prompt := body.prompt:
        blocks = [*prompt.system, *(block for turn in prompt.opening for block in turn.blocks)]
        with suppress(*rawjson.UNREADABLE):
            return _in_tools(prompt.tools.json) or bool(
                LOOKALIKE.search("".join(map(text_of, blocks)))
            )
    return _in_strings(body.original)


def _in_strings(json: bytes) -> bool:
    """Whether a string has the start of a marker, or several spell it between them.

    They need not be neighbours, as there is no knowing which fields the provider leaves out.
    """
    try:
        text = rawjson.unescaped(json)
    except ValueError:
        return True
    for space in " \t\r\n":
        text = text.replace(space, "")
    reached = {0: 0}  # the earliest place by which so many of its characters have been spelt
    for end in range(1, len(_START) + 1):
        for start, at in list(reached.items()):
            piece = '"' * (start > 0) + _START[start:end] + '"' * (end < len(_START))
            if (found := text.find(piece, at, reached.get(end))) >= 0:
                reached[end] = found + len(piece)
    return len(_START) in reached


_in_tools = memoised(len)(_in_strings)
