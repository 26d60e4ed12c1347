"""How a call to NATS can fail."""


class Unavailable(ConnectionError):
    """NATS can't be reached, refuses us, or has nobody to take the request."""


class Refused(Unavailable):
    """The server refuses our credentials, or we refuse its certificate."""


class NoResponders(Unavailable):
    pass


class Denied(Unavailable):
    """Our user may not publish to that subject."""


class TooLarge(Unavailable):
    """The message is over the server's max_payload."""
