"""Which side of a rollout a session is on. That is read from the session's own turns, so nothing more is stored."""

from collections.abc import Sequence

from aw_serve.sessions.names import digest


def goes_over(agent: str, to: str, percent: float, session: str, earlier: Sequence[str | None]) -> bool:
    """Whether the session's next turn is for `to`.

    `earlier` has the agent with which each of its turns began, oldest first: None for a turn of an early release.
    """
    if not percent:
        return False
    if sides := [each for each in earlier if each in (agent, to, None)]:
        return sides[-1] == to
    return int(digest(f"{agent} {to} {session}"), 16) % 10_000 < percent * 100
