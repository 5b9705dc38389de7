"""The names of the wire formats, and of the calls that are proxied."""

from typing import Literal, get_args

DialectName = Literal["messages", "chat", "responses", "gemini"]
# A call that generates, and so spends, is named for its dialect.
Route = Literal[DialectName, "count_tokens", "models"]

DIALECT_NAMES: tuple[DialectName, ...] = get_args(DialectName)
