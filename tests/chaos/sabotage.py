"""A replica with one safeguard switched off, to show that the checker notices: sabotage.py NAME"""

import sys

from aw_ledger import scripts
from aw_ledger.users import Users
from aw_runtime.core import fold, state
from aw_runtime.core.events import Intended, ToolEnded, Withdrawn
from aw_runtime.engine import calls, tool_runner
from aw_serve.__main__ import main
from aw_serve.dispatch import agents, notices
from aw_serve.dispatch.rules import identity, settle
from aw_serve.notifications.queues import Notifications
from aw_serve.sessions.control import Control
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.timer_book import TimerBook
from aw_serve.streams.eraser import StreamEraser

SABOTAGED_SETTINGS = {"replication": {"AW_SERVE_REDIS_MIN_REPLICAS": "0"}}


def _rewrite(script, old, new):
    sources = scripts.sources()
    assert old in sources[script]
    sources[script] = sources[script].replace(old, new)


def _answer(value):
    async def answer(*_):
        return value

    return answer


def fencing():
    """A replica that has lost its lease carries on."""
    _rewrite("flush", "if lease == 'lost' or lease == 'released' then return LEASE_LOST end", "")
    _rewrite("flush", "if not write_journal(", "if lease == 'held' and not write_journal(")


def intent():
    """Nothing is recorded before a write."""
    append = RunJournal.append
    RunJournal.append = lambda self, event: isinstance(event, Intended | Withdrawn) or append(self, event)


def replication():
    """A write doesn't wait for Redis's replica. That takes only a setting."""


def tenants():
    """Tenants share their sessions."""
    tag = identity.session_tag
    identity.session_tag = lambda _, env, session_id: tag("", env, session_id)


def owed():
    """A response that is owed is dropped."""
    notices.read_routes = lambda *_: []


def holding():
    """A requester that waits is told of the park."""
    settle.waits = lambda _: False


def cancel():
    """A cancel says true, and tells nobody."""
    Control.cancel = _answer(True)


def approval():
    """No call waits for an approval."""
    checked = calls.CheckedCall
    calls.CheckedCall = lambda *given, **more: checked(*given[:2], False, *given[3:], **more)


def edit():
    """An approval's edit is dropped."""
    fold._edit = lambda *_: None


def count():
    """One person's two approvals count as two people's."""
    why_not = state.why_not
    state.why_not = lambda rule, decider, _: why_not(rule, decider)


def check():
    """A check that finds nothing is taken to have found the write."""
    tool_runner.check_write = lambda checked, *_: _answer(ToolEnded(call_id=checked.call.id, result=None))()


def takeover():
    """An agent answers although a person has the conversation."""
    admit = fold._admit
    fold._admit = lambda state, text: setattr(state.start, "with_human", False) or admit(state, text)


def notifications():
    """A commit leaves no notification."""
    Notifications.add = _answer(None)


def forget():
    """A forget leaves the history."""
    _rewrite("erase", "ipairs {keys.history, ", "ipairs {")


def sides():
    """A rollout doesn't look at the side that a session is on."""
    goes_over = agents.goes_over
    agents.goes_over = lambda *given: goes_over(*given[:-1], [])


def cursors():
    """A stream that is picked up doesn't know how much of a run the listener has had."""
    from aw_serve.console.streams import reader

    reader._read_cursor = lambda text: (text.partition(".")[0], reader.Cursor())


def timers():
    """No timer is armed."""
    TimerBook.arm = TimerBook.try_to_arm = _answer(None)


def queue():
    """A turn that has ended keeps its place in its session."""
    _rewrite("commit", "unset('q:' .. dispatch, 'run',", "unset('run',")
    _rewrite("begin", "if lapsed > now then return false end", "if true then return false end")


def record():
    """A commit isn't kept for the record."""
    _rewrite("commit", "if args.recording then owe_the_record", "if false then owe_the_record")


def erasure():
    """A forget leaves the record's runs."""
    from aw_serve.record import erasing

    erasing._erase_runs = lambda *_: set()


def streams():
    """A forget leaves the results stream."""
    StreamEraser.erase = _answer(0)


def sharing():
    """A user's forget leaves the sessions that others share."""
    Users.erase_turns = _answer(True)


SABOTAGES = {
    each.__name__: each
    for each in (
        fencing,
        intent,
        replication,
        tenants,
        owed,
        holding,
        cancel,
        approval,
        edit,
        count,
        check,
        takeover,
        notifications,
        forget,
        sides,
        cursors,
        timers,
        queue,
        record,
        erasure,
        streams,
        sharing,
    )
}

if __name__ == "__main__":
    SABOTAGES[sys.argv.pop()]()
    main()
