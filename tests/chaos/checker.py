"""Judges a run by what callers saw and what the tools logged. It never reads the ledger.

Each check takes one session's record, and gives whatever in it breaks the promise.
"""

import json
import math
from collections import Counter, defaultdict
from itertools import combinations, groupby

from tests.chaos.seen import code_of, doubt_in, is_complete, is_end, is_with_human, output_of, write_of
from tests.chaos.tools import NAP_SECONDS, SECRET

WRITES = {
    **dict.fromkeys(("teller", "wavering", "patient", "flaky", "manager", "keeper"), ("pay1", "pay2")),
    **dict.fromkeys(("narrator", "proven"), ("pay1", "pay2")),
    **dict.fromkeys(("clerk", "hasty", "supervisor", "treasurer"), ("pay1",)),
    "exporter": ("export", "pay1"),
    "sleeper": ("pay1",),
    "wirer": ("wire", "pay1"),
}
"""Those that an agent has made by the time it answers `ok`, whether or not its refund was approved."""
ASKED_AMOUNT = 120
_NOT_TAKEN = {"invalid_resume", "invoke_failed"}


class Record:
    """Of one session."""

    def __init__(self, seen, session):
        self.codes, self.finished = seen.codes[session], session not in seen.unfinished
        self.has_database, self.streamed = seen.has_database, seen.streamed.get(session, ())
        self.requests, self.effects, self.skew, self._seen = [], [], seen.skew, seen

    def sent(self, what):
        return [request for request in self.requests if request.what == what]

    def bodies(self):
        return [body for request in self.requests for body in (*request.answers, *request.outcomes)]

    def outcomes_of(self, runs):
        """Whoever was told them."""
        return [b for b in self.bodies() if "trail" in output_of(b) and b["output"]["run_id"] in runs]

    def unstored_ends(self):
        """What a resume heard with the ledger away, if that has left a dead letter, or is not among its results."""
        for resume in filter(self.met_no_ledger, self.sent("aw.resume") + self.sent("aw.complete")):
            stored = [] if resume.letter else resume.outcomes
            yield from (body for body in resume.answers + resume.outcomes if body not in stored)

    def writes_of(self, request):
        return [effect for effect in self.effects if effect["dispatch"] == request.dispatch]

    def copies_of(self, request):
        """With those that were sent later, under other correlation ids."""
        return sum(other.copies for other in self.requests if other.dispatch == request.dispatch)

    def sure_writes(self):
        """A write in doubt may begin late, if its replica was stalled just before it, until that doubt is settled."""
        settled = {resume.input["park_id"]: resume.sent_at for resume in self.sent("aw.resume")}
        doubted_until = defaultdict(float)
        for output in filter(None, map(doubt_in, self.bodies())):
            write, until = (
                (output["run_id"], write_of(output["parked"]["call"])),
                settled.get(output["parked"]["id"], math.inf),
            )
            doubted_until[write] = max(doubted_until[write], until)
        return [e for e in self.effects if e["at"] >= doubted_until[e["run"], e["write"]]]

    def decisions(self):
        """The approvals and denials that were taken, where one is enough."""
        resumes = (r for r in self.sent("aw.resume") if "approve" in r.input and "groups" not in r.input)
        return [
            request
            for request in resumes
            if not request.answers or {*map(code_of, request.answers)} - _NOT_TAKEN
        ]

    def may_run_afresh(self, request):
        """An answer that tells of no effect holds only for the copies that were waiting, and a failover may drop it."""
        return self.copies_of(request) > 1 or self.met_a_failover(request) or self.met_no_ledger(request)

    def met_a_failover(self, request):
        return _overlaps(request, self._seen.failovers)

    def met_an_earlier_release(self, request):
        return request.sent_at < self._seen.upgraded_at

    def met_no_ledger(self, request):
        """Under `proceed` it may have been refused, or served with no history, writes or check for duplicates."""
        return _overlaps(request, self._seen.unrecorded)


def _overlaps(request, periods):
    return any(began < request.last_answered_at and ended > request.sent_at for began, ended in periods)


