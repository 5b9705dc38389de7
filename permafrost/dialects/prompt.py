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
from permafrost.dialects.scanning import contains


class Prompt(Struct, frozen=True):
    """`opening` is every turn before the first assistant turn, and `history` is the rest.

    `lead` is the message that `system` was read from, if it was one. `tools_item` is an item ahead
    of all the turns that holds some of `tools`, or all.
    """

    fields: Object
    system: list[Block]
    tools: Tools
    opening: list[Turn]
    history: History
    dialect: DialectName
    lead: Raw | None = None
    tools_item: Raw | None = None

    def blocks_near(self, hint: bytes) -> list[Block]:
        """Those of the turns that have these bytes, and those inside their results."""
        turns = [turn for turn in self.opening if contains(turn.json, hint)]
        turns += [turn for number in self.history.having(hint) for turn in self.history.at(number)]
        blocks = [block for turn in turns for block in turn.blocks]
        return blocks + [result for block in blocks for result in results_of(block)]

    def references(self) -> frozenset[str]:
        """Names of the tools that some turn loads by reference."""
        return frozenset(map(referenced_tool, self.blocks_near(REFERENCE_HINT))) - {""}
