"""A replica with one safeguard switched off, to show that the checker notices: sabotage.py NAME"""

import sys

from aw_ledger import scripts
from aw_runtime.core import fold
from aw_runtime.core.events import Intended, Withdrawn
from aw_runtime.engine import calls
from aw_serve.__main__ import main
from aw_serve.dispatch import identity, notices, settle
from aw_serve.sessions.control import Control
from aw_serve.sessions.journal import RunJournal
from aw_serve.sessions.timers import TimerBook

SABOTAGED_SETTINGS = {"replication": {"AW_SERVE_REDIS_MIN_REPLICAS": "0"}}


def _rewrite(script, old, new):
    source = scripts._source
    assert old in source(script)
    scripts._source = lambda name: source(name).replace(old, new)


def _answer(value):
    async def answer(*_):
        return value

    return answer


def fencing():
    """A replica that has lost its lease carries on."""
    check = "if lease[1] ~= token then return "
    _rewrite("flush", check + "'lost' end", check + "'held', 0, SESSION_LIFE end")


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
    notices.read_routes = lambda _: []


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


def forget():
    """A forget leaves the history."""
    _rewrite("erase", "erase(history_key)", "")


def timers():
    """No timer is armed."""
    TimerBook.arm = TimerBook.try_to_arm = _answer(None)


def queue():
    """A turn that has ended keeps its place in its session."""
    _rewrite("commit", "redis.call('HDEL', key, 'q:' .. dispatch, 'run',", "redis.call('HDEL', key, 'run',")
    _rewrite("begin", "if lapsed > now then return false end", "if true then return false end")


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
        forget,
        timers,
        queue,
    )
}

if __name__ == "__main__":
    SABOTAGES[sys.argv.pop()]()
    main()
