"""Chooses what to leave out of a request that is too long for its model."""

from collections.abc import Iterator

from aw_runtime.core.history import FEWEST_CHARS, Window, longest_result, tokens_in, with_results_cut
from aw_runtime.core.messages import Message

_UNCUT = 2**31
"""A limit that no result reaches. Setting any limit shortens earlier turns' results, and this one does only that."""


def smaller_requests(
    window: Window, own: list[Message], chars: int | None
) -> Iterator[tuple[Window, int | None]]:
    """Yield ever less to show: the history, and the most characters of each result in the turn's `own` messages.

    `chars` is the limit from the turn's earlier steps, if they needed one.
    """
    history, longest = window, min(longest_result(own), chars or _UNCUT)
    # First drop history. Before the last turn goes, try it with shorter results.
    while chars in (None, _UNCUT) and (less := window.halved()):
        if not less.turns and (brief := window.brief(_UNCUT)).turns != [*window.turns]:
            yield brief, _UNCUT
        yield (window := less), chars
    # Then cut this turn's results.
    while longest > FEWEST_CHARS:
        chars = longest = max(FEWEST_CHARS, longest // 2)
        # The history wasn't what overflowed, so it gets up to a third of the request again.
        window = history.brief(chars).within(tokens_in(with_results_cut(own, chars)) // 2)
        yield window, chars
    # Last, drop the history that was let back in.
    while less := window.halved():
        yield (window := less), chars
