"""All that a reply says about its own price."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace


class Usage(Struct, frozen=True, omit_defaults=True):
    """`hit`, `miss`, `write` and `unknown` are disjoint, and add up to the prompt.

    The counts are those of the request's own prompt and its answer. `parts` are what else the
    provider ran for the call, such as an advisor, and `whole` adds them in.
    """

    hit: int = 0
    miss: int = 0
    write: int = 0
    output: int = 0
    searches: int = 0
    long_write: int = 0  # the part of `write` that bought the longer lifetime
    fast: bool = False
    us_only: bool = False
    tier: str = ""  # of service, unless it is the standard one
    model: str = ""  # as the reply named it. A part with none is the call's model's.
    tools: tuple[tuple[str, int], ...] = ()  # how many of each billed thing, searches apart
    parts: tuple["Usage", ...] = ()
    unexplained: int = 0  # of the tokens above, those that only the reply's total showed
    waived: bool = False  # the provider does not bill these tokens
    image_output: int = 0  # the part of `output` that is pictures
    audio: int = 0  # the part of the prompt that is sound
    audio_hit: int = 0  # the part of that which hit
    reported: Decimal | None = None  # the dollars that the reply said the whole call cost
    unknown: int = 0  # may have hit or missed, for all that the reply said; priced as missed
    marked: bool = False  # the request had cache markers, where that picks one of two caches

    @property
    def prompt(self) -> int:
        return self.hit + self.miss + self.write + self.unknown

    @property
    def tokens(self) -> int:
        return self.prompt + self.output

    @property
    def hit_rate(self) -> float:
        """Of the tokens for which it is known."""
        known = self.prompt - self.unknown
        return self.hit / known if known else 0.0

    def shown_hit_rate(self, places: int = 4) -> float | None:
        """None if it is known for none of the tokens."""
        return None if 0 < self.unknown == self.prompt else round(self.hit_rate, places)

    def with_hit_unknown(self) -> "Usage":
        return replace(self, hit=0, miss=0, unknown=self.prompt - self.write)

    @property
    def whole(self) -> "Usage":
        """For counting. It cannot be priced, since each part has its own price."""
        return sum(self.parts, self)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.hit + other.hit,
            self.miss + other.miss,
            self.write + other.write,
            self.output + other.output,
            self.searches + other.searches,
            self.long_write + other.long_write,
            unexplained=self.unexplained + other.unexplained,
            unknown=self.unknown + other.unknown,
        )
