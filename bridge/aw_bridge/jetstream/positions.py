"""A message's position in its stream: its time in nanoseconds, then its number."""

from datetime import UTC, datetime, timedelta


def read_ack_subject(subject: bytes) -> tuple[str, int]:
    """Return the message's position, and how many times it has been delivered."""
    tokens = subject.split(b".")
    count, sequence, _, stored = tokens[4:8] if len(tokens) == 9 else tokens[6:10]
    return (stored.zfill(19) + b"-" + sequence.zfill(12)).decode(), int(count)


def read_position(position: str) -> tuple[int, datetime]:
    """Return the message's number and time."""
    nanoseconds, number = map(int, position.split("-"))
    return number, datetime.fromtimestamp(0, UTC) + timedelta(microseconds=nanoseconds // 1000)
