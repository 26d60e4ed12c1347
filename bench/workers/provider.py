"""The fake provider in a process of its own: provider.py DELAY [TOOL]"""

import signal
import sys

from aw_mock import FakeProvider

CALLS = [{"tool_calls": [{"name": name, "args": {"order": "A-1001"}}]} for name in sys.argv[2:]]
with FakeProvider(
    [*CALLS, {"text": "It should be with you tomorrow.", "delay": float(sys.argv[1]), "tokens_in": 40}]
) as fake:
    print(fake.url, flush=True)
    signal.pause()
