"""The right to work on a session."""

from collections.abc import Callable

from aw_ledger.records import Claim, Signals, Ticket


class Lease:
    """`on_change` is called when the run is asked to cancel or is interrupted, and when the lease is lost."""

    def __init__(self, ticket: Ticket, claim: Claim) -> None:
        self.ticket, self.claim = ticket, claim
        self.signals, self.lost = Signals(claim.run.cancel, claim.interrupted), False
        self.on_change: Callable[[], None] = lambda: None

    @property
    def cancelled(self) -> bool:
        return self.signals.cancel is not None

    def hear(self, signals: Signals) -> None:
        """Take in what a call to the ledger found. A cancel is never taken back."""
        self.signals = self.signals if self.cancelled and signals.cancel is None else signals
        if signals != Signals():
            self.on_change()

    def lose(self) -> None:
        self.lost = True
        self.on_change()