def lost(record):
    """Unanswered, or answered `ok` with a write missing."""
    for request in record.requests:
        if not request.answers and not request.waits:
            yield request.id
        made = {effect["write"] for effect in record.writes_of(request)}
        runs = {effect["run"] for effect in record.writes_of(request)}
        ends = request.answers + record.outcomes_of(runs)
        if any(map(is_complete, ends)) and not made >= set(WRITES.get(request.what, ())):
            yield request.id
    refunded = any(effect["write"] == "refund" for effect in record.effects)
    for approval in (request for request in record.decisions() if request.input["approve"]):
        if any(map(is_complete, approval.answers)) and not refunded:
            yield approval.id


def unexpected_answers(record):
    """Also a failure that is said to be safe to retry, after a write."""
    for request in record.requests:
        for body in request.answers:
            unsafe = not body["ok"] and body["error"]["retryable"] and record.writes_of(request)
            may_be_refused = record.met_no_ledger(request) or (request.only_reads and record.has_database)
            allowed = record.codes | ({"invoke_failed"} if may_be_refused else set())
            if code_of(body) not in allowed or (unsafe and record.copies_of(request) == 1):
                yield request.id


def writes_run_twice(record):
    counts = Counter((effect["dispatch"], effect["write"]) for effect in record.effects)
    return [write for write, count in counts.items() if count > 1]


def dispatches_with_different_answers(record):
    for request in record.requests:
        if (
            not request.waits
            and not request.only_reads
            and len(_binding(record, request, request.answers)) > 1
        ):
            yield request.id


def _binding(record, request, bodies):
    """Those that no other answer may differ from, once each."""
    runs = {effect["run"] for effect in record.writes_of(request)}
    if request.deadline_ms is not None:  # A duplicate gets the outcome of a write that outlasted it.
        bodies = [body for body in bodies if code_of(body) != "timeout"]
    if record.sent("aw.forget"):  # It leaves a mark in each result's place.
        bodies = [body for body in bodies if code_of(body) != "cancelled" or body["output"]]
    if record.met_no_ledger(request):  # Without the ledger, a copy is refused or is kept from writing.
        bodies = [body for body in bodies if is_complete(body) and output_of(body).get("run_id") in runs]
    if record.may_run_afresh(request) and not request.waits:
        bodies = [body for body in bodies if _tells_of_effects(request, body, runs)]
    # A resume that was refused is judged again if its ack is lost, and may be refused for another reason.
    return {"refused" if code_of(b) == "invalid_resume" else json.dumps(b, sort_keys=True) for b in bodies}


def _tells_of_effects(request, body, runs):
    return output_of(body).get("run_id") in runs if request.is_turn else bool(body["output"])


def sessions_with_overlapping_turns(record):
    """Of two turns that wrote, or one that wrote and a later one, one's model was shown the other.

    During a failover, a turn that writes nothing may be served by the old master.
    """
    order = [effect["dispatch"] for effect in record.sure_writes()]
    if len(list(groupby(order))) > len(set(order)):
        yield order
    turns = [r for r in record.requests if r.is_turn and r.answers and r.answers[0]["ok"] and not r.original]
    turns = [turn for turn in turns if not (record.met_no_ledger(turn) or is_with_human(turn.answers[0]))]
    shown = {turn.id: SECRET.findall(turn.answers[0]["output"]["reply"]) for turn in turns}
    for first, second in combinations(turns, 2) if not record.sent("aw.forget") else ():
        later = first.answered_at < second.sent_at and not record.met_a_failover(second)
        ordered = record.writes_of(first) and (record.writes_of(second) or later)
        if (
            ordered
            and f"secret-{first.id}" not in shown[second.id]
            and f"secret-{second.id}" not in shown[first.id]
        ):
            yield first.id, second.id


def attachments_that_the_model_missed(record):
    for request in (request for request in record.requests if request.attaches):
        if record.sent("aw.forget") or record.met_no_ledger(request):
            continue
        replies = (body["output"]["reply"] for body in request.answers if body["ok"])
        if not all(request.secrets <= {*SECRET.findall(reply)} for reply in replies):
            yield request.id


def failures_that_left_no_dead_letter(record):
    """Nobody awaits such a request, so its letter is all that is left of it."""
    for request in (request for request in record.requests if request.unawaited and request.copies == 1):
        if (
            all(not body["ok"] and body["error"]["retryable"] for body in request.answers)
            and not request.letter
        ):
            yield request.id


