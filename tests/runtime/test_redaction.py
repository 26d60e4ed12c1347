"""What a turn redacts, and `after_tool`."""

import asyncio
import json

import pytest

from aw_runtime import InvalidResume, Rejected, ToolContext, ToolError, Wait, tool
from aw_runtime.core.codec import decode_journal, encode_event
from aw_runtime.core.replay import first_divergence
from tests.runtime.kit import Chat, call, calls, refund

CARD, EMAIL = "4111 1111 1111 1111", "ann@example.com"
BOTH = {"redact": ["card", "email"]}


@tool(effect="read")
def customer(ctx: ToolContext, how: str = ""):
    if how:
        raise {"error": ToolError, "crash": KeyError}[how](EMAIL)
    return {"email": EMAIL, "total": 120.5, "input": ctx.input}


@tool(effect="write")
def export(ctx: ToolContext):
    ctx.deps.append(ctx.wait_token)
    return Wait(timeout=60)


def chat(script, **settings):
    return Chat(script, tools=(customer, export, refund), **BOTH | settings)


def everywhere(chat, *results):
    journal = b"".join(map(encode_event, chat._journal))
    assert first_divergence(decode_journal(journal)) is None
    deltas = "".join(event.get("text", "") for event in chat.events)
    return str([journal, chat.model.requests, chat.history, chat.events, deltas, results])


async def test_nothing_that_came_from_the_user_a_tool_or_the_model_is_kept():
    looks = calls(*(call("customer", how=how) for how in ("", "error", "crash")), text=f"For {EMAIL}:")
    one = chat([looks | {"reasoning": f"It is {CARD}"}, f"I charged {CARD} for order A-1001."])
    given = {"note": [{"to": EMAIL}], "user_id": EMAIL, "session_id": "4111111111111111", "by": "b@c.de"}
    result = await one.send(f"My card is {CARD}.", input=given)
    assert result.response == "I charged [REDACTED_CARD] for order A-1001."
    seen = result.trail[1]["result"]
    assert (seen["email"], seen["total"], seen["input"]["note"]) == (
        "[REDACTED_EMAIL]",
        120.5,
        [{"to": "[REDACTED_EMAIL]"}],
    )
    assert (seen["input"]["user_id"].isalnum(), result.detail.endswith("'[REDACTED_EMAIL]'")) == (True, True)
    assert (one._journal[0].input["session_id"], one._journal[0].input["by"]) == (
        "4111111111111111",
        "b@c.de",
    )
    assert not any(secret in everywhere(one, result) for secret in (CARD, EMAIL))
    deltas = [event["text"] for event in one.events if event["type"] == "model.delta"]
    assert deltas[-5:] == [
        "I ",
        "charged ",
        "[REDACTED_CARD] for ",
        "order ",
        "A-1001.",
    ]


async def test_a_result_is_redacted_before_it_is_cut():
    result = await chat([calls(call("customer")), "ok"], limits={"max_tool_output_chars": 20}).send("hi")
    assert result.trail[1]["result"].startswith('{"email":"[REDACTED_\n[cut')


async def test_arguments_and_edits_are_left_alone_and_what_else_a_resume_brings_is_not():
    one = chat([calls(call("refund", amount=150, then="")), calls(call("export")), "Done."])
    parked = await one.send("Refund me.")
    waiting = await one.resume(parked.parked["id"], approve=True, by="sam@shop.com", reason=f"Asked {EMAIL}")
    result = await one.complete(one.refunds[1], {"to": EMAIL})
    assert (waiting.stop_reason, result.trail[-3]["result"]) == ("waiting", {"to": "[REDACTED_EMAIL]"})
    assert ("sam@shop.com" in everywhere(one), EMAIL in everywhere(one, result)) == (True, False)
    sent = await chat([calls(call("customer", how=EMAIL)), "ok"]).send("hi")
    assert sent.trail[1]["args"] == {"how": EMAIL}


