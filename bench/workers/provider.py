"""The fake provider in a process of its own: provider.py DELAY"""

import signal
import sys

from aw_mock import FakeProvider

with FakeProvider(
    [{"text": "It should be with you tomorrow.", "delay": float(sys.argv[1]), "tokens_in": 40}]
) as fake:
    print(fake.url, flush=True)
    signal.pause()
