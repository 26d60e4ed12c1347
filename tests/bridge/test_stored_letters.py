"""Dead letters of each stored format can be read."""

import json
from datetime import UTC, datetime

import pytest

from aw_bridge.jetstream.dead_letters import decode
from aw_bridge.jetstream.stored import StoredMessage
from aw_bridge.protocol.frames import Frame

SUMMARY = json.loads(
    '{"reason": "expired", "detail": "", "run_id": "", "wrote": false, "tenant": "acme", "env": "prod",'
    ' "session_id": "s", "subject": "agentic.request.v1", "head_bytes": 4}'
)


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize(
    "stored",
    [
        {"format": 1, "body_bytes": 4},
        {"format": 1, "body_bytes": 5, "session": "tag", "redacted": True},
        {"format": 2, "body_bytes": 4, "session": "tag", "redacted": False},
        {"format": 2, "body_bytes": 4, "session": "tag", "redacted": True},
    ],
)
def test_a_letter_of_any_format_says_whether_it_was_cut_or_redacted(stored, cut):
    body = b"bod" if cut else b"body"
    data = json.dumps(SUMMARY | stored).encode() + b"\nhead" + body
    dead = decode(StoredMessage(1, datetime.now(UTC), Frame(b"", b"", b"", data)))
    assert (dead.frame.head, dead.frame.body, dead.cut) == (b"head", body, cut)
    assert dead.letter.redacted == stored.get("redacted", False)
    assert dead.letter.session == stored.get("session", "")