async def test_a_resolved_write_a_completions_error_a_refusal_and_a_summary_are_redacted():
    script = [
        calls(call("refund", amount=1, then="crash")),
        calls(call("export")),
        {"text": CARD, "stop": "refusal"},
    ]
    one = chat(script, limits={"compact_at_tokens": 500, "max_history_turns": 1})
    await one.resume((await one.send("go")).parked["id"], resolve={"result": [CARD]})
    result = await one.complete(one.refunds[1], error=f"{EMAIL} bounced")
    assert (result.stop_reason, result.response) == ("refused", "[REDACTED_CARD]")
    assert not any(secret in everywhere(one, result) for secret in (CARD, EMAIL))
    two = chat([f"It is {CARD}."], limits={"compact_at_tokens": 500, "max_history_turns": 1})
    last = [await two.send("again") for _ in range(3)][-1]
    assert last.trail[0] | {"kind": "compaction", "content": "It is [REDACTED_CARD]."} == last.trail[0]


async def test_redacted_data_stays_json():
    one = chat(
        [r'{"card": 4111111111111111, "to": "\nann\u0040example.com"}'], output_schema={"type": "object"}
    )
    result = await one.send("hi")
    assert (
        result.data == json.loads(result.response) == {"card": "[REDACTED_CARD]", "to": "\n[REDACTED_EMAIL]"}
    )
    assert "model.delta" not in one.kinds
    twice = chat(['{"to": "ann@example.com", "to": "x"}'], output_schema={"type": "object"})
    assert (await twice.send("hi")).response == '{"to":"x"}'


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_custom_redacting_function_turns_deltas_off(is_async):
    def mask(text):
        return text.replace("ACC-7", "[account]")

    async def mask_later(text):
        return mask(text)

    one = chat(["ACC-7 is open."], redact=["card", mask_later if is_async else mask])
    result = await one.send(f"ACC-7 {CARD}")
    assert (one.model.shown(), result.response) == (
        [("user", "[account] [REDACTED_CARD]")],
        "[account] is open.",
    )
    assert "model.delta" not in one.kinds


@pytest.mark.parametrize("where", ["user", "refunded", "Done"])
async def test_a_function_that_raises_fails_the_turn_and_lets_nothing_through(where):
    def mask(text):
        if where in text:
            raise ValueError(f"{text} ACC-7")

    one = chat([calls(call("refund", amount=5)), "Done, ACC-7."], redact=[mask])
    result = await one.send("A user of ACC-7." if where == "user" else "hi")
    assert (result.stop_reason, result.parked, one.refunds) == ("error", None, [5] * (where != "user"))
    assert "ACC-7" not in everywhere(one, result)


async def test_a_turn_that_is_cancelled_before_its_text_is_redacted_keeps_none():
    began = asyncio.Event()

    async def slow(text):
        began.set()
        await asyncio.Event().wait()

    one = chat(["ok"], redact=[slow])
    sending = asyncio.create_task(one.send(CARD))
    await began.wait()
    sending.cancel()
    await asyncio.wait([sending])
    assert ([event.type for event in one._journal], CARD in everywhere(one)) == (
        ["started", "stopped", "ended"],
        False,
    )


class LastFour:
    def after_tool(self, call, result, ctx):
        if call.name == "customer":
            result["email"] = result.pop("email")[:3] + f" or {CARD}"
        elif call.name == "export":
            return "sent" if result else 1 / 0
        elif call.args["amount"] > 5:
            raise Rejected("Too much.")
        return None


async def test_after_tool_edits_or_replaces_a_result_before_it_is_redacted():
    one = chat([calls(call("customer"), call("export")), "ok"], middleware=[LastFour()])
    await one.send("hi")
    with pytest.raises(InvalidResume, match="ZeroDivisionError"):
        await one.complete(one.refunds[0], None)
    result = await one.complete(one.refunds[0], "a file")
    assert (result.trail[1]["result"]["email"], result.trail[2]["result"]) == (
        "ann or [REDACTED_CARD]",
        "sent",
    )


