import gc
import os
import signal
import sys


def main() -> None:
    if not sys.argv[1:]:
        # Before a replica starts and after it has drained, it holds nothing. As PID 1 it would ignore the signal.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        signal.signal(signal.SIGHUP, lambda *_: None)  # It has yet to read the packs.
    # What is imported now lives for good, and most of the rest is freed without the collector's help.
    gc.disable()
    from aw_serve import cli

    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
