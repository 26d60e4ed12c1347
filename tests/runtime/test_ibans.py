"""The kind `iban`, and how the other kinds keep out of an IBAN."""

import pytest

from aw_runtime.guards.redactor import Redactor

OTHERS = ["card", "email", "phone", "secret"]
IBANS = [
    *("NL13 TEST 0123 4567 89", "NL13TEST0123456789", "nl13 test 0123 4567 89", "NL 13 TEST 0123456789"),
    *("NL91-ABNA-0417-1643-00", "NL91.ABNA.0417.1643.00", "NL91\u00a0ABNA\u00a00417\u00a01643\u00a000"),
    *(
        "DE89 3704 0044 0532 0130 00",
        "GB82 WEST 1234 5698 7654 32",
        "BE68 5390 0754 7034",
        "NO93 8601 1117 947",
    ),
    *(
        "FR14 2004 1010 0505 0001 3M02 606",
        "MT84 MALT 0110 0001 2345 MTLC AST0 01S",
        "CH93 0076 2011 6238 5295 7",
    ),
    "AT70 4111 1111 1111 1111",  # Its account is also a card's number.
]
AROUND = [
    "{}",
    "Pay {} now ",
    "({}). ",
    "IBAN{} 12 times ",
    "我的是{}谢谢",
    "a\n{}\nb",
    "phone: {} ",
    r"a\n{}",
]


def streamed(redactor, text, size):
    feed = redactor.stream()
    return "".join(feed(text[at : at + size]) for at in range(0, len(text), size)) + feed("\n")


@pytest.mark.parametrize("kinds", [["iban"], ["iban", *OTHERS], OTHERS], ids=str)
@pytest.mark.parametrize("iban", IBANS)
def test_an_iban_is_masked_whole_or_left_whole(kinds, iban):
    redactor = Redactor(kinds)
    for around in AROUND:
        text, expected = around.format(iban), around.format("[REDACTED_IBAN]" if "iban" in kinds else iban)
        assert redactor.mask(text) == expected
        assert {streamed(redactor, text, size) for size in (1, 2, 3, 7, 100)} == {expected + "\n"}


@pytest.mark.parametrize(
    "text",
    [
        "NL14 TEST 0123 4567 89",
        "NL13TEST01234567890",
        "XNL13TEST0123456789",
        "ZZ13TEST0123456789",
        "DE89 3704",
        "AT 12",
    ],
)
def test_a_wrong_check_digit_length_or_country_is_no_iban(text):
    assert Redactor(["iban"]).mask(text) == text


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("BE68 5390 0754 7034 4111 1111 1111 1111", "BE68 5390 0754 7034 [REDACTED_CARD]"),
        ("NL13 TEST 0123 4567 89 020 7946 0958", "NL13 TEST 0123 4567 89 [REDACTED_PHONE]"),
        ("NL13TEST0123456789@example.com", "[REDACTED_EMAIL]"),
        ("sk-NL13TEST0123456789", "[REDACTED_SECRET]"),
        ("at 70 4111 1111 1111 1111", "at 70 [REDACTED_CARD]"),
    ],
)
def test_what_is_beside_or_around_an_iban_is_still_found(text, left):
    assert Redactor(OTHERS).mask(text) == left


def test_a_stream_holds_back_only_what_may_yet_be_an_iban():
    text = "IT is NO problem, and flight BE12 leaves at noon from the gate "
    assert "".join(map(Redactor(["iban"]).stream(), text)) == text