async def test_a_write_whose_hook_fails_is_known_to_have_been_made():
    one = Chat([calls(call("refund", amount=9), call("refund", amount=1)), "ok"], middleware=[LastFour()])
    result = await one.send("hi")
    assert (result.error, result.parked, one.refunds) == ("Too much.", None, [9])
    assert one.results == [
        "(The call was made, and its result is withheld.)",
        '{"error":"not run: the turn ended first"}',
    ]
    assert "refunded" not in everywhere(one, result)


@tool(effect="write", approval=True)
def set_email(ctx: ToolContext, change: dict):
    ctx.deps.append(change)


@pytest.mark.parametrize(
    "change",
    [
        {"email": "[REDACTED_EMAIL]"},
        {"to": ["a", {"body": "Pay with [REDACTED_CARD], please."}]},
        {"[REDACTED_EMAIL]": True},
        {"url": "https://shop.example/?e=%5BREDACTED_EMAIL%5D"},
    ],
)
async def test_a_call_with_an_effect_is_not_made_with_a_mark_and_the_model_is_told_why(change):
    one = Chat([calls(call("set_email", change=change)), "Sorry."], [set_email], **BOTH)
    result = await one.send(f"My new address is {EMAIL}.")
    assert (result.response, one.refunds, result.trail[1]["kind"]) == ("Sorry.", [], "tool_call_blocked")
    assert "hidden from you" in one.results[0]


async def test_an_edit_cant_put_a_mark_into_a_call():
    one = Chat([calls(call("set_email", change={})), "Sorry."], [set_email], **BOTH)
    edit = {"c1": {"change": {"email": "[REDACTED_EMAIL]"}}}
    result = await one.resume((await one.send("hi")).parked["id"], approve=True, edit=edit)
    assert (result.response, one.refunds, "hidden from you" in everywhere(one)) == ("Sorry.", [], True)


@pytest.mark.parametrize(("text", "settings"), [("UNREDACTED_CONTRACT.pdf", BOTH), ("[REDACTED_EMAIL]", {})])
async def test_a_text_that_no_redaction_made_may_be_written(text, settings):
    one = Chat([calls(call("set_email", change={"note": text})), "Done."], [set_email], **settings)
    await one.resume((await one.send("hi")).parked["id"], approve=True)
    assert one.refunds == [{"note": text}]


async def test_a_read_may_have_a_redaction_mark():
    result = await chat([calls(call("customer", how="[REDACTED_EMAIL]")), "ok"]).send("hi")
    assert result.trail[1]["kind"] == "tool_call"


@pytest.mark.parametrize(
    ("user_id", "kept"), [("u-77", True), (42, True), (EMAIL, False), (4111111111111111, False)]
)
async def test_tools_get_a_user_id_as_it_was_sent_unless_a_kind_matches_it(user_id, kept):
    result = await chat([calls(call("customer")), "ok"]).send("hi", input={"user_id": user_id})
    seen = result.trail[1]["result"]["input"]["user_id"]
    assert seen == user_id if kept else len(seen) == 32


@pytest.mark.parametrize("media_type", ["text/plain", "text/csv", "text/markdown"])
async def test_a_text_attachment_and_any_files_name_are_redacted(media_type):
    one = chat(["ok"], attachments=True)
    files = [
        {"media_type": media_type, "name": "list", "data": f"Ann,{EMAIL},{CARD}".encode()},
        {"media_type": "image/png", "name": f"{EMAIL} .png", "data": b"\x89PNG"},
    ]
    await one.send("Here.", input={"attachments": files})
    await one.send("And now?")
    assert [(file.name, file.data) for file in one.model.requests[-1].messages[0].attachments] == [
        ("list", b"Ann,[REDACTED_EMAIL],[REDACTED_CARD]"),
        ("[REDACTED_EMAIL] .png", b"\x89PNG"),
    ]
    assert EMAIL not in str([one.model.requests, one.history])


async def test_a_text_that_only_the_provider_would_fetch_is_refused():
    file = {"media_type": "text/csv", "url": "https://shop.example/customers.csv"}
    with pytest.raises(ValueError, match="send the file itself"):
        await chat(["ok"], attachments=True).send("Here.", input={"attachments": [file]})
