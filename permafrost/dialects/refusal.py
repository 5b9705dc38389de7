"""An answer that Permafrost gives in place of the provider's."""


class Refusal(Exception):
    """The message goes to the caller, so it names the cause and holds no key.

    `details` are further fields of the error, for a program that acts on it.
    """

    def __init__(
        self, status: int, message: str, retry_after: int | None = None, **details: str
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.retry_after = retry_after
        self.details = details

    @property
    def headers(self) -> dict[str, str]:
        if self.retry_after:
            return {"Retry-After": str(self.retry_after)}
        # Claude Code would otherwise retry a 401 in silence for three minutes.
        return {"X-Should-Retry": "false"} if self.status in (401, 402, 403) else {}


class KeyWanted(Refusal):
    """The caller is also told where their client takes its key from."""

    def __init__(self, message: str) -> None:
        super().__init__(401, message)


class Lapsed(Refusal):
    """A key that can be renewed. Claude Code asks its helper for another, and tries again."""

    def __init__(self, message: str) -> None:
        super().__init__(401, message)

    @property
    def headers(self) -> dict[str, str]:
        return {}
