"""What each wire format has to say for itself."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from permafrost.dialects import rawjson, stored_files
from permafrost.dialects.history import History, Turns
from permafrost.dialects.names import DialectName
from permafrost.dialects.parts import Block, Tools, Turn, parse_tools
from permafrost.dialects.prompt import Prompt
from permafrost.dialects.rawjson import Object, Piece, Spelling
from permafrost.dialects.usage import Usage

Json = dict[str, Any]

MAX_STORED_IDS = 1000  # from one reply
MAX_TOOL_KINDS = 32
OUT_OF_CAPACITY = "insufficient_system_resource"  # why DeepSeek stopped a reply
REPLAY_TOKENS = 16  # the least output that every provider allows

_STANDARD_TIERS = ("default", "auto", "standard", "on_demand", "unspecified")
_ERROR_TYPES = {
    401: "authentication_error",
    402: "insufficient_quota",
    403: "permission_error",
    429: "rate_limit_error",
}


@dataclass
class Progress:
    """What a reply has shown so far.

    `complete`: it reached its end. `finished`: the model has stopped, so the body may end here.
    `failed`: it held an error, whatever its status. `final`: the provider's closing counts were
    seen, so `usage` is no estimate. `gave_up`: the provider stopped the model part way.
    `ids` name the reply and its parts, which the provider keeps if it was asked to. What is in
    `kept`, such as a container, can be named by a later call in any case.
    """

    usage: Usage = field(default_factory=Usage)
    complete: bool = False
    finished: bool = False
    failed: bool = False
    final: bool = False
    gave_up: bool = False
    hit_given: bool = False  # it said how much of the prompt was cached, if only that none was
    code_is_free: bool = False  # by the request, which the reply does not show
    fetched: bool = False  # one of Gemini's tools other than search added to the prompt
    total: int = 0  # of tokens, by the reply's own sum
    refusals: list[str] = field(default_factory=list)  # why each model before the last declined
    containers: dict[str, str] = field(default_factory=dict)  # each one's kind of tool, by its id
    ids: set[str] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)

    def note_service(self, model: str, tier: str = "") -> None:
        was, tier = self.usage, tier.lower() or self.usage.tier
        tier = "" if tier in _STANDARD_TIERS else tier
        self.usage = replace(was, model=model or was.model, tier=tier)

    def note_id(self, name: object) -> None:
        if is_id(name) and len(self.ids) < MAX_STORED_IDS:
            self.ids.add(str(name))

    def note_kept(self, name: object) -> None:
        if is_id(name) and len(self.kept) < MAX_STORED_IDS:
            self.kept.add(str(name))

    def note_files(self, output: object) -> None:
        for name in stored_files.in_reply(output):
            self.note_kept(name)


class Dialect(ABC):
    name: DialectName
    turns_field = "messages"
    model_role = "assistant"
    # A line of a stream is parsed only if it has this in it. Each match holds one of the words.
    telling: re.Pattern[bytes]
    telling_words: tuple[bytes, ...]
    delta: bytes  # is in each event that carries output
    usage_field, total_field = "usage", "total_tokens"
    hit_fields: tuple[tuple[str, ...], ...]  # where in the usage the cached count may be
    window = 64 * 1024  # how much is kept of either end of a long line or body

    @abstractmethod
    def split(self, fields: Object) -> Prompt | None:
        """None, or a ValidationError, for a shape that only the provider can judge."""

    def _prompt(
        self, fields: Object, system: list[Block], turns: list[Turn], lead: Raw | None = None
    ) -> Prompt:
        tools = self.tools(fields["tools"]) if rawjson.is_given(fields, "tools") else Tools()
        first = next((n for n, turn in enumerate(turns) if turn.role == "assistant"), len(turns))
        history = History(Turns(turns[first:]))
        return Prompt(fields, system, tools, turns[:first], history, self.name, lead)

    def turn(self, item: Raw) -> Turn:
        return Turn.parse(item)

    def tools(self, array: Raw) -> Tools:
        return parse_tools(array)

    def spell(self, prompt: Prompt, asked: Prompt) -> Spelling:
        """The fields for a rewritten prompt. What equals the client's own is left as it came."""

        def spelt(turn: Turn) -> Piece:
            return turn.json if turn.foreign else self.respell(turn)

        fields: Spelling = dict(prompt.fields)
        lead: Piece | None = asked.lead
        if prompt.system != asked.system:
            lead = self.put_system(fields, prompt.system, asked)
        tools_item = asked.tools_item
        if prompt.tools != asked.tools:
            tools_item = self.put_tools(fields, prompt.tools, asked)
        same_turns = (prompt.opening, prompt.history) == (asked.opening, asked.history)
        if lead is not asked.lead or tools_item is not asked.tools_item or not same_turns:
            turns = [*map(spelt, prompt.opening), *prompt.history.spelt(spelt)]
            fields[self.turns_field] = [item for item in (tools_item, lead) if item] + turns
        return fields

    @abstractmethod
    def put_system(self, fields: Spelling, system: list[Block], asked: Prompt) -> Piece | None:
        """Sets the field that holds it, or else returns the message to put ahead of the turns."""

    def put_tools(self, fields: Spelling, tools: Tools, asked: Prompt) -> Raw | None:
        """Sets the field that holds them, and returns any item to put ahead of the turns."""
        fields["tools"] = self.spell_tools(tools)
        return None

    def spell_tools(self, tools: Tools) -> Raw:
        return Raw(tools.json)

    def respell(self, turn: Turn) -> Piece:
        """A turn that has been edited, and so is in the shape of Messages."""
        return turn.json

    @abstractmethod
    def max_tokens(self, fields: Object) -> int | None: ...

    def effort(self, fields: Object) -> str:
        """The setting for thinking, or `none`. Empty if it is not known to be in the prompt."""
        return ""

    def with_model(self, fields: Object, model: str) -> Object:
        return {**fields, "model": rawjson.raw(model)}

    def with_user(self, fields: Object, user_id: str) -> Object:
        """With the id by which DeepSeek splits its cache."""
        return fields

    @abstractmethod
    def with_line(self, fields: Object, line: str) -> Object:
        """With a line of text at the very front, whether tools or instructions come first.

        It serves for a request that cannot be read as a prompt. A shape that it does not know
        raises msgspec's ValidationError.
        """

    def user_ids(self, fields: Object) -> set[str]:
        """Those that the client has given."""
        return {rawjson.string_at(fields, name) for name in ("user_id", "user")} - {""}

    def other_models(self, fields: Object) -> list[str]:
        """Those that the request asks the provider to run besides its own."""
        return []

    def asks_for_an_hour(self, fields: Object) -> bool:
        """Whether a cache write is to last that long, where the counts will not say so."""
        return False

    def code_is_free(self, fields: Object) -> bool:
        """Whether the provider waives its fee for any code that it runs for this request."""
        return False

    def is_stateful(self, fields: Object) -> bool:
        """Whether the provider holds the conversation, or is asked to."""
        return False

    def references(self, fields: Object) -> list[str]:
        """The ids of what the provider is to take from its storage, apart from files."""
        return []

    def stores(self, fields: Object) -> bool:
        """Whether the provider will keep the reply under its id."""
        return False

    @abstractmethod
    def counts(self, found: Json, earlier: Usage) -> Usage:
        """Later values replace earlier ones, but missing or all-zero input counts erase nothing."""

    @abstractmethod
    def read_event(self, event: Json, progress: Progress) -> None: ...

    def read_whole(self, reply: Json, progress: Progress) -> None:
        progress.failed |= isinstance(reply.get("error"), dict)
        progress.final |= self.read_billing(reply, progress) | read_timings(reply, progress)

    def read_billing(self, reply: Json, progress: Progress) -> bool:
        """Reads all that prices a reply, or a chunk of one. True if it had any counts."""
        progress.note_service(name_in(reply, "model"), name_in(reply, "service_tier"))
        return self.merge(reply.get(self.usage_field), progress)

    def outline(self, text: str, usage: object) -> Json:
        """What prices a reply that was too long to keep. `text` is its two ends."""
        names = {name: first_in(text, name, '"') for name in ("id", "model", "service_tier")}
        return {**names, self.usage_field: usage, "timings": first_in(text, "timings", "{")}

    def read_ends(self, text: str, usage: object, progress: Progress) -> None:
        """For an event that was too long to keep."""
        if usage:
            self.read_billing(self.outline(text, usage), progress)

    def merge(self, found: object, progress: Progress) -> bool:
        """True if there were any counts in it."""
        if not (isinstance(found, dict) and any(map(is_count, found.values()))):
            return False
        earlier = progress.usage
        if earlier.unexplained:
            output = max(0, earlier.output - earlier.unexplained)
            earlier = replace(earlier, output=output, unexplained=0)
        progress.total = count(found, self.total_field) or progress.total
        usage = _up_to(progress.total, _with_cost(found, self.counts(found, earlier)))
        if any(is_count(_at(found, *path)) for path in self.hit_fields):
            progress.hit_given |= usage.prompt > 0  # a stream may open with nothing but zeros
        elif earlier.hit and not usage.hit:  # a later total does not take back an earlier count
            usage = from_total(usage, usage.prompt, earlier.hit, usage.write, 0)
        progress.usage = usage
        return True

    def error_body(self, status: int, message: str) -> bytes:
        """In OpenAI's shape, unless the dialect has its own."""
        usual = "server_error" if status >= 500 else "invalid_request_error"
        kind = _ERROR_TYPES.get(status, usual)
        error = {"message": f"Permafrost: {message}", "type": kind, "param": None, "code": kind}
        return rawjson.encode({"error": error})

    def error_event(self, status: int, message: str) -> bytes:
        return b"data: " + self.error_body(status, message) + b"\n\n"


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 10**8


