"""Adds up what each rule, shape and kind of learning has saved, over all keys."""

from collections.abc import Iterator
from dataclasses import dataclass

from cachetools import LRUCache

from permafrost.align.credit import WITHOUT_WORDING, Credit, Source
from permafrost.align.rule_settings import GUARDS
from permafrost.align.rules import SHIPPED, Rules

MAX_SOURCES = 256  # reloads can bring any number of names


@dataclass
class _Figures:
    heads: int = 0
    requests: int = 0
    saved_tokens: float = 0


class Credits:
    def __init__(self) -> None:
        self._figures: LRUCache[Source, _Figures] = LRUCache(MAX_SOURCES)

    def add(self, credit: Credit, saved_tokens: int) -> None:
        """A hit needs all that acted, so each gets an equal part of it."""
        for source in credit.seen:
            self._figures.setdefault(source, _Figures()).heads += 1
        for source in credit.acted:
            figures = self._figures.setdefault(source, _Figures())
            figures.requests += 1
            figures.saved_tokens += saved_tokens / len(credit.acted)

    def report(self, rules: Rules) -> Iterator[dict[str, object]]:
        """A rule that is off may still act in the conversations that began with it."""
        named = (Source("wording", name) for name in {**rules.definitions, **SHIPPED.definitions})
        for source in dict.fromkeys([*named, *WITHOUT_WORDING, *self._figures]):
            figures = self._figures.get(source) or _Figures()
            yield {
                **source._asdict(),
                "state": _state(source.name, rules) if source.by == "wording" else "built in",
                "heads": figures.heads,
                "requests": figures.requests,
                "saved_tokens": round(figures.saved_tokens),
            }


def _state(name: str, rules: Rules) -> str:
    own, shipped = rules.definitions.get(name), SHIPPED.definitions.get(name)
    if own is None:
        return "off"
    if own.kind in GUARDS:
        return "guard"
    return "shipped" if own == shipped else "replaced" if shipped else "added"
