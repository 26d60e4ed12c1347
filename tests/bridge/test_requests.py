import json

import pytest

from aw_bridge.protocol.frames import Frame, FrameParser, head_of
from aw_bridge.protocol.requests import read_request
from aw_bridge.protocol.responses import fit, success


def read(body=None, **headers):
    head = head_of((name.replace("_", "-").encode(), value) for name, value in headers.items())
    return read_request(
        Frame(
            b"",
            b"",
            head,
            body if isinstance(body, bytes) else json.dumps({"target": "a", **(body or {})}).encode(),
        )
    )


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({"user_text": "a", "text": "b"}, "a"),
        ({"user_text": "", "text": "b"}, ""),
        ({"user_text": 5, "text": "b"}, "b"),
        ("c", "c"),
        (["d"], ""),
        (None, ""),
    ],
)
def test_the_users_text_comes_from_user_text_then_text_then_a_string_input(given, text):
    assert read({"input": given}).text == text


def test_headers_match_in_any_case_and_blank_is_absent():
    request = read(
        GREENTIC_correlation_id="é: \x1b".encode(), greentic_tenant=b"  ", Greentic_Idempotency_Key=b""
    )
    assert (request.fault, request.tenant, request.key, request.session_id) == (
        "",
        "default",
        "é: \x1b",
        "é: \x1b",
    )
    assert dict(request.echo)[b"Greentic-Correlation-Id"] == "é: \x1b".encode()


def test_nulls_unknown_fields_and_a_byte_order_mark_are_accepted():
    request = read(
        b'\xef\xbb\xbf{"target": "a", "operation": null, "mode": null, "deadline_ms": null, "x": 1}\r\n'
    )
    assert (request.fault, request.target, request.awaited, request.deadline_ms) == ("", "a", True, None)


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        (read(b"{}"), "target"),
        (read({"target": 5}), "target"),
        (read({"mode": "later"}), "mode"),
        (read({"deadline_ms": "30"}), "deadline_ms"),
        (read({"deadline_ms": -1}), "deadline_ms"),
        (read({"operation": "aw.nope"}), "operation"),
        (read({"input": {"session_id": "é" * 2049}}), "session_id"),
        (read(b"[]"), "JSON object"),
        (read('{"target": "a"}'.encode("utf-16")), "UTF-8"),
        (read(b'{"target": "\\ud800"}'), "not JSON"),
        (read(b'{"target": "a", "input": ' + b"[" * 9999), "not JSON"),
        (read(greentic_tenant=b"a b"), "Greentic-Tenant"),
        (read(greentic_env=b"e" * 129), "Greentic-Env"),
        (read(greentic_dispatch_id=b"d" * 4097), "Greentic-Dispatch-Id"),
        (read(greentic_idempotency_key=b"\xff"), "Greentic-Idempotency-Key"),
        (read(greentic_correlation_id=b"a\nAw-Replayed: true"), "Greentic-Correlation-Id"),
        *(
            (read(aw_reply_to=subject), "Aw-Reply-To")
            for subject in (
                b"a.b",
                b"_INBOX",
                b"_INBOX.",
                b"_INBOX.a..b",
                b"_INBOX.*",
                b"_INBOX.a b",
                b"_INBOX." + b"a" * 1018,
            )
        ),
    ],
)
def test_a_fault_names_its_field(request_, named):
    assert named in request_.fault
    assert not request_.reply_to
    assert b"\n" not in b"".join(value for _, value in request_.echo)


def test_a_response_sheds_its_trail_before_its_reply():
    body = success({"reply": "r" * 200, "run_id": "run-1", "trail": ["t" * 1000]})
    assert fit(body, len(body)) == body
    assert json.loads(fit(body, 400))["output"] == {
        "reply": "r" * 200,
        "run_id": "run-1",
        "trail": [],
        "trail_truncated": True,
    }
    error = json.loads(fit(body, 200))["error"]
    assert (error["code"], "run-1" in error["message"]) == ("response_too_large", True)


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
async def test_frames_are_the_same_however_the_bytes_arrive(size):
    data = b"MSG a 1 6\r\nPING\r\n\r\nPING\r\nHMSG b\x0c 2 \xff 8 9\r\nNATS/1.0x\r\nMSG c 3 r 0\r\n\r\n"
    seen = []

    async def control(line):
        seen.append(line)

    parser = FrameParser(lambda sid, frame: seen.append(frame), control)
    for start in range(0, len(data), size):
        await parser.parse(data[start : start + size])
    assert seen == [
        Frame(b"a", b"", b"", b"PING\r\n"),
        b"PING\r\n",
        Frame(b"b\x0c", b"\xff", b"NATS/1.0", b"x"),
        Frame(b"c", b"r", b"", b""),
    ]
