"""Checks the record, the results stream and the notifications after a storm. Each gives the sessions that fail it."""

from collections import Counter

from aw_ledger.packing import expand, with_parts
from aw_runtime.core.codec import decode_state
from tests.chaos.seen import is_with_human, output_of
from tests.chaos.tools import SECRET


def check_record(rows_of, records):
    """`rows_of` answers a query in SQL."""
    parts = {digest: bytes(data) for digest, data in rows_of("SELECT digest, data FROM shared")}
    journals = {
        id_: with_parts(expand(bytes(data)), parts) for id_, data in rows_of("SELECT id, journal FROM runs")
    }
    turns = rows_of("SELECT id, data FROM turns")
    texts, counts = (
        [*journals.values(), *(expand(bytes(data)) for _, data in turns)],
        Counter(id_ for id_, _ in turns),
    )
    unrecorded = [session for session, record in records.items() if _unrecorded(record, journals, counts)]
    return {
        "ended runs that are not in the record once": unrecorded,
        "forgotten text in the record": with_forgotten_text(texts, records),
    }


def with_forgotten_text(texts, records):
    stored = {*SECRET.findall(b" ".join(texts).decode())}
    return [session for session, record in records.items() if _forgotten(record) & stored]


def _unrecorded(record, journals, turns):
    """A failover may drop a run with no effects, and under `proceed` a turn may store nothing."""
    if record.sent("aw.forget"):
        return False
    for request in record.requests:
        may_be_dropped = record.met_a_failover(request) and not any(map(is_with_human, request.answers))
        if request.only_reads or may_be_dropped or record.met_no_ledger(request):
            continue
        if record.met_an_earlier_release(request):  # The manual says to add the database after the upgrade.
            continue
        for run_id in {output_of(body).get("run_id") for body in request.answers if body["ok"]} - {None}:
            if (
                run_id not in journals
                or decode_state(journals[run_id]).phase != "ended"
                or turns[run_id] != 1
            ):
                return True
    return False


def _forgotten(record):
    """A copy that was sent after the forget, and ran afresh, brings its text again."""
    forgets = [each for each in record.sent("aw.forget") if each.answers and each.answers[0]["ok"]]
    if not forgets:
        return set()
    before = [
        each.secrets for each in record.requests if forgets[0].erases(each) and not record.met_no_ledger(each)
    ]
    after = [each.secrets for each in record.requests if each.sent_at > forgets[0].sent_at and _ran(each)]
    return set().union(*before) - set().union(*after)


def _ran(request):
    return not request.answers or any(output_of(body) for body in request.answers)


def with_lost_notifications(taken, records):
    """Each park and each end that is in the results stream must have been told of, unless it was forgotten."""
    told = {(each["type"], each.get("park_id") or each["run_id"]) for each in taken}

    def is_lost(record):
        undisturbed = (
            r
            for r in record.requests
            if not (record.met_a_failover(r) or record.met_no_ledger(r) or record.met_an_earlier_release(r))
        )
        outputs = [
            output_of(body)
            for request in undisturbed
            for body in request.outcomes
            if body["ok"] or "parked" in output_of(body)
        ]
        wanted = {
            ("parked", o["parked"]["id"]) if "parked" in o else ("ended", o["run_id"])
            for o in outputs
            if "trail" in o and o["terminated_by"] not in ("with_human", "handed_back")
        }
        return not record.sent("aw.forget") and wanted - told

    return [session for session, record in records.items() if is_lost(record)]
