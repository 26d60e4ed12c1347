"""Starts `aw-serve` by forking a process that has imported it already, which saves most of a test's CPU."""

import json
import multiprocessing
import os
import sys
from unittest.mock import patch

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *(
            __name__,
            "aw_serve.cli",
            "aw_serve.telemetry.health",
            "aw_serve.packs.code",
            "aw_ledger.ledger",
        ),
        *("aw_runtime.providers.credentials", "aw_runtime.providers.chat.route", "anthropic"),
        *(
            "aw_runtime.providers.library.responses",
            "pydantic_ai.models.anthropic",
            "uvloop",
            "aw_serve.console.server",
        ),
    ]
)


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, args, env, output, errors, given=os.devnull):
        files = [str(path) for path in (given, output, errors)]
        self._process = _context.Process(target=_main, args=(args, env, files), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()

    def wait(self):
        self._process.join()


def _main(args, env, files):
    from aw_serve.__main__ import main

    os.environ.clear()
    os.environ.update(env)
    for name, value in json.loads(env.get("CONSTANTS", "{}")).items():
        patch(name, value).start()
    for number, path in enumerate(files):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY), number)
    sys.argv, sys.stdin = ["aw-serve", *args], open(0)  # noqa: SIM115
    main()