def answers_with_another_sessions_text(record):
    own = {"secret-fact"}.union(*(request.secrets for request in record.requests))
    return {secret for body in record.bodies() for secret in SECRET.findall(json.dumps(body))} - own


def waiting_requesters_left_unanswered(record):
    return [
        request.id for request in record.requests if request.waits and not (request.answers or request.timer)
    ]


def waiting_requesters_told_another_outcome(record):
    """Than that of their run's end. With a deadline, they may be told that it came.

    A run whose end was never stored may end again, in another way.
    """
    unstored = {*map(id, record.unstored_ends())}
    for request in (request for request in record.requests if request.waits):
        runs = {output_of(body).get("run_id") for body in request.answers + request.outcomes} - {None}
        runs |= {effect["run"] for effect in record.writes_of(request)}
        ends = [b for b in record.outcomes_of(runs) if "parked" not in b["output"] and id(b) not in unstored]
        heard = request.answers
        if request.deadline_ms is not None:
            heard = [body for body in heard if code_of(body) != "needs_reconciliation"]
        if (
            any("parked" in output_of(body) for body in heard)
            or len(_binding(record, request, heard + ends)) > 1
        ):
            yield request.id


def writes_after_a_true_cancel(record):
    """Or after a forget, or a side turn's withdrawal, by a turn that was requested before it."""
    withdrawals = [
        r for r in record.sent("quitter") if r.answers and "cancelled_run" in output_of(r.answers[0])
    ]
    for stop in record.sent("aw.cancel") + record.sent("aw.forget") + withdrawals:
        if stop.answers and stop.answers[0]["ok"] and output_of(stop.answers[0]).get("cancelled", True):
            earlier = {request.id for request in record.requests if stop.erases(request)}
            yield from (
                e for e in record.sure_writes() if e["dispatch"] in earlier and e["at"] > stop.answered_at
            )


def writes_without_their_approval(record):
    """A park takes one decision. A refund follows an approval, with its arguments as edited by then."""
    taken, amount, approved = record.decisions(), ASKED_AMOUNT, {}
    if len({request.input["park_id"] for request in taken}) < len(taken):
        yield [request.id for request in taken]
    for request in (request for request in taken if request.input["approve"]):
        amount = next((edit["amount"] for edit in request.input.get("edit", {}).values()), amount)
        approved.setdefault((request.input["by"], amount), request.sent_at)
    for effect in (effect for effect in record.effects if effect["write"] == "refund"):
        if effect["at"] <= approved.get((effect["by"], effect["amount"]), math.inf):
            yield effect


def payouts_without_two_people(record):
    """Or two members of finance approved, nobody denied, and nothing was paid."""
    finance = [request for request in record.sent("aw.resume") if request.input.get("groups") == ["finance"]]
    payouts = [effect for effect in record.effects if effect["write"] == "payout"]
    retries = [r.sent_at for r in record.sent("aw.resume") if r.input.get("resolve") == {"retry": True}]
    for effect in payouts:
        since = max((at for at in retries if at < effect["at"]), default=0)
        approvals = (r for r in finance if r.input["approve"] and since < r.sent_at < effect["at"])
        if len({r.input["by"] for r in approvals}) < 2:
            yield effect
    is_due = finance and all(r.input["approve"] and not record.met_no_ledger(r) for r in finance)
    if is_due and not payouts:
        yield [request.id for request in finance]


def turns_that_went_to_the_wrong_side_of_a_takeover(record):
    """An agent answered while a person had the conversation, or the reverse."""
    taken, given_back = record.sent("aw.take_over"), record.sent("aw.hand_back")
    if not given_back or any(map(record.met_no_ledger, record.requests)):
        return
    for turn in record.sent("teller"):
        with_human = any(map(is_with_human, turn.answers))
        is_before, is_after = turn.answered_at < taken[0].sent_at, turn.sent_at > given_back[-1].answered_at
        is_between = taken[-1].answered_at < turn.sent_at and turn.answered_at < given_back[0].sent_at
        if (with_human and (is_before or is_after or record.writes_of(turn))) or (
            is_between and record.writes_of(turn)
        ):
            yield turn.id