def is_id(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"[!-~]{1,256}", value) is not None


def read_timings(reply: Json, progress: Progress) -> bool:
    """llama-server's own counts, which stand beside the usage or in its place. True if any."""
    timings, usage = reply.get("timings"), progress.usage
    if progress.hit_given or not is_count(_at(timings, "cache_n")):
        return False
    hit = count(timings, "cache_n")
    total = usage.prompt if usage.prompt > hit else hit + count(timings, "prompt_n")
    output = max(usage.output, count(timings, "predicted_n"))
    progress.usage = from_total(usage, total, hit, 0, output)
    progress.hit_given = total > 0
    return total > 0


def _at(found: object, *path: str) -> object:
    for name in path:
        found = found.get(name) if isinstance(found, dict) else None
    return found


def count(found: object, *path: str) -> int:
    """The count at the end of the path, or 0."""
    found = _at(found, *path)
    return found if isinstance(found, int) and is_count(found) else 0


def name_in(found: object, *path: str) -> str:
    """The name at the end of the path, or an empty one."""
    found = _at(found, *path)
    return str(found) if is_id(found) else ""


def first_in(text: str, name: str, opening: str) -> Any:
    """In broken JSON, the first value of this name that begins with `opening`, or None."""
    found = re.search(rf'"{name}"\s*:\s*(?={re.escape(opening)})', text)
    try:
        return json.JSONDecoder().raw_decode(text, found.end())[0] if found else None
    except (ValueError, RecursionError):
        return None


