"""A replica with one safeguard switched off, to show that the checker notices: sabotage.py fencing|intent"""

import sys

from aw_ledger import scripts
from aw_runtime.core.events import Intended, Withdrawn
from aw_serve.__main__ import main
from aw_serve.sessions.journal import RunJournal

if sys.argv.pop() == "fencing":
    source, check = scripts._source, "if lease[1] ~= token then return 'lost' end"
    assert check in source("flush")
    scripts._source = lambda name: source(name).replace(
        check, "if lease[1] ~= token then return 'held', 0, SESSION_LIFE end"
    )
else:
    append = RunJournal.append
    RunJournal.append = lambda self, event: isinstance(event, Intended | Withdrawn) or append(self, event)
main()
