"""What redaction finds and leaves, whole or in pieces, and how its time grows."""

import time

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aw_runtime.guards.redactor import KINDS, Redactor
from aw_runtime.guards.stock import STOCK, checks_of

ALL = Redactor(KINDS)
PEM = "-----BEGIN RSA PRIVATE KEY-----\nMIIBOgIBAAJBAKj34Gkx\nFhD90vcNLYLI==\n-----END RSA PRIVATE KEY-----"
FOUND = {
    "CARD": [
        *("4111111111111111", "4111 1111 1111 1111", "4111-1111-1111-1111", "4111.1111.1111.1111"),
        *(
            "4111\u00a01111\u00a01111\u00a01111",
            "4111 - 1111 - 1111 - 1111",
            "41111111 11111111",
            "4111\t1111\t1111\t1111",
            "4222222222222",
        ),
        *(
            "5555 5555 5555 4444",
            "2223003122003222",
            "3782 822463 10005",
            "3056 930902 5904",
            "6011111111111117",
        ),
        *("3566002020360505", "6205 5000 0000 0000 004", "\uff14" + "\uff11" * 15),
    ],
    "EMAIL": [
        *("ann@example.com", "Ann.O'Neil+shop@mail.example.co.uk", "josé@correo.es", "иван@почта.рф"),
        *("ann%40example.com", "4111111111111111@example.com", "_a-b@x-y.io"),
    ],
    "IBAN": ["NL13 TEST 0123 4567 89", "de89370400440532013000", "FR14 2004 1010 0505 0001 3M02 606"],
    "PHONE": [
        *("+14155552671", "+1 (415) 555-2671", "+1-555-123-4567", "+44 20 7946 0958", "+44 (0)20 7946 0958"),
        *(
            "(415) 555-2671",
            "415-555-2671",
            "415.555.2671",
            "1-800-555-1234",
            "020 7946 0958",
            "07911 123456",
        ),
        *("01 23 45 67 89", "030/12345678", "+86 138 0013 8000", "+7 (495) 123-45-67", "(+34) 612 345 678"),
        *("0044 7911 123456", "0049 170 1234567"),
    ],
    "SECRET": [
        *("sk-" + "proj-Ab3_" * 5, "sk_live_" + "a1" * 12, "ghp_" + "a1" * 18, "xoxb-1234-5678-abcd", PEM),
        *("AKIA" + "A1" * 8, "AIza" + "a1-" * 12, "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln-_"),
    ],
}
PAIRS = [(kind, text) for kind, texts in FOUND.items() for text in texts]
LEFT = [
    *("A-1001", "#100234567", "order 1234567890123456", "4111111111111112", "ORD-2026-000123", "4155552671"),
    *(
        "112-1234567-1234567",
        "404-1234567-1234567",
        "1Z999AA10123456784",
        "ISBN 978-3-16-148410-0",
        "SKU 0012345",
    ),
    *("2026-12-25", "25.12.2026", "01/02/2026 10:30", "2026-12-25 15:14:38", "2026-12-25T15:14:38+01:00"),
    *(
        "01-02-2026 1030",
        "1766675678123",
        "1766675678123456",
        "call me on 2026-12-25",
        "09:00-17:30",
        "02134-1234",
    ),
    *(
        "$1,234,567.89",
        "1 234 567,89 €",
        "+12.50",
        "+1,200",
        "0.4111111111111111",
        "192.168.100.200",
        "v10.20.3000",
    ),
    *(
        "41111111-1111-1111-8111-411111111111",
        "ab4111111111111111cdef0123456789",
        "INV-415-555-2671",
        "hotel 12345678",
    ),
    *(
        "left-pad@1.3.0",
        "@support",
        "3 @ 4.50",
        "task-0123456789abcdefghij",
        "sk-learn",
        "risk-assessment-report",
    ),
    *("-----BEGIN CERTIFICATE-----", "22-01-2025 - 30-01-2025", "41 42 43 44 45 46 47 48", "logo@2x.png"),
    *(
        "iPhone 15 - 1299.00 EUR",
        "the phone 15 - 1299.00",
        "smartphone 1.299.000 COP",
        "Headphones: 12345678",
    ),
    *("01.02.24 10.30", "05 11 2024 10 30", "0012 3456 7890"),
]


@pytest.mark.parametrize(
    "around", ["{}", "It is {}.", "({})", '"{}", ok', "我的是{}谢谢", "a\n{}\nb", "x={}&y=1", "1,{},2"]
)
def test_each_kind_of_sensitive_text_is_redacted(around):
    assert [(text, ALL.mask(around.format(text))) for _, text in PAIRS] == [
        (text, around.format(f"[REDACTED_{kind}]")) for kind, text in PAIRS
    ]


