"""An answer that Permafrost gives in place of the provider's."""


class Refusal(Exception):
    """The message goes to the caller, so it names the cause and holds no key."""

    def __init__(self, status: int, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.retry_after = retry_after
