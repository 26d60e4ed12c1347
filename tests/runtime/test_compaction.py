import pytest

from aw_runtime import ContextTooLong, ModelAnswer, ModelError
from aw_runtime.core.codec import decode_journal, encode_event
from aw_runtime.core.history import lacks_turns, turns_to_load
from aw_runtime.core.replay import first_divergence
from tests.harness.rememberer import Rememberer
from tests.runtime.kit import Chat

FILLER = "word " * 60


def chat_with(limit=1000, middleware=(), budgets=None, **limits):
    return Chat(
        Rememberer(), limits={"compact_at_tokens": limit, **limits}, middleware=middleware, budgets=budgets
    )


async def until_summary(chat):
    made = len(chat.model.summaries)
    while len(chat.model.summaries) == made:
        chat.events.clear()
        result = await chat.send(FILLER)
    return result


@pytest.mark.parametrize(("limit", "turns", "most"), [(1000, 20, 60), (100_000, 6, 100), (1000, 0, 301)])
async def test_a_fact_from_the_first_turn_reaches_the_last(limit, turns, most):
    chat = chat_with(limit, max_history_turns=turns)
    for turn in range(300):
        await chat.send(f"FACT-{turn} " * (turn % 100 == 0) + FILLER)
        loaded = chat._turns[-turns_to_load(chat._spec.limits) :]
        assert not (chat.model.summaries and lacks_turns(loaded, chat._spec.limits))
    assert (await chat.send("Well?")).response == "I know FACT-0 FACT-100 FACT-200."
    assert (max(chat.model.sizes) < 1100, len(chat.model.summaries) <= most, len(chat.history)) == (
        True,
        True,
        602,
    )


async def test_a_summary_counts_in_usage_but_not_as_an_iteration_and_is_not_streamed():
    chat = chat_with(max_iter=1)
    result = await until_summary(chat)
    assert (result.response, result.iterations, result.tokens_in, result.tokens_out) == (
        "Noted.",
        1,
        1010,
        101,
    )
    assert [entry["kind"] for entry in result.trail] == ["compaction", "llm_call", "reply"]
    assert (chat.kinds.count("model.started"), "They said" in str(chat.events)) == (1, False)
    events = decode_journal(b"".join(map(encode_event, chat._journal)))
    assert first_divergence(events) is None


async def test_a_run_that_parks_after_a_summary_doesnt_summarise_again():
    chat = chat_with(budgets={"max_tokens": 500})
    await chat.send("FACT-a")
    parked = await until_summary(chat)
    assert (await chat.resume(parked.parked["id"], extend={"tokens": 5000})).success
    assert ((await chat.send("Well?")).response, len(chat.model.summaries)) == ("I know FACT-a.", 1)


def raising(error):
    def on_summary():
        raise error

    return on_summary


@pytest.mark.parametrize(
    "failure",
    [
        raising(ModelError("down")),
        raising(ContextTooLong("long")),
        lambda: ModelAnswer("They sa", stop="length"),
        lambda: ModelAnswer("No.", stop="refusal"),
        lambda: ModelAnswer(" "),
        lambda: ModelAnswer(FILLER * 20),
        lambda: "hang",
    ],
    ids=["error", "too long", "cut", "refused", "empty", "wordy", "hangs"],
)
async def test_a_failed_summary_lets_the_turn_go_on_and_a_later_turn_makes_it(failure):
    chat = chat_with(timeout=1)
    await chat.send("FACT-a")
    chat.model.on_summary = failure
    for _ in range(2):
        result = await until_summary(chat)
        assert (result.response, result.detail.startswith("no summary: ")) == ("Noted.", True)
    assert max(chat.model.sizes) < 1100
    chat.model.on_summary = None
    assert (await chat.send("Well?")).response == "I know FACT-a."


async def test_a_long_history_is_taken_a_piece_at_a_time():
    plain = Chat(Rememberer())
    for turn in range(90):
        await plain.send(f"FACT-{turn // 30} " + FILLER * 12)
    chat = chat_with(4000)
    chat._turns = plain._turns
    assert (await chat.send("Well?")).response == "I know FACT-0 FACT-1 FACT-2."
    assert (len(chat.model.summaries), max(map(len, chat.model.summaries)) < 4 * 33_000) == (3, True)
    assert first_divergence(chat._journal) is None


async def test_what_a_hook_hides_from_the_model_stays_hidden():
    class Mask:
        def before_model(self, request, ctx):
            for message in request.messages:
                message.content = message.content.replace("4111", "****")

    chat = chat_with(middleware=[Mask()])
    await chat.send("my card is 4111")
    await until_summary(chat)
    assert "my card is ****" in chat.model.summaries[0]


async def test_a_turn_that_is_too_long_for_the_model_is_summed_up_from_its_start():
    class Small(Rememberer):
        async def complete(self, request, on_text):
            if sum(len(message.content) for message in request.messages) > 8000:
                raise ContextTooLong("long")
            return await super().complete(request, on_text)

    plain = Chat(Rememberer())
    for text in ("FACT-a", "FACT-b " + FILLER * 500, "FACT-c"):
        await plain.send(text)
    chat = Chat(Small(), limits={"compact_at_tokens": 1000})
    chat._turns = plain._turns
    assert (await chat.send("Well?")).response == "I know FACT-a FACT-b FACT-c."