def test_order_numbers_dates_prices_and_ids_are_left_alone():
    texts = [around.format(text) for text in LEFT for around in ("{}", "See {}, please.")]
    assert [*map(ALL.mask, texts)] == texts


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("4111 1111 1111 1111 12/28 123", "[REDACTED_CARD] 12/28 123"),
        ("order 1001 4111 1111 1111 1111", "order 1001 [REDACTED_CARD]"),
        ("4111111111111111 5555555555554444", "[REDACTED_CARD] [REDACTED_CARD]"),
        ("4111 1111 11111111 12/26", "[REDACTED_CARD] 12/26"),
        ("Ann—415-555-0123x12", "Ann—[REDACTED_PHONE]x12"),
        ("Telephone: 01.02.24.10.30", "Telephone: [REDACTED_PHONE]"),
        ("key%3Dsk-abcdefgh1234", "key%3D[REDACTED_SECRET]"),
        ("card4111111111111111", "card[REDACTED_CARD]"),
        ("+44 20 7946 0958 +44 20 7946 0959", "[REDACTED_PHONE] [REDACTED_PHONE]"),
        ("+1 415 555 2671 10 times", "[REDACTED_PHONE] 10 times"),
        ("My phone number is 4155552671.", "My phone number is [REDACTED_PHONE]."),
        ("call me at 555 2671", "call me at [REDACTED_PHONE]"),
        ("a@b.com,c@d.com", "[REDACTED_EMAIL],[REDACTED_EMAIL]"),
        ("'a@b.com'", "'[REDACTED_EMAIL]'"),
        (r"key:\nsk-abcdefgh1234", r"key:\n[REDACTED_SECRET]"),
        (f"mine: {PEM[:50]}", "mine: [REDACTED_SECRET]"),
    ],
)
def test_a_match_is_found_among_other_text(text, left):
    assert ALL.mask(text) == left


async def test_redacted_json_keeps_its_shape():
    given = {"card": 4111111111111111, "a@b.com": [1.5, None, True], "c@d.com": 2, "homePhone": "4155552671"}
    given |= {"order": 4155552671, "phones": [4155552671], "phone_model": "12345678"}
    given |= {
        "telefon": {"home": "2025550133", "price": 1299000},
        "headphones": 1234567,
        "from a sheet": 4111111111111111.0,
    }
    assert await ALL.redact(given) == {
        "card": "[REDACTED_CARD]",
        "[REDACTED_EMAIL]": [1.5, None, True],
        "[REDACTED_EMAIL] 2": 2,
        "homePhone": "[REDACTED_PHONE]",
        "order": 4155552671,
        "phones": ["[REDACTED_PHONE]"],
        "phone_model": "12345678",
        "telefon": {"home": "[REDACTED_PHONE]", "price": 1299000},
        "headphones": 1234567,
        "from a sheet": "[REDACTED_CARD]",
    }
    assert await Redactor(["email"]).redact("4111111111111111 " * 1000) == "4111111111111111 " * 1000


BITS = [
    *" \n\t.-+()/@'#:0145a好",
    " ",
    "phone ",
    "call me ",
    "1111",
    "NL13 ",
    "AT",
    "sk-",
    "eyJ",
    "-----BEGIN ",
    "%40",
    ".com",
]
TEXTS = st.lists(st.sampled_from([*(text for _, text in PAIRS), *LEFT]) | st.sampled_from(BITS), max_size=12)


@settings(max_examples=500, deadline=None)
@given(TEXTS.map("".join), st.integers(1, 9))
def test_a_redacted_stream_is_a_prefix_of_the_redacted_whole(text, size):
    feed = ALL.stream()
    sent = "".join(feed(text[at : at + size]) for at in range(0, len(text), size))
    assert ALL.mask(text).startswith(sent)


@pytest.mark.parametrize(
    "text", ["Your card 4111 1111 1111 1111 was charged 12.50 today ", "你的卡号已经收到了"]
)
def test_a_redacted_stream_holds_back_little_text(text):
    feed = ALL.stream()
    assert "".join(map(feed, text)) == ALL.mask(text)


def everything(text):
    feed = ALL.stream()
    for at in range(0, len(text), 7):
        feed(text[at : at + 7])
    ALL.mask(text)
    for check in CHECKS:
        check(text)


CHECKS = [check for cap_id in STOCK for check in checks_of(cap_id, None)]


def cpu_seconds(text):
    began = time.thread_time()
    everything(text)
    return time.thread_time() - began


@settings(max_examples=8, deadline=None)
@given(
    st.sampled_from(["", "a@", "+", "eyJ"]),
    st.lists(st.sampled_from(BITS), min_size=1, max_size=4).map("".join),
)
@example("", "a")
@example("", "1")
@example("", "1 ")
@example("", "NL13 ")
@example("a@", "a.")
@example("", "a.a@")
@example("", "-eyJ")
@example("", "-----BEGIN PRIVATE KEY-----")
def test_redaction_takes_linear_time(start, unit):
    """Thirty times the text would take 900 times as long if it were quadratic."""
    short = unit * (2000 // len(unit))
    base = max(cpu_seconds(start + short), 0.001)
    assert any(cpu_seconds(start + short * 30) < base * 120 for _ in range(3))
