"""What an attachment is taken for, and which agents of a team are shown it."""

import pytest

from aw_runtime.core.media import DOCX
from tests.harness.documents import docx, paragraph, xlsx
from tests.runtime.kit import Chat, TeamChat, call, calls, member

JPEG, PDF = b"\xff\xd8\xff\xe0 a photo", b"%PDF-1.7 a bill"
LETTER, LOOSE = docx(paragraph("Write to ann@example.com")), "application/octet-stream"


def sent(*files):
    return {"attachments": [{"media_type": label, "name": name, "data": data} for label, name, data in files]}


def shown(model):
    return [
        (f.media_type, f.data) for message in model.requests[-1].messages for f in message.attachments or ()
    ]


@pytest.mark.parametrize(
    ("file", "given"),
    [
        (("image/png", "a.png", JPEG), ("image/jpeg", JPEG)),
        (("image/heic", "a.heic", JPEG), ("image/jpeg", JPEG)),
        (("", None, PDF), ("application/pdf", PDF)),
        (("text/plain", "a.txt", PDF), ("application/pdf", PDF)),
        (("application/vnd.ms-excel", "a.csv", b"BMW;1"), ("text/csv", b"BMW;1")),
        ((LOOSE, "a.md", b"![a](data:image/png;base64,AAAA)"), ("text/markdown", b"![a]()")),
        (("text/plain", None, "Größe".encode("utf-16")), ("text/plain", "Größe".encode())),
        (("application/pdf", "a.pdf", b"<!DOCTYPE html>Not found"), ("text/plain", b"Not found")),
        ((LOOSE, "a.log", b"It failed."), ("text/plain", b"It failed.")),
        (("text/html", None, b"<h1>Bill</h1><script>x</script>5"), ("text/plain", b"# Bill\n\n5")),
        (("application/zip", None, LETTER), ("text/plain", b"Write to ann@example.com")),
        ((LOOSE, "a.xlsx", xlsx(["Lamp"])), ("text/plain", b"# Prices\n\nLamp")),
    ],
)
async def test_a_file_is_taken_for_what_it_is(file, given):
    await (chat := Chat(["ok"], attachments=True)).send("Look.", input=sent(file))
    assert shown(chat.model) == [given]


@pytest.mark.parametrize(
    ("takes", "given", "message"),
    [
        (["image/*"], sent(("image/png", "a.png", PDF)), "doesn't take 'application/pdf'"),
        (True, sent(("image/jpeg", "a.jpg", b"\0\0\0\x18ftypheic")), "doesn't take 'image/heic'"),
        (True, sent((DOCX, "a.docx", docx(" " * 17 * 2**20))), "unpacks to over 16 MiB"),
        (True, sent((LOOSE, "a.xlsx", xlsx(*[["a" * 30_000]] * 70))), "text is over 2,000,000 characters"),
        (True, sent((DOCX, "a.docx", b"\xd0\xcf\x11\xe0")), "needs a password"),
        (True, sent((DOCX, "a.docx", docx("<w:p/>" * 200_000))), "over 200,000 tags"),
        (True, sent((DOCX, "a.docx", LETTER.replace(b"PK\1\2\x14\3\x14", b"PK\1\2\x14\3\xff"))), "damaged"),
        (True, sent((DOCX, "a.docx", docx(""))), "it has no text"),
        (True, {"attachments": [{"media_type": DOCX, "url": "https://a.example/a"}]}, "send the file itself"),
        (
            True,
            {"attachments": [{"mime_type": "image/png", "url": "artifact://1"}]},
            "only Greentic's runner",
        ),
        (True, {"attachments": [{"mime_type": "image/png", "data": ""}]}, "not a `mime_type`"),
    ],
)
async def test_a_file_that_cant_be_given_to_the_model_is_refused_with_its_cause(takes, given, message):
    with pytest.raises(ValueError, match=message):
        await Chat(["ok"], attachments=takes).send("Look.", input=given)


async def test_greentics_empty_string_is_no_attachments():
    assert (await Chat(["ok"], attachments=True).send("Hi.", input={"attachments": ""})).response == "ok"


BOTH = sent(("image/jpeg", "photo.jpg", JPEG), ("application/pdf", "bill.pdf", PDF))


@pytest.mark.parametrize(
    ("first", "second", "first_sees", "second_sees"),
    [
        (None, True, [], [JPEG, PDF]),
        (["image/*"], ["application/pdf"], [JPEG], [PDF]),
        (True, None, [JPEG, PDF], [JPEG, PDF]),
        (True, False, [JPEG, PDF], []),
    ],
)
async def test_each_agent_of_a_handoff_sees_the_files_that_it_takes(first, second, first_sees, second_sees):
    claims = member("claims", "Seen.", attachments=second)
    front = member("front", calls(call("transfer_to_claims")), handoffs=[claims], attachments=first)
    chat = TeamChat(front)
    for given in (BOTH, None):
        await chat.send("It broke.", input=given)
        assert [[data for _, data in shown(each.model)] for each in (front, claims)] == [
            first_sees,
            second_sees,
        ]
    assert ("bill.pdf is not shown to you" in front.model.shown()[0][1]) == (PDF not in first_sees)


async def test_a_sub_agent_sees_the_files_only_if_it_takes_them_and_as_it_redacts():
    reader, blind = member("reader", "Seen.", attachments=True, redact=["email"]), member("blind", "No.")
    asks = calls(call("ask_reader", task="Read it."), call("ask_blind", task="Guess."))
    await TeamChat(member("lead", asks, "Done.", tools=[reader, blind])).send(
        "Hi.", input=sent((DOCX, "a", LETTER))
    )
    assert shown(reader.model) == [("text/plain", b"Write to [REDACTED_EMAIL]")]
    assert (shown(blind.model), blind.model.shown()) == ([], [("user", "Guess.")])


async def test_a_sub_agent_sees_the_files_of_an_earlier_message_with_their_names_redacted():
    eye = member("eye", "Red.", attachments=["image/*"], redact=["email"])
    chat = TeamChat(
        member("lead", calls(call("ask_eye", task="Which colour?")), "Done.", tools=[eye], attachments=True)
    )
    await chat.send(
        "Look.", input=sent(("image/jpeg", "a.jpg", JPEG), ("text/plain", "ann@example.com", b"Hi"))
    )
    await chat.send("And its colour?")
    assert shown(eye.model) == [("image/jpeg", JPEG)]
    assert "[REDACTED_EMAIL] is not shown to you" in eye.model.shown()[0][1]
    assert "came earlier" in eye.model.shown()[0][1]
