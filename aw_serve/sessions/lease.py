"""The right to work on a session."""

from collections.abc import Callable
from typing import Self

from aw_ledger.records import Claim, Ticket


class Lease:
    """It is renewed for the length of a `with` block.

    `on_news` is called when its run is asked to cancel or is interrupted, and when another holder has taken it.
    """

    __slots__ = ("_renewed", "claim", "lost", "on_news", "run", "ticket")

    def __init__(self, ticket: Ticket, claim: Claim, renewed: set["Lease"]) -> None:
        self.ticket, self.claim, self.run = ticket, claim, claim.run
        self.lost = False
        self.on_news: Callable[[], None] | None = None
        self._renewed = renewed

    def __enter__(self) -> Self:
        self._renewed.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._renewed.discard(self)

    def cancel(self) -> None:
        self.run.cancel = True
        if self.on_news:
            self.on_news()

    def hear(self, cancelled: bool) -> None:
        """What a call to the ledger found."""
        if cancelled:
            self.run.why_cancelled = self.ticket.why_cancelled
            self.cancel()
        elif self.ticket.interrupted and self.on_news:
            self.on_news()

    def lose(self) -> None:
        self.lost = True
        if self.on_news:
            self.on_news()
