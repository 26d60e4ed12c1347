"""What older formats meant, in the cases that the recorded files lack, and journals that mix formats."""

import json
import subprocess
import sys
from hashlib import blake2b
from pathlib import Path

import pytest

from aw_runtime.core import events as e
from aw_runtime.core.codec import decode_run, decode_state, encode_event
from aw_runtime.core.keys import idempotency_key
from aw_runtime.core.replay import first_divergence
from aw_runtime.core.result import result_of
from aw_runtime.core.stops import cancelled
from aw_runtime.engine.turn import Turn
from aw_serve.queries.steps import shown_event
from tests.formats.record import journals_in
from tests.harness.previous import previous_release

CALL = {"id": "c", "name": "pay", "args": {"to": {"name": "Bob", "bank": "A"}}}
SHOWN = {"call_id": "c", "name": "pay", "args": CALL["args"]}
SCHEMA = {"type": "object", "properties": {"to": {"type": "object"}, "amount": {"default": 5}}}
ASKED = {"type": "parked", "id": "r-p1", "reason": "approval_required", "details": {"calls": [SHOWN]}}


def journal(*records, format=5, **spec):
    started = {"type": "started", "format": format, "run_id": "r", "tenant": "t", "env": "e", "spec": spec}
    started |= {"session_id": "s", "text": "go", "first": True}
    lines = (
        json.dumps({"at": 0} | r, separators=(",", ":")) for r in (started, {"type": "admitted"}, *records)
    )
    return "".join(f"{line}\n" for line in lines).encode()


def answered(**checked):
    return {"type": "answered", "text": "", "usage": {}, "calls": [{"call": CALL, **checked}]}


def replayed(stored):
    events, state = decode_run(stored)
    assert first_divergence(events) is None
    return state


def carried_on(stored, step):
    """The journal after `step` has had its run's turn."""
    turn = Turn(decode_state(stored), appended := [])
    step(turn)
    stored += b"".join(map(encode_event, appended))
    assert replayed(stored).transcript == turn.state.transcript
    return stored


@pytest.mark.parametrize(
    ("reason", "code"),
    [
        ("error", "refused"),
        ("error", "context_too_long"),
        ("error", "guardrail_denied"),
        ("timeout", "park_expired"),
    ],
)
def test_a_stops_code_becomes_its_reason_and_is_shown_as_it_was_stored(reason, code):
    stop = {
        "type": "stopped",
        "reason": reason,
        "message": "No.",
        "transient": False,
        "code": code,
        "reply": "No.",
    }
    stored = journal(stop, end := {"type": "ended", "reason": reason, "reply": ""})
    assert result_of(replayed(stored)).stop_reason == code
    assert [*map(shown_event, decode_run(stored)[0][-2:])] == [{"at": 0} | stop, {"at": 0} | end]


def test_an_intent_with_no_key_has_the_key_that_its_release_made():
    state = replayed(journal(answered(effect="idempotent"), {"type": "intended", "call_id": "c"}, format=1))
    digest = blake2b(json.dumps(CALL, separators=(",", ":")).encode(), digest_size=8).hexdigest()
    assert idempotency_key(state, state.pending("c").checked.call) == f"r-{digest}"


@pytest.mark.parametrize("parked", [False, True])
def test_an_idempotent_call_that_was_stored_as_a_write_is_in_doubt_only_if_it_parked(parked):
    intent = {"type": "intended", "call_id": "c", "key": "k", "idempotent": True}
    park = ASKED | {"reason": "needs_reconciliation", "details": {"call": SHOWN}}
    assert bool(replayed(journal(answered(effect="write"), intent, *[park] * parked)).in_doubt) == parked


def test_an_approval_fixes_its_schemas_defaults_and_still_shows_what_it_showed():
    pending = replayed(journal(answered(needs_approval=True, schema=SCHEMA), ASKED)).pending("c")
    assert (pending.args, pending.shown) == (CALL["args"] | {"amount": 5}, SHOWN)


@pytest.mark.parametrize(
    ("kind", "to"), [("edited", {"name": "Ann"}), ("merged", {"name": "Ann", "bank": "A"})]
)
def test_an_edit_replaces_or_merges_objects_as_its_release_did(kind, to):
    edit = {"type": kind, "park_id": "r-p1", "approve": {"c": True}, "edit": {"c": {"to": {"name": "Ann"}}}}
    edit |= {"args": {"c": {"to": to, "amount": 5}}} if kind == "merged" else {}
    pending = replayed(journal(answered(needs_approval=True, schema=SCHEMA), ASKED, edit)).pending("c")
    assert (pending.checked.call.args, pending.args) == ({"to": to}, {"to": to, "amount": 5})


def test_a_result_that_ended_the_turn_is_the_reply_whatever_the_output_schema():
    result = {"type": "tool_ended", "call_id": "c", "result": "Paid."}
    end = {"type": "ended", "reason": "end_turn", "reply": "Paid."}
    state = replayed(journal(answered(ends_turn=True), result, end, output_schema={"type": "object"}))
    assert (result_of(state).response, result_of(state).data) == ("Paid.", None)


@pytest.mark.parametrize(("format", "elapsed"), [(5, 61), (6, 1)])
def test_time_with_no_replica_counts_towards_a_budget_only_before_format_6(format, elapsed):
    later = {"at": 60, "type": "recovered", "cause": "crash"}, answered() | {"at": 61}
    assert replayed(journal(*later, format=format, budgets={"max_wall_time_seconds": 90})).elapsed == elapsed


@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("v*.json")), ids=lambda path: path.stem)
async def test_an_open_run_of_any_format_takes_new_events(file):
    journals = journals_in(json.loads(file.read_text())).values()
    for stored in (stored for stored in journals if decode_state(stored).phase != "ended"):
        was_older = decode_state(stored).start.format < e.FORMAT
        stored = carried_on(stored, lambda turn: turn.record(e.Recovered(cause="crash")))
        stored = carried_on(stored, lambda turn: turn.stop(cancelled()))
        assert (stored.count(b'"type":"upgraded"'), decode_state(stored).at_rest) == (was_older, True)


@pytest.mark.parametrize("release", ["ceb1dea", "b16821a"], ids=["format 5", "format 6"])
async def test_an_earlier_release_takes_its_own_run_for_a_later_record_once_this_one_adds_to_it(
    tmp_path, release
):
    stored = journal(answered(effect="write"))
    mixed = carried_on(stored, lambda turn: turn.record(e.Intended(call_id="c", key="k")))
    read = "import sys, aw_runtime.core.codec as codec; codec.decode_state(sys.argv[1].encode())"
    env = previous_release(tmp_path, release)
    before, after = (
        subprocess.run([sys.executable, "-c", read, each], env=env, cwd="/", capture_output=True, text=True)
        for each in (stored, mixed)
    )
    assert (before.stderr, "codec.LaterRecord" in after.stderr) == ("", True)
