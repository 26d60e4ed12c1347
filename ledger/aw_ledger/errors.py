"""What a call to a ledger may raise."""


class LedgerUnavailable(Exception):
    """The call may or may not have taken effect. `partial` says that other calls may well work."""

    def __init__(self, message: str, *, partial: bool = False) -> None:
        super().__init__(message)
        self.partial = partial


class LedgerRefused(LedgerUnavailable):
    """Redis refuses our credentials, or we refuse its certificate."""


class LedgerDamaged(Exception):
    """A key of the session holds something that the ledger didn't write. Trying again won't help."""


class LaterFormat(Exception):
    """A later release has written the session in a format that this one doesn't know. Nothing was changed."""


class LeaseLost(Exception):
    """Another holder has taken the session's lease."""


class JournalGap(Exception):
    """Redis has lost part of this journal. Write it again from the start."""
