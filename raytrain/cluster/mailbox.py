"""The actor between a driver and its workers. The driver owns it, so it dies with the driver."""

import time
from typing import Any, Literal

Order = Literal["go", "save", "quit"]


class Mailbox:
    """Holds bytes and references only, so that its process loads neither torch nor Ray Train."""

    def __init__(self) -> None:
        self._attempt = ""
        self._order: Order = "quit"
        self._mail: list[tuple[int, Any]] = []
        self._collected = time.monotonic()

    def collect(self, attempt: str, order: Order) -> list[tuple[int, Any]]:
        """The driver says what the workers of `attempt` are to do, and takes what they have posted."""
        mail = self._mail if attempt == self._attempt else []
        self._attempt, self._order, self._mail, self._collected = attempt, order, [], time.monotonic()
        return mail

    def post(self, attempt: str, rank: int, letter: Any, patience: float) -> Order:
        """Workers of an earlier attempt are told to quit, and so are all when the driver has long been silent."""
        if attempt != self._attempt or time.monotonic() - self._collected > patience:
            return "quit"
        self._mail.append((rank, letter))
        return self._order