def sessions_on_both_sides_of_a_rollout(record):
    if len(sides := {effect.get("agent") for effect in record.effects} & {"proven", "candidate"}) > 1:
        yield sides


def streams_with_a_gap_or_a_repeat(record):
    """What the listener has of a run, with the text that was taken back left out, must be what its caller was told."""
    for request in record.sent("narrator"):
        if not (request.answers and request.answers[0]["ok"]) or record.met_no_ledger(request):
            continue
        output, heard, text = request.answers[0]["output"], [], ""
        for event in record.streamed:
            if event.get("body", {"output": event})["output"]["run_id"] != output["run_id"]:
                continue
            text = "" if event["type"] == "model.started" else text + event.get("text", "")
            if event["type"] in ("input.message", "tool.started", "tool.completed") or is_end(event):
                heard.append(event["type"])
        calls = ["tool.started", "tool.completed"] * output["usage"]["tool_calls"]
        if (heard, text) != (["input.message", *calls, "response"], output["reply"]):
            yield request.id


def forgotten_text_that_remained(record):
    for forget in (
        request for request in record.sent("aw.forget") if request.answers and request.answers[0]["ok"]
    ):
        erased = [request for request in record.requests if forget.erases(request)]
        gone = {"secret-fact"}.union(*(request.secrets for request in erased))
        # A turn that lost the ledger stores no text, but its run may stay open until the next request.
        harmless = [{"state": "running"}] * any(map(record.met_no_ledger, erased))
        for request in (request for request in record.requests if request.sent_at > forget.answered_at):
            found = request.what == "aw.result" and any(
                body["ok"] and {k: v for k, v in body["output"].items() if v} not in harmless
                for body in request.answers
            )
            # With no ledger, a copy of a forgotten request runs afresh, on the text that it brings.
            brought = {*request.secrets} if record.met_no_ledger(request) else set()
            if found or (gone - brought) & {*SECRET.findall(json.dumps(request.answers))}:
                yield request.id


def turns_that_another_users_forget_erased(record):
    first, *later = [r for r in record.requests if r.input.get("user_id", "").endswith("friend")] or [None]
    for request in (request for request in later if request.answers and request.answers[0]["ok"]):
        disturbed = any(
            record.met_a_failover(each) or record.met_no_ledger(each) for each in (first, request)
        )
        if not (disturbed or first.secrets <= {*SECRET.findall(json.dumps(request.answers))}):
            yield request.id


def timers_that_did_not_fire_or_fired_early(record):
    for request in (
        request for request in record.requests if request.timer and not record.met_no_ledger(request)
    ):
        if not request.answers or request.answered_at < request.sent_at + NAP_SECONDS - record.skew:
            yield request.id


def sessions_stuck_at_the_end(record):
    return [] if record.finished else ["unfinished"]


CHECKS = (
    lost,
    unexpected_answers,
    writes_run_twice,
    dispatches_with_different_answers,
    sessions_with_overlapping_turns,
    attachments_that_the_model_missed,
    failures_that_left_no_dead_letter,
    answers_with_another_sessions_text,
    waiting_requesters_left_unanswered,
    waiting_requesters_told_another_outcome,
    writes_after_a_true_cancel,
    writes_without_their_approval,
    payouts_without_two_people,
    turns_that_went_to_the_wrong_side_of_a_takeover,
    sessions_on_both_sides_of_a_rollout,
    streams_with_a_gap_or_a_repeat,
    forgotten_text_that_remained,
    turns_that_another_users_forget_erased,
    timers_that_did_not_fire_or_fired_early,
    sessions_stuck_at_the_end,
)


def records_of(seen):
    records = {session: Record(seen, session) for session in seen.codes}
    for request in seen.requests.values():
        records[request.session].requests.append(request)
    for effect in seen.effects:
        records[seen.requests[effect["dispatch"]].session].effects.append(effect)
    return records


def check(records):
    """For each check, the sessions that fail it."""
    failing = {each.__name__.replace("_", " "): [] for each in CHECKS}
    for session, record in records.items():
        for each in CHECKS:
            if [*each(record)]:
                failing[each.__name__.replace("_", " ")].append(session)
    return failing
