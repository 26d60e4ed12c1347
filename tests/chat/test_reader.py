"""Which events a listener gets, from its last event's id and what the console knows."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aw_serve.console.streams.reader import EVENT_ID, Reader
from aw_serve.console.streams.view import RunView
from aw_serve.dispatch.narration import Told
from tests.harness.streams import said

OPENING = [Told(1, 2, {"type": "input.message"}), Told(1, 3, {"type": "turn.started"})]


def answer(step, text):
    events = [{"type": "model.started"}, {"type": "model.delta", "text": text}, {"type": "model.completed"}]
    return [Told(step, part, event) for part, event in enumerate(events)]


def end(step, **output):
    return [Told(step, 2, {"type": "response", "body": {"output": output}})]


def view(*told, text=None, run="s-a", at=1):
    return RunView(run, [*OPENING, *(each for some in told for each in some)], {"at": at}, text=text)


def words(sent):
    return " ".join(event.get("text") or event["type"].removeprefix("model.") for _, event in sent)


@pytest.mark.parametrize(
    ("before", "after", "wanted"),
    [
        (view(text="ab"), view(text="ab"), ""),
        (view(text="ab"), view(text="abcd"), "cd"),
        (view(text="ab"), view(answer(2, "abcd")), "cd completed"),
        (view(text="ab"), view(answer(2, "ab"), text="x"), "completed started x"),
        (view(text="ab"), view(text="a"), ""),
        (view(text="ab"), view(), ""),
        (view(text="ab"), view(text=""), "started"),
        (view(text="ab"), view(text="xyz"), "started xyz"),
        (view(text="ab"), view(answer(2, "a")), "started a completed"),
        (view(text="ab"), view(answer(2, "")), "started completed"),
        (view(text="ab"), view(end(2)), "response"),
        (view(answer(2, "ab"), text="c"), view(text="a"), ""),
        (view(answer(2, "ab"), answer(3, "c")), view(end(2)), "response"),
        (view(end(2)), view(end(2)), ""),
    ],
)
def test_a_listener_carries_on_from_its_last_id(before, after, wanted):
    *_, (last_id, _) = Reader().read(before)
    assert re.fullmatch(EVENT_ID, last_id)
    assert words(Reader(last_id).read(after)) == wanted


@given(st.lists(st.tuples(st.text("ab\U0001f600", max_size=4), st.booleans())), st.text("ab", min_size=1))
def test_whatever_is_abandoned_or_reconnected_the_text_that_stands_is_the_answer(attempts, final):
    reader, events = Reader(), []
    for state, reconnects in [
        *((view(text=text), again) for text, again in attempts),
        (view(answer(2, final)), True),
    ]:
        reader = Reader(reader.id) if reconnects else reader
        events += [event for _, event in reader.read(state)]
    assert said(events) == f"{final}|"


@pytest.mark.parametrize("order", [[1, 2, 3, 4, 5, 6], [2, 1], [1, 2, 4, 5, 6, 3, 7]])
def test_a_sessions_runs_are_each_sent_once_though_one_is_heard_of_late(order):
    last_id, known, sent = None, [], []
    for at in order:
        known.append(view(end(2), run=f"s-run{at}", at=at))
        reader = Reader(last_id, whole_session=True)
        for run in (run for run in known if not reader.has_had(run)):
            for each in reader.read(run):
                last_id = each.id
                sent += [run.about["at"]] if "body" in each.event else []
    assert (sent, bool(re.fullmatch(EVENT_ID, last_id))) == (order, True)


def test_an_id_keeps_a_parked_runs_place_while_side_turns_come_and_go():
    parked, reader = view(end(2, parked={"id": "p"})), Reader(whole_session=True)
    sides = [view(end(2), run=f"s-side{number}", at=2 + number) for number in range(9)]
    *_, (last_id, _) = [sent for each in (parked, *sides) for sent in reader.read(each)]
    reader, resumed = (
        Reader(last_id, whole_session=True),
        view(end(2, parked={"id": "p"}), answer(3, "Paid.")),
    )
    unread = [each for each in (resumed, *sides, view(run="s-new", at=20)) if not reader.has_had(each)]
    assert (
        words(sent for each in unread for sent in reader.read(each))
        == "started Paid. completed input.message turn.started"
    )


@pytest.mark.parametrize(
    ("message", "taken", "text"),
    [
        ({"first": 2, "answer": {"offset": 2, "text": "c", "who": {}}}, True, "abc"),
        ({"first": 2, "answer": {"offset": 0, "text": "x", "who": {}}}, True, "x"),
        ({"first": 2, "answer": {"offset": 3, "text": "d", "who": {}}}, False, "ab"),
        ({"first": 3}, False, "ab"),
        ({"first": 0, "told": OPENING[:1]}, True, "ab"),
        ({"first": 2, "told": answer(2, "ab")}, True, None),
    ],
)
def test_a_console_notices_a_message_that_it_has_missed(message, taken, text):
    assert ((known := view(text="ab")).take_message(message), known.text) == (taken, text)
