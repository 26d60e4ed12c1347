import pytest

from aw_mock import FakeProvider, ScriptedModel

PNG, PDF = b"\x89PNG" + bytes(range(256)), b"%PDF-1.7" + bytes(range(256))
FILES = [
    {"media_type": "image/png", "data": PNG},
    {"media_type": "application/pdf", "name": "bill.pdf", "data": PDF},
    {"media_type": "text/plain; charset=utf-8", "name": "note.txt", "data": "\ufeffcafé\r\n".encode()},
    {"media_type": "image/jpeg", "url": "https://files.invalid/a.jpg"},
    {"media_type": "application/pdf", "url": "https://files.invalid/b.pdf"},
    {"media_type": "text/csv", "url": "https://files.invalid/c.csv"},
]


class Seeing(ScriptedModel):
    async def complete(self, request, on_text):
        self.files = [file.data or file.url for m in request.messages for file in m.attachments or ()]
        self.text = " ".join(message.content for message in request.messages)
        return await super().complete(request, on_text)


async def test_each_kind_of_attachment_reaches_the_model_on_later_turns_too(connect, provider):
    with FakeProvider(model := Seeing(["ok"])) as fake:
        session = connect(
            fake, attachments=True, opening_message="Hello!", limits={"max_context_tokens": 20_000}
        )
        for given in ({"attachments": FILES}, None):
            result = await session.send("", input=given)
            assert result.response == "ok", result.detail
            addresses = [file["url"] for file in FILES[3 : 4 if provider == "chat" else 5]]
            assert model.files == [PNG, PDF, *addresses]
            assert ("\ncafé\r\n" in model.text, "b.pdf" in str(fake.requests), "c.csv" in model.text) == (
                True,
            ) * 3


async def test_an_attachment_that_the_provider_stops_taking_doesnt_end_the_session(connect):
    with FakeProvider(model := Seeing(["ok"])) as fake:
        session = connect(fake, attachments=True)
        await session.send("look", input={"attachments": FILES[3:4]})
        fake.fail(400, message="Error while downloading the file.")
        assert (await session.send("and now?")).success
    assert (model.files, "no longer available" in model.text) == ([], True)


@pytest.mark.parametrize("provider", ["chat"])
async def test_only_the_newest_attachments_are_sent_when_there_are_too_many(connect):
    with FakeProvider(model := Seeing(["ok"])) as fake:
        session = connect(fake, attachments=True)
        for turn in range(3):
            await session.send(
                "more", input={"attachments": [{"media_type": "image/png", "data": b"%d" % turn}] * 9}
            )
    assert (model.files, model.text.count("no longer available")) == ([b"1"] * 9 + [b"2"] * 9, 9)


@pytest.mark.parametrize("provider", ["chat"])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("a.pdf", "it must be a list"),
        ([FILES[0]] * 11, "at most 10"),
        (["a.png"], r"\[0\]: it must be an object with a `media_type`"),
        ([FILES[0], FILES[1]], r"\[1\]: this agent doesn't take 'application/pdf', only image/png"),
        ([{"media_type": "image/png"}], "one of `data`, `url` and `object`"),
        ([FILES[0] | FILES[3]], "one of `data`, `url` and `object`"),
        ([FILES[0] | {"data": "data:image/png;base64,AAAA"}], "must be base64"),
        ([FILES[0] | {"data": ""}], "it is empty"),
        ([FILES[0] | {"data": bytes(20 * 2**20 + 1)}], "over 20 MiB"),
        ([FILES[0] | {"name": 7}], "`name` must be a string"),
        ([FILES[3] | {"url": "http://files.invalid/a"}], "must start with https://"),
        ([FILES[2] | {"data": "café".encode("cp1252")}], "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_invalid_attachments_are_refused(connect, files, message):
    with FakeProvider(["ok"]) as fake, pytest.raises(ValueError, match=message):
        await connect(fake, attachments=["image/*", "text/plain"]).send("go", input={"attachments": files})
