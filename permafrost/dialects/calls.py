"""Notes the order in which the model wrote each tool call's arguments, in a Messages reply."""

import json
import re
from collections.abc import Iterable

from xxhash import xxh32_intdigest

MAX_CALLS, MAX_ARGUMENTS, MAX_INPUT_BYTES = 32, 32, 128 * 1024

_PIECE = re.compile(
    rb'"partial_json": ?"([^"\\\r\n]*(?:\\[^\r\n][^"\\\r\n]*)*)"|"content_block_stop"'
)

# A hash of each argument's name.
Order = tuple[int, ...]


def order_of(names: Iterable[str]) -> Order:
    return tuple(xxh32_intdigest(name.encode(errors="replace")) for name in names)


class Calls:
    """`orders` leaves out a call that has only one order, or is too long to read."""

    def __init__(self) -> None:
        self.orders: list[Order] = []
        self._input = bytearray()

    def read_lines(self, lines: bytes | bytearray) -> None:
        if not (self._input or b"partial_json" in lines):
            return
        for found in _PIECE.finditer(lines):
            if found[1] is None:
                self._end()
            elif len(self._input) <= MAX_INPUT_BYTES:
                self._input += found[1]

    def read_blocks(self, content: object) -> None:
        for block in content if isinstance(content, list) else ():
            self._add(isinstance(block, dict) and block.get("input"))

    def _end(self) -> None:
        written, self._input = self._input, bytearray()
        try:
            self._add(written and json.loads(json.loads(b'"%b"' % bytes(written))))
        except (ValueError, RecursionError):
            return

    def _add(self, arguments: object) -> None:
        has_room = len(self.orders) < MAX_CALLS
        if has_room and isinstance(arguments, dict) and 1 < len(arguments) <= MAX_ARGUMENTS:
            self.orders.append(order_of(arguments))
