"""Chooses what to leave out of a request that is too long for its model."""

from collections.abc import Iterator

from aw_runtime.core.history import FEWEST_CHARS, Window, longest_result, tokens_in, with_results_cut
from aw_runtime.core.messages import Message

_WHOLE = 2**31
"""A limit that cuts none of this turn's results. Like any limit, it makes earlier turns' results brief."""


def smaller_requests(
    window: Window, own: list[Message], chars: int | None
) -> Iterator[tuple[Window, int | None]]:
    """Yield ever less to show: the history, and the most characters of each result in the turn's `own` messages.

    `chars` is the limit from the turn's earlier steps, if they needed one.
    """
    history, longest = window, min(longest_result(own), chars or _WHOLE)
    while chars in (None, _WHOLE) and (less := window.halved()):
        if not less.turns and (brief := window.brief(_WHOLE)).turns != [*window.turns]:
            yield brief, _WHOLE
        yield (window := less), chars
    while longest > FEWEST_CHARS:
        chars = longest = max(FEWEST_CHARS, longest // 2)
        # The history wasn't what overflowed, so it gets up to a third of the request again.
        window = history.brief(chars).within(tokens_in(with_results_cut(own, chars)) // 2)
        yield window, chars
    while less := window.halved():
        yield (window := less), chars