def tool_counts(used: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    return tuple(sorted(pair for pair in used.items() if pair[1] > 0)[:MAX_TOOL_KINDS])


def _with_cost(found: Json, usage: Usage) -> Usage:
    """With a router's own charge, and that of the provider if the account's key for it was used."""
    amounts = [found.get("cost")]
    if found.get("is_byok") is True and isinstance(details := found.get("cost_details"), dict):
        amounts.append(details.get("upstream_inference_cost") or 0)
    if not all(isinstance(n, int | float) and n is not True and 0 <= n < 10**4 for n in amounts):
        return usage
    return replace(usage, reported=round(sum((Decimal(str(n)) for n in amounts), Decimal(0)), 12))


def _up_to(total: int, usage: Usage) -> Usage:
    """What a total has beyond the counts is the prompt if that is missing, or else thinking."""
    whole = usage.whole
    rest = total - whole.prompt - whole.output
    if rest <= 0:
        return usage
    if not usage.prompt:
        return replace(usage, miss=rest, unexplained=rest)
    return replace(usage, output=usage.output + rest, unexplained=rest)


def objects(found: object) -> list[Json]:
    """Those in a list, without whatever else is there."""
    return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []


def from_total(earlier: Usage, total: int, hit: int, write: int, output: int) -> Usage:
    """Disjoint counts, from an input count that includes the cached parts."""
    if total:
        hit = min(hit, total)
        write = min(write, total - hit)
        earlier = replace(earlier, hit=hit, miss=total - hit - write, write=write)
    return replace(earlier, output=output or earlier.output)


def named(fields: Object, name: str) -> list[str]:
    """The id under `name`, bare or as an object's `id`. Any other value gives an empty id."""
    if not rawjson.is_given(fields, name):
        return []
    inner = rawjson.object_at(fields, name)
    return [rawjson.string_at(inner, "id") if inner else rawjson.string_at(fields, name)]
