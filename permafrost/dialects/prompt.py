"""A request body as alignment sees it, whatever its dialect."""

from msgspec import Raw, Struct

from permafrost.dialects.history import History
from permafrost.dialects.names import DialectName
from permafrost.dialects.parts import (
    REFERENCE_HINT,
    Block,
    Tools,
    Turn,
    referenced_tool,
    results_of,
)
from permafrost.dialects.rawjson import Object


class Prompt(Struct, frozen=True):
    """`opening` is every turn before the first assistant turn, and `history` is the rest.

    `lead` is the message that `system` was read from, if it was one.
    """

    fields: Object
    system: list[Block]
    tools: Tools
    opening: list[Turn]
    history: History
    dialect: DialectName = "messages"
    lead: Raw | None = None

    @classmethod
    def of(
        cls,
        dialect: DialectName,
        fields: Object,
        system: list[Block],
        tools: Tools,
        turns: list[Turn],
        lead: Raw | None = None,
    ) -> "Prompt":
        first = next((n for n, turn in enumerate(turns) if turn.role == "assistant"), len(turns))
        return cls(fields, system, tools, turns[:first], History(turns[first:]), dialect, lead)

    def has_the_turns_of(self, other: "Prompt") -> bool:
        return (self.opening, self.history) == (other.opening, other.history)

    def blocks_near(self, hint: bytes) -> list[Block]:
        """Those of the turns that have these bytes, and those inside their results."""
        turns = [t for t in self.opening if hint in t.json] + self.history.turns_having(hint)
        blocks = [block for turn in turns for block in turn.blocks]
        return blocks + [result for block in blocks for result in results_of(block)]

    def references(self) -> frozenset[str]:
        """Names of the tools that some turn loads by reference."""
        return frozenset(map(referenced_tool, self.blocks_near(REFERENCE_HINT))) - {""}
